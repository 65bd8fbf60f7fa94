"""Puts flat values back into the lists that they belong to, without leaving those lists' loops."""

from __future__ import annotations

from dataclasses import replace
from itertools import dropwhile
from typing import Any

import awkward as ak

from distrag.compiler.ir import lists, loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.loops import Guard, Steps
from distrag.compiler.ir.values import Lst, Scope, Value
from distrag.trace.table import Operation, lowers_helper
from distrag.trace.traversal import UNEQUAL_ARRAYS


def end_to_end(array: ak.Array) -> ak.contents.ListOffsetArray:
    """The layout of an array of lists, with no gap before or between them."""
    layout = array.layout
    return (layout.project() if layout.is_indexed else layout).to_ListOffsetArray64(True)


def shaped_like(values: ak.Array, like: ak.Array) -> ak.Array:
    """One of the `values` for each item of `like`, which is flat or has one level of lists, none of them missing."""
    layout = values.layout
    if like.ndim > 1:
        outer = end_to_end(like)
        layout = ak.contents.ListOffsetArray(outer.offsets, layout, parameters=outer.parameters or None)
    return ak.Array(layout, behavior=like.behavior, attrs=like.attrs)


def item_for(scope: Scope, values: Lst, steps: Steps) -> Value:
    """The item of a whole array that has the place of the current point of `steps`."""
    values = scope.open(values)
    if values.steps == steps:
        return values.item
    by_row = loops.rows_first(steps)
    starts, total = loops.origins(by_row, s.ONE)
    scope.require(s.eq(lists.length(values), total), UNEQUAL_ARRAYS, lists.length(values), total)
    inner, place = scope.inside(steps), s.lookup(starts, scope.next)
    if in_row := tuple(dropwhile(lambda step: isinstance(step, Guard), by_row[1:])):
        place = s.add(place, lists.position_of(inner.open(Lst(in_row, values.item)), loops.variables(in_row)))
    return lists.at(inner, values, place)


def rows_and_lists(op: Operation, array: Any) -> tuple[Lst, Lst]:
    """An array of lists, and the list of its current row."""
    rows = op.scope.open(op.array(array))
    assert isinstance(rows.item, Lst)
    return rows, op.scope.inside(rows.steps).open(rows.item)


@lowers_helper(shaped_like)
def _lower_shaped_like(op: Operation, values: Any, like: Any) -> Value:
    if op.meta(like).example.ndim == 1:
        rows = op.scope.open(op.array(like))
        return replace(rows, item=item_for(op.scope, op.array(values), rows.steps))
    rows, row = rows_and_lists(op, like)
    return replace(rows, item=replace(row, item=item_for(op.scope, op.array(values), rows.steps + row.steps)))
