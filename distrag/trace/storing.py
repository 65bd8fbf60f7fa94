"""Cuts very long chains of operations, by storing a value in arrays over the partition that later launches read.

A value's expressions hold all the steps that made it. Without cuts, a kernel and the compiler's recursion would grow
with the chain, and a step that reads its operand in a loop of its own would copy all earlier steps.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby

from distrag.compiler.ir import loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr
from distrag.compiler.ir.loops import Guard, Loop, Steps
from distrag.compiler.ir.ops import BINDERS, INLINE
from distrag.compiler.ir.values import Lst, Num, Opt, Rec, Scope, Union, Value
from distrag.trace.tracer import History

# Storing costs a launch, and computes what a later selection would have spared. So the first cut comes well beyond
# the values of real analyses. Later ones keep to the size at which a compiler does most in a second.
FIRST_LINES, LATER_LINES = 5000, 800
LONGEST_CHAIN = 500
# A prime, so that in a chain that repeats itself each of the steps is measured in turn.
_MEASURED_EVERY = 13
# An expression of so many lines is cheaper to repeat than to store.
_LIGHT = 16
# A fold over the partition takes a kernel, and starting the compiler takes as long as so many lines do.
_LINES_OF_A_LAUNCH = 100


def in_steps(steps: Steps) -> Iterator[Expr]:
    return (part for step in steps for part in step if isinstance(part, Expr))


def in_value(value: Value) -> Iterator[Expr]:
    """Of a record, only the fields that have been asked for."""
    inner: Iterable[Value] = ()
    if isinstance(value, Num):
        yield value.expr
    elif isinstance(value, Opt):
        yield value.valid
        inner = [value.value]
    elif isinstance(value, Union):
        yield value.tag
        inner = value.variants
    elif isinstance(value, Rec):
        inner = value.computed()
    elif isinstance(value, Lst):
        yield from in_steps(value.steps)
        inner = [value.item]
    for each in inner:
        yield from in_value(each)


class Storer:
    """`originals` gives, for each array that it has stored, the loops that it was written in, and the value."""

    def __init__(self) -> None:
        self.originals: dict[Expr, tuple[Steps, Expr]] = {}
        self._met: Counter[int] = Counter()  # by the length of the chain

    def bounded(self, value: Value, history: History) -> Value:
        """The result of an operation, stored if it has grown too large."""
        history.chain = 1 + max([parent.chain for parent in history.parents], default=0)
        if history.chain < LONGEST_CHAIN and not (self._is_due(history.chain) and self._is_large(value)):
            return value
        history.chain = 0
        self._met.clear()
        return _Place(self).value(value)

    def _is_due(self, chain: int) -> bool:
        """Measuring is slow, and an analysis has many chains alike. So it takes the 1st, 2nd, 4th, ... of a length."""
        if chain % _MEASURED_EVERY:
            return False
        self._met[chain] += 1
        return self._met[chain].bit_count() == 1

    def _is_large(self, value: Value) -> bool:
        return self.exceeds(in_value(value), LATER_LINES if self.originals else FIRST_LINES)

    def exceeds(self, roots: Iterable[Expr], lines: int) -> bool:
        """Whether their code is longer than this. Each loop has its own copy of what depends on its variable."""
        stack: list[tuple[Expr, tuple[Expr, ...]]] = [(root, ()) for root in roots]
        seen: set[object] = set()
        while stack and lines >= 0:
            expr, around = stack.pop()
            while around and not expr.free >> around[-1].attr:
                around = around[:-1]
            if expr.op not in INLINE and expr not in self.originals and (expr, around) not in seen:
                seen.add((expr, around))
                lines -= _LINES_OF_A_LAUNCH if expr.op == "fold" and not expr.free else 1
                inside = (*around, expr) if expr.op in BINDERS else around
                # The program that assumes nothing is seldom made.
                is_assuming = expr.op == "select" and expr.args[0].op == "assumed"
                stack += [(arg, inside) for arg in (expr.args[1:2] if is_assuming else expr.args)]
        return lines < 0


@dataclass(frozen=True)
class _Place:
    """Each point of `steps` has the cell at `position` of `length`. Only those that are `alive` are ever read."""

    storer: Storer
    steps: Steps = ()
    position: Expr = s.ZERO
    length: Expr = s.ONE
    alive: Expr = s.TRUE

    def value(self, value: Value) -> Value:
        if isinstance(value, Num):
            return Num(self._number(value.expr))
        if isinstance(value, Opt):
            return Opt(self._number(value.valid), self.value(value.value))
        if isinstance(value, Union):
            return Union(self._number(value.tag), tuple(map(self.value, value.variants)))
        if isinstance(value, Rec):
            return value.map(self.value)
        if not isinstance(value, Lst):
            return value
        lst = Scope(level=loops.FIRST_LEVEL + len(loops.variables(self.steps))).open(value)
        steps, inside = self._domain(lst.steps)
        # A table's room may come from the count, so the two must agree even at a point that has no cell.
        is_kept = lst.count is not None and steps == lst.steps and not self.storer.exceeds([lst.count], _LIGHT)
        count = lst.count if is_kept else None
        return replace(lst, steps=steps, item=inside.value(lst.item), count=count)

    def _domain(self, given: Steps) -> tuple[Steps, _Place]:
        """The same points by cheap steps, and the place inside them."""
        steps: Steps = ()
        place = self
        for _, group in groupby(given, type):
            alike = list(group)
            if conditions := [step.condition for step in alike if isinstance(step, Guard)]:
                whole = s.both(*conditions)
                stored = place._number(whole)
                steps += tuple(alike) if stored is whole else (Guard(stored),)
                place = replace(place, alive=s.both(place.alive, whole))
            for loop in [step for step in alike if isinstance(step, Loop)]:
                steps += (cheap := place._loop(loop),)
                place = place._inside(cheap)
        return steps, place

    def _loop(self, loop: Loop) -> Loop:
        start, stop, extent = map(self._number, (loop.start, loop.stop, loop.extent))
        # A pass may evaluate a loop at a point that has no cell, and a table must still have room for it.
        is_within = loop.stop is loop.extent or (stop, extent) == (loop.stop, loop.extent)
        return Loop(loop.level, start, stop if is_within else s.least(stop, extent), extent)

    def _inside(self, loop: Loop) -> _Place:
        trips = loop.stop if loop.start is s.ZERO and loop.stop is loop.extent else loops.trips(loop)
        offset = s.sub(s.var(loop.level), loop.start)
        if not self.steps:
            return _Place(self.storer, (loop,), offset, trips, self.alive)
        counts = self._array(trips)
        starts = loops.scan(counts)
        self.storer.originals[starts] = self.storer.originals[counts]
        position = s.add(s.lookup(starts, self.position), offset)
        steps = (*loops.guarded(self.steps, self.alive), loop)
        return _Place(self.storer, steps, position, s.lookup(starts, self.length))

    def _number(self, expr: Expr) -> Expr:
        if not self.storer.exceeds([expr], _LIGHT):
            return expr
        # What is the same for all rows stays so.
        place = self if expr.free else _Place(self.storer)
        return s.lookup(place._array(expr), place.position)

    def _array(self, expr: Expr) -> Expr:
        value = s.select(self.alive, expr, 0)
        array = loops.scatter("set", expr.dtype, self.length, [loops.yields(self.steps, self.position, value)])
        self.storer.originals[array] = self.steps, value
        return array
