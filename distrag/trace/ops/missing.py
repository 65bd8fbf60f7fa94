"""Making, finding, filling and dropping missing values."""

from __future__ import annotations

from typing import Any

import awkward as ak

from distrag.compiler import lists
from distrag.compiler import scalar as s
from distrag.compiler.expr import Expr, Unsupported
from distrag.compiler.values import RUNTIME_SIZE, Lst, Num, Opt, Rec, Scope, Union, Value, is_list, optional, unwrap
from distrag.trace.ops.structure import present
from distrag.trace.table import Operation, lowers
from distrag.trace.traversal import Broadcast, Step, at_axis, at_leaves, through

GROUP = "Missing values"


def _at_items(op: Operation, array: Any, axis: Any, step: Step) -> Value:
    return at_axis(op.scope, op.value(array), op.axis(array, axis), lambda scope, lst: lists.mapped(scope, lst, step))


def _is_missing(value: Value) -> Expr:
    if isinstance(value, Union):
        return s.either(*[s.both(lists.has_tag(value, k), _is_missing(v)) for k, v in enumerate(value.variants)])
    return s.negate(unwrap(value)[0])


@lowers(ak.is_none, GROUP, "ak.is_none(e.some)", "ak.is_none(e.some, axis=-1)", "ak.is_none(e.x, axis=1)")
def _is_none(op: Operation, array: Any, axis: Any = 0, **_: Any) -> Value:
    return _at_items(op, array, axis, lambda scope, item: Num(_is_missing(item)))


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

    def filled(scope: Scope, item: Value) -> Value:
        if isinstance(item, Opt):
            return lists.choose(item.valid, item.value, fill)
        return item.map(lambda x: filled(scope, x)) if isinstance(item, Rec) else through(scope, item, filled) or item

    def everywhere(scope: Scope, item: Value) -> Value:
        if isinstance(item, Rec):
            return item.map(lambda x: everywhere(scope, x))
        inner = (
            lists.mapped(scope, item, everywhere) if isinstance(item, Lst) else through(scope, item, everywhere) or item
        )
        return lists.choose(item.valid, unwrap(inner)[1], fill) if isinstance(item, Opt) else inner

    def innermost(scope: Scope, item: Value) -> Value:
        if not _has_lists(item):
            return filled(scope, item)
        if isinstance(item, Rec):
            return item.map(lambda x: innermost(scope, x))
        return (
            lists.mapped(scope, item, innermost) if isinstance(item, Lst) else through(scope, item, innermost) or item
        )

    if axis is None or axis == -1:
        return (everywhere if axis is None else innermost)(op.scope, op.value(array))
    return _at_items(op, array, axis, filled)


def _has_lists(value: Value) -> bool:
    value = unwrap(value)[1]
    if isinstance(value, Rec):
        return any(_has_lists(value[key]) for key in value.fields)
    return any(map(_has_lists, value.variants)) if isinstance(value, Union) else is_list(value)


@lowers(ak.drop_none, GROUP, "ak.drop_none(e.some)", "ak.drop_none(e.some, axis=0)", "ak.drop_none(e.some, axis=1)")
def _drop_none(op: Operation, array: Any, axis: Any = None, **_: Any) -> Value:
    def everywhere(scope: Scope, item: Value) -> Value:
        if isinstance(item, Lst) and not item.text:
            return lists.mapped(scope, present(scope, item), everywhere)
        return (
            item.map(lambda x: everywhere(scope, x))
            if isinstance(item, Rec)
            else through(scope, item, everywhere) or item
        )

    value = op.value(array)
    return everywhere(op.scope, value) if axis is None else at_axis(op.scope, value, op.axis(array, axis), present)


@lowers(ak.firsts, GROUP, "ak.firsts(e.jets[e.jets.pt > 20])", "ak.firsts(e.deep, axis=2)", "ak.firsts(e.n, axis=0)")
def _firsts(op: Operation, array: Any, axis: Any = 1, **_: Any) -> Value:
    return at_axis(op.scope, op.value(array), op.axis(array, axis), lists.first)


@lowers(ak.singletons, GROUP, "ak.singletons(e.some)", "ak.singletons(e.some, axis=1)", limit="unions")
def _singletons(op: Operation, array: Any, axis: Any = 0, **_: Any) -> Value:
    def boxed(scope: Scope, item: Value) -> Value:
        valid, inner = unwrap(item)
        if isinstance(inner, Union):
            raise Unsupported("unions")
        return lists.tabulated(scope, s.cast(valid, s.INDEX), lambda *_: inner)

    return _at_items(op, array, axis, boxed)


@lowers(
    ak.pad_none,
    GROUP,
    "ak.pad_none(e.jets, 2)",
    "ak.pad_none(e.x[e.x > 0], 2, clip=True)",
    "ak.pad_none(e.n, 20, axis=0, clip=True)",
    "ak.pad_none(e.grid, 2)",
    limit="axis=0 without clip",
)
def _pad_none(op: Operation, array: Any, target: int, axis: Any = 1, *, clip: bool = False, **_: Any) -> Value:
    def padded(scope: Scope, lst: Lst) -> Value:
        if not clip and lst.size is not None and target < lst.size:
            return lst
        if not clip and lst.size == RUNTIME_SIZE:
            raise Unsupported("without clip=True, its type along a regular axis depends on the length")
        have = lists.length(lst)
        total = s.const(target) if clip else s.greatest(have, s.param(target, role="pad"))
        return lists.tabulated(scope, total, lambda inner, k: optional(s.lt(k, have), lists.at(inner, lst, k)))

    return at_axis(op.scope, op.value(array), op.axis(array, axis), padded)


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
