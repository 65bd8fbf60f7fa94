"""Counting, flattening, joining and regrouping lists."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import awkward as ak
import numpy as np

from distrag.compiler.ir import lists, loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, Unsupported
from distrag.compiler.ir.lining import regrouped, shared_rows, unassuming
from distrag.compiler.ir.loops import Loop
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
    is_list,
    optional,
    unwrap,
)
from distrag.trace.table import Operation, is_number, lowers
from distrag.trace.traversal import Broadcast, at_axis, each_field, number, through

GROUP = "Structure"
_NOT_REGULAR = Failure(
    ValueError, "cannot convert to RegularArray because subarray lengths are not regular: {0} and {1}"
)
_COUNTS_MISFIT = Failure(ValueError, "structure imposed by 'counts' does not fit in the array: {0} items against {1}")
_NEGATIVE_COUNT = Failure(ValueError, "'counts' holds the negative count {0}")
_UNEQUAL_REPEATS = Failure(ValueError, "operands could not be broadcast together with shape ({0},) ({1},)")
_NEGATIVE_REPEATS = Failure(ValueError, "repeats may not contain negative values")


@lowers(
    ak.num,
    GROUP,
    "ak.num(e.x[e.x > 0])",
    "ak.num(e.deep, axis=-1)",
    "ak.num(e.x[e.n > 1], axis=0)",
    "ak.num(e.words, axis=2)",
)
def _num(op: Operation, array: Any, axis: Any = 1, **_: Any) -> Value:
    return at_axis(op.scope, op.value(array), op.any_axis(array, axis), lambda scope, lst: Num(lists.length(lst)))


@lowers(
    ak.local_index,
    GROUP,
    "ak.local_index(e.x[e.x > 0])",
    "ak.local_index(e.deep, axis=1)",
    "ak.local_index(e.x, axis=0)",
)
def _local_index(op: Operation, array: Any, axis: Any = -1, **_: Any) -> Value:
    def positions(scope: Scope, lst: Lst) -> Value:
        return lists.tabulated(scope, lists.length(lst), lambda _, k: Num(k))

    return at_axis(op.scope, op.value(array), op.any_axis(array, axis), positions)


def present(scope: Scope, lst: Lst) -> Lst:
    """The list without its missing items."""
    lst = scope.open(lst)
    if isinstance(lst.item, Union):
        pairs = [unwrap(variant) for variant in lst.item.variants]
        valid = s.either(*[s.both(lists.has_tag(lst.item, k), flag) for k, (flag, _) in enumerate(pairs)])
        return lists.filtered(lst, valid, Union(lst.item.tag, tuple(value for _, value in pairs)))
    return lists.filtered(lst, *unwrap(lst.item))


def leaves_of(scope: Scope, lst: Lst, keep_missing: bool) -> list[Lst]:
    """All numbers and strings, as one flat list for each field."""
    lst = scope.open(lst)
    valid, item = unwrap(lst.item)
    if is_list(item):
        return leaves_of(scope, lists.joined(scope, lst), keep_missing)
    if isinstance(item, Rec):
        return [
            part
            for key in item.fields
            for part in leaves_of(scope, lists.filtered(lst, valid, item[key]), keep_missing)
        ]
    if isinstance(item, Union):
        inside = scope.inside(lst.steps)
        if not any(isinstance(unwrap(v)[1], Rec) or is_list(unwrap(v)[1]) for v in item.variants):
            return [lst if keep_missing else present(scope, lst)]
        # Awkward goes through a union item by item.
        flat = tuple(_raveled(inside, lists.single(inside, v), keep_missing) for v in item.variants)
        return [lists.joined(scope, lists.filtered(lst, valid, Union(item.tag, flat)))]
    return [lst if keep_missing else present(scope, lst)]


def _raveled(scope: Scope, lst: Lst, keep_missing: bool) -> Lst:
    parts = leaves_of(scope, lst, keep_missing)
    if not parts:
        raise Unsupported("records without fields")
    return lists.all_concatenated(scope, parts)


@lowers(
    ak.flatten,
    GROUP,
    "ak.flatten(e.jets)",
    "ak.flatten(e.deep, axis=2)",
    "ak.flatten(e.some, axis=0)",
    "ak.flatten(e.some, axis=None)",
)
def _flatten(op: Operation, array: Any, axis: Any = 1, **_: Any) -> Value:
    if axis is None:
        return _raveled(op.scope, op.array(array), keep_missing=False)
    axis = op.any_axis(array, axis)
    return at_axis(op.scope, op.value(array), axis - 1 if axis else 0, lists.joined if axis else present)


@lowers(
    np.repeat,
    GROUP,
    "np.repeat(e.n > 1, e.n)",
    "np.repeat(e.n, e.n[:1])",
    limit="anything but two arrays of numbers with one dimension",
)
def _repeat(op: Operation, array: Any, repeats: Any, axis: Any = None) -> Value:
    if is_number(repeats) or is_number(array) or not (op.meta(array).is_flat and op.meta(repeats).is_flat):
        raise Unsupported("anything but two arrays of numbers with one dimension")
    items, counts = lists.dense(op.scope, op.scope.open(op.array(array))), op.array(repeats)
    given, wanted = lists.length(counts), lists.length(items)
    op.scope.require(s.either(s.eq(given, wanted), s.eq(given, 1)), _UNEQUAL_REPEATS, wanted, given)
    inner, place = op.scope.inside(items.steps), s.select(s.eq(given, 1), 0, op.scope.next)
    count = s.cast(number(lists.at(inner, counts, place)), s.INDEX)
    inner.require(s.le(0, count), _NEGATIVE_REPEATS)
    return Lst((*items.steps, loops.upto(inner.level, s.greatest(count, 0))), items.item)


@lowers(ak.ravel, GROUP, "ak.ravel(e.some)", "ak.ravel(e.jets)")
def _ravel(op: Operation, array: Any, **_: Any) -> Value:
    return _raveled(op.scope, op.array(array), keep_missing=True)


@lowers(
    ak.concatenate,
    GROUP,
    "ak.concatenate([e.x, e.y, 7], axis=1)",
    "ak.concatenate([e.some, e.jets], axis=1)",
    "ak.concatenate([e.x, e.y[e.n > 1]])",
    "ak.concatenate([e.deep, e.deep * 2], axis=-1)",
    limit="one array as its argument, along an inner axis",
)
def _concatenate(op: Operation, arrays: Any, axis: Any = 0, **_: Any) -> Value:
    if not isinstance(arrays, (list, tuple)):
        if op.axis(arrays, axis):
            raise Unsupported("one array as its argument, along an inner axis")
        return lists.joined(op.scope, op.array(arrays))
    axis = op.axis(next(x for x in arrays if not is_number(x)), axis)

    def as_list(scope: Scope, value: Value) -> Lst:
        valid, inner = unwrap(value)
        if isinstance(inner, Lst):
            return lists.filtered(scope.open(inner), valid, scope.open(inner).item) if valid is not s.TRUE else inner
        if not isinstance(inner, Num):
            raise Unsupported("joining items that are not all lists")
        return lists.single(scope, inner)

    def action(scope: Scope, items: list[Any], level: int) -> Value | None:
        if level < axis or any(isinstance(item, (Rec, Union)) for item in items):
            return None
        return lists.all_concatenated(scope, [as_list(scope, item) for item in items])

    return Broadcast(action, right=False)(op.scope, [op.value(array) for array in arrays])


@lowers(ak.to_regular, GROUP, "ak.to_regular(ak.from_regular(e.grid))", "ak.to_regular(e.x[e.n == 2], axis=None)")
def _to_regular(op: Operation, array: Any, axis: Any = 1, **_: Any) -> Value:
    def regular(scope: Scope, lst: Lst) -> Value:
        if lst.size is not None:
            return lst
        size = s.greatest(loops.fold("maximum", scope.steps, lists.length(lst)), 0)
        scope.require(s.eq(lists.length(lst), size), _NOT_REGULAR, lists.length(lst), size)
        return lists.tabulated(scope, size, lambda inner, k: lists.at(inner, lst, k), RUNTIME_SIZE)

    def everywhere(scope: Scope, value: Value) -> Value:
        if isinstance(value, Lst):
            return regular(scope, lists.mapped(scope, value, everywhere))
        return (
            each_field(scope, value, everywhere)
            if isinstance(value, Rec)
            else through(scope, value, everywhere) or value
        )

    value = op.value(array)
    return everywhere(op.scope, value) if axis is None else at_axis(op.scope, value, op.any_axis(array, axis), regular)


def with_places(scope: Scope, lst: Lst, levels: int, function: Callable[[Scope, Expr, Any], Value]) -> Value:
    """Map the items `levels` lists further down, each with its place in the list flattened that often."""

    def visit(inside: Scope, place: Expr, item: Value, flat: Lst, remaining: int) -> Value:
        if not remaining:
            return function(inside, place, item)
        flat = lists.dense(scope, flat)
        if not isinstance(item, Lst) or not isinstance(flat.item, Lst):
            raise Unsupported("records, unions or missing lists above the axis")
        start = (
            s.lookup(loops.origins(flat.steps, lists.length(flat.item))[0], place)
            if scope.is_top
            else _before(inside, flat, place)
        )
        item = lists.dense(inside, item)
        below = visit(
            inside.inside(item.steps), s.add(start, inside.next), item.item, lists.joined(scope, flat), remaining - 1
        )
        return replace(item, item=below)

    lst = lists.dense(scope, lst)
    return replace(lst, item=visit(scope.inside(lst.steps), scope.next, lst.item, lst, levels))


def _before(scope: Scope, lst: Lst, place: Expr) -> Expr:
    """How many items the first `place` lists of a dense list hold."""
    lst = scope.open(lst)
    assert isinstance(lst.item, Lst)
    return loops.fold(
        "add",
        (Loop(scope.level, s.ZERO, s.least(place, lists.length(lst)), lists.length(lst)),),
        lists.length(lst.item),
    )


def _written_once(scope: Scope, counts: Lst) -> Lst:
    """The counts as a dense list. Found one by one, each would repeat its row's work, such as a sort."""
    if lists.is_dense(counts.steps) or not isinstance(counts.item, Num):
        return lists.dense(scope, counts)
    total = lists.length(counts)
    table = loops.table(counts.steps, counts.item.expr, total)
    return lists.tabulated(scope, total, lambda _, k: Num(s.load(table, k, total)))


