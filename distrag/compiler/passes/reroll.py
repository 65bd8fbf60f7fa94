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


def roll_shifts(body: Body) -> Body:
    """Makes loops of the large copies. In a second round, the small ones that need the same selections join them."""
    shape, unify = shapes(is_large=True, is_fixed=_is_rolled), Unifier(VARIATION)

    def rolled(statements: Sequence[Expr]) -> list[Expr]:
        return [x for copies in _grouped(statements, shape) for x in _large(copies, unify)]

    return body.rewritten(rolled).rewritten(rolled)


def reroll(body: Body) -> Body:
    """Makes loops of the small copies, and of those that `roll_shifts` has left."""
    shape, unify = shapes(is_fixed=_is_rolled), Unifier(VARIATION)
    return body.rewritten(lambda each: [x for copies in _grouped(each, shape) for x in _small(copies, unify)])


def _is_rolled(expr: Expr) -> bool:
    return expr.op == "for" and expr.attr == VARIATION


def _grouped(statements: Iterable[Expr], key: Callable[[Expr], Hashable]) -> list[Copies]:
    groups: defaultdict[Hashable, list[Expr]] = defaultdict(list)
    for statement in statements:
        groups[key(statement)].append(statement)
    return list(map(tuple, groups.values()))


def _reads_column(expr: Expr) -> bool:
    return expr.op == "load" and expr.args[0].op in ("column", "result")


def shapes(is_large: bool = False, is_fixed: Callable[[Expr], bool] = lambda _: False) -> Callable[[Expr], int]:
    """A function that gives one number to the expressions that can be copies of each other.

    A part that `is_fixed` must be the very same in all copies.
    """
    numbers: dict[Hashable, int] = {}

    def key(expr: Expr) -> Hashable:
        op, attr, args = expr.op, expr.attr, expr.args
        if op in ("offset", "length", "cursor") or is_fixed(expr):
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


def _small(copies: Copies, unify: Unifier) -> Iterator[Expr]:
    """Loops over these small copies, or the copies themselves where there are too few."""
    sharing = _sharing(copies, list(_differences(copies))) if len(copies) >= FEWEST_COPIES else []
    # Copies that share their loops over lists should not each run them in a turn of their own.
    for group in sharing if sharing and max(map(len, sharing)) >= FEWEST_COPIES else [copies]:
        yield from group if len(group) < FEWEST_COPIES or _is_rolled(group[0]) else [_innermost_loop(group, unify)]


def _large(copies: Copies, unify: Unifier) -> Iterator[Expr]:
    """Loops over as many of these copies as repay one, and then the other copies."""
    # Copies that share their costly work, as the regions of one shift do, must be in one turn of the loop.
    while sharing := _sharing(copies, places := list(_differences(copies))):
        turns, in_a_turn = len(sharing), min(map(len, sharing))
        # The places that also differ within a turn are still written once for each of its copies.
        own = sum(len(set(place)) > turns for place in places)
        spared = (turns - 1) * (len(places) - own) - (in_a_turn - 1) * own
        # If an earlier loop has these copies' loops over lists, joining it costs nothing.
        is_begun = any(place[0].op in LOOPS and unify.knows(tuple(dict.fromkeys(place))) for place in places)
        if turns < 2 or not (is_begun or (len(places) >= LARGE_COPY and spared >= LEAST_SPARED)):
            break
        yield from [_loop(layer, unify) for layer in zip(*sharing, strict=False)]
        if not (copies := tuple([copy for group in sharing for copy in group[in_a_turn:]])):
            return
    yield from copies


def _differences(copies: Copies) -> Iterator[Copies]:
    """Each place, other than a leaf, where the copies are not all the same."""
    seen, stack = set(), [copies]
    while stack:
        place = stack.pop()
        if place not in seen and place[0].op not in INLINE and any(each is not place[0] for each in place):
            seen.add(place)
            yield place
            operands = [each.args[1:2] if _reads_column(each) else each.args for each in place]
            stack.extend(zip(*operands, strict=True))


def _sharing(copies: Copies, places: Sequence[Copies]) -> list[Copies]:
    """The copies in groups, within which most of the costly work is the same. No groups if they differ in no loop."""
    if not any(place[0].op in LOOPS for place in places):
        return []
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


def _loop(copies: Copies, unify: Unifier) -> Expr:
    return node("for", "void", (s.ZERO, _count(copies), _count(copies), unify(copies)), VARIATION)


def _innermost_loop(copies: Copies, unify: Unifier) -> Expr:
    """A loop over the copies, inside the loops and guards that they all share."""
    first = copies[0]
    if first.op in ("for", "if") and all(copy.args[:-1] == first.args[:-1] for copy in copies):
        return with_args(first, (*first.args[:-1], _innermost_loop(tuple([copy.args[-1] for copy in copies]), unify)))
    return _loop(copies, unify)


class Unifier:
    """Makes one expression of copies of one shape, which is each of them in its turn of the loop at `level`."""

    def __init__(self, level: int) -> None:
        self._turn = s.var(level)
        self._done: dict[Copies, Expr] = {}

    def __call__(self, copies: Copies) -> Expr:
        if all(copy is copies[0] for copy in copies):
            return copies[0]
        if copies not in self._done:
            self._done[copies] = self._unified(copies)
        return self._done[copies]

    def knows(self, copies: Copies) -> bool:
        return copies in self._done

    def _operands(self, copies: Copies, part: slice = slice(None)) -> list[Expr]:
        return [self(place) for place in zip(*[copy.args[part] for copy in copies], strict=True)]

    def _unified(self, copies: Copies) -> Expr:
        first = copies[0]
        if first.op == "param":
            if any(s.given_number(copy) is not None for copy in copies):
                return self._choice(copies)
            return self._by_turn(np.frombuffer(b"".join(copy.attr[0] for copy in copies), first.dtype))
        if reads_table(first) and len(set(tables := [copy.args[0] for copy in copies])) > 1:
            if first.op == "size":
                return self._by_turn(np.array(list(map(length_of, tables))))
            whole, starts = joined(tables)
            start = self._by_turn(np.array([starts[table] for table in tables]))
            return read_from(whole, start, first, self._operands(copies, slice(1, None)))
        if _reads_column(first):
            (index,) = self._operands(copies, slice(1, 2))
            return self._choice([with_args(copy, (copy.args[0], index, copy.args[2])) for copy in copies])
        operands = tuple(self._operands(copies))
        each = [node(copy.op, copy.dtype, operands, copy.attr) for copy in copies]
        if len(set(each)) == 1:
            return each[0]
        if first.op == "update":
            return loops.merge(loops.nest((Guard(condition),), update) for condition, update in self._cases(each))
        return self._choice(each)

    def _by_turn(self, values: np.ndarray) -> Expr:
        """The current turn's number, from a run-time table."""
        return s.load(s.data(values), self._turn, _count(values.tolist()))

    def _cases(self, values: Sequence[Expr]) -> list[tuple[Expr, Expr]]:
        """Each distinct value, after the condition that it is the current turn's."""
        numbers: dict[Expr, int] = {}
        which = np.array([numbers.setdefault(value, len(numbers)) for value in values])
        chosen = self._turn if len(numbers) == len(values) else self._by_turn(which)
        return [(s.eq(chosen, k), value) for value, k in numbers.items()]

    def _choice(self, values: Sequence[Expr]) -> Expr:
        """The current turn's value, by branches."""
        *cases, (_, result) = self._cases(values)
        for condition, value in reversed(cases):
            result = s.select(condition, value, result)
        return result
