"""One call of a function on stand-ins: records its operations, pauses for values, and finishes what outlives it."""

from __future__ import annotations

import operator
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any, Protocol

import awkward as ak
import numpy as np

from distrag.columns import awkward_adapter as adapter
from distrag.compiler.ir.expr import Unsupported
from distrag.metering import Pause
from distrag.trace.advice import without_fused_form
from distrag.trace.deferred.aliases import Watch, Watches, as_they_were, outdated
from distrag.trace.deferred.buffers import buffers_of
from distrag.trace.deferred.calls import typed_call
from distrag.trace.deferred.evaluation import Evaluator, Execute, moved
from distrag.trace.deferred.foresight import Foresight
from distrag.trace.deferred.frames import look_up_to
from distrag.trace.deferred.nodes import Node, Site, Taken, TypedCall, is_view
from distrag.trace.deferred.operands import Operands, arguments_in
from distrag.trace.inference import is_elementwise
from distrag.trace.recorder import name_of
from distrag.trace.standins.awkward_adapter import array_for
from distrag.trace.standins.base import RecordingInto, StandIn, current, real, suspended
from distrag.trace.standins.numeric import DeferredNumber
from distrag.trace.table import find_entry
from distrag.trace.tree import leaves, map_arguments, map_leaves
from distrag.trace.types import Meta

# A function that takes more rows than this of one array, by their numbers, is looping over it.
_SINGLE_ROWS = 3
# Of a millisecond each. A frame that is held for longer is held on purpose, as by a traceback.
_WAITS_FOR_A_FRAME = 50


class Addition(Protocol):
    """What a call has added to the target of a sink, such as a histogram, and is still to be computed."""

    def operands(self) -> Iterable[Node]: ...

    def sealed(self) -> Node:
        """Its node. Later additions make another."""


def _views_alias(node: Node) -> bool:
    return node.call is not None and node.call.is_view and (node.meta.has_records or is_view(node))


def _all_alias(node: Node) -> bool:
    return node.call is not None and node.call.may_alias


