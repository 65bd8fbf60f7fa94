"""Rough costs of expressions, in additions. They decide only where work is done, never what it gives."""

from __future__ import annotations

from collections.abc import Iterable

from distrag.compiler.ir.expr import Expr
from distrag.compiler.ir.loops import FIRST_LEVEL
from distrag.compiler.ir.ops import COSTLY, INLINE

_COSTLY_STEP = 10
# How often a loop over a list is taken to run.
ITEMS = 4


def cost_of(parts: Iterable[Expr], level: int = FIRST_LEVEL) -> int:
    """What these nodes cost, without their operands, for each value of the variable of this level."""
    return sum(
        (_COSTLY_STEP if part.op in COSTLY else 1) * ITEMS ** max(part.free.bit_length() - 1 - level, 0)
        for part in parts
        if part.op not in INLINE and part.op != "var"
    )
