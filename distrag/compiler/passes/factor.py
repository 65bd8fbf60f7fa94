"""Turns a choice between one costly function of two arguments into that function of the chosen argument.

Concatenated lists give such choices for each item, and a GPU's warp would run both sides.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, rewriter
from distrag.compiler.ir.ops import UFUNCS
from distrag.compiler.passes.body import Body


def _are_alike(a: Expr, b: Expr) -> bool:
    is_arithmetic = a.op == "cast" or a.op in UFUNCS
    return is_arithmetic and a.op == b.op and [x.dtype for x in a.args] == [x.dtype for x in b.args]


def factor(body: Body) -> Body:
    @cache
    def choose(condition: Expr, a: Expr, b: Expr) -> Expr:
        # Work that the condition's own loop does not repeat is hoisted as it is.
        innermost = 1 << condition.free.bit_length() >> 1
        if a is b or not a.costly & b.costly & innermost or not _are_alike(a, b):
            return s.select(condition, a, b)
        return s.build(a.op, a.dtype, tuple([choose(condition, x, y) for x, y in zip(a.args, b.args, strict=True)]))

    def rule(expr: Expr) -> Expr:
        # A costly condition may have computed both sides already.
        return choose(*expr.args) if expr.op == "select" and not expr.args[0].costly else expr

    return replace(body, statements=list(map(rewriter(rule), body.statements)))
