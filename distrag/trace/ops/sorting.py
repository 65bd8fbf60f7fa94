"""Sorting, and runs of equal items."""

from __future__ import annotations

from functools import partial
from typing import Any

import awkward as ak

from distrag.compiler import lists, loops
from distrag.compiler import scalar as s
from distrag.compiler.expr import Expr, Unsupported
from distrag.compiler.values import Lst, Num, Rec, Scope, Value, unwrap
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


def _sort(positions: bool, op: Operation, array: Any, axis: Any = -1, *, ascending: bool = True, **_: Any) -> Value:
    def sort(scope: Scope, lst: Lst) -> Value:
        if depth(lst.item) or isinstance(unwrap(lst.item)[1], Rec):
            raise Unsupported("sorting along an axis that is not the last, or of records")
        lst = lists.dense(scope, lst)
        order = _order(scope, lst, ascending)
        return order if positions else lists.mapped(scope, order, lambda inner, k: lists.at(inner, lst, number(k)))

    return at_axis(op.scope, op.value(array), op.axis(array, axis), sort)


_LIMIT = "an axis that is not the last; records; a flat array of strings"
lowers(
    ak.sort,
    GROUP,
    "ak.sort(e.odd)",
    "ak.sort(e.some, ascending=False)",
    "ak.sort(e.words)",
    "ak.sort(e.n)",
    limit=_LIMIT,
)(partial(_sort, False))
lowers(
    ak.argsort,
    GROUP,
    "e.jets[ak.argsort(e.jets.pt, ascending=False)]",
    "ak.argsort(e.some)",
    "ak.argsort(e.deep[e.deep > -2])",
    limit=_LIMIT,
)(partial(_sort, True))


@lowers(
    ak.run_lengths,
    GROUP,
    "ak.run_lengths(e.x > 0)",
    "ak.run_lengths(e.n)",
    "ak.run_lengths(e.words)",
    limit="missing values",
)
def _run_lengths(op: Operation, array: Any, **_: Any) -> Value:
    if op.meta(array).has_options:
        raise Unsupported("missing values")

    def runs(scope: Scope, lst: Lst) -> Value:
        lst = lists.dense(scope, lst)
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

    return at_axis(op.scope, op.value(array), op.axis(array, -1), runs)
