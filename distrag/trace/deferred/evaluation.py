"""Gives nodes their values: by one routine, which is kept under the graph's structure, or by eager Awkward."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import awkward as ak

from distrag import metering
from distrag.columns import awkward_adapter as adapter
from distrag.compiler.ir.expr import Unsupported
from distrag.errors import Fallback
from distrag.trace.deferred.baggage import has_marks
from distrag.trace.deferred.buffers import is_heavy
from distrag.trace.deferred.keeping import worth_keeping
from distrag.trace.deferred.lowering import Lowerer
from distrag.trace.deferred.narrowing import narrowed_key
from distrag.trace.deferred.nodes import Graph, Node, Site, StoredArray, ancestors
from distrag.trace.deferred.operands import Operands, in_memory
from distrag.trace.inference import is_elementwise
from distrag.trace.planning import Routine, build_routine, require_within_limit
from distrag.trace.recorder import name_of, tracing
from distrag.trace.tree import leaves, map_leaves

# Runs a routine on its inputs, which are by source number, and its given numbers. It may raise `Unsupported`.
Execute = Callable[[Routine, Mapping[int, ak.Array], Sequence[float]], Any]


class Schedule(NamedTuple):
    """A graph's routine. Nodes and real numbers are named by their places among its distinct ones.

    It holds the numbers that are `fixed`, which lets the compiler make loops of them. One that has been seen to change
    is given with each run.
    """

    routine: Routine
    sources: dict[int, int]
    fixed: set[tuple[str, int]]


class Refusal(NamedTuple):
    """Why a graph has no routine. `place` is that of the node to blame, if there is one."""

    place: int | None
    reason: str


def _repeats_columns(node: Node) -> bool:
    """Whether many of its fields are one column, of which a kernel would write as many copies."""
    return node.call is not None and getattr(node.call.function, "repeats_columns", False)


def moved(tree: Any, backend: str) -> Any:
    def move(x: Any) -> Any:
        return ak.to_backend(x, backend) if isinstance(x, ak.Array) and x.layout.backend.name != backend else x

    return map_leaves(move, tree)


class Evaluator:
    def __init__(self, operands: Operands, execute: Execute, backend: str) -> None:
        self._operands, self.execute, self._backend = operands, execute, backend
        self.fallbacks: dict[Fallback, None] = {}

    def storage_of(self, node: Node) -> StoredArray:
        if node.storage is None:
            node.storage = self._operands.storage_of(node.value)
        return node.storage

    def note_fallback(self, operation: str, reason: str, site: Site | None) -> None:
        self.fallbacks[Fallback(operation, reason if site is None else f"{reason} (at {site[0]}:{site[1]})")] = None

    def evaluate(
        self,
        wanted: Iterable[Node],
        checked: Sequence[Node] = (),
        held: Collection[Node] = (),
        must_alias: Callable[[Node], bool] | None = None,
    ) -> None:
        """Give the `wanted` nodes their values, and raise the errors of those that are `checked`.

        What will spare work for the nodes that are still `held` is kept. A node that `must_alias` is made from its
        operands' values by eager Awkward, and so shares the memory that it would share there.
        """
        computed, replayed = self.divide(wanted, must_alias)
        self._compute(computed, checked, held)
        if replayed:
            self._replay(replayed, self._backend)

    def divide(
        self, wanted: Iterable[Node], must_alias: Callable[[Node], bool] | None = None
    ) -> tuple[list[Node], list[Node]]:
        """The nodes that kernels must write, and those that eager Awkward then puts together from them."""
        wanted = list(wanted)
        if all(node.meta is None for node in wanted):  # only sinks, which kernels always fill
            return [node for node in dict.fromkeys(wanted) if not node.has_value], []
        replayed = set()

        def is_known(node: Node) -> bool:
            if not node.has_value and (self._is_carried(node) or (must_alias is not None and must_alias(node))):
                replayed.add(node)
            return node not in replayed

        missing = [node for node in ancestors(wanted, is_known) if not node.has_value]
        return [node for node in missing if node not in replayed], [node for node in missing if node in replayed]

    def _is_carried(self, node: Node) -> bool:
        """Whether its columns are those of an array in memory, and are better left there until they are used."""
        if node.meta is None:
            return False
        whole = node
        while whole.call is not None and whole.call.selects_fields and not whole.has_value:
            whole = whole.operands[0]
        if whole.has_value or has_marks(node.meta):
            return True
        if not node.meta.has_records:
            return False
        if _repeats_columns(node):
            return True
        stack, seen = [node], set()
        while stack and self._backend == "cpu":
            each = stack.pop()
            if each.is_stored:
                if isinstance(each.value, ak.Array) and is_heavy(each.value):
                    return True
            elif _repeats_columns(each):
                return True
            elif each.call and not (is_elementwise(each.call.function) or each.call.function is ak.sum):
                fresh = [x for x in each.operands if x.meta.has_records and x not in seen]
                seen.update(fresh)
                stack += fresh
        return False

    def _compute(self, wanted: list[Node], checked: Sequence[Node], held: Collection[Node]) -> None:
        while roots := [node for node in (*wanted, *checked) if not node.is_stored]:
            wanted = [node for node in wanted if not node.is_stored]
            try:
                refusal = self._run(graph := Graph(roots, self.storage_of), wanted, checked, held)
            except Unsupported as reason:
                refusal = Refusal(None, str(reason))
            if refusal is None:
                return
            if refusal.place is None:
                self._give_up(roots, refusal.reason)
                return
            self._run_alone(graph, refusal.place, refusal.reason, held)

    def _run(self, graph: Graph, wanted: list[Node], checked: Sequence[Node], held: Collection[Node]) -> Refusal | None:
        if held:
            wanted = [*wanted, *worth_keeping(graph.nodes, wanted, held)]
        places, memo = graph.places, self._operands.memo
        written = tuple([places[node] for node in wanted])
        tested = tuple([places[node] for node in checked if node in places])
        key = graph.key, written, tested
        schedule = memo.plans.get(key)
        if schedule is None or (type(schedule) is Schedule and not schedule.fixed <= graph.reals.items()):
            with metering.stage("compile"):
                schedule = self._shared_or_new(graph, written, tested, schedule)
            if graph.is_repeatable:
                memo.keep_plan(key, schedule)
        if isinstance(schedule, Refusal):
            return schedule
        inputs = {source: in_memory(graph.distinct[place].value) for source, place in schedule.sources.items()}
        results, _ = self.execute(schedule.routine, inputs, list(map(float.fromhex, graph.reals)))
        for node, value in zip(wanted, results, strict=True):
            node.store(self.with_real_attrs(value))
        return None

    def _shared_or_new(
        self, graph: Graph, written: tuple[int, ...], tested: tuple[int, ...], outdated: Schedule | None
    ) -> Schedule | Refusal:
        """Graphs that differ only in fields that they do not use share a schedule."""
        memo = self._operands.memo
        key = tuple(narrowed_key(graph, written, memo.inference)), written, tested, "narrowed"
        known: Schedule | None = memo.plans.get(key, outdated)
        if known is not None and known.fixed <= graph.reals.items():
            return known
        given = {} if known is None else dict(graph.reals.items() - known.fixed)
        schedule = self.schedule(graph, partial(_results, written, tested), given)
        if graph.is_repeatable and isinstance(schedule, Schedule):
            memo.keep_plan(key, schedule)
        return schedule

    def schedule(self, graph: Graph, results_of: Callable[..., Any], given: Mapping[str, int]) -> Schedule | Refusal:
        """`results_of` chooses the routine's results from what each place gave, and how to find its history."""
        try:
            require_within_limit(len(graph.distinct))
        except Unsupported as reason:
            return Refusal(None, str(reason))
        made: list[Any] = []
        sources = {}
        with tracing(self._operands.memo.inference) as trace:
            lowerer = Lowerer(trace, self.storage_of, given)
            for place, node in enumerate(graph.distinct):
                first = len(trace.sources)
                if node in graph.leaves:
                    sources[first] = place
                    made.append(lowerer.source(node))
                    continue
                try:
                    made.append(lowerer.result(node, [made[graph.places[x]] for x in node.operands]))
                except Unsupported as reason:
                    return Refusal(place, str(reason))
                if any(source.flexible for source in trace.sources[first:]):
                    # Inside the routine, the eager call would be made again at each pause.
                    eager = lowerer.history_of(made[-1]).call
                    return Refusal(place, eager.fallback.reason if eager else "its behaviour is not fused")
            try:
                routine = build_routine(trace, results_of(made, lowerer.history_of))
            except Unsupported as reason:
                return Refusal(None, str(reason))
        return Schedule(routine, sources, graph.reals.items() - given.items())

    def with_real_attrs(self, value: Any) -> Any:
        if self._operands.baggage.objects and isinstance(value, (ak.Array, ak.Record)):
            value = adapter.twin(value)
            value.attrs = self._operands.baggage.unpacked(adapter.attrs_of(value))
        return value

    def _run_alone(self, graph: Graph, place: int, reason: str, held: Collection[Node]) -> None:
        blamed = graph.distinct[place]
        alike = [
            node
            for node in graph.nodes
            if graph.places[node] == place or (node.operands is blamed.operands and not node.is_stored)
        ]
        call = alike[0].call
        assert call is not None
        name = name_of(call.function)
        self.note_fallback(name, reason.removeprefix(f"{name}: "), alike[0].site)
        self.evaluate([operand for node in alike for operand in node.operands], held=held)
        self._replay(alike, "cpu")
        for node in alike:
            node.detach()

    def _give_up(self, roots: list[Node], reason: str) -> None:
        nodes = [node for node in ancestors(roots, lambda x: x.has_value) if not node.has_value]
        self.note_fallback("all that was deferred", reason, roots[-1].site)
        self._replay(nodes, "cpu")

    def _replay(self, nodes: Iterable[Node], backend: str) -> None:
        """Make the calls in eager Awkward, on this back end."""
        made: dict[int, list[Any]] = {}
        for node in nodes:
            call = node.call
            assert call is not None
            key = id(node.operands)  # the results of one call share the list
            if key not in made:
                args, kwargs = call.arguments(moved([operand.value for operand in node.operands], backend), node.reals)
                if kwargs.get("attrs"):
                    kwargs["attrs"] = self._operands.baggage.unpacked(kwargs["attrs"])
                made[key] = leaves(moved(call.function(*args, **kwargs), self._backend))
            node.value, node.has_value = made[key][node.part], True


def _results(written: Sequence[int], tested: Sequence[int], made: list[Any], history_of: Callable[[Any], Any]) -> Any:
    return [made[place] for place in written], [history_of(made[place]) for place in tested]
