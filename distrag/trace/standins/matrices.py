"""The stand-in for a NumPy array of two dimensions with a fixed number of columns, such as a model's features."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import awkward as ak
import numpy as np

from distrag.trace.standins import numeric, numpy_functions
from distrag.trace.standins.awkward_adapter import DeferredArray, awkward_function
from distrag.trace.standins.base import StandIn, current, record
from distrag.trace.standins.numeric import (
    DeferredFlat,
    as_awkward,
    as_item,
    has_no_alias,
    index_kind,
    is_deferred_flat,
    is_plain_number,
)
from distrag.trace.standins.operations import as_mask_for
from distrag.trace.standins.stacking import column_view, matrix_view, stacked, under_mask, with_column
from distrag.trace.table import find_entry
from distrag.trace.types import leaf_type

# A flat stand-in, a NumPy array of one dimension, or a number for all rows.
MatrixColumn = Any
_ALL = slice(None)


class DeferredMatrix(DeferredFlat):
    """Its operations are made column by column. What is not recorded is done on the real value."""

    ndim = 2
    # Where it took the place of a real array.
    _rows: int | None = None

    def __len__(self) -> int:
        return super().__len__() if self._rows is None else self._rows

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

    @property
    def shape(self) -> tuple[int, int]:  # type: ignore[override]
        return len(self), self._node.meta.item.size

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    def T(self) -> Any:
        if self._recording is None or not self._is_recorded():
            return self._real(".T").T
        return (DeferredMatrix if type(self) is TransposedMatrix else TransposedMatrix)(self._recording, self._node)

    def transpose(self, *axes: Any) -> Any:
        return self._real(".transpose").transpose(*axes) if axes else self.T

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or not is_deferred_matrix(self) or np.dtype(dtype).kind not in "biuf":
            return self._real(".astype").astype(dtype, *args, **kwargs)
        return matrix_of(columns_of(self), np.dtype(dtype))

    def argmax(self, *args: Any, **kwargs: Any) -> Any:
        return np.argmax(self, *args, **kwargs)

    def __awkward_function__(self, function: Any, array_likes: Any, args: Any, kwargs: Any) -> Any:
        if is_deferred_matrix(self):
            return awkward_function(function, tuple(args), dict(kwargs))
        return super().__awkward_function__(function, array_likes, args, kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        is_plain = method == "__call__" and ufunc.nout == 1 and not kwargs and find_entry(ufunc)
        result = _by_columns(ufunc, *inputs) if is_plain else NotImplemented
        return super().__array_ufunc__(ufunc, method, *inputs, **kwargs) if result is NotImplemented else result

    def __getitem__(self, where: Any) -> Any:
        rows, columns = _parts(where if is_deferred_matrix(self) else ())
        width = self._node.meta.item.size
        if rows is _ALL and _is_place(columns, width):
            return as_numpy(record(column_view, (self, int(columns) % width), {}))
        if rows is _ALL and type(columns) is list and columns and all(_is_place(k, width) for k in columns):
            return matrix_of(list(map(columns_of(self).__getitem__, columns)))
        if index_kind(rows) in ("b", "i", "u") and (isinstance(columns, slice) or _is_place(columns, width)):
            checked = record(as_mask_for, (rows, self), {}) if index_kind(rows) == "b" else rows
            chosen = as_numpy(record(operator.getitem, (self, checked), {}))
            if columns is _ALL:
                return chosen
            if not isinstance(columns, slice):
                return columns_of(chosen)[columns]
            if kept := columns_of(chosen)[columns]:
                return matrix_of(kept)
        return super().__getitem__(where)

    def __setitem__(self, where: Any, value: Any) -> None:
        values = NotImplemented
        if is_deferred_matrix(self) and has_no_alias(self):
            (rows, column), width = _parts(where), self._node.meta.item.size
            if is_deferred_matrix(where) and where.dtype.kind == "b" and is_plain_number(value):
                values = _by_columns(np.where, where, as_item(value, self.dtype), self)
            elif rows is _ALL and _is_place(column, width) and (new := as_column(value, self.dtype)) is not None:
                values = record(with_column, (self, int(column) % width, new), {})
        if values is NotImplemented:
            super().__setitem__(where, value)
        else:
            self._replace(values)


class TransposedMatrix(DeferredMatrix):
    """As from `np.vstack`. Its node is the matrix that it is the transpose of, and only `.T` waits."""

    _own_attrs = False  # as for an array with changed attrs, a recording then asks for `_operand`

    def _operand(self) -> Any:
        assert self._recording is not None
        return self._recording.operands.leaf(ak.from_numpy(self._real().copy()))

    def _real(self, reason: str = "its value is handed to other code") -> Any:
        return super()._real(reason).T

    def __len__(self) -> int:
        return int(self._node.meta.item.size)

    @property
    def shape(self) -> tuple[int, int]:  # type: ignore[override]
        return len(self), super().__len__()


def defers_matrices() -> bool:
    """Only XGBoost gains by it, and some compiled code takes nothing but a real array."""
    return "xgboost" in sys.modules


def is_deferred_matrix(x: Any) -> bool:
    return type(x) is DeferredMatrix and x._is_recorded()


def as_numpy(array: Any) -> Any:
    """What `ak.to_numpy` gives for an array of numbers in one dimension or two, without a pause."""
    if isinstance(array, DeferredArray) and array.ndim == 2:
        return DeferredMatrix(array._recording, array._node)
    return numeric.as_numpy(array)


def _is_place(x: Any, width: int) -> bool:
    return (type(x) is int or issubclass(type(x), np.integer)) and -width <= x < width


def _parts(where: Any) -> tuple[Any, Any]:
    """What an index takes of the rows and of the columns."""
    parts = where if type(where) is tuple else (where, _ALL)
    if len(parts) != 2 or all(x is Ellipsis for x in parts):
        return None, None
    rows, columns = (_ALL if x is Ellipsis or (type(x) is slice and x == _ALL) else x for x in parts)
    return rows, columns


def without_mask(array: Any) -> Any:
    """The numbers under the mask of the array's NumPy form."""
    item = array._node.meta.item if isinstance(array, StandIn) else array.type.content
    if isinstance(item, ak.types.NumpyType):
        return array
    return ak.fill_none(array, under_mask(ak.types.primitive_to_dtype(leaf_type(item).primitive)))


