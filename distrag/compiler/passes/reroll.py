"""Turns statements that differ only in their constants into one loop over a table of those constants."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, node, with_args
from distrag.compiler.ir.loops import VARIATION
from distrag.compiler.passes.body import Body

# Below this the copies are cheaper than the loop, and a few similar cuts keep their own constants.
FEWEST_COPIES = 4


def reroll(body: Body) -> Body:
    return body.rewritten(_rerolled)


def _rerolled(statements: Sequence[Expr]) -> list[Expr]:
    shapes: dict[Expr, int] = {}
    numbers: dict[object, int] = {}

    def shape(expr: Expr) -> int:
        if expr not in shapes:
            attr = expr.attr[1] if expr.op == "param" else expr.attr
            key = (expr.op, expr.dtype, attr, *[shape(arg) for arg in expr.args])
            shapes[expr] = numbers.setdefault(key, len(numbers))
        return shapes[expr]

    groups: defaultdict[int, list[Expr]] = defaultdict(list)
    for statement in statements:
        groups[shape(statement)].append(statement)
    done: dict[tuple[Expr, ...], Expr] = {}
    result = []
    for group in groups.values():
        result += group if len(group) < FEWEST_COPIES else [_loop_over(group, done)]
    return result


def _loop_over(copies: list[Expr], done: dict[tuple[Expr, ...], Expr]) -> Expr:
    """The new loop goes inside the loops and guards that all copies share."""
    first = copies[0]
    if first.op in ("for", "if") and all(copy.args[:-1] == first.args[:-1] for copy in copies):
        return with_args(first, (*first.args[:-1], _loop_over([copy.args[-1] for copy in copies], done)))
    count = s.param(len(copies), role="copies")
    return node("for", "void", (s.ZERO, count, count, _unify(tuple(copies), done)), VARIATION)


def _unify(copies: tuple[Expr, ...], done: dict[tuple[Expr, ...], Expr]) -> Expr:
    first = copies[0]
    if all(copy is first for copy in copies):
        return first
    if copies not in done:
        if first.op == "param":
            table = s.data(np.frombuffer(b"".join(copy.attr[0] for copy in copies), first.dtype))
            done[copies] = s.load(table, s.var(VARIATION), s.param(len(copies), role="copies"))
        else:
            args = [_unify(column, done) for column in zip(*[copy.args for copy in copies], strict=True)]
            done[copies] = with_args(first, args)
    return done[copies]
