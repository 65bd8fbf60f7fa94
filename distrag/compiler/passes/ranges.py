"""Bounds on indices, so that those which fit 32 bits can be kept in 32 bits."""

from __future__ import annotations

from collections.abc import Sequence

from distrag.compiler.ir.expr import Expr
from distrag.compiler.ir.scalar import INDEX
from distrag.compiler.passes.tidy import MOST_ITEMS

Range = tuple[int, int]
ARITHMETIC = frozenset({"add", "subtract", "minimum", "maximum"})


def _if_narrow(low: int, high: int) -> Range | None:
    return (low, high) if low >= -(2**31) and high < 2**31 else None


def range_of(expr: Expr, args: Sequence[Range | None]) -> Range | None:
    """The least and greatest value, from those of the operands; None unless they are known to be narrow."""
    op = expr.op
    if expr.dtype != INDEX:
        return None
    if op == "const":
        return _if_narrow(expr.attr, expr.attr)
    if op in ("offset", "length"):
        return 0, MOST_ITEMS
    if op == "cast" and expr.args[0].dtype == "bool":
        return 0, 1
    if op not in ARITHMETIC and op != "select":
        return None
    a, b = args[-2:]
    if a is None or b is None:
        return None
    if op == "add":
        return _if_narrow(a[0] + b[0], a[1] + b[1])
    if op == "subtract":
        return _if_narrow(a[0] - b[1], a[1] - b[0])
    return min(a[0], b[0]), max(a[1], b[1])
