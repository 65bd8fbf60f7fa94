"""Operations that stand-ins need, and that Awkward has no function for."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import awkward as ak
import numpy as np

from distrag.compiler.ir import lists
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.assumptions import assumed
from distrag.compiler.ir.lining import lined_up, shared_rows
from distrag.compiler.ir.values import Failure, Lst, Num, Scope, Value
from distrag.trace.ops.records import lower_with_field
from distrag.trace.table import Operation, lowers_helper
from distrag.trace.traversal import Broadcast, align, number

_MISMATCH = "the lengths {0} and {1} do not match"


def assigned(array: ak.Array, what: Any, where: Any) -> ak.Array:
    """`array[where] = what`, on a copy. Unlike `ak.with_field`, it keeps the array's own behaviour and attrs."""
    result = copy.copy(array)
    result[where] = what
    return result


lowers_helper(assigned)(lower_with_field)


def as_long_as(array: ak.Array, other: ak.Array) -> ak.Array:
    """The array, if the other is as long. NumPy insists on that where Awkward does not."""
    if ak.backend(array) != "typetracer" and len(array) != len(other):
        raise ValueError(_MISMATCH.format(len(array), len(other)))
    return array


@lowers_helper(as_long_as)
def _lower_as_long_as(op: Operation, array: Any, other: Any) -> Value:
    align(op.scope, [op.array(array), op.array(other)], Failure(ValueError, _MISMATCH))
    return op.array(array)


def as_mask_for(mask: ak.Array, array: ak.Array, padded: bool = False) -> ak.Array:
    """The mask, if NumPy takes it: it is as long as the array, or empty. An empty one may be `padded` with False."""
    if ak.backend(mask) == "typetracer" or len(mask) == len(array):
        return mask
    if len(mask):
        raise IndexError(_MISMATCH.format(len(mask), len(array)))
    return ak.Array(np.zeros(len(array), bool), backend=ak.backend(mask)) if padded else mask


def _under_each_item(scope: Scope, given: Sequence[Lst]) -> list[Lst]:
    items, mask = lists.dense(scope, given[0]), given[1]
    length, wanted = lists.length(mask), lists.length(items)
    scope.require(s.either(s.eq(length, wanted), s.eq(length, 0)), Failure(IndexError, _MISMATCH), length, wanted)
    return [items, replace(items, item=lists.at(scope.inside(items.steps), mask, scope.next))]


@lowers_helper(as_mask_for)
def _lower_as_mask_for(op: Operation, mask: Any, array: Any, padded: bool = False) -> Value:
    items, flags = (op.scope.open(op.array(x)) for x in (array, mask))
    if items.steps == flags.steps:
        return flags
    found = lined_up(op.scope, [items, flags], _under_each_item)[1]
    if not padded:  # in its own loops, it lines up with all else that it selects
        return flags
    has_flags = s.lt(0, lists.length(flags))
    if shared_rows(op.scope, [items, flags]):  # the fast program has checked that each item has one
        has_flags = s.select(assumed(), s.TRUE, has_flags)
    return replace(found, item=Num(s.both(has_flags, number(found.item))))


def as_numpy_broadcasts(array: ak.Array, *others: ak.Array) -> ak.Array:
    """The array, if NumPy can broadcast it with the others. Awkward also lets an empty array meet a long one."""
    if ak.backend(array) != "typetracer":
        np.broadcast_shapes(*[(len(each),) for each in (array, *others)])
    return array


@lowers_helper(as_numpy_broadcasts)
def _lower_as_numpy_broadcasts(op: Operation, *arrays: Any) -> Value:
    values = list(map(op.array, arrays))
    Broadcast(lambda _, items, depth: items[0] if depth else None, empty_wins=False)(op.scope, values)
    return values[0]
