"""The functions that Awkward hands to NumPy, and that therefore take only rectangular arrays.

Most of them look each number up in a small table, which becomes a run-time table of the kernel.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import awkward as ak
import numpy as np

from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Unsupported
from distrag.compiler.ir.values import Value
from distrag.trace.numbers import Number, as_expr, clip
from distrag.trace.ops.elementwise import GROUP, formula
from distrag.trace.table import TABLE_ARGUMENTS, Operation, is_number, lowers
from distrag.trace.types import leaf_type, parts

_RAGGED = "lists of any length"
_LIMIT = f"{_RAGGED}; missing values"
_TABLE_LIMIT = f"{_LIMIT}; a table that is computed"
_SORTED_LIMIT = f"{_TABLE_LIMIT} or out of order"

HANDED_TO_NUMPY: list[Any] = [np.clip, np.digitize, np.interp, np.isin, np.polyval, np.searchsorted, np.select]
TABLE_ARGUMENTS.update(
    {
        np.digitize: (1, "bins"),
        np.interp: (1, 2, "xp", "fp"),
        np.isin: (1, "test_elements"),
        np.polyval: (0, "p"),
        np.searchsorted: (0, "a"),
    }
)


def _by_number(op: Operation, function: Callable[..., Any], *args: Any, may_be_missing: bool = False) -> Value:
    for x in args:
        kinds = [] if is_number(x) else list(map(type, parts(op.meta(x).item)))
        if ak.types.ListType in kinds:
            raise Unsupported(_RAGGED)
        if ak.types.OptionType in kinds and not may_be_missing:  # NumPy reads the numbers beneath them
            raise Unsupported("missing values")
    return formula(op, function, args)


def _table(given: Any) -> np.ndarray:
    table = np.asanyarray(given)
    if type(table) is not np.ndarray or table.dtype.name not in s.DTYPES:
        raise Unsupported(f"its table is a {type(table).__name__} of {table.dtype.name}")
    return table.astype(table.dtype.name)  # in this machine's byte order


def _entry(table: np.ndarray, place: Any) -> Any:
    """Zero for a place outside the table."""
    return Number(place.scope, s.lookup(s.data(table), place.expr))


def _place_among(ascending: np.ndarray, x: Number, side: str) -> Any:
    """`np.searchsorted` for one number."""
    if not (ascending[:-1] <= ascending[1:]).all() or np.isnan(ascending).any():
        raise Unsupported("its table is out of order, or holds NaN")
    dtype = np.result_type(ascending.dtype, x.dtype, np.uint8)
    table, x = ascending.astype(dtype), x.astype(dtype)
    after: Any = Number(x.scope, s.search(s.data(table), s.ZERO, s.size(s.data(table)), x.expr))
    if side == "right":
        return after
    # The left side differs only for a number of the table. Before the table's start, both are zero.
    firsts = np.searchsorted(table, table)
    return np.where(_entry(table, after - 1) == x, _entry(firsts, after - 1), after)


@lowers(np.clip, GROUP, "np.clip(e.n, 1, 3)", "np.clip(e.grid, None, 0.5)", limit=_RAGGED)
def _clip(op: Operation, a: Any, *bounds: Any, **named: Any) -> Value:
    named.update(zip(("a_min", "a_max"), bounds, strict=False))
    given = {name: x for name, x in named.items() if x is not None}
    if others := given.keys() - {"a_min", "a_max", "min", "max"}:
        raise Unsupported(f"the argument {min(others)}")

    def clipped(x: Number, *limits: Any) -> Any:
        return clip(x, **dict(zip(given, limits, strict=True)))

    return _by_number(op, clipped, a, *given.values(), may_be_missing=True)


@lowers(
    np.digitize,
    GROUP,
    "np.digitize(e.n, [1, 2, 4])",
    "np.digitize(e.grid, [2, 0.5, -1], right=True)",
    limit=_TABLE_LIMIT,
)
def _digitize(op: Operation, x: Any, bins: Any, right: bool = False) -> Value:
    edges, side = _table(bins), "left" if right else "right"
    if len(edges) > 1 and edges[0] > edges[-1]:
        return _by_number(op, lambda x: len(edges) - _place_among(edges[::-1], x, side), x)
    return _by_number(op, lambda x: _place_among(edges, x, side), x)


@lowers(np.searchsorted, GROUP, "np.searchsorted([0, 2, 2, 3], e.n)", limit=_SORTED_LIMIT)
def _searchsorted(op: Operation, a: Any, v: Any, side: str = "left", sorter: Any = None) -> Value:
    table = _table(a) if sorter is None else _table(a)[_table(sorter)]
    return _by_number(op, lambda x: _place_among(table, x, side), v)


@lowers(np.isin, GROUP, "np.isin(e.n, [3, 1])", limit=_TABLE_LIMIT)
def _isin(
    op: Operation, element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False, **_: Any
) -> Value:
    members = np.unique(_table(test_elements))
    members = members.astype(np.uint8) if members.dtype.kind == "b" else members[~np.isnan(members)]

    def is_member(x: Number) -> Any:
        table = members
        if x.dtype.kind in "iu" and table.dtype.kind in "iu":  # as reals, large event numbers would be rounded
            table = table[(table >= np.iinfo(x.dtype).min) & (table <= np.iinfo(x.dtype).max)].astype(x.dtype)
        after = _place_among(table, x, "right")
        found = (after > 0) & (_entry(table, after - 1) == x)
        return ~found if invert else found

    return _by_number(op, is_member, element)


@lowers(np.interp, GROUP, "np.interp(e.grid, [-1, 0, 2], [5, 1, 2])", limit=f"{_SORTED_LIMIT}; `period`")
def _interp(op: Operation, x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Value:
    knots, heights = (_table(each).astype(np.float64) for each in (xp, fp))
    if period is not None:
        raise Unsupported("the argument period")
    with np.errstate(all="ignore"):
        # No number lies between two equal knots.
        slopes = np.where(np.diff(knots) == 0, 0, np.diff(heights) / np.diff(knots))
    if len(knots) < 2 or not all(np.isfinite(each).all() for each in (knots, heights, slopes)):
        raise Unsupported("its table has only one point, or is not finite")
    below = heights[0] if left is None else np.float64(left)
    above = heights[-1] if right is None else np.float64(right)

    def height(x: Number) -> Any:
        x = x.astype(np.float64)
        piece = _place_among(knots, x, "right") - 1
        between = _entry(slopes, piece) * (x - _entry(knots, piece)) + _entry(heights, piece)
        return np.where(x < knots[0], below, np.where(x > knots[-1], above, between))

    return _by_number(op, height, x)


@lowers(np.polyval, GROUP, "np.polyval([0.5, -2, 1], e.grid)", limit=_TABLE_LIMIT)
def _polyval(op: Operation, p: Any, x: Any) -> Value:
    coefficients = _table(p)
    if coefficients.ndim != 1:
        raise Unsupported("its coefficients are arrays")

    def polynomial(x: Number) -> Any:
        total = np.zeros_like(x)
        for coefficient in coefficients:
            total = total * x + coefficient
        return total

    return _by_number(op, polynomial, x)


@lowers(np.select, GROUP, "np.select([e.n > 2, e.n > 0], [e.n, 0.5], default=-1)", limit=_LIMIT)
def _select(op: Operation, condlist: Any, choicelist: Any, default: Any = 0) -> Value:
    if not all(isinstance(each, (list, tuple)) for each in (condlist, choicelist)):
        raise Unsupported("its conditions or choices are one array")
    count, item = len(condlist), leaf_type(op.result.item)
    if not isinstance(item, ak.types.NumpyType):
        raise Unsupported("its choices are not numbers")

    def chosen(*items: Any) -> Number:
        conditions, (*choices, result) = items[:count], [as_expr(x, item.primitive) for x in items[count:]]
        for condition, choice in zip(conditions[::-1], choices[::-1], strict=True):
            result = s.select(as_expr(condition), choice, result)
        return Number(op.scope, result)

    return _by_number(op, chosen, *condlist, *choicelist, default)
