"""What the sorts and the folds share: arrays that live for one launch, and the search for work to take out."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import count

from distrag.compiler.ir import loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, node, walk
from distrag.compiler.ir.ops import LOOPS


class Temporaries:
    """Makes the arrays that pass between the steps of one launch. They are results with negative numbers."""

    def __init__(self) -> None:
        self._numbers = count(-1, -1)

    def new(self, dtype: str) -> Expr:
        return node("result", dtype, (), next(self._numbers))


def temporary_in(leaf: Expr) -> Expr | None:
    """The temporary that a kernel's argument is, or is the size of."""
    array = leaf.args[0] if leaf.op == "size" else leaf
    return array if array.op == "result" and array.attr < 0 else None


def has_loops(*exprs: Expr) -> bool:
    return any(part.op in LOOPS for part in walk(exprs))


def once_a_row(statements: Iterable[Expr], op: str) -> list[Expr]:
    """The nodes of this kind that depend on the row and on no other loop."""
    return [part for part in walk(statements) if part.op == op and part.free == loops.ROW]


def _guards(statement: Expr) -> Iterator[Expr]:
    while statement.op in ("if", "cursor"):
        if statement.op == "if":
            condition = statement.args[0]
            if condition.free & ~loops.ROW or has_loops(condition):
                return
            yield condition
        elif has_loops(statement.args[1]):
            return
        statement = statement.args[-1]


def is_needed(statements: Iterable[Expr], *exprs: Expr) -> Expr:
    """A cheap condition without which the row uses none of these expressions, all of which have loops."""
    return s.either(*[s.both(*_guards(x)) for x in statements if not set(walk([x])).isdisjoint(exprs)])
