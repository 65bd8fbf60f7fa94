"""Rough costs of expressions, in additions. They decide only where work is done, never what it gives."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from itertools import chain
from operator import or_

from distrag.compiler.ir.expr import Expr, bottom_up
from distrag.compiler.ir.loops import FIRST_LEVEL
from distrag.compiler.ir.ops import COSTLY, INLINE

# A model's trees or layers, and a user's function, hide loops of their own.
_STEPS = dict.fromkeys(COSTLY, 10) | {"vector": 500, "extern": 100}
# How often a loop over a list is taken to run.
ITEMS = 4
# A value of the row that costs so much repays one more branch.
HEAVY = 200


def cost_of(parts: Iterable[Expr], level: int = FIRST_LEVEL) -> int:
    """What these nodes cost, without their operands, for each value of the variable of this level."""
    return sum(
        _STEPS.get(part.op, 1) * ITEMS ** max(part.free.bit_length() - 1 - level, 0)
        for part in parts
        if part.op not in INLINE and part.op != "var"
    )


class Work:
    """Tells which costly nodes expressions need, as a set of bits. Only those with no variable outside `mask` count."""

    def __init__(self, mask: int = -1) -> None:
        self._mask, self._count = mask, 0
        self._found: dict[Expr, int] = {}

    def __call__(self, *roots: Expr) -> int:
        for expr in chain.from_iterable(bottom_up(root, self._found) for root in roots):
            is_own = expr.op in COSTLY and not expr.free & ~self._mask
            self._found[expr] = reduce(or_, [self._found[arg] for arg in expr.args], is_own << self._count)
            self._count += is_own
        return reduce(or_, [self._found[root] for root in roots], 0)
