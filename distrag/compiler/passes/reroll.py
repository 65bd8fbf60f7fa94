"""Turns copies of a statement, as systematic variations make them, into one loop over what differs.

Small copies may differ in their constants and tables. Large ones, which redo a selection, may also differ in signs,
in the columns that they read, and in the results that they add to. Each of those takes a branch on the variation.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache

import numpy as np

from distrag.compiler.ir import loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, node, with_args
from distrag.compiler.ir.loops import VARIATION, Guard
from distrag.compiler.ir.ops import COSTLY, INLINE, LOOPS
from distrag.compiler.passes.body import Body
from distrag.compiler.passes.pool import joined, length_of, read_from, reads_table

# Below this, small copies are cheaper than the loop, and a few similar cuts keep their own constants.
FEWEST_COPIES = 4
# A large copy has so many nodes of its own, and a loop over large copies must spare so many.
LARGE_COPY, LEAST_SPARED = 16, 100
# A loop over a list is worth sharing as much as so many costly functions.
_LOOP_WORTH = 20

# The nodes that stand at one place in each copy.
Copies = tuple[Expr, ...]


def reroll(body: Body) -> Body:
    return body.rewritten(_rerolled)


def _grouped(statements: Iterable[Expr], key: Callable[[Expr], Hashable]) -> list[Copies]:
    groups: defaultdict[Hashable, list[Expr]] = defaultdict(list)
    for statement in statements:
        groups[key(statement)].append(statement)
    return list(map(tuple, groups.values()))


def _reads_column(expr: Expr) -> bool:
    return expr.op == "load" and expr.args[0].op in ("column", "result")


def _shapes(is_large: bool) -> Callable[[Expr], int]:
    """A function that gives one number to the expressions that can be copies of each other."""
    numbers: dict[Hashable, int] = {}

    def key(expr: Expr) -> Hashable:
        op, attr, args = expr.op, expr.attr, expr.args
        if op in ("offset", "length", "cursor"):
            return expr
        if reads_table(expr):
            attr, args = (attr, args[0].dtype), args[1:]
        elif op == "param":
            attr = None if is_large else attr[1]
        elif is_large and _reads_column(expr):
            op, args = "read", args[1:2]
        elif is_large and op == "subtract" and s.is_float(expr.dtype):
            op = "add"
        elif is_large and op == "update" and attr[0] != "set":
            attr = attr[0]
        return op, expr.dtype, attr, *map(shape, args)

    @cache
    def shape(expr: Expr) -> int:
        return numbers.setdefault(key(expr), len(numbers))

    return shape


def _rerolled(statements: Sequence[Expr]) -> list[Expr]:
    small_shape, unify = _shapes(is_large=False), _Unifier()

    def small(copies: Copies) -> Iterator[Expr]:
        for group in _grouped(copies, small_shape):
            yield from group if len(group) < FEWEST_COPIES else [_innermost_loop(group, unify)]

    def large(copies: Copies) -> Iterator[Expr]:
        places = list(_differences(copies))
        if len(places) < LARGE_COPY or not any(place[0].op in LOOPS for place in places):
            yield from small(copies)
            return
        # Copies that share their costly work, as the regions of one shift do, must be in one turn of the loop.
        sharing = _sharing(copies, places)
        depth = min(map(len, sharing))
        own = sum(len(set(place)) > len(sharing) for place in places)
        if (len(sharing) - 1) * (len(places) - own) - (depth - 1) * own < LEAST_SPARED:
            yield from small(copies) if depth == len(copies) else [x for group in sharing for x in small(group)]
            return
        for layer in zip(*sharing, strict=False):
            yield _loop(layer, unify)
        if rest := tuple([copy for group in sharing for copy in group[depth:]]):
            yield from large(rest)

    if len(statements) < 2:
        return list(statements)
    groups = _grouped(statements, _shapes(is_large=True))
    return [statement for copies in groups for statement in large(copies)]


def _differences(copies: Copies) -> Iterator[Copies]:
    """Each place where the copies are not all the same, but for leaves."""
    seen, stack = set(), [copies]
    while stack:
        place = stack.pop()
        if place not in seen and place[0].op not in INLINE and any(each is not place[0] for each in place):
            seen.add(place)
            yield place
            operands = [each.args[1:2] if _reads_column(each) else each.args for each in place]
            stack.extend(zip(*operands, strict=True))


def _sharing(copies: Copies, places: Iterable[Copies]) -> list[Copies]:
    """The copies in groups, within which most of the costly work is the same."""
    worth: Counter[tuple[int, ...]] = Counter()
    for place in places:
        if place[0].op in COSTLY:
            numbers: dict[Expr, int] = {}
            labels = tuple([numbers.setdefault(each, len(numbers)) for each in place])
            worth[labels] += _LOOP_WORTH if place[0].op in LOOPS else 1
    best = max(worth, key=lambda labels: (worth[labels], -max(labels)))
    return _grouped(copies, dict(zip(copies, best, strict=True)).__getitem__)


def _count(copies: Sequence[object]) -> Expr:
    return s.param(len(copies), role="copies")


def _loop(copies: Copies, unify: _Unifier) -> Expr:
    return node("for", "void", (s.ZERO, _count(copies), _count(copies), unify(copies)), VARIATION)


def _innermost_loop(copies: Copies, unify: _Unifier) -> Expr:
    """The new loop goes inside the loops and guards that all copies share."""
    first = copies[0]
    if first.op in ("for", "if") and all(copy.args[:-1] == first.args[:-1] for copy in copies):
        return with_args(first, (*first.args[:-1], _innermost_loop(tuple([copy.args[-1] for copy in copies]), unify)))
    return _loop(copies, unify)


def _by_variation(values: np.ndarray) -> Expr:
    return s.load(s.data(values), s.var(VARIATION), _count(values.tolist()))


def _cases(values: Sequence[Expr]) -> list[tuple[Expr, Expr]]:
    """Each distinct value, after the condition that it is the current variation's."""
    numbers: dict[Expr, int] = {}
    which = np.array([numbers.setdefault(value, len(numbers)) for value in values])
    chosen = s.var(VARIATION) if len(numbers) == len(values) else _by_variation(which)
    return [(s.eq(chosen, k), value) for value, k in numbers.items()]


