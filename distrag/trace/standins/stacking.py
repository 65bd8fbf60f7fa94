"""Flat arrays put side by side as the columns of a matrix, and taken out again."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import awkward as ak
import numpy as np
from awkward.types import NumpyType, OptionType, RegularType, Type

from distrag.compiler.ir import lists
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr
from distrag.compiler.ir.values import Failure, Lst, Num, Scope, Value, unwrap
from distrag.trace.standins.base import StandIn
from distrag.trace.table import Operation, is_number, lowers_helper
from distrag.trace.traversal import align, at_axis, number
from distrag.trace.types import leaf_type

_UNEQUAL = Failure(ValueError, "the columns of a matrix must be equally long, not {0} and {1}")
_INCOMPLETE = Failure(ValueError, "a matrix with missing numbers cannot be converted to NumPy; use ak.fill_none")
_STACKED_DIMENSIONS: dict[Any, set[int]] = {np.column_stack: {1, 2}, np.stack: {1}, np.hstack: {2}}


def _present(item: Type) -> Type:
    return item.content if isinstance(item, OptionType) else item


def width_of(item: Type) -> int | None:
    """How many numbers, any of which may be missing, each row of this type has, if that is fixed."""
    row = _present(item)
    is_matrix = isinstance(row, RegularType) and isinstance(_present(row.content), NumpyType) and not row.parameters
    return row.size if is_matrix and isinstance(row.size, int) and row.size else None


def under_mask(dtype: np.dtype[Any]) -> np.number | np.bool_:
    """What `ak.to_numpy` stores for a missing number. Code that ignores the mask, as XGBoost does, sees this."""
    found: np.number = dtype.type(np.nan if dtype.kind == "f" else 0 if dtype.kind == "b" else np.iinfo(dtype).max)
    return found


def stacked(*columns: Any) -> ak.Array:
    """The matrix of these flat arrays, and numbers that fill a column. All have one dtype."""
    arrays = [x for x in columns if isinstance(x, ak.Array)]
    if ak.backend(*arrays) == "typetracer":
        for array in arrays:
            ak.typetracer.touch_data(array)
        empty = np.zeros((0, len(columns)), ak.types.primitive_to_dtype(arrays[0].type.content.primitive))
        return ak.Array(ak.from_numpy(empty, regulararray=True, highlevel=False).to_typetracer(forget_length=True))
    rows = len(arrays[0])
    return ak.from_numpy(np.column_stack([np.full(rows, x) if is_number(x) else ak.to_numpy(x) for x in columns]))


def column_stack(*blocks: Any) -> Any:
    """NumPy's function, which makes an Awkward array of Awkward arrays."""
    return np.column_stack(blocks)


def _dimensions(block: Any) -> int | None:
    """Of a flat array or a matrix."""
    if type(block) is np.ndarray:
        return 1 if block.ndim == 1 and block.dtype.kind in "biuf" else None
    if not isinstance(block, StandIn) or not block.ndim:
        return None
    item = block._operand().meta.item
    return 1 if isinstance(_present(item), NumpyType) else 2 if width_of(item) else None