def as_column(value: Any, dtype: np.dtype[Any]) -> MatrixColumn | None:
    """What assigning the value to a column puts there, if that can wait."""
    if is_plain_number(value):
        return as_item(value, dtype)
    if type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind in "biuf":
        return value[0].astype(dtype) if len(value) == 1 else value.astype(dtype)
    recording = current()
    if not (isinstance(value, DeferredArray) or type(value) is DeferredFlat) or value._recording is not recording:
        return None
    meta = value._node.meta
    if recording is None or meta.obstacle or not (meta.is_flat or type(value) is DeferredFlat):
        return None
    if recording.known_length(value._node) == 1:  # NumPy would repeat it
        return None
    column = as_numpy(without_mask(as_awkward(value)))
    return column if column.dtype == dtype else column.astype(dtype)


def matrix_of(columns: Sequence[MatrixColumn], dtype: np.dtype[Any] | None = None) -> Any:
    """At least one of them is no number."""
    dtype = dtype or np.result_type(*[x.dtype for x in columns])
    return as_numpy(record(stacked, tuple(x if x.dtype == dtype else x.astype(dtype) for x in columns), {}))


def columns_of(matrix: DeferredMatrix) -> list[MatrixColumn]:
    """Copies of them."""
    copied = record(ak.copy, (matrix,), {})
    return [as_numpy(copied[:, k]) for k in range(matrix._node.meta.item.size)]


def _by_columns(function: Callable[..., Any], *operands: Any) -> Any:
    """An elementwise function of matrices, numbers and rows of numbers."""
    widths = {x._node.meta.item.size for x in operands if is_deferred_matrix(x)}
    if len(widths) != 1:
        return NotImplemented
    (width,) = widths

    def is_row(x: Any) -> bool:
        return type(x) is np.ndarray and x.dtype.kind in "biuf" and x.shape == (width,)

    if not all(is_deferred_matrix(x) or is_plain_number(x) or is_row(x) for x in operands):
        return NotImplemented
    spread = [columns_of(x) if is_deferred_matrix(x) else [x] * width if is_plain_number(x) else x for x in operands]
    return matrix_of([function(*items) for items in zip(*spread, strict=True)])