def _choice(values: Sequence[Expr]) -> Expr:
    *cases, (_, result) = _cases(values)
    for condition, value in reversed(cases):
        result = s.select(condition, value, result)
    return result


class _Unifier:
    """Makes one expression of copies of one shape, which is each of them in its variation."""

    def __init__(self) -> None:
        self._done: dict[Copies, Expr] = {}

    def __call__(self, copies: Copies) -> Expr:
        if all(copy is copies[0] for copy in copies):
            return copies[0]
        if copies not in self._done:
            self._done[copies] = self._unified(copies)
        return self._done[copies]

    def _operands(self, copies: Copies, part: slice = slice(None)) -> list[Expr]:
        return [self(place) for place in zip(*[copy.args[part] for copy in copies], strict=True)]

    def _unified(self, copies: Copies) -> Expr:
        first = copies[0]
        if first.op == "param":
            if any(s.given_number(copy) is not None for copy in copies):
                return _choice(copies)
            return _by_variation(np.frombuffer(b"".join(copy.attr[0] for copy in copies), first.dtype))
        if reads_table(first) and len(set(tables := [copy.args[0] for copy in copies])) > 1:
            if first.op == "size":
                return _by_variation(np.array(list(map(length_of, tables))))
            whole, starts = joined(tables)
            start = _by_variation(np.array([starts[table] for table in tables]))
            return read_from(whole, start, first, self._operands(copies, slice(1, None)))
        if _reads_column(first):
            (index,) = self._operands(copies, slice(1, 2))
            return _choice([with_args(copy, (copy.args[0], index, copy.args[2])) for copy in copies])
        operands = tuple(self._operands(copies))
        each = [node(copy.op, copy.dtype, operands, copy.attr) for copy in copies]
        if len(set(each)) == 1:
            return each[0]
        if first.op == "update":
            return loops.merge(loops.nest((Guard(condition),), update) for condition, update in _cases(each))
        return _choice(each)
