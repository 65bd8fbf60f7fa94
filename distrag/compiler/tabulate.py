"""Computes a costly function of one list item once, where nested loops would revisit the item."""

from __future__ import annotations

from distrag.compiler import loops
from distrag.compiler import scalar as s
from distrag.compiler.expr import STATEMENTS, Expr, with_args
from distrag.compiler.loops import Loop

_NOT_NUMBERS = STATEMENTS | {"pick", "table", "argsort"}


def tabulate(body: Expr, rows: Expr) -> Expr:
    """Rewrite the body of the loop over rows."""
    done: dict[object, Expr] = {}

    def visit(expr: Expr, around: tuple[Loop, ...]) -> Expr:
        if not expr.args:
            return expr
        # The innermost loop that it depends on, and those outside: it is hoisted out of the others.
        around = tuple(loop for loop in around if loop.level < expr.free.bit_length())
        key = (expr, around)
        if key not in done:
            done[key] = rewrite(expr, around)
        return done[key]

    def rewrite(expr: Expr, around: tuple[Loop, ...]) -> Expr:
        if expr.op == "for" and expr.attr != loops.VARIATION:
            *head, inner = expr.args
            return with_args(
                expr, [*[visit(arg, around) for arg in head], visit(inner, (*around, Loop(expr.attr, *head)))]
            )
        if expr.op in _NOT_NUMBERS or len(around) < 2 or not _is_revisited(expr, around):
            return with_args(expr, [visit(arg, around) for arg in expr.args])
        loop = around[-1]
        if expr.free != loop.extent.free | 1 << loop.level:
            # It is a function of two items. Tables of the single items may leave nothing costly.
            expr = with_args(expr, [visit(arg, around) for arg in expr.args])
            if not _is_revisited(expr, around):
                return expr
        table = loops.table((loops.upto(loop.level, loop.extent),), expr, loop.extent)
        return s.load(table, s.var(loop.level), loop.extent)

    return visit(body, (loops.upto(loops.FIRST_LEVEL, rows),))


def _is_revisited(expr: Expr, around: tuple[Loop, ...]) -> bool:
    loop = around[-1]
    if expr.free.bit_length() != loop.level + 1 or not expr.costly >> loop.level & 1:
        return False
    outer = (expr.free | loop.extent.free) & ~(1 << loop.level)
    # The first loop of a combination stops early; it shares the table of those inside it.
    repeats = around[-2].level >= outer.bit_length() or (loop.start is s.ZERO and loop.stop is not loop.extent)
    return repeats and outer != 0
