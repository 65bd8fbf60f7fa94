"""Operations that stand-ins need, and that Awkward has no function for."""

from __future__ import annotations

import copy
from typing import Any

import awkward as ak
import numpy as np

from distrag.compiler.ir.values import Failure, Value
from distrag.trace.ops.records import lower_with_field
from distrag.trace.table import Operation, lowers_helper
from distrag.trace.traversal import Broadcast, align

_MISMATCH = "the lengths {0} and {1} do not match"


def assigned(array: ak.Array, what: Any, where: Any) -> ak.Array:
    """`array[where] = what`, on a copy. Unlike `ak.with_field`, it keeps the array's own behaviour and attrs."""
    result = copy.copy(array)
    result[where] = what
    return result


lowers_helper(assigned)(lower_with_field)


def as_long_as(array: ak.Array, other: ak.Array, error: type[Exception]) -> ak.Array:
    """The array, if the other is as long. NumPy insists on that where Awkward does not."""
    if ak.backend(array) != "typetracer" and len(array) != len(other):
        raise error(_MISMATCH.format(len(array), len(other)))
    return array


@lowers_helper(as_long_as)
def _lower_as_long_as(op: Operation, array: Any, other: Any, error: type[Exception]) -> Value:
    align(op.scope, [op.array(array), op.array(other)], Failure(error, _MISMATCH))
    return op.array(array)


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