class Recording:
    """`backend` is that of the call's arrays."""

    def __init__(self, execute: Execute, backend: str) -> None:
        self.backend = backend
        self.operands = Operands(self)
        self.evaluator = Evaluator(self.operands, execute, backend)
        self.pauses: list[Pause] = []
        self.additions: list[Addition] = []
        # Called when the function has ended, with whether every addition has its value.
        self.at_end: dict[int, Callable[[bool], None]] = {}
        # An error that eager code would have raised outside all handlers. No handler that it meets now may end it.
        self.failure: Exception | None = None
        self._suspects: list[Node] = []
        # What of the arguments the function has learned, beside their types.
        self.used_lengths = self.used_baggage = self.used_values = False
        self.lock = threading.RLock()
        self._base: FrameType | None = None
        self.enrolled: list[weakref.ref[StandIn]] = []
        self._watches = Watches()
        self._foresight: Foresight | None = None
        # Their lengths were used without their values, so their errors are still to be raised.
        self.unchecked: list[Node] = []
        self._rows_taken: dict[int, int] = {}

    # Recording

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._base = sys._getframe()
        references = sys.getrefcount(self._base)
        with RecordingInto(self):
            result = function(*args, **kwargs)
        # A sampling profiler, such as every Dask worker's, holds the function's frame for a moment, and that frame
        # holds this one. Meanwhile all its locals would seem to outlive the call, and need kernels of their own.
        for _ in range(_WAITS_FOR_A_FRAME):
            if sys.getrefcount(self._base) <= references:
                break
            time.sleep(0.001)
        return result

    def look(self) -> tuple[Site, bool]:
        """The user's line, and whether a handler inside the call would see an error now."""
        return look_up_to(self._base)

    def stand_ins(self) -> list[StandIn]:
        """Those that Python still holds."""
        with self.lock:
            count = len(self.enrolled)  # the function may go on, while another thread pauses
            alive = [x for ref in self.enrolled[:count] if (x := ref()) is not None]
            if len(alive) < count:
                self.enrolled[:count] = map(weakref.ref, alive)
        return alive

    def argument(self, array: ak.Array) -> Any:
        """The stand-in for one of the caller's arrays."""
        known = self.operands.arguments
        if id(array) not in known:
            node = self.operands.leaf(adapter.twin(real(array)))
            known[id(array)] = array, array_for(self, node), node
        return known[id(array)][1]

    def drop_arguments(self) -> None:
        """Once the function has returned. Their stand-ins then live on only where it has put them."""
        self._base, self.operands.arguments = None, {}  # the frame holds them too

    def watch_if_shared(self, buffers: Sequence[np.ndarray]) -> None:
        """For NumPy arrays that the function can write to. They may be the memory of its Awkward arguments."""
        arguments = self.operands.arguments.values()
        held = [x for array, _, _ in arguments for _, x in buffers_of(array.layout) if type(x) is np.ndarray]
        self._watches.add(buffer for buffer in buffers if any(np.may_share_memory(x, buffer) for x in held))

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        taken = Taken([], [])
        try:
            key = self.operands.key_of(function, args, kwargs, taken)
        except Unsupported as reason:
            obstacle = str(reason) if find_entry(function) else without_fused_form(function)
            call = TypedCall(function, (), {}, obstacle=obstacle)
        else:
            known = self.operands.memo.calls.get(key)
            call = self._typed(key) if known is None or known.tables else known
        if call.obstacle is not None:
            return self.alone(function, args, kwargs, call.obstacle)
        site, is_handled = (None, False) if call.selects_fields else look_up_to(self._base)
        if is_handled and "raise" in np.geterr().values() and is_elementwise(function):
            return self.alone(function, args, kwargs, "kernels raise no floating-point errors")
        if call.takes_a_row and self._is_looping(taken.nodes[0]):
            return self.alone(function, args, kwargs, None)
        if call.may_alias:
            for operand in taken.nodes[:1] if function is operator.getitem else taken.nodes:
                operand.is_aliased = True
        if type(call.results) is not Meta:
            nodes = [Node(call, taken, meta, site, k) for k, meta in enumerate(leaves(call.results))]
            results = iter([self._result(node, call, is_handled and not node.part) for node in nodes])
            return map_leaves(lambda _: next(results), call.results)
        return self._result(Node(call, taken, call.results, site), call, is_handled)

    def _typed(self, key: tuple[Any, ...]) -> TypedCall:
        memo = self.operands.memo
        call = memo.calls.get(key)
        if call is None:
            with suspended():
                call = memo.calls[key] = typed_call(memo.inference, key[0], *arguments_in(key))
        return call if self.operands.tables_hold(call.tables) else self._typed(key)

    def _is_looping(self, node: Node) -> bool:
        count = self._rows_taken[node.order] = self._rows_taken.get(node.order, 0) + 1
        return count > _SINGLE_ROWS

    def _result(self, node: Node, call: TypedCall, is_handled: bool) -> Any:
        if self._watches.active:
            self.mind_writes(node)
        if call.is_awaited or call.runs_users_code:
            reason = "a behaviour of the user's" if call.runs_users_code else "a result that may be None, or one item"
            self._at_once(node, reason, needs_value=True)
            if not isinstance(node.value, ak.Array):
                return node.value
        elif is_handled:
            self.check(node)
        return DeferredNumber(self, node) if node.meta.is_scalar else array_for(self, node)

    def alone(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], obstacle: str | None) -> Any:
        """Make the call in eager Awkward now. The arrays that it gives are deferred again."""
        self.fall_back(name_of(function), obstacle, (args, kwargs))
        with suspended():
            args, kwargs = map_arguments(lambda x: moved(real(x), "cpu"), args, kwargs)
            try:
                results = moved(function(*args, **kwargs), self.backend)
            except Exception:
                if not self.look()[1]:
                    self.unchecked += self._held()
                raise

        def deferred(x: Any) -> Any:
            if not isinstance(x, ak.Array) or x.layout.backend.name != self.backend:
                return x
            array = ak.Array(x.layout, behavior=self.operands.memo.known_table(x.behavior), attrs=adapter.attrs_of(x))
            return array_for(self, self.operands.leaf(array))

        return map_leaves(deferred, results)

    def fall_back(self, operation: str, obstacle: str | None, arguments: Any) -> None:
        """Get ready to make a call in eager Awkward. Without an obstacle it only takes an item, and is no fallback."""
        if obstacle is not None:
            self.evaluator.note_fallback(operation, obstacle, self.look()[0])
        own = [x for x in leaves(arguments) if isinstance(x, StandIn) and x._recording is self]
        self.compute([x._operand() for x in own], f"{operation} runs in eager Awkward")

    # Pauses

    def compute(self, wanted: Sequence[Node], reason: str, checked: Sequence[Node] = ()) -> None:
        """Pause until the nodes have their values."""
        with self.lock, suspended():
            self.used_values = True
            self.mind_writes()
            if checked or not all(node.has_value for node in wanted):
                self.pauses.append(Pause(*self.look()[0], reason))
                self._evaluate(wanted, checked, self._held(), _views_alias)

    def _evaluate(
        self,
        wanted: Sequence[Node],
        checked: Sequence[Node] = (),
        held: Sequence[Node] = (),
        must_alias: Callable[[Node], bool] | None = None,
    ) -> None:
        try:
            self.evaluator.evaluate(wanted, checked, held, must_alias)
        except MemoryError:
            raise
        except Exception as error:
            if self.failure is None:
                self.failure, self._suspects = error, [*wanted, *checked, *held]
            raise

    def _held(self) -> list[Node]:
        added = [node for addition in list(self.additions) for node in addition.operands()]
        return [*[x._node for x in self.stand_ins()], *added]

    def value_of(self, node: Node, reason: str) -> Any:
        self.used_values = True
        if not node.has_value:
            self.compute([node], reason)
        return node.value

    def exposed(self, node: Node, reason: str, convert: Callable[[ak.Array], Any] | None = None) -> Any:
        """The value, or the buffer that it is converted to, for code that may write to it."""
        with self.lock:
            self.compute([node], reason)
            if convert is None:
                if not node.meta.has_records:
                    self._watches.add(buffer for _, buffer in buffers_of(node.value.layout))
                return node.value
            with suspended():
                return self._watches.hand_over(convert(node.value))

    def _seeing(self) -> Foresight:
        if self._foresight is None:
            self._foresight = Foresight(self.operands.memo, self.evaluator.storage_of)
        return self._foresight

    def known_length(self, node: Node) -> int | None:
        """The length that the array has, unless making it fails."""
        self.used_lengths = True
        if node.has_value:
            return len(node.value)
        with self.lock, suspended():
            foresight = self._seeing()
            return foresight.lengths.get(foresight.facts_of(node).rows)

    def length_of(self, node: Node) -> int:
        if current() is not self:
            return len(self.value_of(node, "len()"))
        length = self.known_length(node)
        if node.has_value:
            return len(node.value)
        facts = self._seeing().facts_of(node)
        if length is None:
            count = self.call(ak.num, (array_for(self, node),), {"axis": 0})
            length = int(self.value_of(count._node, "len()") if isinstance(count, StandIn) else count)
            self._seeing().lengths[facts.rows] = length
        elif facts.is_doubtful:
            self.unchecked.append(node)
        return length

    def check(self, node: Node) -> None:
        """Raise the error of the node's own call now, where a handler is waiting for it."""
        with self.lock, suspended():
            can_raise = self._seeing().facts_of(node).can_raise
        if can_raise:
            self._at_once(node, "a call that can raise, inside try or with", needs_value=False)

    def _at_once(self, node: Node, reason: str, needs_value: bool) -> None:
        earlier = self.failure
        try:
            self.compute([node] if needs_value else [], reason, checked=[] if needs_value else [node])
        except Exception:
            if self.look()[1]:
                # The error is the handler's, unless an operand's comes first.
                self.failure = earlier
                with self.lock, suspended():
                    self._evaluate([], node.operands)
            raise

    def mind_writes(self, reader: Node | None = None) -> None:
        """If Python has written to a buffer, what was recorded before that is computed from the old values."""
        if not self._watches.active:
            return
        with self.lock, suspended():
            changed = self._watches.changed(lambda watch: reader is None or watch.is_read_by(reader))
            if changed:
                self._compute_outdated(changed, () if reader is None else reader.operands)

    def _compute_outdated(self, changed: list[Watch], also_held: Sequence[Node]) -> None:
        nodes = outdated(changed, [*self._held(), *also_held])
        # Fills are computed together or not at all.
        if due := [x for x in self.additions if not set(nodes).isdisjoint(x.operands())]:
            for addition in due:
                addition.sealed()
            nodes = outdated(changed, [*self._held(), *also_held])
        unchecked, self.unchecked = self.unchecked, []
        if unchecked or not all(node.has_value for node in nodes):
            self.pauses.append(Pause(*self.look()[0], "a write to an array that earlier operations read"))
        with as_they_were(changed):
            self._evaluate(nodes, unchecked, must_alias=_all_alias)
        for node in nodes:
            node.detach()
        if self._foresight is not None:
            self._foresight.forget()

    # The end

    def _doubtful(self, nodes: Iterable[Node]) -> list[Node]:
        waiting = [node for node in dict.fromkeys(nodes) if not node.has_value]
        return [node for node in waiting if self._seeing().facts_of(node).is_doubtful]

    def finish(self, wanted: Iterable[Node], checked: Sequence[Node] = ()) -> None:
        """The last pass, which also computes every addition."""
        wanted = [*[node for node in wanted if not node.has_value], *[addition.sealed() for addition in self.additions]]
        with self.lock, suspended():
            if self.failure is not None:
                # An operation that the failed pause did not need may have come first.
                if len(doubtful := self._doubtful(self._suspects)) > 1:
                    self.evaluator.evaluate([], doubtful)
                raise self.failure
            self.mind_writes()
            checked = self._doubtful([*self.unchecked, *checked]) if self.unchecked or checked else []
            self._evaluate(wanted, checked)

    def close(self, is_complete: bool) -> None:
        """Let go of all that the call has met. After a failure, a stand-in may still compute its value."""
        at_end = self.at_end.values()
        self._base, self.additions, self.at_end, self.unchecked = None, [], {}, []
        self.operands.let_go()
        self.enrolled = []
        if self._foresight is not None:
            self._foresight.close()
        self._foresight, self._watches, self._suspects = None, Watches(), []
        for action in at_end:
            action(is_complete)
