"""Bins and cells as coffea finds them: a value outside the edges counts for the nearest bin, and NaN for the last."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, Unsupported
from distrag.trace.libraries.corrections.axes import nearest_bin
from distrag.trace.numbers import Number, as_expr


def stored(values: np.ndarray) -> Expr:
    """A flat run-time table, in this machine's byte order."""
    if values.dtype.name not in s.DTYPES or isinstance(values, np.ma.MaskedArray):
        raise Unsupported(f"its table is a {type(values).__name__} of {values.dtype.name}")
    return s.data(values.astype(values.dtype.name).ravel())


def require_edges(edges: np.ndarray) -> None:
    """Among edges that are out of order, NumPy's search finds a bin that depends on the items before."""
    if edges.ndim != 1 or edges.dtype.name not in s.DTYPES or not len(edges) or not np.all(edges[:-1] <= edges[1:]):
        raise Unsupported("one of its axes is not a list of ascending numbers")


def bin_among(edges: np.ndarray, x: Number, count: int) -> Expr:
    require_edges(edges)
    if count < 1:
        raise Unsupported("one of its axes has no bin")
    dtype = np.promote_types(edges.dtype, x.dtype)
    table = stored(edges.astype(dtype))
    return nearest_bin(table, s.ZERO, s.size(table), s.param(count, role="bins"), as_expr(x, dtype))


def cell_of(axes: Sequence[np.ndarray], inputs: Sequence[Number], shape: Sequence[int]) -> Expr:
    """The place in a flattened array of this shape."""
    if not len(axes) == len(inputs) == len(shape):
        raise Unsupported("its table has not one dimension for each axis")
    place = s.ZERO
    for edges, x, count in zip(axes, inputs, shape, strict=True):
        place = s.add(s.mul(place, s.param(count, role="bins")), bin_among(edges, x, count))
    return place
