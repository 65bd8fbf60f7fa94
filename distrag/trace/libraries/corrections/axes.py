"""The bin that correctionlib gives a value. The arithmetic is in its order, so that edges fall on the same side."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr
from distrag.trace.libraries.corrections.correctionlib_adapter import reals
from distrag.trace.libraries.corrections.formulas import REAL
from distrag.trace.libraries.corrections.tables import entry, runs


class Bin(NamedTuple):
    """Unless the flow rule is "clamp", `number` means nothing where the value is `outside`."""

    number: Expr
    total: Expr
    outside: Expr


def bin_of(axes: Sequence[Any], which: Expr, flow: str, x: Expr) -> Bin:
    """On the axis `axes[which]`. They are all uniform, or all lists of edges."""
    return (_uniform if isinstance(axes[0], dict) else _listed)(axes, which, flow, s.cast(x, REAL))


def _fraction(x: Expr, low: Expr, high: Expr, flow: str) -> Expr:
    z = s.div(s.sub(x, low), s.sub(high, low))
    return s.sub(z, s.apply("floor", z)) if flow == "wrap" else z


def _uniform(axes: Sequence[Any], which: Expr, flow: str, x: Expr) -> Bin:
    """NaN is not outside, and gives the most negative index. Rounding can give the index `count`."""
    low, high = (entry(reals([axis[end] for axis in axes]), which, end) for end in ("low", "high"))
    count = entry([axis["n"] for axis in axes], which, "bins")
    index = s.cast(s.mul(s.cast(count, REAL), _fraction(x, low, high, flow)), s.INDEX)
    below, above = s.lt(x, low), s.le(high, x)
    if flow == "clamp":
        index = s.select(below, 0, s.select(above, s.sub(count, 1), index))
    return Bin(index, count, s.FALSE if flow in ("clamp", "wrap") else s.either(below, above))


def _listed(axes: Sequence[Any], which: Expr, flow: str, x: Expr) -> Bin:
    """NaN lies above the last edge."""
    texts, start, length = runs(axes, which)
    edges, count = s.data(reals(texts)), s.sub(length, 1)
    if flow == "wrap":
        low, high = s.lookup(edges, start), s.lookup(edges, s.add(start, count))
        x = s.add(low, s.mul(_fraction(x, low, high, flow), s.sub(high, low)))
    if flow == "clamp":
        return Bin(nearest_bin(edges, start, length, count, x), count, s.FALSE)
    index = s.sub(s.search(edges, start, s.add(start, length), x), 1)
    return Bin(index, count, s.either(s.lt(index, 0), s.le(count, index)))


def nearest_bin(edges: Expr, start: Expr, length: Expr, count: Expr, x: Expr) -> Expr:
    """Of `count` bins, with `length` of the `edges` from `start` on. NaN is in the last."""
    index = s.sub(s.search(edges, start, s.add(start, length), x), 1)
    return s.greatest(s.least(index, s.sub(count, 1)), 0)
