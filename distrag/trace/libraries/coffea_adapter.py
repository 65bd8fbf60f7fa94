"""Traces coffea's cross-references, selections and weights, which work on layouts or NumPy arrays."""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import wraps
from types import SimpleNamespace
from typing import Any

import awkward as ak
import numpy as np

from distrag.compiler.ir import lists, loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Unsupported, in_workspace
from distrag.compiler.ir.values import Lst, Num, Scope, Value, optional, substitute
from distrag.patches import TRACING, Patch
from distrag.trace.table import Operation, lowers_helper
from distrag.trace.tracer import Tracer, symbol_of, trace_among
from distrag.trace.traversal import at_leaves, number

_DASK_ARRAY = "dask_awkward.lib.core.Array"
PHYSLITE = "coffea.nanoevents.methods.physlite"


def cross_reference(collection: Any, index: Any) -> Any:
    """The items at these places among all of the partition's, as for `matched_gen` or `children`."""
    return collection._apply_global_index(index)


def list_starts(column: Any, rows: Any) -> Any:
    """Where the column's lists in these rows start among all of the partition's items, as PHYSLITE's links need."""
    return inspect.unwrap(sys.modules[PHYSLITE]._get_target_offsets)(column, rows)


def _as_read(op: Operation, collection: Any) -> tuple[Lst, Lst]:
    """The rows, and the list of one."""
    rows = op.scope.open(op.array(collection))
    items = op.scope.inside(rows.steps).open(rows.item) if isinstance(rows.item, Lst) else None
    if items is None or not lists.is_dense(rows.steps) or lists.length(items).op != "span":
        raise Unsupported("a cross-reference into a collection that is not as it was read")
    return rows, items


@lowers_helper(list_starts)
def _lower_list_starts(op: Operation, column: Any, rows: Any) -> Value:
    all_rows, items = _as_read(op, column)
    starts = replace(all_rows, item=Num(lists.length(items).args[0]))
    return at_leaves(op.scope, op.value(rows), lambda scope, row: lists.indexed(scope, starts, number(row)))


@lowers_helper(cross_reference)
def _lower_cross_reference(op: Operation, collection: Any, index: Any) -> Value:
    rows, items = _as_read(op, collection)
    (row,), (slot,) = ([v.attr for v in loops.variables(lst.steps)] for lst in (rows, items))
    start, _, total = lists.length(items).args
    first = loops.substitute(start, {row: s.ZERO})

    def take(scope: Scope, leaf: Value) -> Value:
        place = s.cast(number(leaf), s.INDEX)
        scope.require(s.lt(place, total), lists.OUT_OF_RANGE, place, total)
        # Any item of the partition is an item of the first row's list, counted on past that list's end.
        return optional(s.le(0, place), substitute(items.item, {row: s.ZERO, slot: s.sub(place, first)}, scope.level))

    return at_leaves(op.scope, op.value(index), take)


def _traced(operation: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """`original` is coffea's own function for the operation, which takes a collection and an index."""

    @wraps(original)
    def apply(collection: Any, index: Any) -> Any:
        trace = trace_among((collection, index))
        if trace is None:
            return original(collection, index)
        # With virtual arrays, the collection comes from the factory and not from the function's arguments.
        return trace.call(
            operation, tuple(x if isinstance(x, Tracer) else trace.constant(x) for x in (collection, index)), {}
        )

    return apply


def with_implementation(descriptor: Any, implementation: Callable[..., Any]) -> Any:
    """A method of coffea's that does something else on all but lazy arrays."""
    replacement = copy.copy(descriptor)
    replacement._impl = implementation
    return replacement


def _traced_reference(descriptor: Any) -> Any:
    return with_implementation(descriptor, _traced(cross_reference, descriptor._impl))


def traced_list_starts(original: Callable[..., Any]) -> Callable[..., Any]:
    return _traced(list_starts, original)


class _AsDaskAwkward:
    """What PackedSelection and Weights call for lazy arrays. Tracers take that path: the other needs NumPy arrays."""

    lib = SimpleNamespace(core=SimpleNamespace(compatible_partitions=lambda *_: True))

    def type(self, array: Any) -> Any:
        return ak.type(array).content

    def __getattr__(self, name: str) -> Any:
        return getattr(ak, name)


def _taking_tracers_for_lazy(is_instance: Callable[..., bool]) -> Callable[..., bool]:
    return lambda x, *names: is_instance(x, *names) or (isinstance(x, Tracer) and _DASK_ARRAY in names)


def _loading_our_dask_awkward(load: Callable[[], Any]) -> Callable[[], Any]:
    return lambda: _AsDaskAwkward() if in_workspace() else load()


def _flat(ensure: Callable[..., Any]) -> Callable[..., Any]:
    def ensure_flat(array: Any, allow_missing: bool = False) -> Any:
        if not isinstance(array, Tracer):
            return ensure(array, allow_missing)
        ensure(ak.typetracer.length_zero_if_typetracer(symbol_of(array).meta.example), allow_missing)
        return array

    return ensure_flat


def _mixing_weights(add: Callable[..., Any]) -> Callable[..., Any]:
    """`Weights(len(events))` starts from a NumPy array, and constant weights may be NumPy arrays too."""

    @wraps(add)
    def add_weight(self: Any, name: str, weight: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(weight, Tracer) and isinstance(self._weight, np.ndarray):
            ones = ak.ones_like(ak.fill_none(weight, 1.0), dtype=np.float64)
            self._weight = ones * self._weight if self._names else ones
        elif isinstance(self._weight, Tracer) and not isinstance(weight, Tracer):
            weight = symbol_of(self._weight).trace.constant(weight)
        return add(self, name, weight, *args, **kwargs)

    return add_weight


@TRACING.wraps("coffea's cross-references, selections and weights take traced values.")
def _patches() -> Iterator[Patch]:
    if methods := sys.modules.get("coffea.nanoevents.methods.base"):
        yield methods.NanoCollection, "_apply_global_index", _traced_reference
    if physlite := sys.modules.get(PHYSLITE):
        yield physlite, "_get_target_offsets", traced_list_starts
    if tools := sys.modules.get("coffea.analysis_tools"):
        yield sys.modules["coffea.util"], "_ensure_flat", _flat
        yield tools, "_isinstance", _taking_tracers_for_lazy
        yield tools, "_import_dask_awkward", _loading_our_dask_awkward
        yield tools.Weights, "add", _mixing_weights
        yield tools.Weights, "add_multivariation", _mixing_weights
