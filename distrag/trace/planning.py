"""Turns the results of a trace into a routine: a program, how to feed it, and how to read its outputs."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import awkward as ak
import numpy as np

from distrag.columns.buffers import Column, Path
from distrag.compiler.ir.expr import Expr, Unsupported, walk
from distrag.compiler.ir.values import Check
from distrag.compiler.passes.lift import compile_program
from distrag.compiler.program import Program
from distrag.errors import Fallback
from distrag.trace.binding import Binding
from distrag.trace.recorder import EagerCall, Trace
from distrag.trace.sinks.arrays import Borrowed, Outputs, Template, symbol_template
from distrag.trace.sinks.carried import Carrier
from distrag.trace.sinks.demand import Demand
from distrag.trace.storing import in_steps
from distrag.trace.tracer import History, Symbolic, copy_without_tracers, symbol_of
from distrag.trace.tree import leaves, map_leaves

_IMMUTABLE = (type(None), bool, int, float, complex, str, bytes, np.generic)
# Real analyses have a few thousand. So many take about a minute to lower and compile.
MOST_OPERATIONS = 100_000


class EagerStep(NamedTuple):
    """`arguments` holds templates over the call's operands. `types` are those expected of the sources it makes."""

    function: Callable[..., Any]
    arguments: Any
    types: dict[int, ak.types.Type]


@dataclass
class Routine:
    """If it `is_rowwise`, the results of any pieces of its rows can be put together."""

    program: Program
    results: Any
    bindings: dict[int, Binding]
    constants: dict[int, ak.Array]
    steps: dict[int, EagerStep]
    borrowed: list[Borrowed]
    fallbacks: list[Fallback]
    is_rowwise: bool = False


@dataclass
class Fixed(Template):
    """A result that does not depend on the arrays. Each call gets its own copy."""

    value: Any

    def assemble(self, results: Any) -> Any:
        return copy.deepcopy(self.value)


def require_within_limit(operations: int) -> None:
    if operations > MOST_OPERATIONS:
        raise Unsupported(f"it has {operations:,} operations, and at most {MOST_OPERATIONS:,} are compiled together")


def build_routine(trace: Trace, results: Any) -> Routine:
    """`results` is a tree of tracers, demands, the targets of sinks, and plain values. A history among them
    has its checks run, and gives None.

    The parts of each source that the routine reads are touched on its typetracer.
    """
    return _Planner(trace).plan(results)


def _as_arrays(function: Callable[..., Any], types: list[Any], /, *args: Any, **kwargs: Any) -> list[ak.Array]:
    """The function's results, with each number as an array of one item that has the planned type."""

    def as_array(value: Any, item: Any) -> ak.Array:
        if isinstance(value, ak.Array):
            return value
        number = item.content if isinstance(item, ak.types.OptionType) else item
        dtype = ak.types.primitive_to_dtype(number.primitive)
        found = np.zeros(1, dtype) if value is None else np.asarray(value).reshape(-1)
        if len(found) != 1 or found.dtype != dtype:
            raise Unsupported(f"an eager operation gave {type(value).__name__}, where {item} was planned for")
        return ak.Array(found) if number is item and value is not None else ak.mask(found, [value is not None])

    try:
        results = function(*args, **kwargs)
    except (TypeError, RuntimeError, AssertionError) as error:
        # The typetracer knows no lengths, so it does not see that a broadcast repeats an array of one item.
        if "placeholder" not in str(error).lower():
            raise
        raise Unsupported("an eager operation read a field that its typetracer left unread") from error
    return [as_array(*pair) for pair in zip(leaves(results), types, strict=True)]


