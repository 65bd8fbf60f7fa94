"""Everything that goes in square brackets."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from distrag.columns.field_names import is_fields
from distrag.compiler.ir import lists, loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, Unsupported
from distrag.compiler.ir.lining import lined_up, shared_rows, unassuming
from distrag.compiler.ir.values import (
    RUNTIME_SIZE,
    Failure,
    Lst,
    Num,
    Opt,
    Rec,
    Scope,
    Union,
    Value,
    Void,
    is_list,
    optional,
    unwrap,
)
from distrag.trace.ops.records import project
from distrag.trace.source import Source
from distrag.trace.table import Operation, lowers
from distrag.trace.tracer import ScalarTracer, Symbol, Symbolic, symbol_of
from distrag.trace.traversal import align, at_axis, depth, number, through, zipped
from distrag.trace.types import list_depths

_MISFIT = Failure(IndexError, "cannot fit jagged slice with length {1} into a list of length {0}")
_EXAMPLES = """
e['jets', 'pt']; e.jets[['q', 'pt']]; e[['x', 'n']]; e.n[2]; e.x[-3]; e.x[3:-2]; e.jets[::-3]; e.x[:, 1:]
e.x[:, -2::-1]; e.x[:, :4:2]; e.x[e.n > 0][:, -1]; e.deep[..., :1]; e.x[:, np.newaxis]; e.x[e.x > 0]; e.jets[e.n > 2]
e.some[e.some > 0]; e.x[e.pick]; e.deep[e.deep > 0]; e.deep[ak.num(e.deep, axis=2) > 0]; e.x[[2, 0, 0, -4]]
e.x[e.n > 1][:, [1, 0]]; e.grid[[0, 3], [2, 1]]; e.grid[np.array([[1], [4]]), np.array([0, 2])]; e.grid[e.grid > 0]
e.x[e.n]; ak.Array([0.5, 2, 4, 8, 1, 3, 9])[e.n]; e[2]; e[2].jets[-1].pt; e.n[[1, None, 3]]; e.x[e.n > 0, 0]
e.x[:, 9]; e.x[e.pick + 3]
"""


@dataclass(frozen=True)
class Ragged:
    """An index with lists or missing values. It follows the array's own lists down to its last level."""

    index: Lst


@dataclass(frozen=True)
class Advanced:
    """NumPy's advanced indices, broadcast together: each item is a record with one position for each axis."""

    index: Lst


@lowers(
    operator.getitem,
    "Slicing",
    *_EXAMPLES.strip().replace("\n", "; ").split("; "),
    limit="a string, or a list or record that may be missing, as the result; slice bounds that are computed; "
    "several indices into the lists of a record",
)
def _getitem(op: Operation, array: Any, where: Any) -> Value | Symbol:
    items = list(where) if isinstance(where, tuple) else [where]
    fields = [item for item in items if is_fields(item)]
    rest = [item for item in items if not is_fields(item)]
    if not rest and isinstance(array, Symbolic):
        symbol = symbol_of(array)
        if symbol.origin is not None:
            return replace(symbol, value=_projected_source(op, symbol, fields), origin=_field_of(symbol.origin, fields))
    value = project(op.scope, op.value(array, may_be_record=True), fields)
    if any(item is Ellipsis for item in rest):
        example = op.meta(array).example
        if isinstance(value, Rec):
            raise Unsupported("an ellipsis in a single record")
        depths = list_depths((example[tuple(fields)] if fields else example).layout.form.type)
        if len(depths) > 1:
            raise Unsupported("an ellipsis in an array whose fields differ in depth")
        used = [item for item in rest if item is not None and item is not Ellipsis]
        if any(not isinstance(item, (int, np.integer, slice)) and op.meta(item).example.ndim > 1 for item in used):
            raise Unsupported("an ellipsis beside an index of several dimensions")
        k = next(k for k, item in enumerate(rest) if item is Ellipsis)
        rest[k : k + 1] = [slice(None)] * (depths.pop() + 1 - len(used))
    return _slice(op.scope, value, _classify(op, rest))


