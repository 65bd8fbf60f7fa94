"""The body of a launch, which passes rewrite one after another until a device renders it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from distrag.compiler.ir import loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr


class Flat(NamedTuple):
    """Statements for each item of a tidy list, in which the row's variable is the item's place in the content."""

    length: Expr
    statements: Sequence[Expr]

    @property
    def limits(self) -> tuple[Expr, ...]:
        """The place is less than each of these."""
        return self.length.args[2:]


class ItemBuffer(NamedTuple):
    """`value` for each item of a tidy list, or if `is_summed`, its total over the earlier items."""

    length: Expr
    value: Expr
    is_summed: bool


@dataclass(frozen=True)
class Body:
    """Statements for each row, which may run in any order. The row is less than `limit`.

    They are right, and safe to run, only where `is_tidy` holds. `packed` gives, for the length of each list that
    starts where the last row's ended, its offsets. `buffers` are filled first, and `staged` nodes read them.
    """

    statements: Sequence[Expr]
    limit: Expr
    is_tidy: Expr = s.TRUE
    packed: Mapping[Expr, Expr] = field(default_factory=dict)
    flats: Sequence[Flat] = ()
    buffers: Sequence[ItemBuffer] = ()

    def rewritten(self, rewrite: Callable[[Sequence[Expr]], Sequence[Expr]]) -> Body:
        """The body with the rows' statements rewritten, and apart from them those of each flat loop."""
        flats = [flat._replace(statements=rewrite(flat.statements)) for flat in self.flats]
        return replace(self, statements=rewrite(self.statements), flats=flats)


Pass = Callable[[Body], Body]
# Each is given the name of every pass that runs, and what it made. The tests put the verifier here.
observers: list[Callable[[str, Body], None]] = []


def observed(name: str, body: Body) -> Body:
    for observer in observers:
        observer(name, body)
    return body


def run_passes(passes: Iterable[Pass], body: Body) -> Body:
    for each in passes:
        body = observed(each.__name__, each(body))
    return body


def merge(body: Body) -> Body:
    """Leaves one statement for the rows and one for each flat loop, in which equal loops and guards are shared."""
    return body.rewritten(lambda statements: [loops.merge(statements)])
