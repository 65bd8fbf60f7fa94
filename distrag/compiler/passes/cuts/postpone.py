"""Orders a row's cuts from the cheapest on, and keeps costly work behind them.

A check is a statement with guards of its own, so no error is lost by this.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, reduce
from typing import NamedTuple

from distrag.compiler.ir import loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.conditions import conjuncts
from distrag.compiler.ir.cost import HEAVY, Work, cost_of
from distrag.compiler.ir.expr import Expr, walk, with_args
from distrag.compiler.ir.loops import ROW, VARIATION, Guard
from distrag.compiler.passes.body import Body

# Each cut nests the code one level deeper, so a statement's dearest ones stay together.
_MOST_CUTS = 24
_VARIES = 1 << VARIATION


class _Guarded(NamedTuple):
    """A statement that is no `if`, and the conditions that it has still to wait for."""

    cuts: tuple[Expr, ...]
    statement: Expr

    def after(self, passed: Iterable[Expr]) -> _Guarded:
        return self._replace(cuts=tuple([cut for cut in self.cuts if cut not in passed]))


def postpone(body: Body) -> Body:
    """It runs after `merge`, so that it sees all statements of a row at once."""
    arranger = _Arranger()
    return replace(body, statements=[arranger.arranged(x) if x.costly else x for x in body.statements])


def _behind(condition: Expr, statement: Expr) -> Expr:
    """The statement behind one more cut. Cheap cuts that follow each other share a branch."""
    if statement.op == "if":
        then = statement.args[0]
        if not condition.costly | then.costly and condition.free & _VARIES == then.free & _VARIES:
            condition, statement = s.both(condition, then), statement.args[1]
    return loops.nest((Guard(condition),), statement)


def _few(cuts: Sequence[Expr]) -> tuple[Expr, ...]:
    """The same cuts, with the last ones joined if there are too many to nest."""
    return tuple(cuts) if len(cuts) <= _MOST_CUTS else (*cuts[: _MOST_CUTS - 1], s.both(*cuts[_MOST_CUTS - 1 :]))


class _Choice(NamedTuple):
    """A value that is `chosen` where all the cuts hold, and elsewhere a constant."""

    cuts: tuple[Expr, ...]
    chosen: Expr
    otherwise: Expr


def _choice(value: Expr) -> _Choice | None:
    """The value as a choice, if it is one. A mask is, and so is what a row adds to a cutflow."""
    if value.op == "logical_and":
        return _Choice(tuple(conjuncts(value)), s.TRUE, s.FALSE)
    if value.op == "cast" and (inner := _choice(value.args[0])):
        return _Choice(inner.cuts, s.cast(inner.chosen, value.dtype), s.cast(inner.otherwise, value.dtype))
    if value.op != "select" or value.args[2].op != "const":
        return None
    condition, chosen, otherwise = value.args
    if (inner := _choice(chosen)) and inner.otherwise is otherwise:
        return inner._replace(cuts=(*conjuncts(condition), *inner.cuts))
    return _Choice(tuple(conjuncts(condition)), chosen, otherwise)


def _counted_length(count: Expr) -> Expr | None:
    """If it counts some items of one list, the length of that list."""
    if count.op != "fold" or count.attr != "add" or (loop := count.args[0]).op != "for" or loop.args[0] is not s.ZERO:
        return None
    last = loop.args[-1]
    while last.op == "if":
        last = last.args[1]
    if last.op != "yield" or loop.args[1] is not loop.args[2] or count.dtype != s.INDEX:
        return None
    term = last.args[0]
    return loop.args[1] if term is s.ONE or (term.op == "cast" and term.args[0].dtype == "bool") else None


class _Arranger:
    """Takes a statement apart into guarded ones, sorts the cuts of each, and nests them all again."""

    def __init__(self) -> None:
        self._work, self._cost = Work(ROW | _VARIES), cache(lambda expr: cost_of(walk([expr])))

    def arranged(self, statement: Expr) -> Expr:
        found = [each._replace(cuts=self._with_lengths(each.cuts)) for each in self._parts(statement, ())]
        uses = Counter(cut for each in found for cut in each.cuts)
        places = {cut: k for k, cut in enumerate(uses)}

        def turn(cut: Expr) -> tuple[int, ...]:
            # Cuts of about one cost go in an order that statements can share.
            return cut.free & _VARIES, self._tier(cut), -uses[cut], places[cut]

        return self._nested([each._replace(cuts=_few(sorted(each.cuts, key=turn))) for each in found], 0, ())

    def _parts(self, statement: Expr, cuts: tuple[Expr, ...]) -> Iterator[_Guarded]:
        """The statements inside this one, each with all its cuts. A heavy choice is written by one for each outcome."""
        if statement.op == "seq":
            for each in statement.args:
                yield from self._parts(each, cuts)
        elif statement.op == "if":
            yield from self._parts(statement.args[1], (*cuts, *conjuncts(statement.args[0])))
        elif statement.op == "for" and statement.attr == VARIATION:
            inner = self.arranged(statement.args[-1])
            while inner.op == "if" and not inner.args[0].free & _VARIES:
                cuts, inner = (*cuts, *conjuncts(inner.args[0])), inner.args[1]
            yield _Guarded(cuts, with_args(statement, (*statement.args[:-1], inner)))
        elif statement.op == "update" and (choice := _choice(statement.args[1])) and self._is_heavy(statement.args[1]):
            own, index = _few(sorted(choice.cuts, key=self._tier)), statement.args[0]
            yield _Guarded((*cuts, *own), with_args(statement, (index, choice.chosen)))
            if statement.attr[0] != "add" or choice.otherwise is not s.const(0, choice.otherwise.dtype):
                for k, cut in enumerate(own):
                    yield _Guarded((*cuts, *own[:k], s.negate(cut)), with_args(statement, (index, choice.otherwise)))
        else:
            yield _Guarded(cuts, statement)

    def _is_heavy(self, expr: Expr) -> bool:
        return bool(expr.costly) and self._cost(expr) >= HEAVY

    def _tier(self, cut: Expr) -> int:
        """A rank that is equal for costs within about a factor of four."""
        return self._cost(cut).bit_length() // 2 if cut.costly else 0

    def _with_lengths(self, cuts: Sequence[Expr]) -> tuple[Expr, ...]:
        """The cuts, and cheap ones that follow from them: a row has four good jets only if it has four jets."""
        implied: dict[Expr, Expr] = {}
        for cut in cuts:
            is_minimum = cut.op in ("less", "less_equal") and not cut.args[0].costly
            if is_minimum and (length := _counted_length(cut.args[1])) and self._is_heavy(cut):
                implied.setdefault(length, with_args(cut, (cut.args[0], length)))
        return tuple(dict.fromkeys([*cuts, *implied.values()]))

    def _nested(self, parts: Sequence[_Guarded], done: int, passed: tuple[Expr, ...]) -> Expr:
        """One statement of all parts, in which those that start with the same cut share its branch.

        `done` is the costly work that is done here anyway, in the bits of `Work`. `passed` are known to hold.
        """
        branches: dict[Expr, list[_Guarded]] = {}
        for each in parts:
            if each.cuts:
                branches.setdefault(each.cuts[0], []).append(each)
        unguarded = [each.statement for each in parts if not each.cuts]
        done |= self._work(*unguarded, *branches)
        work = {
            first: self._work(*[x for each in members for x in (*each.cuts, each.statement)]) & ~done
            for first, members in branches.items()
        }
        statements = list(unguarded)
        for firsts in _connected(work):
            members = [each for first in firsts for each in branches[first]]
            common = [cut for cut in members[0].cuts if all(cut in each.cuts for each in members)]
            # The renderer does what several branches need ahead of them all, so they get a guard together.
            condition = next((cut for cut in common if cut in firsts), s.either(*firsts))
            if condition not in passed:
                inner = self._nested([each.after({condition}) for each in members], done, (*passed, condition))
                statements.append(_behind(condition, inner))
            elif common:
                inner = self._nested([each.after(common[:1]) for each in members], done | self._work(common[0]), passed)
                statements.append(_behind(common[0], inner))
            else:
                # No further guard can spare the shared work. Once it counts as done, the branches fall apart.
                shares = [work[first] for first in firsts]
                settled = reduce(operator.and_, shares) or reduce(operator.or_, shares)
                statements.append(self._nested(members, done | settled, passed))
        return loops.merge(statements)


def _connected(work: dict[Expr, int]) -> list[list[Expr]]:
    """The branches in groups, so that no two groups share any work."""
    alone = [[key] for key, bits in work.items() if not bits]
    groups: list[tuple[int, list[Expr]]] = []
    every = 0
    for key, bits in work.items():
        joined = [group for group in groups if group[0] & bits] if bits & every else []
        if joined:
            groups = [group for group in groups if not group[0] & bits]
        if bits:
            every |= bits
            keys = [*[each for _, earlier in joined for each in earlier], key]
            groups.append((reduce(operator.or_, [own for own, _ in joined], bits), keys))
    return alone + [keys for _, keys in groups]
