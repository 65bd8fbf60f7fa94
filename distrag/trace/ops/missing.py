"""Making, finding, filling and dropping missing values."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import awkward as ak

from distrag.compiler.ir import lists
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Unsupported
from distrag.compiler.ir.values import RUNTIME_SIZE, Lst, Num, Opt, Rec, Scope, Union, Value, optional, unwrap
from distrag.trace.ops.structure import present
from distrag.trace.table import Operation, lowers
from distrag.trace.traversal import Broadcast, Step, at_axis, at_leaves, leaf_depths, through
from distrag.trace.types import LISTS

GROUP = "Missing values"


def _at_items(op: Operation, array: Any, axis: Any, step: Step, whole_records: bool = False) -> Value:
    """Apply `step` to the items along an axis. Records and unions are looked into, unless they may be missing."""
    axis = op.any_axis(array, axis)

    def visit(scope: Scope, item: Value) -> Value:
        if isinstance(item, Rec) and not whole_records:
            return item.map(lambda field: visit(scope, field))
        if not isinstance(item, Union) and (axis >= 0 or leaf_depths(item) == {-axis - 1}):
            return step(scope, item)
        deeper = lists.mapped(scope, item, visit) if isinstance(item, Lst) else through(scope, item, visit)
        if deeper is None:
            raise Unsupported("the axis is deeper than some of the array")
        return deeper

    return at_axis(op.scope, op.value(array), max(axis, 0), lambda scope, lst: lists.mapped(scope, lst, visit))


def _takes_records_whole(op: Operation, array: Any, axis: Any) -> bool:
    """Awkward looks into records unless they lie behind an index, which only the result's type shows."""
    axis, item = op.any_axis(array, axis), op.result.item
    for _ in range(axis):
        item = item.content if isinstance(item, ak.types.OptionType) else item
        item = item.content if isinstance(item, LISTS) else item
    return axis >= 0 and isinstance(item, (ak.types.NumpyType, ak.types.ListType))


@lowers(
    ak.is_none,
    GROUP,
    "ak.is_none(e.some)",
    "ak.is_none(e.some, axis=-1)",
    "ak.is_none(e.jets, axis=1)",
    "ak.is_none(e.jets[e.jets.pt > 20], axis=1)",
)
def _is_none(op: Operation, array: Any, axis: Any = 0, **_: Any) -> Value:
    return _at_items(
        op, array, axis, lambda scope, item: Num(s.negate(unwrap(item)[0])), _takes_records_whole(op, array, axis)
    )


@lowers(
    ak.fill_none,
    GROUP,
    "ak.fill_none(e.some, -1)",
    "ak.fill_none(e.some, [], axis=0)",
    "ak.fill_none(e.some, 0.5, axis=None)",
    "ak.fill_none(e[['some', 'n']], 0)",
)
def _fill_none(op: Operation, array: Any, value: Any, axis: Any = -1, **_: Any) -> Value:
    if isinstance(value, (dict, tuple, ak.Record)):
        fill = lists.at(op.scope, op.array([value]), s.ZERO)
    else:
        fill = op.value(value)
        fill = replace(fill, size=None) if isinstance(fill, Lst) else fill

    def filled(scope: Scope, item: Value) -> Value:
        return lists.choose(item.valid, item.value, fill) if isinstance(item, Opt) else item

    def everywhere(scope: Scope, item: Value) -> Value:
        if isinstance(item, Rec):
            return item.map(lambda x: everywhere(scope, x))
        inner = (
            lists.mapped(scope, item, everywhere) if isinstance(item, Lst) else through(scope, item, everywhere) or item
        )
        return lists.choose(item.valid, unwrap(inner)[1], fill) if isinstance(item, Opt) else inner

    return everywhere(op.scope, op.value(array)) if axis is None else _at_items(op, array, axis, filled)