def _side_by_side(blocks: Any, dimensions: tuple[int, ...]) -> Any:
    """Arrays with these numbers of dimensions."""
    if not defers_matrices() or type(blocks) not in (list, tuple):
        return NotImplemented
    columns = []
    for block in blocks:
        is_real = type(block) is np.ndarray and block.dtype.kind in "biuf"
        if not (is_real or is_deferred_flat(block) or is_deferred_matrix(block)) or block.ndim not in dimensions:
            return NotImplemented
        columns += [block] if block.ndim == 1 else list(block.T) if is_real else columns_of(block)
    return matrix_of(columns)


def _stack(arrays: Any, axis: Any = 0, *others: Any, **options: Any) -> Any:
    matrix = NotImplemented if others or options or axis not in (0, 1, -1) else _side_by_side(arrays, (1,))
    return matrix.T if axis == 0 and matrix is not NotImplemented else matrix


def _concatenate(arrays: Any, axis: Any = 0, *others: Any, **options: Any) -> Any:
    return NotImplemented if others or options or axis not in (1, -1) else _side_by_side(arrays, (2,))


def _argmax(a: Any, axis: Any = None, *others: Any, **options: Any) -> Any:
    if others or options or axis not in (1, -1) or not is_deferred_matrix(a):
        return NotImplemented
    best, *rest = columns_of(a)
    place = np.zeros_like(best).astype(np.int64)
    for k, column in enumerate(rest, 1):
        wins = (best == best) & ~(column <= best)  # as in NumPy, the first NaN does
        place, best = np.where(wins, k, place), np.where(wins, column, best)
    return place


def _nan_to_num(x: Any, copy: bool = True, *values: Any, **named: Any) -> Any:
    is_real = (is_deferred_matrix(x) or is_deferred_flat(x)) and x.dtype.kind == "f"
    are_plain = all(value is None or is_plain_number(value) for value in (*values, *named.values()))
    if not (copy and is_real and are_plain):
        return NotImplemented
    nan, highest, lowest = np.nan_to_num(np.array([np.nan, np.inf, -np.inf], x.dtype), True, *values, **named)
    return np.where(np.isnan(x), nan, np.where(x == np.inf, highest, np.where(x == -np.inf, lowest, x)))


def _reshape(a: Any, shape: Any = None, *others: Any, **options: Any) -> Any:
    is_one_column = type(shape) in (tuple, list) and tuple(shape) == (-1, 1) and not others and not options
    if not is_one_column or not is_deferred_flat(a) or not defers_matrices():
        return NotImplemented
    return as_numpy(record(matrix_view, (a,), {}))


def _copy(a: Any, *others: Any, **options: Any) -> Any:
    is_matrix = is_deferred_matrix(a) and not others and not options
    return as_numpy(record(ak.copy, (a,), {})) if is_matrix else numpy_functions.copy(a, *others, **options)


def _where(*operands: Any) -> Any:
    is_matrix = len(operands) == 3 and is_deferred_matrix(operands[0])
    return _by_columns(np.where, *operands) if is_matrix else numpy_functions.where(*operands)


def _operator(name: str, ufunc: Any, is_reflected: bool = False) -> Callable[..., Any]:
    def apply(self: DeferredMatrix, *other: Any) -> Any:
        result = _by_columns(ufunc, *((*other, self) if is_reflected else (self, *other)))
        return getattr(DeferredFlat, name)(self, *other) if result is NotImplemented else result

    return apply


def _define_methods() -> None:
    for name, ufunc in numeric.OPERATORS.items():
        setattr(DeferredMatrix, f"__{name}__", _operator(f"__{name}__", ufunc))
        if hasattr(DeferredFlat, f"__r{name}__"):
            setattr(DeferredMatrix, f"__r{name}__", _operator(f"__r{name}__", ufunc, is_reflected=True))


_define_methods()
numeric.FUNCTIONS.update(
    {
        np.column_stack: lambda tup: _side_by_side(tup, (1, 2)),
        np.hstack: lambda tup, **options: _concatenate(tup, 1, **options),
        np.vstack: lambda tup, **options: _stack(tup, 0, **options),
        np.stack: _stack,
        np.concatenate: _concatenate,
        np.transpose: lambda a, axes=None: NotImplemented if axes is not None or a.ndim != 2 else a.T,
        np.reshape: _reshape,
        np.argmax: _argmax,
        np.nan_to_num: _nan_to_num,
        np.copy: _copy,
        np.where: _where,
    }
)