def _field_of(origin: tuple[Source, tuple[Any, ...]], fields: list[Any]) -> tuple[Source, tuple[Any, ...]]:
    return origin[0], (*origin[1], *([tuple(fields)] if len(fields) > 1 else fields))


def _projected_source(op: Operation, symbol: Symbol, fields: list[Any]) -> Value:
    """A field that no kernel can hold may still be selected; it stays in the source."""
    try:
        return project(op.scope, symbol.value, fields)
    except Unsupported:
        if symbol.meta.obstacle is None:
            raise
        assert isinstance(symbol.value, Lst)
        return replace(symbol.value, item=Void())


def _classify(op: Operation, items: list[Any]) -> list[Any]:
    """Integers become expressions. All advanced indices, and the integers between them, become one item."""
    result: list[Any] = []
    arrays: dict[int, Lst] = {}
    for item in items:
        if item is None or isinstance(item, slice):
            result.append(item)
        elif isinstance(item, ScalarTracer):
            result.append(s.cast(number(op.value(item)), s.INDEX))
        elif isinstance(item, (int, np.integer)) or getattr(item, "shape", None) == ():
            result.append(s.param(int(item)) if item else s.ZERO)
        else:
            item = np.zeros(0, np.int64) if isinstance(item, (list, tuple)) and not item else item
            index, form = op.array(item), op.meta(item).example.layout.form
            while form.is_regular:
                form = form.content
            if form.is_numpy or form.is_unknown or (form.is_indexed and not form.is_option and not depth(index.item)):
                arrays[len(result)] = index
            result.append(Ragged(index))
    if not arrays:
        return result
    if len(arrays) == 1 and not depth(arrays[min(arrays)].item):
        return result
    first, last = min(arrays), max(arrays)
    axes: list[Value] = []
    for k in range(first, last + 1):
        axes += _positions(op.scope, arrays[k]) if k in arrays else [Num(result[k])]
    together = zipped(op.scope, {str(k): axis for k, axis in enumerate(axes)}, right=True, empty_wins=False)
    assert isinstance(together, Lst)
    return [*result[:first], Advanced(together), *result[last + 1 :]]


def _positions(scope: Scope, index: Lst) -> list[Value]:
    """A Boolean array stands for the positions of its true items, one array for each axis."""
    leaf: Value = index
    while isinstance(leaf, Lst):
        leaf = leaf.item
    if number(leaf).dtype != "bool":
        return [index]
    steps: loops.Steps = ()
    leaf = index
    while isinstance(leaf, Lst):
        lst = lists.dense(scope.inside(steps), leaf)
        steps, leaf = steps + lst.steps, lst.item
    return [Lst(loops.guarded(steps, number(leaf)), Num(v), RUNTIME_SIZE) for v in loops.variables(steps)]


def _is_record(value: Value) -> bool:
    value = unwrap(value)[1]
    return any(map(_is_record, value.variants)) if isinstance(value, Union) else isinstance(value, Rec)


def _slice(scope: Scope, value: Value, items: Sequence[Any]) -> Value:
    if not items:
        return value
    head, rest = items[0], items[1:]
    if (isinstance(head, Advanced) or (rest and not isinstance(head, Expr))) and _is_record(value):
        # Awkward slices each field by the first index, and then applies the rest to that same axis again.
        raise Unsupported("several indices into the lists of a record")
    if head is None:
        return lists.single(scope, _slice(scope, value, rest))

    def along(inner: Scope, lst: Lst) -> Value:
        if isinstance(head, Expr):
            return _slice(inner, lists.indexed(inner, lst, head), rest)
        if isinstance(head, Advanced):
            return _advanced(inner, lst, head.index, rest)
        if isinstance(head, Ragged):
            return _ragged(inner, lst, head.index, rest)
        return lists.mapped(inner, _range(inner, lst, head), lambda inside, item: _slice(inside, item, rest))

    return at_axis(scope, value, 0, along)


