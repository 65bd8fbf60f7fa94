"""Histograms whose fills, sums and multiples wait. Reading one is a pause."""

from __future__ import annotations

import copy
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, NamedTuple

import boost_histogram as bh
import numpy as np

from distrag.compiler.ir.expr import Unsupported
from distrag.patches import AFTER_FUSE, Patch
from distrag.trace.deferred.nodes import Node, Real, Site, Taken, TypedCall
from distrag.trace.deferred.operands import arguments_in, is_real
from distrag.trace.inference import Inference
from distrag.trace.recorder import tracing
from distrag.trace.sinks.arrays import Outputs
from distrag.trace.sinks.boost_adapter import copy_of, forget_variances
from distrag.trace.standins import boost_adapter as adapter
from distrag.trace.standins.base import StandIn, current, has_stand_ins, real, suspended
from distrag.trace.standins.numeric import DeferredNumber, compute_together
from distrag.trace.standins.uniform import number_if_uniform
from distrag.trace.table import is_number
from distrag.trace.tree import leaves, map_leaves

if TYPE_CHECKING:
    from distrag.trace.deferred.recording import Recording

_NAME = "histogram fill"


class BlankFiller:
    """Fills a copy of an empty histogram, with tracers or with arrays."""

    __name__ = _NAME

    def __init__(self, blank: bh.Histogram[Any]) -> None:
        self.blank = blank

    def __call__(self, *fills: tuple[tuple[Any, ...], Any, Any]) -> bh.Histogram[Any]:
        histogram = copy_of(self.blank)
        for coordinates, weight, sample in fills:
            histogram.fill(*coordinates, weight=weight, sample=sample)
        return histogram


class Fills:
    """Those of one histogram that one call made in a row."""

    def __init__(self, recording: Recording, site: Site, labelled: list[bool]) -> None:
        self.recording, self._site = recording, site
        self.labelled = labelled  # for each axis, whether its labels are marks
        self.each: list[Node] = []
        self.node: Node | None = None

    def operands(self) -> list[Node]:
        is_done = self.node is not None and self.node.has_value
        return [] if is_done else [self.node] if self.node else list(self.each)

    def sealed(self) -> Node:
        with _lock:
            if self.node is None:
                self.node = self.each[0] if len(self.each) == 1 else self._joined()
            return self.node

    def _joined(self) -> Node:
        calls = tuple([node.call for node in self.each if node.call])
        known = self.recording.operands.memo.calls
        if calls not in known:
            known[calls] = TypedCall(calls[0].function, tuple([call.args[0] for call in calls]), {})
        taken = Taken([x for node in self.each for x in node.operands], [x for node in self.each for x in node.reals])
        return Node(known[calls], taken, None, self._site)

    def apply(self, histogram: bh.Histogram[Any]) -> None:
        node = self.sealed()
        if node.has_value or self.recording.failure is None:
            self._add(histogram, node)
            return
        # The call has raised its error. Eager code would have made the fills that came before that.
        with suppress(IndexError, ValueError, TypeError, RuntimeError):
            for fill in self.each:
                self._add(histogram, fill)

    def _add(self, histogram: bh.Histogram[Any], node: Node) -> None:
        filled = self.recording.value_of(node, "a histogram is read")
        adapter.take_fills(histogram, filled, self.recording.operands.baggage.unmarked)


class Arithmetic(NamedTuple):
    """One of a histogram's in-place operators."""

    method: Callable[[Any, Any], Any]
    other: Any

    def apply(self, histogram: bh.Histogram[Any]) -> None:
        self.method(histogram, real(self.other))


class Waiting:
    """What is still to be done to a histogram. Meanwhile the attributes that this would change are `hidden`."""

    def __init__(self) -> None:
        self.steps: list[Fills | Arithmetic] = []
        self.hidden: dict[str, Any] = {}


