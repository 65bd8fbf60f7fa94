"""Two programs in one: a fast one that checks what it assumes of the data, and a general one for when that is false.

An operation gives both forms, as selections on `assumed()`. It states its assumption as a check that fails with
`WRONG_ASSUMPTION`. Before `lift`, one form or the other is taken throughout.
"""

from __future__ import annotations

from distrag.compiler.ir import loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, bottom_up, memo, node
from distrag.compiler.ir.loops import Cursor, Guard, Loop, Steps
from distrag.compiler.ir.values import Failure


class WrongAssumption(Exception):
    """The general program must run instead."""


WRONG_ASSUMPTION = Failure(WrongAssumption, "one row has {0} items in one array, and {1} in another")


def assumed() -> Expr:
    return node("assumed", "bool")


def decided(expr: Expr, assumes: bool) -> Expr:
    """The expression in the fast program if it `assumes`, else in the general one."""
    flag, done = assumed(), memo(f"decided {assumes}")
    done[flag] = s.TRUE if assumes else s.FALSE

    def operands(part: Expr) -> tuple[Expr, ...]:
        return (part.args[1 if assumes else 2],) if part.op == "select" and part.args[0] is flag else part.args

    for part in bottom_up(expr, done, operands):
        args = tuple(map(done.__getitem__, operands(part)))
        if args == part.args:
            done[part] = part
        else:
            done[part] = loops.rebuilt(part, args) if len(args) == len(part.args) else args[0]
    found: Expr = done[expr]
    return found


def decided_steps(steps: Steps, assumes: bool) -> Steps:
    """Every loop stays, with its variable."""
    result: Steps = ()
    for step in steps:
        if isinstance(step, Guard):
            result = loops.guarded(result, decided(step.condition, assumes))
        else:
            head = [decided(part, assumes) for part in step[1:]]
            result += (Loop(step.level, *head) if isinstance(step, Loop) else Cursor(step.level, *head),)
    return result