def _range(scope: Scope, lst: Lst, bounds: slice) -> Lst:
    if any(isinstance(x, Symbolic) for x in (bounds.start, bounds.stop, bounds.step)):
        raise Unsupported("slice bounds that are computed")
    step = 1 if bounds.step is None else operator.index(bounds.step)
    if bounds.start in (None, 0) and bounds.stop is None and step == 1:
        return lst
    total = lists.length(lst)
    low, high = (s.ZERO, total) if step > 0 else (s.const(-1), s.sub(total, 1))

    def clipped(bound: Any, default: Expr) -> Expr:
        if bound is None:
            return default
        position = s.param(max(-(2**62), min(operator.index(bound), 2**62)), role="slice")
        return s.greatest(s.add(position, total), low) if bound < 0 else s.least(position, high)

    start, stop = clipped(bounds.start, low if step > 0 else high), clipped(bounds.stop, high if step > 0 else low)
    stride = s.ONE if abs(step) == 1 else s.param(min(abs(step), 2**62), role="stride")
    gap = s.greatest(s.sub(stop, start) if step > 0 else s.sub(start, stop), 0)
    move = s.add if step > 0 else s.sub
    count = s.floor_div(s.add(gap, s.sub(stride, 1)), stride)
    return replace(
        lists.tabulated(scope, count, lambda inner, k: lists.at(inner, lst, move(start, s.mul(k, stride)))),
        text=lst.text,
    )


def _advanced(scope: Scope, lst: Lst, index: Value, rest: Sequence[Any]) -> Value:
    if isinstance(index, Lst):
        return replace(lists.mapped(scope, index, lambda inner, item: _advanced(inner, lst, item, rest)), size=None)
    assert isinstance(index, Rec)
    return _slice(scope, lst, [*(s.cast(number(index[key]), s.INDEX) for key in index.fields), *rest])


def _ragged(scope: Scope, lst: Lst, index: Lst, rest: Sequence[Any]) -> Value:
    index = scope.open(index)
    valid, item = unwrap(index.item)
    if is_list(item):
        lst, index = align(scope, [lst, index], _MISFIT)
        valid, item = unwrap(index.item)
        inside = scope.inside(lst.steps).when(valid)
        assert isinstance(item, Lst)
        return replace(lst, item=_maybe(index.item, valid, _slice(inside, lst.item, [Ragged(item), *rest])))
    if isinstance(item, Void) or number(item).dtype != "bool":

        def take(inner: Scope, position: Value) -> Value:
            if isinstance(position, Void):
                return position
            return through(inner, position, take) or _slice(inner, lists.indexed(inner, lst, number(position)), rest)

        return replace(lists.mapped(scope, index, take), size=None)
    if lst.steps != index.steps:
        # A mask stands for the positions of its true items, so it may be shorter, or longer if the rest is false.
        mask, have, position = lists.dense(scope, index), lists.length(lst), scope.next
        valid, item = unwrap(mask.item)
        checker = unassuming(scope) if shared_rows(scope, [lst, index]) else scope
        beyond = checker.when(s.lt(have, lists.length(mask))).inside(mask.steps).when(s.both(valid, number(item)))
        beyond.require(s.lt(position, have), lists.OUT_OF_RANGE, position, have)
        index, lst = lined_up(scope, [index, lst], _under_mask)
        valid, item = unwrap(index.item)
    kept = lists.filtered(index, s.either(s.negate(valid), number(item)), Void())
    return replace(kept, item=_maybe(index.item, valid, _slice(scope.inside(kept.steps).when(valid), lst.item, rest)))


def _under_mask(scope: Scope, given: Sequence[Lst]) -> list[Lst]:
    mask = lists.dense(scope, given[0])
    return [mask, Lst(mask.steps, lists.at(scope.inside(mask.steps), given[1], scope.next))]


def _maybe(index: Value, valid: Expr, value: Value) -> Value:
    return optional(valid, value) if isinstance(index, Opt) else value
