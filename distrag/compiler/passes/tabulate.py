"""Computes a costly function of one list item once, where loops would come back to the item.

That is so in an inner loop, as over the second items of pairs. `remember` does the same for separate loops.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from distrag.compiler.ir import loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, walk, with_args
from distrag.compiler.ir.loops import VARIATION, Loop
from distrag.compiler.ir.ops import NUMBERS
from distrag.compiler.passes.body import Body

# Two loops over one selection usually become one loop, and then need no table.
_MANY_LOOPS = 3


def tabulate(body: Body) -> Body:
    """Flat loops have no inner loops over lists, and stay as they are."""
    return replace(body, statements=[_tabulated(statement, body.limit) for statement in body.statements])


def _tabulated(statement: Expr, rows: Expr) -> Expr:
    done: dict[object, Expr] = {}
    selections = Counter(x.args[-1].args[0] for x in walk([statement]) if x.op == "for" and x.args[-1].op == "if")

    def visit(expr: Expr, around: tuple[Loop, ...]) -> Expr:
        if not expr.args:
            return expr
        # It is hoisted out of the innermost loops that it does not depend on.
        while around and not expr.free >> around[-1].level & 1:
            around = around[:-1]
        key = (expr, around)
        if key not in done:
            done[key] = rewrite(expr, around)
        return done[key]

    def inside(expr: Expr, around: tuple[Loop, ...]) -> Expr:
        return with_args(expr, [visit(arg, around) for arg in expr.args])

    def rewrite(expr: Expr, around: tuple[Loop, ...]) -> Expr:
        if expr.op == "for":
            head = [visit(x, around) for x in expr.args[:-1]]
            return with_args(expr, [*head, visit(expr.args[-1], (*around, Loop(expr.attr, *head)))])
        if expr.op not in NUMBERS or len(around) < 2:
            return inside(expr, around)
        loop, shared = around[-1], selections[expr] >= _MANY_LOOPS
        if not _is_revisited(expr, around, shared):
            return inside(expr, around)
        every = loops.upto(loop.level, loop.extent)
        if shared or expr.free != loop.extent.free | 1 << loop.level:
            # Tables of its parts may leave nothing costly, as for a function of two items.
            expr = inside(expr, around)
            if not _is_revisited(expr, around, shared):
                return expr
        else:
            expr = inside(expr, (*[outer for outer in around[:-1] if expr.free >> outer.level & 1], every))
        table = loops.table((every,), expr, loop.extent)
        return s.load(table, s.var(loop.level), loop.extent)

    return visit(statement, (loops.upto(loops.FIRST_LEVEL, rows),))


def _is_revisited(expr: Expr, around: tuple[Loop, ...], shared: bool) -> bool:
    """Whether the loops `around` evaluate it more than once for an item. It is `shared` if it guards many loops."""
    loop = around[-1]
    if loop.level == VARIATION or expr.free.bit_length() != loop.level + 1 or not expr.costly >> loop.level & 1:
        return False
    outer = (expr.free | loop.extent.free) & ~(1 << loop.level)
    # The first loop of a combination stops early; it shares the table of those inside it.
    combines = loop.start is s.ZERO and loop.stop is not loop.extent
    return outer != 0 and (shared or combines or not outer >> around[-2].level & 1)