class _Planner:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.checks: list[Check] = []
        self.calls: list[EagerCall] = []
        self.borrowed: list[Borrowed] = []
        self.columns: defaultdict[int, dict[Column, None]] = defaultdict(dict)
        self.levels: defaultdict[int, dict[Path, None]] = defaultdict(dict)
        self.histories: set[History] = set()
        self.sinks: dict[int, Template] = {}
        self.seen: set[Expr] = set()

    def plan(self, results: Any) -> Routine:
        templates, outputs = self.written(results, self.result)
        operands, steps = {}, {}
        # From the last call to the first, because what a call must be given depends on what is read of its results.
        for call in sorted(self.calls, key=lambda call: -call.sources[0].number):
            self.touch(source.number for source in call.sources)
            arguments, needed = self.written(call.arguments, self.argument)
            types = {source.number: source.tracked.layout.form.type for source in call.sources}
            operands[tuple(types)] = list(needed)
            steps[call.sources[0].number] = EagerStep(
                partial(_as_arrays, call.function, list(types.values())), arguments, types
            )
        used = {*self.columns, *self.levels, *(borrowed.source for borrowed in self.borrowed)}
        self.touch(used)
        sources = {number: self.trace.sources[number] for number in sorted(used)}
        return Routine(
            compile_program(list(outputs), self.checks, operands),
            templates,
            {k: source.binding(self.columns[k], self.levels[k]) for k, source in sources.items()},
            {k: source.constant for k, source in sources.items() if source.constant is not None},
            steps,
            self.borrowed,
            [call.fallback for call in sorted(self.calls, key=lambda call: call.sources[0].number) if call.is_reported],
        )

    def written(self, tree: Any, template_of: Callable[[Carrier, Any], Any]) -> tuple[Any, Outputs]:
        """The tree with templates for its leaves, and the outputs that they need."""
        carrier = Carrier(self.trace.sources, Outputs())
        templates = map_leaves(partial(template_of, carrier), tree)
        for leaf in carrier.settle():  # a gather checks its own lists
            (self.levels if leaf.op == "extent" else self.columns)[leaf.attr[0]][leaf.attr[1]] = None
        self.read(carrier.outputs)
        return templates, carrier.outputs

    def result(self, carrier: Carrier, leaf: Any) -> Any:
        if isinstance(leaf, History):
            return self.follow(leaf)
        if isinstance(leaf, Symbolic):
            leaf = Demand(symbol_of(leaf))
            leaf.want_all()
        if isinstance(leaf, Demand):
            return self.demanded(leaf, carrier)
        if id(leaf) in self.trace.sinks:
            if id(leaf) not in self.sinks:
                self.sinks[id(leaf)], history = self.trace.sinks[id(leaf)].lower(self.trace, carrier.outputs)
                self.follow(history)
            return self.sinks[id(leaf)]
        return leaf if isinstance(leaf, _IMMUTABLE) else Fixed(copy_without_tracers(leaf))

    def argument(self, carrier: Carrier, leaf: Any) -> Any:
        return self.demanded(leaf, carrier) if isinstance(leaf, Demand) else leaf

    def demanded(self, demand: Demand, carrier: Carrier) -> Template:
        self.follow(demand.symbol.history)
        template = symbol_template(demand.symbol, carrier.writer(demand.wanted()))
        if isinstance(template, Borrowed):
            self.borrowed.append(template)
        return template

    def follow(self, history: History) -> None:
        stack = [history]
        while stack:
            history = stack.pop()
            if history not in self.histories:
                self.histories.add(history)
                stack += history.parents
                self.add_checks(history.checks)
                if history.call is not None:
                    self.calls.append(history.call)

    def add_checks(self, checks: list[Check]) -> None:
        self.checks += checks
        for check in checks:
            self.read([*check.details, *in_steps(check.steps)])

    def read(self, exprs: Iterable[Expr]) -> None:
        """Note the buffers that these read. Each brings the check that it is valid."""
        for expr in list(walk(exprs, self.seen)):
            if expr.op == "extent":
                self.levels[expr.attr[0]][expr.attr[1]] = None
            elif expr.op == "column":
                number, column = expr.attr
                self.columns[number][column] = None
                self.add_checks(self.trace.sources[number].checks_of(column))

    def touch(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self.trace.sources[number].touch(self.columns.get(number, ()))
