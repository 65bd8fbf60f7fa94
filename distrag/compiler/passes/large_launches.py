"""Keeps short the kernels of launches with very many statements, by joining their results or by dividing them.

Statements have the same shape if they differ only in run-time numbers and tables, and in the results that they write.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from distrag.compiler.ir import loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, bottom_up, node, walk
from distrag.compiler.ir.ops import NESTS
from distrag.compiler.passes.reroll import FEWEST_COPIES

# Fewer statements compile in a few seconds as they are, and run faster than a loop over them would.
MANY_STATEMENTS = 200
# The nodes in one piece of a launch, beyond those that its first statement needs.
PIECE_NODES = 2500


class View(NamedTuple):
    """A result that is a range of cells in another."""

    whole: int
    start: int
    stop: int


def _by_shape(statements: Sequence[Expr]) -> list[list[Expr]]:
    """The statements in groups of one shape."""
    shapes: dict[Expr, int] = {}
    numbers: dict[object, int] = {}
    groups: defaultdict[int, list[Expr]] = defaultdict(list)
    for statement in statements:
        for expr in bottom_up(statement, shapes):
            op, attr = expr.op, expr.attr
            attr = attr[1] if op == "param" else attr[0] if op == "update" else None if op == "data" else attr
            shapes[expr] = numbers.setdefault((op, expr.dtype, attr, *map(shapes.__getitem__, expr.args)), len(numbers))
        groups[shapes[statement]].append(statement)
    return list(groups.values())


def divided(statements: Sequence[Expr]) -> list[list[Expr]]:
    """The statements in pieces. Each computes anew what they share, so it gets at least as much work of its own."""
    pieces: list[list[Expr]] = []
    seen: set[Expr] = set()
    room = 0
    for group in _by_shape(statements):
        is_one_loop = len(group) >= FEWEST_COPIES and len({_target(statement) for statement in group}) == 1
        for together in [group] if is_one_loop else [[statement] for statement in group]:
            if len(seen) >= room:
                seen = set(walk(together[:1]))
                room = len(seen) + max(len(seen), PIECE_NODES)
                pieces.append([])
            seen.update(list(walk(together[:1], seen)))
            pieces[-1] += together
    return pieces


def _target(statement: Expr) -> Expr | None:
    while statement.op in NESTS:
        statement = statement.args[-1]
    return statement.attr[1] if statement.op == "update" else None


def constant_length(length: Expr) -> int | None:
    """The length, if it is a product of numbers that are known by now, as a histogram's number of bins is."""
    if length.op == "multiply":
        a, b = map(constant_length, length.args)
        return None if a is None or b is None else a * b
    if length.op == "param" and s.given_number(length) is None:
        return int.from_bytes(length.attr[0], "little", signed=True)
    return length.attr if length.op == "const" else None


def worth_joining(statements: Sequence[Expr]) -> set[int]:
    """The results that many statements of one shape write. Laid end to end, they let `reroll` make one loop."""
    groups = _by_shape(statements) if len(statements) >= MANY_STATEMENTS else []
    written = [{x.attr for x in map(_target, group) if x} for group in groups if len(group) >= FEWEST_COPIES]
    return {result for results in written if len(results) > 1 for result in results}


def with_joined_results(statement: Expr, views: Mapping[int, View]) -> Expr:
    """The statement, writing to its part of a joined result. An index outside that part writes nothing."""

    def moved(last: Expr) -> Expr:
        if last.op != "update" or last.attr[1].attr not in views:
            return last
        (kind, result), (index, value) = last.attr, last.args
        whole, start, stop = views[result.attr]
        is_inside = s.lt(s.cast(index, "uint64"), s.param(stop - start, "uint64", "cells"))
        index = s.select(is_inside, s.add(index, s.param(start, role="first cell")), -1)
        return node("update", "void", (index, value), (kind, node("result", result.dtype, (), whole)))

    return loops.retarget(statement, moved) if views else statement
