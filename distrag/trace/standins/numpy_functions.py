"""NumPy's functions that wait when they are given the stand-in for an array of one dimension.

Each gives NotImplemented for arguments that it cannot defer, and NumPy's own function then gets the real values.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import awkward as ak
import numpy as np

from distrag.trace.ops.rectangular import HANDED_TO_NUMPY
from distrag.trace.standins.base import StandIn, has_stand_ins
from distrag.trace.standins.numeric import (
    FUNCTIONS,
    PLAIN_NUMBERS,
    by_item,
    can_defer,
    flat_call,
    index_kind,
    is_deferred_flat,
    is_plain_number,
)
from distrag.trace.table import TABLE_ARGUMENTS
from distrag.trace.tree import leaves


def _without_options(function: Callable[[Any], Any]) -> Callable[..., Any]:
    def call(array: Any, *args: Any, **kwargs: Any) -> Any:
        is_plain = all(x is None for x in (*args, *kwargs.values()))
        return function(array) if is_plain and is_deferred_flat(array) else NotImplemented

    return call


def _extreme(reducer: Any, array: Any) -> Any:
    """Unlike Awkward, NumPy refuses an empty array, and gives NaN if there is one."""
    if not len(array) or array.dtype.kind == "b":
        return NotImplemented
    found = flat_call(reducer, array, mask_identity=False)
    if array.dtype.kind != "f":
        return found
    return found + flat_call(ak.sum, flat_call(ak.where, np.isnan(array), array, array.dtype.type(0)))


def _mean(array: Any) -> Any:
    mean = flat_call(ak.mean, array)
    return mean.astype(np.float32) if array.dtype == np.float32 else mean


def where(condition: Any, *choices: Any) -> Any:
    if len(choices) != 2 or not is_deferred_flat(condition) or not can_defer((condition, *choices)):
        return NotImplemented
    # Python's numbers adapt to the arrays in NumPy, and not in Awkward.
    dtype = np.result_type(*[x.dtype if isinstance(x, StandIn) else x for x in choices])  # type: ignore[attr-defined]
    typed = [np.where(True, x, np.zeros((), dtype))[()] if type(x) in PLAIN_NUMBERS else x for x in choices]
    result = by_item(ak.where, condition != 0 if condition.dtype.kind != "b" else condition, *typed)
    return result if result.dtype == dtype else result.astype(dtype)


def _full_like(a: Any, fill_value: Any, dtype: Any = None, *others: Any, **options: Any) -> Any:
    if others or options or not is_deferred_flat(a) or not is_plain_number(fill_value):
        return NotImplemented
    number = np.full((), fill_value, a.dtype if dtype is None else dtype)[()]
    return flat_call(ak.full_like, a, number, dtype=number.dtype) if number.dtype.kind in "biuf" else NotImplemented


def _round(a: Any, decimals: Any = 0, out: Any = None) -> Any:
    is_plain = is_deferred_flat(a) and a.dtype.kind == "f" and type(decimals) is int and out is None
    return flat_call(ak.round, a, decimals) if is_plain else NotImplemented


def _repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    is_plain = is_deferred_flat(a) and index_kind(repeats) == "i" and axis is None
    return flat_call(np.repeat, a, repeats) if is_plain else NotImplemented


def _as_for_awkward(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that Awkward hands to NumPy, and that so means the same for both."""
    signature, tables = inspect.signature(function), TABLE_ARGUMENTS.get(function, ())

    def call(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        has_computed_table = has_stand_ins(leaves([x for name, x in given.items() if name in tables]))
        if has_computed_table or given.keys() & {"out", "kwargs", "sorter", "period"}:
            return NotImplemented
        operands = [x for name in given.keys() - tables for x in leaves(given[name]) if not isinstance(x, str | None)]
        is_plain = any(map(is_deferred_flat, operands)) and can_defer(tuple(operands))
        return flat_call(function, *args, **kwargs) if is_plain else NotImplemented

    return call


copy = _without_options(partial(flat_call, ak.copy))
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.sum: _without_options(partial(flat_call, ak.sum)),
    np.any: _without_options(partial(flat_call, ak.any)),
    np.all: _without_options(partial(flat_call, ak.all)),
    np.min: _without_options(partial(_extreme, ak.min)),
    np.max: _without_options(partial(_extreme, ak.max)),
    np.mean: _without_options(_mean),
    np.count_nonzero: _without_options(partial(flat_call, ak.count_nonzero)),
    np.copy: copy,
    np.ravel: _without_options(lambda array: array),
    np.full_like: _full_like,
    np.ones_like: lambda a, *others, **options: _full_like(a, 1, *others, **options),
    np.zeros_like: lambda a, *others, **options: _full_like(a, 0, *others, **options),
    np.round: _round,
    np.repeat: _repeat,
    np.where: where,
}
FUNCTIONS.update(_FUNCTIONS | {function: _as_for_awkward(function) for function in HANDED_TO_NUMPY})
