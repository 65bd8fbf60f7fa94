"""Stores costly values that a later stage would compute again, such as a mask that is counted and then applied.

The earlier stage writes them beside its own work, and only where it computes them anyway. So no launch is added.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from distrag.compiler.ir import loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.conditions import conditions_for
from distrag.compiler.ir.cost import cost_of
from distrag.compiler.ir.expr import Expr, node, operands_first, walk
from distrag.compiler.ir.loops import FIRST_LEVEL, ROW, Steps
from distrag.compiler.ir.ops import NUMBERS
from distrag.compiler.passes.tidy import is_packed_list

# In the units of `cost_of`. A GPU does about as much while it writes a number and reads it back.
_WORTH_STORING = 100
# How many of the next launches over the same rows may read what one has stored.
_READERS = 4
_ITEM = FIRST_LEVEL + 1

Conditions = dict[Expr, None]
# Makes a result of a stage, given its dtype and its length.
Allocator = Callable[[str, Expr], Expr]


class _Value(NamedTuple):
    """A function of the row or, in the variable `_ITEM`, of each item of the input list that has this `length`."""

    expr: Expr
    length: Expr | None


class _Use(NamedTuple):
    """The value that a node is. It has a say in a result only where the `conditions` hold."""

    value: _Value
    conditions: Conditions


def share(launches: Sequence[tuple[list[Expr], Allocator]]) -> None:
    """Changes the statements of launches over the same rows, which are given in the order of their stages."""
    if len(launches) < 2:
        return
    uses = [_Uses(statements) for statements, _ in launches]
    for k, (_, allocate) in enumerate(launches[:-1]):
        store = _Store(uses[k], allocate)
        for later in range(k + 1, min(k + 1 + _READERS, len(uses))):
            if reads := store.reads_for(uses[later]):
                replace, statements = loops.replacer(reads, ROW), uses[later].statements
                statements[:] = [loops.rebuilt(x, (*x.args[:-1], replace(x.args[-1]))) for x in statements]
                uses[later] = _Uses(statements)


class _Uses:
    """The costly values that one launch uses. Each of its `statements` starts with the loop over rows."""

    def __init__(self, statements: list[Expr]) -> None:
        self.statements, self.rows = statements, statements[0].args[1]
        # A loop that depends on no row has the row's variable for its own, and is left out.
        self.roots = [statement.args[-1] for statement in statements]
        costly = {part for part in loops.dependents(self.roots, ROW) if part.costly & ROW}
        self.nodes = [part for part in operands_first(self.roots) if part in costly] if costly else []

    @cached_property
    def by_node(self) -> dict[Expr, _Use]:
        """For each costly node that could be stored, operands first."""
        known: dict[Expr, Conditions] = {root: {} for root in self.roots}
        for expr in reversed(self.nodes):
            for k, arg in enumerate(expr.args):
                if arg.costly & ROW:
                    given = dict.fromkeys([*known[expr], *conditions_for(expr, k)])
                    known[arg] = {x: None for x in known.get(arg, given) if x in given and not x.free & ~arg.free}
        return {x: use for x in self.nodes if x.op in NUMBERS and (use := self._use_of(x, known[x]))}

    def _use_of(self, expr: Expr, conditions: Conditions) -> _Use | None:
        level = expr.free.bit_length() - 1
        if expr.free != ROW | 1 << level:
            return None
        if level == FIRST_LEVEL:
            return _Use(_Value(expr, None), conditions)
        for bound in conditions:
            if bound.op == "less" and bound.args[0] is s.var(level) and is_packed_list(bound.args[1], self.rows):
                parts = [loops.substitute(x, {level: s.var(_ITEM)}) for x in (expr, *conditions) if x is not bound]
                return _Use(_Value(parts[0], bound.args[1]), dict.fromkeys(parts[1:]))
        return None


class _Store:
    """What one launch writes for later ones."""

    def __init__(self, launch: _Uses, allocate: Allocator) -> None:
        self.launch, self.allocate = launch, allocate
        self.results: dict[_Value, Expr] = {}

    @cached_property
    def _computed(self) -> dict[_Value, Conditions]:
        return {use.value: use.conditions for use in self.launch.by_node.values()}

    def _is_offered(self, use: _Use) -> bool:
        """Whether this launch computes the value wherever a later one needs it."""
        conditions = self._computed.get(use.value)
        if conditions is None or not conditions.keys() <= use.conditions.keys():
            return False
        # Elsewhere zero is stored. That is as good as any value, but for a count that is the room in a table.
        return not conditions or use.value.expr.dtype != s.INDEX or use.value.expr.op == "picked"

    def reads_for(self, later: _Uses) -> dict[Expr, Expr]:
        """Loads, for the nodes of a later launch that are worth them."""
        if not self.launch.nodes or not later.nodes:
            return {}
        offered = {expr: use.value for expr, use in later.by_node.items() if self._is_offered(use)}
        wholes = _wholes(later.nodes, offered)
        chosen: dict[Expr, _Value] = {}
        for expr, value in offered.items():
            if wholes[expr] is expr and _is_heavy(expr, chosen) and _has_room(value):
                chosen[expr] = value
        left = {arg for expr in loops.dependents(later.roots, ROW, chosen) for arg in expr.args}
        return {expr: self._read(expr, value) for expr, value in chosen.items() if expr in left}

    def _read(self, expr: Expr, value: _Value) -> Expr:
        """A load of the stored value. The first call for a value adds the statement that stores it."""
        steps: Steps = (loops.upto(FIRST_LEVEL, self.launch.rows),)
        place, cells = s.var(FIRST_LEVEL), self.launch.rows
        if value.length is not None:
            start, _, cells = value.length.args
            steps, place = (*steps, loops.upto(_ITEM, value.length)), s.add(start, s.var(_ITEM))
        if value not in self.results:
            result = self.results[value] = self.allocate(expr.dtype, s.greatest(cells, 0))
            # Every cell is written, because a pass may move a load ahead of its guard.
            content = s.select(s.both(*self._computed[value]), value.expr, 0)
            self.launch.statements.append(loops.nest(steps, node("update", "void", (place, content), ("set", result))))
        return s.load(self.results[value], loops.substitute(place, {_ITEM: s.var(expr.free.bit_length() - 1)}), cells)


def _wholes(nodes: Sequence[Expr], offered: Container[Expr]) -> dict[Expr, Expr]:
    """For each node, the offered value that it is only a step towards, or else itself."""
    wholes: dict[Expr, Expr] = {}
    for expr in reversed(nodes):
        whole = wholes.setdefault(expr, expr)
        for arg in expr.args:
            is_step = whole in offered and not whole.free & ~arg.free and wholes.get(arg, whole) is whole
            wholes[arg] = whole if is_step else arg
    return wholes


def _is_heavy(expr: Expr, stored: dict[Expr, _Value]) -> bool:
    level = expr.free.bit_length() - 1
    parts = loops.dependents([expr], 1 << level, stored)
    return cost_of(islice(parts, 2 * _WORTH_STORING), level) >= _WORTH_STORING


def _has_room(value: _Value) -> bool:
    """Whether the length of an array for it is known. That of a list's content is only if a column of it is read."""
    if value.length is None:
        return True
    limit = value.length.args[2]
    return any(x.op == "load" and x.args[0].op == "column" and x.args[2] is limit for x in walk([value.expr]))
