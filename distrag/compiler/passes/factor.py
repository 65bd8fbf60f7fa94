"""Turns a choice between one costly function of two arguments into that function of the chosen argument.

Concatenated lists give such choices. A GPU's warp would run both sides, and so would any thread where several choices
share them.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.cost import Work
from distrag.compiler.ir.expr import Expr, rewriter
from distrag.compiler.ir.ops import UFUNCS
from distrag.compiler.passes.body import Body


def _are_alike(a: Expr, b: Expr) -> bool:
    is_arithmetic = a.op == "cast" or a.op in UFUNCS
    return is_arithmetic and a.op == b.op and [x.dtype for x in a.args] == [x.dtype for x in b.args]


def factor(body: Body) -> Body:
    work = Work()

    @cache
    def choose(condition: Expr, a: Expr, b: Expr) -> Expr:
        # Work that the condition's own loop does not repeat is hoisted as it is.
        innermost = 1 << condition.free.bit_length() >> 1
        if a is b or not a.costly & b.costly & innermost or not _are_alike(a, b):
            return s.select(condition, a, b)
        return s.build(a.op, a.dtype, tuple([choose(condition, x, y) for x, y in zip(a.args, b.args, strict=True)]))

    def rule(expr: Expr) -> Expr:
        if expr.op != "select":
            return expr
        # Where the condition has computed both sides already, there is nothing to spare.
        condition, *sides = expr.args
        return expr if condition.costly and not all(work(x) & ~work(condition) for x in sides) else choose(*expr.args)

    return replace(body, statements=list(map(rewriter(rule), body.statements)))
