"""Keeps a matrix of features deferred while plain NumPy code builds it for XGBoost.

NumPy has no hook for two of the steps, so the calling code tells what they are for:

- `ak.to_numpy` gives a stand-in in a function that goes on to make a matrix.
- `features[:, k] = stand_in` on a real array asks the stand-in for its values. If nothing but that local variable
  holds the array, the variable gets a stand-in for the matrix, and the array is dropped.
"""

from __future__ import annotations

import ctypes
import dis
import inspect
import sys
from functools import cache, lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

import awkward as ak
import numpy as np

from distrag.trace.deferred.buffers import have_same_bits
from distrag.trace.standins.base import INSTEAD_OF_A_PAUSE, current, record
from distrag.trace.standins.callers import caller, returned_calls
from distrag.trace.standins.matrices import as_column, as_numpy, defers_matrices, matrix_of
from distrag.trace.standins.numeric import DeferredNumber
from distrag.trace.standins.stacking import of_length, width_of

_MATRIX_WORDS = frozenset("column_stack stack hstack vstack DMatrix predict predict_proba inplace_predict".split())
_LOADS_OF_A_VARIABLE = ("LOAD_FAST", "STORE_FAST_LOAD_FAST", "LOAD_DEREF")
_ALL_ROWS_AND_ONE = [("LOAD_CONST", None), ("LOAD_CONST", None), ("BUILD_SLICE", 2), ("BUILD_TUPLE", 2)]


class _ColumnStore(NamedTuple):
    """`matrix[:, column] = ...`. A column that is a string is the name of a variable."""

    matrix: str
    column: int | str


@lru_cache(maxsize=1024)
def _column_stores(code: CodeType) -> dict[int, _ColumnStore]:
    """By the offset of the instruction that stores. Only a function has variables of its own."""
    steps, found = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"], {}
    jump_targets = dis.findlabels(code.co_code)  # type: ignore[arg-type]
    for end in range(6, len(steps)) if code.co_flags & inspect.CO_OPTIMIZED else ():
        matrix, *all_rows, column, pair, store = steps[end - 6 : end + 1]
        if store.opname != "STORE_SUBSCR" or [(x.opname, x.argval) for x in (*all_rows, pair)] != _ALL_ROWS_AND_ONE:
            continue
        is_number = column.opname == "LOAD_CONST" and type(column.argval) is int
        is_variable = column.opname.startswith(_LOADS_OF_A_VARIABLE) and type(column.argval) is str
        is_straight = not any(matrix.offset < target <= store.offset for target in jump_targets)
        if (is_number or is_variable) and is_straight and matrix.opname.startswith(_LOADS_OF_A_VARIABLE):
            # Python 3.13 has instructions for two variables, of which the second is then the matrix.
            name = matrix.argval if isinstance(matrix.argval, str) else matrix.argval[-1]
            found[store.offset] = _ColumnStore(name, column.argval)
    return found


def _makes_a_matrix(frame: FrameType | None) -> bool:
    """Comprehensions, and helpers that return the array at once, count as part of their caller."""
    while frame is not None:
        code = frame.f_code
        if _column_stores(code) or not _MATRIX_WORDS.isdisjoint(code.co_names):
            return True
        if not code.co_name.startswith("<") and frame.f_lasti not in returned_calls(code):
            return False
        frame = frame.f_back
    return False


def _references(frame: FrameType, name: str) -> int:
    return sys.getrefcount(frame.f_locals[name])


@cache
def _references_of_a_lone_array() -> int:
    """How many there are during such an assignment if only its variable holds the array. Any view adds one."""
    counts = []

    class Probe:
        def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
            counts.append(_references(sys._getframe(1), "matrix"))
            return np.zeros(1)

    matrix = np.zeros((1, 1))
    matrix[:, 0] = Probe()
    return counts[0]


def _place(frame: FrameType, store: _ColumnStore) -> Any:
    return frame.f_locals[store.column] if isinstance(store.column, str) else store.column


def _assigned(stand_in: Any, frame: FrameType, store: _ColumnStore) -> Any:
    """The matrix after the assignment, if that can wait."""
    if _references(frame, store.matrix) != _references_of_a_lone_array():
        return NotImplemented
    array, recording = frame.f_locals[store.matrix], stand_in._recording
    place = _place(frame, store)
    is_plain = type(array) is np.ndarray and array.ndim == 2 and array.flags.owndata and array.dtype.kind in "biuf"
    if not is_plain or not array.dtype.isnative or array.dtype == np.float16 or not isinstance(place, int | np.integer):
        return NotImplemented
    column = as_column(stand_in, array.dtype)
    if column is None or isinstance(place, bool):
        return NotImplemented
    if recording.known_length(column._node) != len(array):
        length = DeferredNumber(recording, recording.operands.leaf(np.int64(len(array))))
        column = as_numpy(record(of_length, (column, length), {}))
    is_uniform = have_same_bits(array[1:], array[:-1])
    columns = [x[0] if len(x) and (is_uniform or have_same_bits(x[1:], x[:-1])) else x for x in array.T]
    columns[place] = column
    matrix = matrix_of(columns, array.dtype)
    matrix._rows = len(array)
    return matrix


def _instead_of_a_pause(stand_in: Any, converter: Any) -> Any:
    if not defers_matrices() or stand_in._recording is not current() or (frame := caller()) is None:
        return NotImplemented
    if converter is ak.to_numpy:
        meta = stand_in._node.meta
        is_flat = isinstance(getattr(meta.item, "content", meta.item), ak.types.NumpyType) and stand_in.ndim == 1
        fits = (is_flat or (width_of(meta.item) and not meta.has_options)) and not meta.obstacle
        return as_numpy(stand_in) if fits and _makes_a_matrix(frame) else NotImplemented
    store = _column_stores(frame.f_code).get(frame.f_lasti) if converter is np.asarray else None
    if store is None or (matrix := _assigned(stand_in, frame, store)) is NotImplemented:
        return NotImplemented
    # The assignment goes on into the array that is dropped. NumPy skips it if a column is assigned to itself.
    unchanged = frame.f_locals[store.matrix][:, _place(frame, store)]
    frame.f_locals[store.matrix] = matrix
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    return unchanged


INSTEAD_OF_A_PAUSE.append(_instead_of_a_pause)