_waiting: dict[int, Waiting] = {}  # by the histogram's id
# Held to hide or to restore attributes, and to take steps. Kernels run before it is taken, wherever they can.
_lock = threading.RLock()


class _Inside(threading.local):
    """The ids of the histograms whose hidden attributes this thread gets as they were before the steps."""

    ids: tuple[int, ...] = ()


_inside = _Inside()


def _unsettled(function: Callable[..., Any], histogram: Any, /, *args: Any, **kwargs: Any) -> Any:
    before = _inside.ids
    _inside.ids = (*before, id(histogram))
    try:
        return function(histogram, *args, **kwargs)
    finally:
        _inside.ids = before


def _defer(histogram: Any, recording: Recording, change: Callable[[list[Fills | Arithmetic]], None]) -> None:
    """Change the histogram's steps, which it may not have yet."""
    with _lock:
        waiting = _waiting.get(id(histogram))
        if waiting is None:
            waiting = _waiting[id(histogram)] = Waiting()
            for name in (adapter.CONTENTS, adapter.AXES) if adapter.grows(histogram) else (adapter.CONTENTS,):
                waiting.hidden[name] = getattr(histogram, name)
                delattr(histogram, name)
        change(waiting.steps)
    recording.at_end[id(histogram)] = partial(_end, histogram)


def _end(histogram: Any, is_complete: bool) -> None:
    """After an error most histograms are never looked at again, so they wait for as long as they live."""
    if is_complete or not hasattr(type(histogram), "__weakref__"):
        settle(histogram)
    elif id(histogram) in _waiting:
        weakref.finalize(histogram, _waiting.pop, id(histogram), None)


def _fills_of(histogram: Any) -> Iterator[Fills]:
    waiting = _waiting.get(id(histogram))
    for step in list(waiting.steps) if waiting else ():
        yield from [step] if isinstance(step, Fills) else _fills_of(step.other)


def settle(histogram: Any) -> None:
    recording = current()
    if recording is not None and recording.failure is None:
        with _lock:
            own = [fills.sealed() for fills in _fills_of(histogram) if fills.recording is recording]
        recording.compute(own, "a histogram is read")
    with _lock, suspended():
        waiting = _waiting.pop(id(histogram), None)
        if waiting is not None:
            for name, value in waiting.hidden.items():
                setattr(histogram, name, value)
            for step in waiting.steps:
                step.apply(histogram)


def is_waiting(histogram: Any) -> bool:
    return id(histogram) in _waiting


def as_one_node(histogram: Any) -> Node | None:
    """A node whose value is all of the histogram, with its names, if it was empty and has only been filled."""
    first, *rest = _waiting[id(histogram)].steps
    if rest or not isinstance(first, Fills):
        return None
    start, node = _unsettled(copy.deepcopy, histogram), first.sealed()
    if node.call is None or not start.empty(flow=True):
        return None
    fills = map_leaves(first.recording.operands.baggage.unmarked, node.call.args)
    return Node(TypedCall(BlankFiller(start), fills, {}), Taken(node.operands, node.reals), None, node.site)


def _typed_fill(recording: Recording, histogram: Any, fill: tuple[Any, ...], taken: Taken) -> TypedCall:
    """Raises the errors that the types decide."""
    coordinates, weight, sample = fill
    if is_real(weight):
        taken.reals.append(float(weight).hex())
        weight = Real(type(weight), "float64")
    key = recording.operands.key_of(adapter.shape_of(histogram), ((coordinates, weight, sample),), {}, taken)
    memo = recording.operands.memo
    if key not in memo.calls:
        call = TypedCall(BlankFiller(adapter.blank_like(histogram)), *arguments_in(key))
        # Neither the bins' edges nor the labels of a growing axis can be an obstacle.
        free = adapter.takes_any_label(histogram)
        unlabelled = tuple(
            ["" if k < len(free) and free[k] and type(x) is str else x for k, x in enumerate(coordinates)]
        )
        kind = adapter.shape_of(histogram, with_edges=False), "any edges"
        alike = recording.operands.key_of(kind, ((unlabelled, weight, sample),), {}, Taken([], []))
        if alike not in memo.calls:
            call.obstacle = _obstacle_to(call, taken, memo.inference)
            memo.calls[alike] = call
        call.obstacle = memo.calls[alike].obstacle
        memo.calls[key] = call
    return memo.calls[key]