def _has_one_loop(lst: Lst) -> bool:
    return lists.is_dense(lst.steps[:1]) and len(loops.variables(lst.steps)) == 1


def _part(scope: Scope, lst: Lst, start: Expr, length: Expr) -> Lst:
    return lists.tabulated(scope, length, lambda inner, k: lists.at(inner, lst, s.add(start, k)))


@lowers(
    ak.unflatten,
    GROUP,
    "ak.unflatten(ak.flatten(e.x) * 2, ak.num(e.x))",
    "ak.unflatten(ak.flatten(e.x), e.n[::-1])",
    "ak.unflatten(e.n, 3)",
    "ak.unflatten(e.x, ak.flatten(ak.run_lengths(e.x > 0)), axis=1)",
    "ak.unflatten(e.deep, ak.ravel(ak.run_lengths(e.deep > 0)), axis=2)",
    limit="at an inner axis: one number as the counts; records, unions or missing lists above it",
)
def _unflatten(op: Operation, array: Any, counts: Any, axis: Any = 0, **_: Any) -> Value:
    scope, axis, flat = op.scope, op.axis(array, axis), op.array(array)
    if isinstance(counts, int) and counts > 0 and axis == 0:
        scope.require(s.le(counts, lists.length(flat)), _COUNTS_MISFIT, s.const(counts), lists.length(flat))
        return lists.tabulated(
            scope,
            s.floor_div(lists.length(flat), counts),
            lambda inner, k: _part(inner, flat, s.mul(k, counts), s.const(counts)),
        )
    groups = op.array(counts)
    size = unwrap(groups.item)[1]
    head, tail = flat.steps[: len(groups.steps)], flat.steps[len(groups.steps) :]
    if (
        axis == 0
        and head == groups.steps
        and loops.variables(tail)
        and groups.item is size
        and loops.count(tail) is number(size)
    ):
        return Lst(head, Lst(tail, flat.item))  # it undoes a flatten
    if axis == 0 and groups.item is size and _has_one_loop(groups) and shared_rows(scope, [flat, groups]):
        count, general = s.cast(number(size), s.INDEX), unassuming(scope)
        starts, total = loops.origins(groups.steps, s.greatest(count, 0))
        general.inside(groups.steps).require(s.le(0, count), _NEGATIVE_COUNT, count)
        general.require(s.eq(total, lists.length(flat)), _COUNTS_MISFIT, total, lists.length(flat))
        return regrouped(scope, flat, groups.steps, count, s.lookup(starts, scope.next))

    groups = _written_once(scope, groups)
    valid, size = unwrap(groups.item)
    count = s.select(valid, s.cast(number(size), s.INDEX), 0)
    scope.inside(groups.steps).require(s.le(0, count), _NEGATIVE_COUNT, count)
    starts, total = loops.origins(groups.steps, s.greatest(count, 0))

    def group(inner: Scope, k: Expr, lst: Lst, shift: Expr) -> Value:
        start = s.lookup(starts, k)
        part = _part(
            inner, lst, s.sub(start, shift), s.least(s.sub(s.lookup(starts, s.add(k, 1)), start), lists.length(lst))
        )
        return optional(unwrap(lists.at(inner, groups, k))[0], part) if isinstance(groups.item, Opt) else part

    if axis == 0:
        scope.require(s.eq(total, lists.length(flat)), _COUNTS_MISFIT, total, lists.length(flat))
        return lists.tabulated(scope, lists.length(groups), lambda inner, k: group(inner, k, flat, s.ZERO))

    # The lists at the axis, numbered through the whole array, take their groups in turn.
    rows = flat
    for _level in range(axis - 1):
        rows = lists.joined(scope, rows)
    rows = lists.dense(scope, rows)
    row = rows.item
    if not isinstance(row, Lst):
        raise Unsupported("lists that may be missing")
    borders, items = loops.origins(rows.steps, lists.length(row))
    scope.require(s.eq(total, items), _COUNTS_MISFIT, total, items)

    def split(inside: Scope, place: Expr, lst: Lst) -> Value:
        begin, end = s.lookup(borders, place), s.lookup(borders, s.add(place, 1))
        # An empty group on a border belongs to the row before it.
        first, last = (s.sub(s.search(starts, s.ZERO, s.size(starts), border), 1) for border in (begin, end))
        first = s.select(s.eq(place, 0), 0, first)
        inside.require(s.eq(s.lookup(starts, last), end), _COUNTS_MISFIT, s.lookup(starts, last), end)
        return lists.tabulated(inside, s.sub(last, first), lambda inner, k: group(inner, s.add(first, k), lst, begin))

    return with_places(scope, flat, axis - 1, split)
