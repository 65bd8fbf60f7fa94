"""Finds the loops that need nothing of their row. They can run over the content of many rows at once."""

from __future__ import annotations

from dataclasses import replace

from distrag.compiler.ir import loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, walk
from distrag.compiler.ir.loops import FIRST_LEVEL, ROW
from distrag.compiler.ir.ops import Trait, having
from distrag.compiler.passes.body import Body, Flat

_NEEDS_ROW = having(Trait.NEEDS_ROW)


def of_item(expr: Expr, length: Expr, level: int) -> Expr | None:
    """The expression as a function of the place in the content; None if it needs the row, or has loops or checks."""
    own = ROW | 1 << level
    place = s.add(length.args[0], s.var(level))
    if expr.free & ~own or any(part.op in _NEEDS_ROW for part in walk([expr])):
        return None
    if any(part.op == "var" for part in loops.dependents([expr], own, leaves={place})):
        return None
    return loops.replacer({place: s.var(FIRST_LEVEL)}, own)(expr)


def flatten(body: Body) -> Body:
    """Makes a `Flat` of the loops over all items of each packed list."""
    staying: list[Expr] = []
    moved: dict[Expr, list[Expr]] = {}
    for statement in body.statements:
        is_whole = statement.op == "for" and statement.args[0] is s.ZERO and statement.args[1] in body.packed
        if is_whole and (for_item := of_item(statement.args[-1], length := statement.args[1], statement.attr)):
            moved.setdefault(length, []).append(for_item)
        else:
            staying.append(statement)
    return replace(body, statements=staying, flats=[Flat(*pair) for pair in moved.items()])
