"""Moves work out of the rows' short loops, into long loops over a block's items that the processor vectorises.

Two kinds of work repay that even if a guard would have skipped most of it: a series, such as a sine, of an item's
own columns; and the counts and integer sums of such items, which are differences of running totals.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from distrag.compiler.ir import loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, bottom_up, memo, node, with_args
from distrag.compiler.ir.loops import ROW, Guard, Loop
from distrag.compiler.ir.ops import COSTLY, Trait, having
from distrag.compiler.passes.body import Body, ItemBuffer
from distrag.compiler.passes.flatten import of_item

_NO_VECTOR_CODE = having(Trait.NEEDS_ROW | Trait.SERIAL)
# `host_math.h` has these in float32.
SERIES = frozenset("sin cos exp sinh cosh tanh log arcsinh hypot arctan2".split())
# With more they leave the cache, and the rest is left to the rows.
_MOST_BUFFERS = 32
_MOST_LIGHT_PARTS = 48


def has_quick_form(expr: Expr) -> bool:
    """Whether `blocks.h` has a version of this function without branches."""
    if expr.op in SERIES:
        return expr.dtype == "float32"
    return expr.op == "shortcut" or (expr.op == "remainder" and s.is_float(expr.dtype))


def _is_quick(expr: Expr) -> bool:
    if expr.op in COSTLY:
        return expr.op == "sqrt" or has_quick_form(expr)
    return expr.op not in _NO_VECTOR_CODE


def holds_throughout(test: Callable[[Expr], bool], expr: Expr) -> bool:
    """Whether every part passes the test. Many statements may share their parts, so the answers are kept."""
    known: dict[Expr, bool] = memo(test.__qualname__)
    for part in bottom_up(expr, known):
        known[part] = test(part) and all(map(known.__getitem__, part.args))
    return known[expr]


def vectorises(expr: Expr) -> bool:
    """Whether it is cheaper to evaluate every part than to branch."""
    return holds_throughout(_is_quick, expr)


def is_light(parts: Collection[Expr]) -> bool:
    """Whether evaluating these one by one costs about as much as a mispredicted branch."""
    return len(parts) <= _MOST_LIGHT_PARTS and all(_is_quick(part) and part.op not in SERIES for part in parts)


def stage_items(body: Body) -> Body:
    """Gives the body its `buffers`, and makes its statements read them."""
    stager = _Stager(body.packed)
    statements = list(map(stager, body.statements))
    return replace(body, statements=statements, buffers=list(stager.buffers))


class _Stager:
    """Rewrites expressions to read buffers."""

    def __init__(self, packed: Iterable[Expr]) -> None:
        self.lengths = {length.args[0]: length for length in packed}
        self.buffers: dict[ItemBuffer, int] = {}
        self._places: dict[Expr, frozenset[Expr | None]] = {}
        self._done: dict[Expr, Expr] = {}

    def __call__(self, expr: Expr) -> Expr:
        if not expr.free & ROW:
            return expr
        if expr not in self._done:
            staged = (self._series(expr) or self._total(expr)) if len(self.buffers) < _MOST_BUFFERS else None
            self._done[expr] = staged or with_args(expr, map(self, expr.args))
        return self._done[expr]

    def _list_at(self, place: Expr) -> Expr | None:
        return self.lengths.get(place.args[0] if place.op == "add" else place)

    def _places_read(self, expr: Expr) -> frozenset[Expr | None]:
        """The places in lists' contents that it reads, and None if it needs anything else."""
        if expr not in self._places:
            length = self._list_at(expr.args[1]) if expr.op == "load" and not expr.attr else None
            if length and expr.args[0].op == "column" and expr.args[2] in length.args[2:]:
                self._places[expr] = frozenset({expr.args[1]})
            elif expr.op == "var" or expr.dtype == "void" or not _is_quick(expr):
                self._places[expr] = frozenset({None})
            else:
                self._places[expr] = frozenset().union(*map(self._places_read, expr.args))
        return self._places[expr]

    def _read(self, buffer: ItemBuffer, place: Expr) -> Expr:
        number = self.buffers.setdefault(buffer, len(self.buffers))
        return node("staged", buffer.value.dtype, (place,), number)

    def _series(self, expr: Expr) -> Expr | None:
        """A read of a buffer, if the expression has a series and needs only the columns of one item."""
        if not expr.costly or len(self._places_read(expr)) != 1:
            return None
        (place,) = self._places_read(expr)
        if place is None or not (length := self._list_at(place)):
            return None
        value = loops.replacer({place: s.var(loops.FIRST_LEVEL)}, place.free)(expr)
        if not any(part.op in SERIES for part in loops.dependents([value], ROW)):
            return None
        buffer, place = ItemBuffer(length, value, is_summed=False), self(place)
        # One item of each list does not repay a buffer of its own.
        return self._read(buffer, place) if place.free >= 2 * ROW or buffer in self.buffers else None

    def _total(self, fold: Expr) -> Expr | None:
        """A difference of running totals, if this is an integer sum, `any` or `all` over the row's whole list."""
        if fold.op != "fold" or fold.free != ROW or s.is_float(fold.dtype):
            return None
        if fold.attr not in ("add", "logical_or", "logical_and"):
            return None
        steps, last = loops.unnest(fold.args[0], loops.FIRST_LEVEL + 1)
        guards = [step.condition for step in steps if isinstance(step, Guard)]
        if len(steps) != len(guards) + 1 or not isinstance(loop := steps[0], Loop) or last.op != "yield":
            return None
        if loop.start is not s.ZERO or loop.stop not in self.lengths.values():
            return None
        term = s.negate(last.args[0]) if fold.attr == "logical_and" else last.args[0]
        # A count needs only 32 bits, and vector code then takes twice as many items at once.
        if term is s.ONE:
            term = s.TRUE
        elif term.op == "cast" and term.args[0].dtype == "bool":
            term = term.args[0]
        term = s.select(s.both(*guards), s.cast(term, "int32") if term.dtype == "bool" else term, 0)
        value = of_item(term, loop.stop, loop.level)
        if value is None or not vectorises(value):
            return None
        buffer, start = ItemBuffer(loop.stop, value, is_summed=True), loop.stop.args[0]
        total = s.sub(self._read(buffer, s.add(start, loop.stop)), self._read(buffer, start))
        return s.eq(total, 0) if fold.attr == "logical_and" else s.cast(total, fold.dtype)