def stacks_columns(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether this call of one of NumPy's functions means `column_stack` of its first argument."""
    if (
        function not in _STACKED_DIMENSIONS
        or not args
        or type(args[0]) not in (list, tuple)
        or kwargs.keys() - {"axis"}
    ):
        return False
    axes = [(1,), (-1,)] if function is np.stack else [()]
    return (*args[1:], *kwargs.values()) in axes and set(map(_dimensions, args[0])) <= _STACKED_DIMENSIONS[function]


def of_length(array: ak.Array, length: np.int64) -> ak.Array:
    """The array, if it is so long."""
    if ak.backend(array) != "typetracer" and len(array) != length:
        raise _UNEQUAL.error(_UNEQUAL.message.format(len(array), length))
    return array


def complete(matrix: ak.Array) -> ak.Array:
    """A copy of the matrix, which as for `np.asarray` must have nothing missing."""
    if ak.backend(matrix) == "typetracer":
        return stacked(*[ak.drop_none(matrix[:, 0])] * (width_of(matrix.type.content) or 0))
    return ak.from_numpy(np.array(matrix))


def with_column(matrix: ak.Array, column: int, values: Any) -> ak.Array:
    """A copy of the matrix, after `matrix[:, column] = values`."""
    if ak.backend(matrix) == "typetracer":
        ak.typetracer.touch_data(matrix)
        return matrix
    result = ak.to_numpy(matrix).copy()
    result[:, column] = values
    return ak.from_numpy(result)


def matrix_view(array: ak.Array) -> ak.Array:
    """`array[:, None]`, which shares the array's memory."""
    return array[:, None]


def column_view(matrix: ak.Array, column: int) -> ak.Array:
    """`matrix[:, column]`, which as in NumPy shares the matrix's memory."""
    return ak.from_numpy(ak.to_numpy(matrix)[:, column]) if ak.backend(matrix) == "cpu" else matrix[:, column]


def _numbers(scope: Scope, item: Value, dtype: str) -> list[Expr]:
    """What a flat array or a matrix gives to one row."""
    valid, inner = unwrap(item)
    if isinstance(inner, Lst):
        found = [_numbers(scope, lists.at(scope, inner, s.const(k)), dtype)[0] for k in range(inner.size or 0)]
    else:
        found = [number(inner)]
    return [s.cast(s.select(valid, x, s.const(under_mask(np.dtype(x.dtype)), x.dtype)), dtype) for x in found]


def _chosen(numbers: Sequence[Expr], place: Expr, first: int = 0) -> Expr:
    if len(numbers) == 1:
        return numbers[0]
    half = len(numbers) // 2
    low, high = _chosen(numbers[:half], place, first), _chosen(numbers[half:], place, first + half)
    return s.select(s.lt(place, first + half), low, high)


@lowers_helper(stacked)
@lowers_helper(column_stack)
@lowers_helper(matrix_view)
def _lower_blocks(op: Operation, *blocks: Any, arrange: Callable[[list[Expr]], list[Expr]] = list) -> Value:
    """The blocks side by side. `arrange` may then pick among the numbers of a row."""
    values = list(map(op.value, blocks))
    aligned = align(op.scope, [x for x in values if isinstance(x, Lst)], _UNEQUAL)
    scope, items = op.scope.inside(aligned[0].steps), iter(aligned)
    dtype = leaf_type(op.result.item).primitive
    parts = [_numbers(scope, next(items).item if isinstance(x, Lst) else x, dtype) for x in values]
    row = arrange([x for part in parts for x in part])
    item = lists.tabulated(scope, s.const(len(row)), lambda _, k: Num(_chosen(row, k)), len(row))
    return Lst(aligned[0].steps, item, count=aligned[0].count)


@lowers_helper(with_column)
def _lower_with_column(op: Operation, matrix: Any, column: int, values: Any) -> Value:
    return _lower_blocks(op, matrix, values, arrange=lambda row: [*row[:column], row[-1], *row[column + 1 : -1]])


@lowers_helper(complete)
def _lower_complete(op: Operation, matrix: Any) -> Value:
    rows = op.scope.open(op.array(matrix))
    scope, (has_row, row) = op.scope.inside(rows.steps), unwrap(rows.item)
    assert isinstance(row, Lst)
    present = [unwrap(lists.at(scope, row, s.const(k)))[0] for k in range(row.size or 0)]
    scope.require(s.both(has_row, *present), _INCOMPLETE)
    return _lower_blocks(op, matrix)


@lowers_helper(of_length)
def _lower_of_length(op: Operation, array: Any, length: Any) -> Value:
    found, wanted = lists.length(op.array(array)), number(op.value(length))
    op.scope.require(s.eq(found, wanted), _UNEQUAL, found, wanted)
    return op.array(array)


@lowers_helper(column_view)
def _lower_column_view(op: Operation, matrix: Any, column: int) -> Value:
    return at_axis(op.scope, op.array(matrix), 1, lambda scope, row: lists.at(scope, row, s.const(column)))