def _obstacle_to(fill: TypedCall, taken: Taken, inference: Inference) -> str | None:
    with suspended(), tracing(inference) as trace:
        given = [x.meta.example if x.meta.is_scalar else trace.source(x.meta.example, meta=x.meta) for x in taken.nodes]
        try:
            filled = fill.function(*fill.arguments(given, taken.reals)[0])
            trace.sinks[id(filled)].lower(trace, Outputs())
        except Unsupported as reason:
            return str(reason)
    return None


def _commutes(histogram: Any) -> bool:
    """Whether a fill now is the same as a fill after the steps that wait."""
    waiting = _waiting.get(id(histogram))
    return waiting is None or (adapter.AXES not in waiting.hidden and all(type(x) is Fills for x in waiting.steps))


def _record_fill(histogram: Any, recording: Recording, fill: tuple[Any, ...]) -> str | None:
    """Gives the obstacle, if there is one."""
    steps = getattr(_waiting.get(id(histogram)), "steps", None)
    if steps and adapter.grows_in_order(histogram):
        recording.mind_writes()  # it may seal the last fills
        if not _is_open(steps[-1], recording):
            settle(histogram)  # these fills start from what the earlier steps leave
    coordinates, taken, free = fill[0], Taken([], []), adapter.takes_any_label(histogram)
    labelled = [is_free and type(x) is str for x, is_free in zip(coordinates, free, strict=False)]
    if any(labelled):
        mark = recording.operands.baggage.label
        coordinates = tuple([mark(x) if k < len(labelled) and labelled[k] else x for k, x in enumerate(coordinates)])
    try:
        call = _typed_fill(recording, histogram, (coordinates, *fill[1:]), taken)
    except Unsupported as reason:
        return str(reason)
    if call.obstacle is not None:
        return call.obstacle
    site, is_handled = recording.look()
    node = Node(call, taken, None, site)
    recording.mind_writes(node)
    if is_handled:
        recording.check(node)

    def add(steps: list[Any]) -> None:
        if not steps or not _is_open(steps[-1], recording) or steps[-1].labelled != labelled:
            steps.append(Fills(recording, site, labelled))
            recording.additions.append(steps[-1])
        steps[-1].each.append(node)

    is_watched = _has_views(histogram)
    _defer(histogram, recording, add)
    if is_watched:
        settle(histogram)
    if fill[1] is not None:
        adapter.note_weights(histogram)
    return None


def _has_views(histogram: Any) -> bool:
    """One that waits has none, since taking a view ends the wait."""
    return not is_waiting(histogram) and adapter.has_views(histogram)


def _is_open(step: Fills | Arithmetic, recording: Recording) -> bool:
    return isinstance(step, Fills) and step.recording is recording and step.node is None


