"""Run-time tables with one entry for each of several nodes of a correction."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr


def entry(values: Any, which: Expr, role: str) -> Expr:
    """`values[which]`, which needs no table if they are all the same."""
    array = np.asarray(values)
    if array.tobytes() == array[:1].tobytes() * len(array):
        return s.param(array[0], array.dtype.name, f"correction {role}")
    return s.lookup(s.data(array), which)


def by_kind(kinds: Iterable[object], which: Expr, lower: Callable[[list[int], Expr, Expr], Expr]) -> Expr:
    """The value of node number `which`, where nodes of equal kinds share their code. There is at least one.

    `lower` takes the numbers of one kind's nodes, the chosen node's place among those, and whether it is among them.
    """
    groups: dict[object, list[int]] = {}
    for k, each in enumerate(kinds):
        groups.setdefault(each, []).append(k)
    if len(groups) == 1:
        return lower(groups.popitem()[1], which, s.TRUE)
    numbers, places = np.empty((2, sum(map(len, groups.values()))), np.int64)
    for number, members in enumerate(groups.values()):
        numbers[members], places[members] = number, range(len(members))
    kind, place = entry(numbers, which, "kind"), entry(places, which, "place")
    result, *others = (lower(members, place, s.eq(kind, k)) for k, members in enumerate(groups.values()))
    for number, value in enumerate(others, 1):
        result = s.select(s.eq(kind, number), value, result)
    return result


class Runs(NamedTuple):
    """Sequences laid end to end, and where the chosen one starts and how long it is."""

    items: list[Any]
    start: Expr
    length: Expr


def runs(sequences: Sequence[Sequence[Hashable]], which: Expr) -> Runs:
    """Equal sequences are stored once: the inner binnings of a correction mostly share their edges."""
    items: list[Any] = []
    known: dict[tuple[Hashable, ...], int] = {}
    starts = []
    for sequence in map(tuple, sequences):
        if sequence not in known:
            known[sequence] = len(items)
            items += sequence
        starts.append(known[sequence])
    return Runs(items, entry(starts, which, "start"), entry([len(each) for each in sequences], which, "length"))
