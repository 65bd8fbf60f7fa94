"""Sorting, and runs of equal items."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import awkward as ak

from distrag.compiler.ir import lists, loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, Unsupported
from distrag.compiler.ir.values import Lst, Num, Rec, Scope, Value, record, unwrap
from distrag.trace.ops.structure import present, with_places
from distrag.trace.table import Operation, lowers
from distrag.trace.traversal import at_axis, depth, number
from distrag.trace.types import conform

GROUP = "Sorting"
_POSITION = ak.types.NumpyType("int64")


def _key(scope: Scope, lst: Lst, ascending: bool) -> Expr:
    """The sort key of the list's item. NaN comes first in either direction."""
    item, inside = unwrap(lst.item)[1], scope.inside(lst.steps)
    if isinstance(item, Lst):
        if scope.is_top:
            raise Unsupported("sorting the strings of a whole array")
        others = inside.open(lst)
        other = unwrap(others.item)[1]
        assert isinstance(other, Lst)
        value = loops.count(loops.guarded(others.steps, lists.text_precedes(inside.inside(others.steps), other, item)))
    else:
        value = number(item)
    key = s.order_key(value)
    return s.select(s.is_nan(value), 0, key if ascending else s.apply("invert", key))


def _order(scope: Scope, lst: Lst, ascending: bool) -> Lst:
    """The positions of a dense list in sorted order, with those of missing items last."""
    valid, positions = unwrap(lst.item)[0], Lst(lst.steps, Num(scope.next))
    there = lists.filtered(positions, valid, positions.item)
    total = lists.length(there)
    order = loops.argsort(loops.table(there.steps, _key(scope, lst, ascending), lists.length(lst)), total)
    result = lists.tabulated(scope, total, lambda inner, k: lists.at(inner, there, s.load(order, k, total)))
    if valid is s.TRUE:
        return result
    both = lists.concatenated(scope, result, lists.filtered(positions, s.negate(valid), positions.item))
    return Lst(lst.steps, conform(scope.inside(lst.steps), both.item, _POSITION))


def _sorted(scope: Scope, lst: Lst, key: Callable[[Value], Value], ascending: bool = True) -> Lst:
    lst = lists.dense(scope, lst)
    order = _order(scope, replace(lst, item=key(lst.item)), ascending)
    return lists.mapped(scope, order, lambda inner, k: lists.at(inner, lst, number(k)))


def _across_lists(scope: Scope, lst: Lst, ascending: bool, positions: bool) -> Value:
    """Sort each column of a list of lists. All items are sorted at once, by column and then by value."""
    levels = depth(lst.item)
    flat = lists.dense(scope, lst)
    columns: list[Expr] = []
    for _ in range(levels):
        if not isinstance(flat.item, Lst):
            raise Unsupported("missing lists, records or unions along an axis that is not the last")
        inside = scope.inside(flat.steps)
        columns.append(inside.next)
        row = lists.dense(inside, flat.item)
        flat = Lst(flat.steps + row.steps, row.item)
    if not isinstance(unwrap(flat.item)[1], Num):
        raise Unsupported("records or strings along an axis that is not the last")
    fields = {"value": flat.item, "row": Num(scope.next), **{str(k): Num(x) for k, x in enumerate(columns)}}
    items = lists.dense(scope, replace(flat, item=record(fields)))
    assert isinstance(items.item, Rec)
    items = replace(items, item=record({"place": Num(scope.next), **{key: items.item[key] for key in fields}}))

    def by(key: str) -> Callable[[Any], Value]:
        return lambda item: item[key]

    by_value, by_row = _sorted(scope, items, by("value"), ascending), items
    for k in range(levels):
        by_value, by_row = (_sorted(scope, each, by(str(k))) for each in (by_value, by_row))
    # The k-th item of a column by value goes where its k-th item by row came from.
    ranks = _order(scope, replace(by_row, item=by("place")(by_row.item)), True)

    def item(inside: Scope, place: Expr, _: Value) -> Value:
        return by("row" if positions else "value")(lists.at(inside, by_value, number(lists.at(inside, ranks, place))))

    return with_places(scope, lst, levels, item)


def _sort(positions: bool, op: Operation, array: Any, axis: Any = -1, *, ascending: bool = True, **_: Any) -> Value:
    def sort(scope: Scope, lst: Lst) -> Value:
        item = lst.item
        if isinstance(item, Rec):  # Awkward sorts each field by itself
            lst = lists.dense(scope, lst)
            assert isinstance(lst.item, Rec)
            columns: dict[str, Any] = {key: sort(scope, replace(lst, item=lst.item[key])) for key in item.fields}
            return lists.tabulated(
                scope,
                lists.length(lst),
                lambda inner, k: record({key: lists.at(inner, x, k) for key, x in columns.items()}),
            )
        if depth(item):
            return _across_lists(scope, lst, ascending, positions)
        if isinstance(unwrap(item)[1], Rec):
            raise Unsupported("records that may be missing")
        return (
            _order(scope, lists.dense(scope, lst), ascending)
            if positions
            else _sorted(scope, lst, lambda x: x, ascending)
        )

    return at_axis(op.scope, op.value(array), op.any_axis(array, axis), sort)


_LIMIT = "a flat array of strings; missing lists, records or strings along an axis that is not the last"
lowers(
    ak.sort,
    GROUP,
    "ak.sort(e.odd)",
    "ak.sort(e.some, ascending=False)",
    "ak.sort(e.words)",
    "ak.sort(e.n)",
    "ak.sort(e.x, axis=0)",
    "ak.sort(e.deep, axis=1, ascending=False)",
    limit=_LIMIT,
)(partial(_sort, False))
lowers(
    ak.argsort,
    GROUP,
    "e.jets[ak.argsort(e.jets.pt, ascending=False)]",
    "ak.argsort(e.some)",
    "ak.argsort(e.grid, axis=0)",
    "ak.argsort(e.deep[e.deep > -2])",
    limit=_LIMIT,
)(partial(_sort, True))


@lowers(
    ak.run_lengths,
    GROUP,
    "ak.run_lengths(e.x > 0)",
    "ak.run_lengths(e.n)",
    "ak.run_lengths(e.words)",
    "ak.run_lengths(e.x[[2, None, 8]])",
)
def _run_lengths(op: Operation, array: Any, **_: Any) -> Value:
    def runs(scope: Scope, lst: Lst) -> Value:
        lst = lists.dense(scope, present(scope, lst))
        inside, k = scope.inside(lst.steps), scope.next
        a, b = lst.item, lists.at(inside, lst, s.sub(k, 1))
        same = (
            lists.same_text(inside, a, b) if isinstance(a, Lst) and isinstance(b, Lst) else s.eq(number(a), number(b))
        )
        starts = lists.dense(scope, lists.filtered(lst, s.either(s.eq(k, 0), s.negate(same)), Num(k)))
        following = s.add(k, 1)
        stop = s.select(
            s.lt(following, lists.length(starts)), number(lists.at(inside, starts, following)), lists.length(lst)
        )
        return Lst(starts.steps, Num(s.sub(stop, number(starts.item))))

    value = op.array(array)
    # Awkward drops missing lists here, as it does missing items.
    value = present(op.scope, value) if depth(value) == 2 else value
    return at_axis(op.scope, value, op.any_axis(array, -1), runs)