def _filling(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def fill(self: Any, *args: Any, weight: Any = None, sample: Any = None, threads: Any = None) -> Any:
        given = (*args, weight, sample)
        if list in map(type, given) and current():  # NumPy would pause for each item
            compute_together(leaves(given), "a histogram is filled from a list")
        if has_stand_ins(given):
            recording = current()
            if recording and any(isinstance(x, StandIn) and x._recording is recording and x.ndim for x in given):
                if type(weight) is np.ndarray:
                    column = next((x for x in args if isinstance(x, StandIn) and x.ndim), None)
                    weight = number_if_uniform(weight, column)
                obstacle = _unsettled(_record_fill, self, recording, (args, weight, sample))
                if obstacle is None:
                    return self
                recording.fall_back(_NAME, obstacle, given)
            *args, weight, sample = map(real, given)  # type: ignore[assignment]
        if not _commutes(self):
            settle(self)
        return _unsettled(original, self, *args, weight=weight, sample=sample, threads=threads)

    return fill


def _preparing(original: Callable[..., Any]) -> Callable[..., Any]:
    """For a method that looks at the axes and the storage only to call `fill`."""

    @wraps(original)
    def fill(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _unsettled(original, self, *args, **kwargs)

    return fill


def _remembering(original: property) -> property:
    """hist asks for the storage's class at each fill, and boost-histogram searches all classes for it each time."""
    known: dict[tuple[type, type], Any] = {}

    def storage_type(self: Any) -> Any:
        if id(self) not in _inside.ids:
            return original.__get__(self)
        key = type(self), adapter.kind_of_contents(self)
        return known.get(key) or known.setdefault(key, original.__get__(self))

    return property(storage_type, doc=original.__doc__)


def _reading(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def missing(self: Any, name: str) -> Any:
        if name not in (adapter.CONTENTS, adapter.AXES):
            return original(self, name)
        if id(self) not in _inside.ids:
            settle(self)
        with _lock:  # another thread may have hidden or restored it meanwhile
            hidden = getattr(_waiting.get(id(self)), "hidden", {})
            return hidden[name] if name in hidden else original(self, name)

    return missing


def _copying(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def duplicate(self: Any, *memo: Any) -> Any:
        recording = current()
        if id(self) not in _waiting or recording is None:
            return original(self, *memo)
        with _lock:
            steps = list(getattr(_waiting.get(id(self)), "steps", ()))
            twin = _unsettled(original, self, *memo)
            for fills in _fills_of(self):
                fills.sealed()
        _defer(twin, recording, lambda own: own.extend(steps))
        return twin

    return duplicate


def _can_be_added(histogram: Any, other: Any) -> bool:
    """Whether the sum cannot fail, whatever the steps that wait will make of the two."""

    def start_of(each: Any) -> Any:
        return not adapter.grows_in_order(each) and (each.storage_type, tuple(each.axes))

    own = isinstance(other, bh.Histogram) and _unsettled(start_of, histogram)
    return bool(own) and own == _unsettled(start_of, other)


def _can_be_scaled(histogram: Any, other: Any) -> bool:
    is_real = type(other) is DeferredNumber or (is_number(other) and not hasattr(other, "__len__"))
    storage = _unsettled(lambda each: each.storage_type, histogram)
    return is_real and not isinstance(other, complex) and storage in (bh.storage.Double, bh.storage.Weight)


def _computing(can_wait: Callable[[Any, Any], bool]) -> Callable[[Any], Any]:
    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def compute(self: Any, other: Any) -> Any:
            recording = current()
            is_pending = is_waiting(self) or is_waiting(other)
            if recording is None or not is_pending or not can_wait(self, other) or _has_views(self):
                return original(self, real(other))
            step = Arithmetic(original, copy.copy(other))
            _defer(self, recording, lambda steps: steps.append(step))
            forget_variances(self)
            return self

        return compute

    return wrap


@AFTER_FUSE.wraps("Fills with stand-ins wait, with sums and multiples of their histograms, until one is read.")
def _patches() -> Iterator[Patch]:
    yield bh.Histogram, "fill", _filling
    yield bh.Histogram, "storage_type", _remembering
    yield bh.Histogram, "__getattr__", _reading
    yield bh.Histogram, "__copy__", _copying
    yield bh.Histogram, "__deepcopy__", _copying
    yield bh.Histogram, "__iadd__", _computing(_can_be_added)
    yield bh.Histogram, "__imul__", _computing(_can_be_scaled)
    yield bh.Histogram, "__itruediv__", _computing(_can_be_scaled)
    if named := sys.modules.get("hist.basehist"):
        yield named.BaseHist, "fill", _preparing
        yield named.BaseHist, "fill_flattened", _preparing