@lowers(ak.drop_none, GROUP, "ak.drop_none(e.some)", "ak.drop_none(e.some, axis=0)", "ak.drop_none(e.some, axis=1)")
def _drop_none(op: Operation, array: Any, axis: Any = None, **_: Any) -> Value:
    def everywhere(scope: Scope, item: Value) -> Value:
        if isinstance(item, Lst) and not item.text:
            # Awkward leaves the missing items of a union.
            return lists.mapped(scope, item if isinstance(item.item, Union) else present(scope, item), everywhere)
        return (
            item.map(lambda x: everywhere(scope, x))
            if isinstance(item, Rec)
            else through(scope, item, everywhere) or item
        )

    value = op.value(array)
    return everywhere(op.scope, value) if axis is None else at_axis(op.scope, value, op.any_axis(array, axis), present)


@lowers(ak.firsts, GROUP, "ak.firsts(e.jets[e.jets.pt > 20])", "ak.firsts(e.deep, axis=2)", "ak.firsts(e.n, axis=0)")
def _firsts(op: Operation, array: Any, axis: Any = 1, **_: Any) -> Value:
    return at_axis(op.scope, op.value(array), op.any_axis(array, axis), lists.first)


@lowers(ak.singletons, GROUP, "ak.singletons(e.some)", "ak.singletons(e.some, axis=1)")
def _singletons(op: Operation, array: Any, axis: Any = 0, **_: Any) -> Value:
    def boxed(scope: Scope, item: Value) -> Value:
        valid, inner = unwrap(item)
        return lists.tabulated(scope, s.cast(valid, s.INDEX), lambda *_: inner)

    return _at_items(op, array, axis, boxed, _takes_records_whole(op, array, axis))


@lowers(
    ak.pad_none,
    GROUP,
    "ak.pad_none(e.jets, 2)",
    "ak.pad_none(e.x[e.x > 0], 2, clip=True)",
    "ak.pad_none(e.n, 20, axis=0, clip=True)",
    "ak.pad_none(e.grid, 2)",
    "ak.pad_none(e.x[e.n > 1], 7, axis=0)",
    limit="a flat array of numbers without clip, whose type depends on its length",
)
def _pad_none(op: Operation, array: Any, target: int, axis: Any = 1, *, clip: bool = False, **_: Any) -> Value:
    def padded(scope: Scope, lst: Lst) -> Value:
        if not clip and lst.size is not None and target < lst.size:
            return lst
        if not clip and lst.size == RUNTIME_SIZE and not scope.is_top:
            raise Unsupported("without clip=True, its type along a regular axis depends on the length")
        have = lists.length(lst)
        total = s.const(target) if clip else s.greatest(have, s.param(target, role="pad"))
        return lists.tabulated(scope, total, lambda inner, k: optional(s.lt(k, have), lists.at(inner, lst, k)))

    return at_axis(op.scope, op.value(array), op.any_axis(array, axis), padded)


@lowers(ak.mask, GROUP, "ak.mask(e.x, e.n > 1)", "e.mask[e.n > 0].jets", "ak.mask(e.n, e.some > 0, valid_when=False)")
def _mask(op: Operation, array: Any, mask: Any, *, valid_when: bool = True, **_: Any) -> Value:
    def action(scope: Scope, items: list[Any], level: int) -> Value | None:
        item, keep = items
        return optional(keep.expr if valid_when else s.negate(keep.expr), item) if isinstance(keep, Num) else None

    return Broadcast(action, right=False)(op.scope, [op.value(array), op.value(mask)])


def without_nan(scope: Scope, value: Value) -> Value:
    def masked(_: Scope, item: Value) -> Value:
        return (
            Opt(s.negate(s.is_nan(item.expr)), item) if isinstance(item, Num) and s.is_float(item.expr.dtype) else item
        )

    return at_leaves(scope, value, masked)


@lowers(ak.nan_to_none, GROUP, "ak.nan_to_none(e.odd)")
def _nan_to_none(op: Operation, array: Any, **_: Any) -> Value:
    return without_nan(op.scope, op.value(array))
