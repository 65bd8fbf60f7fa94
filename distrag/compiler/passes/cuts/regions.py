"""Turns the same fills under the cuts of many regions into one loop over those regions.

A region is a set of cuts, such as a signal or a control region. The row first packs into the bits of one word which
regions it belongs to.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, reduce
from typing import NamedTuple

from distrag.compiler.ir import loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.conditions import conjuncts
from distrag.compiler.ir.cost import HEAVY, cost_of
from distrag.compiler.ir.expr import Expr, walk, with_args
from distrag.compiler.ir.loops import ROW, VARIATION, Guard
from distrag.compiler.ir.ops import COSTLY
from distrag.compiler.passes.body import Body
from distrag.compiler.passes.reroll import Unifier, shapes

# A loop must spare so many statements. Without one, each region's cuts are nested, and some are never made.
LEAST_SPARED = 32
_WORD_BITS = 63
# Above any loop inside a statement. Nesting then gives the variable its proper level.
_LEVEL = 64

Cuts = tuple[Expr, ...]


class _Fill(NamedTuple):
    """The statement at a `place` of the body, as its cuts and what they guard."""

    place: int
    cuts: Cuts
    inner: Expr


class _Copies(NamedTuple):
    """One fill in several regions, the cuts that all share, and those that are each region's own."""

    fills: Sequence[_Fill]
    common: Cuts
    own: tuple[Cuts, ...]


def roll_regions(body: Body) -> Body:
    """Where `roll_shifts` has made a loop over shifts, the loop over regions goes inside it."""
    outside: list[Expr] = []
    inside: defaultdict[Cuts, list[Expr]] = defaultdict(list)
    for statement in body.statements:
        if statement.op == "for" and statement.attr == VARIATION:
            inside[statement.args[:-1]].append(statement)
        else:
            outside.append(statement)
    statements = _rolled(outside)
    for head, members in inside.items():
        statements += [with_args(members[0], (*head, x)) for x in _rolled([each.args[-1] for each in members])]
    return replace(body, statements=statements)


def _rolled(statements: Sequence[Expr]) -> list[Expr]:
    found = list(_copies_in(statements)) if len(statements) > LEAST_SPARED else []
    uses = Counter(copies.own for copies in found)
    result: list[Expr | None] = list(statements)
    entry, unify = cache(_entry), Unifier(_LEVEL)
    for fills, common, own in found:
        if uses[own] * (len(own) - 1) >= LEAST_SPARED and any(cut.free & ROW for cuts in own for cut in cuts):
            steps = (*map(Guard, common), *entry(own))
            for fill in fills:
                result[fill.place] = None
            result[fills[0].place] = loops.nest(steps, unify(tuple([fill.inner for fill in fills])))
    return [statement for statement in result if statement]


def _copies_in(statements: Sequence[Expr]) -> Iterator[_Copies]:
    """The fills that differ in little but their cuts. They share all costly work, so that a loop repeats none."""
    shape = shapes(is_fixed=lambda expr: expr.op in COSTLY)
    groups: defaultdict[int, dict[frozenset[Expr], list[_Fill]]] = defaultdict(dict)
    for place, inner in enumerate(statements):
        cuts: list[Expr] = []
        while inner.op == "if":
            cuts, inner = cuts + conjuncts(inner.args[0]), inner.args[1]
        groups[shape(inner)].setdefault(frozenset(cuts), []).append(_Fill(place, tuple(cuts), inner))
    for group in groups.values():
        for turn in range(max(map(len, group.values()))):
            layer = [fills[turn] for fills in group.values() if turn < len(fills)]
            for start in range(0, len(layer), _WORD_BITS):
                fills = layer[start : start + _WORD_BITS]
                common = tuple([cut for cut in fills[0].cuts if all(cut in fill.cuts for fill in fills)])
                yield _Copies(
                    fills, common, tuple([tuple([x for x in each.cuts if x not in common]) for each in fills])
                )


def _entry(regions: Sequence[Cuts]) -> loops.Steps:
    """The steps that lead to each region that the row is in."""
    is_light = cache(lambda cut: not cut.costly or cost_of(walk([cut])) < HEAVY)
    light = [s.both(*filter(is_light, cuts)) for cuts in regions]
    whole = [s.both(first, *[x for x in cuts if not is_light(x)]) for first, cuts in zip(light, regions, strict=True)]
    word = reduce(s.add, [s.select(passed, 1 << k, 0) for k, passed in enumerate(whole)])
    bit = s.apply("bitwise_and", s.apply("right_shift", word, s.var(_LEVEL)), s.ONE)
    may_pass = s.TRUE if light == whole else s.either(*light)
    every = loops.upto(_LEVEL, s.param(len(regions), role="copies"))
    return Guard(may_pass), Guard(s.ne(word, 0)), every, Guard(s.ne(bit, 0))
