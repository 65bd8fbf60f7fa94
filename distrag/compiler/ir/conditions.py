"""The parts of a condition, and what is known to hold inside branches and loops."""

from __future__ import annotations

from collections.abc import Callable

from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr


def conjuncts(condition: Expr) -> list[Expr]:
    """The conditions that `and` has joined into this one."""
    return [x for arg in condition.args for x in conjuncts(arg)] if condition.op == "logical_and" else [condition]


def conditions_for(expr: Expr, k: int, split: Callable[[Expr], list[Expr]] = conjuncts) -> list[Expr]:
    """What holds whenever operand `k` has a say in the node. `split` gives what follows from a condition."""
    if expr.op == "for" and k == len(expr.args) - 1:
        return [s.lt(s.var(expr.attr), expr.args[2])]
    if expr.op in ("if", "select", "logical_and") and k == 1:
        return split(expr.args[0])
    return [s.negate(expr.args[0])] if (expr.op, k) in (("select", 2), ("logical_or", 1)) else []
