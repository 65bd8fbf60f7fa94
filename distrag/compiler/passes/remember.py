"""Computes a heavy function of a list's item, such as a correction, once for each item of the row.

Tracing copies the function to every place that reads the list: each loop over it, each loop over a selection of it,
and each item that was picked from it. Here those copies become loads from one table. The table holds zero for the
items that fail a guard which all copies have, since their values have no say in any result.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice

from distrag.compiler.ir import loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.conditions import conditions_for
from distrag.compiler.ir.cost import ITEMS, cost_of
from distrag.compiler.ir.expr import Expr, operands_first, with_args
from distrag.compiler.ir.loops import FIRST_LEVEL, ROW, VARIATION
from distrag.compiler.ir.ops import LOOPS, NUMBERS
from distrag.compiler.passes.body import Body
from distrag.compiler.passes.schedule import leaves_early

# A function must cost so much, and its table spare so much for each item. The rest is left to `tabulate`.
_LEAST_COST, _LEAST_SPARED = 32, 64
# Each table takes a thread's memory, and each round of tables inside tables a walk over the whole launch.
_MOST_TABLES, _MOST_ROUNDS = 32, 8
# Knowing fewer conditions only leaves a table with fewer guards.
_MOST_CONDITIONS = 32
# A function is written in the variable of this level, whatever its copies are applied to.
_LEVEL = FIRST_LEVEL + 1
_OF_ROW = ROW | 1 << VARIATION

Conditions = tuple[Expr, ...]


@dataclass(eq=False)
class _Function:
    """A function of the positions up to `extent`, with the position that each of its `copies` is applied to.

    It is used only where all `guards` hold, and for each item it is evaluated about `visits` times.
    """

    value: Expr
    extent: Expr
    copies: dict[Expr, Expr]
    guards: Conditions
    visits: float

    def repays_table(self) -> bool:
        cost = cost_of(islice(loops.dependents([self.value], 1 << _LEVEL), 2 * _LEAST_SPARED), _LEVEL)
        return cost >= _LEAST_COST and cost * (self.visits - 1) >= _LEAST_SPARED

    def table(self) -> Expr:
        value = s.select(s.both(*self.guards), self.value, s.const(0, self.value.dtype))
        return loops.table((loops.upto(_LEVEL, self.extent),), value, self.extent)


def remember(body: Body) -> Body:
    """Inner functions go first, so that what is left of an outer one can be judged."""
    statements, made = list(body.statements), set[Expr]()
    for _ in range(_MOST_ROUNDS):
        worthy = [function for function in _Survey(statements).shared() if function.value not in made]
        chosen = _innermost(worthy)[: _MOST_TABLES - len(made)]
        if not chosen:
            break
        made.update(function.value for function in chosen)
        statements = _with_tables(statements, chosen)
    return replace(body, statements=statements)


def _innermost(functions: Sequence[_Function]) -> list[_Function]:
    """The functions that hold no copy of another."""
    # A function of a selection's items may be one of the whole list's too, whose table serves more.
    claims = [(at, copy, each) for each in functions for copy, at in each.copies.items()]
    places = {at: k for k, at in enumerate(operands_first(at for at, _, _ in claims))}
    owners = {copy: each for _, copy, each in sorted(claims, key=lambda claim: places[claim[0]])}

    @cache
    def holds_copy(expr: Expr) -> bool:
        return expr in owners or any(map(holds_copy, expr.args))

    return [
        each
        for each in functions
        if all(owners[copy] is each for copy in each.copies)
        and not any(map(holds_copy, (*each.value.args, *each.guards, each.extent)))
    ]


def _with_tables(statements: Sequence[Expr], functions: Sequence[_Function]) -> list[Expr]:
    tables = {each: each.table() for each in functions}
    owners = {copy: each for each in functions for copy in each.copies}

    @cache
    def rewrite(expr: Expr) -> Expr:
        if each := owners.get(expr):
            return s.load(tables[each], rewrite(each.copies[expr]), each.extent)
        return with_args(expr, [rewrite(arg) for arg in expr.args])

    return list(map(rewrite, statements))


def _is_of(expr: Expr, level: int) -> bool:
    """Whether it depends on this loop's variable, and on no other list's."""
    return expr.free & ~_OF_ROW == 1 << level


def _in_own_variable(expr: Expr, level: int) -> Expr:
    """The expression, with the variable of `_LEVEL` in place of that of `level`."""
    return loops.substitute(expr, {level: s.var(_LEVEL)})


def _implied(condition: Expr) -> list[Expr]:
    """The condition, and its parts if it is a conjunction."""
    found = [condition]
    for each in found:
        if each.op == "logical_and" and len(found) < _MOST_CONDITIONS:
            found += each.args
    return found


def _known_conditions(nodes: Sequence[Expr]) -> dict[Expr, Conditions]:
    """For each node inside a loop, the conditions on its variables that hold wherever its value counts."""
    known: dict[Expr, Conditions] = {}
    for expr in reversed(nodes):
        for k, arg in enumerate(expr.args):
            if own := arg.free & ~_OF_ROW:
                given = dict.fromkeys([*known.get(expr, ()), *conditions_for(expr, k, _implied)])
                earlier = known.get(arg, given)
                known[arg] = tuple([x for x in earlier if x.free & own and not x.free & ~own & ~_OF_ROW and x in given])
    return known


def _sizes(nodes: Sequence[Expr]) -> set[Expr]:
    """The numbers that say how long a table or a loop is, and those that they are worked out from."""
    stack = [arg for expr in nodes if expr.op in ("table", "argsort", "for") for arg in expr.args]
    found: set[Expr] = set()
    while stack:
        if (expr := stack.pop()) not in found and expr.op in NUMBERS and expr.dtype == s.INDEX:
            found.add(expr)
            stack += () if expr.op == "load" else expr.args
    return found


def _passed(origin: loops.Origin) -> Conditions:
    """The guards that an item has passed if its position comes from there."""
    implied = [x for guard in origin.guards for x in _implied(guard)]
    return tuple([_in_own_variable(x, origin.level) for x in implied if _is_of(x, origin.level)])


def _joint_runs(nodes: Sequence[Expr]) -> dict[Expr, Hashable]:
    """A key for each loop, which is equal for those that the renderer is likely to join.

    Those run over one range and behind the same cuts, and wait for equally many other loops.
    """
    cuts: dict[Expr, frozenset[Expr]] = {}
    for expr in reversed(nodes):
        for k, arg in enumerate(expr.args):
            if arg.costly:
                given = cuts.get(expr, frozenset())
                if own := [x for x in conditions_for(expr, k, _implied) if not x.free & ~_OF_ROW]:
                    given = given.union(own)
                earlier = cuts.get(arg, given)
                cuts[arg] = given if earlier is given else earlier & given
    depths: dict[Expr, int] = {}
    runs: dict[Expr, Hashable] = {}
    for expr in nodes:
        is_closed = expr.op in LOOPS and not expr.free & ~_OF_ROW
        depths[expr] = max([depths[arg] for arg in expr.args], default=0) + is_closed
        if is_closed and not leaves_early(expr):
            runs[expr.args[-1]] = expr.args[-1].args[:-1], cuts.get(expr), depths[expr]
    return runs


class _Survey:
    """Finds the costly functions of items in some statements, and all their copies."""

    def __init__(self, statements: Sequence[Expr]) -> None:
        self.nodes = operands_first(statements)
        # The loops that evaluate each costly node, and for each length the functions of positions within it.
        self.loops_of: defaultdict[Expr, list[Expr]] = defaultdict(list)
        self.functions: defaultdict[Expr, dict[Expr, None]] = defaultdict(dict)
        for loop in self.nodes:
            if loop.op == "for" and loop.attr != VARIATION:
                self._add_loop(loop)

    def _add_loop(self, loop: Expr) -> None:
        level, extent = loop.attr, loop.args[2]
        for part in loops.dependents(loop.args[-1:], 1 << level):
            if part.op in NUMBERS and part.costly >> level == 1 and part.free >> level == 1:
                self.loops_of[part].append(loop)
                if _is_of(part, level) and not extent.free & ~_OF_ROW and (part.free | extent.free) & ROW:
                    self.functions[extent][_in_own_variable(part, level)] = None

    def shared(self) -> Iterator[_Function]:
        """The heavy functions that are evaluated more than once."""
        if not self.functions:
            return
        self.known, self.runs, self.sizes = _known_conditions(self.nodes), _joint_runs(self.nodes), _sizes(self.nodes)
        self.users: dict[Expr, list[Expr]] = {expr: [] for expr in self.nodes}
        sources: defaultdict[Expr, dict[Expr, Conditions]] = defaultdict(dict)
        for expr in self.nodes:
            for arg in expr.args:
                self.users[arg].append(expr)
            if origin := loops.origin_of(expr):
                sources[origin.extent][expr] = _passed(origin)
        variables = [expr for expr in self.nodes if expr.op == "var" and expr.attr >= _LEVEL]
        for extent, values in self.functions.items():
            copies = self._copies(values, [*variables, *sources[extent]])
            found = {value: self._function(value, extent, copies[value], sources[extent]) for value in copies}
            yield from [each for each in self._outermost(found) if each.visits > 1 and each.repays_table()]

    def _outermost(self, found: dict[Expr, _Function]) -> Iterator[_Function]:
        """Leaves out each function that is only a part of one other."""
        values = {copy: value for value, each in found.items() for copy in each.copies}
        wholes: dict[Expr | None, Expr] = {}
        for value, each in reversed(found.items()):
            users = {values.get(user) for copy in each.copies for user in self.users[copy]}
            whole, *others = {wholes.get(user) for user in users} or [None]
            is_part = whole is not None and not others and whole.free == value.free
            wholes[value] = whole if whole and is_part else value
            if not is_part:
                yield each

    def _copies(self, values: dict[Expr, None], positions: Sequence[Expr]) -> dict[Expr, dict[Expr, Expr]]:
        """For each function, the nodes that are that function of one of the positions, and that position."""
        copies: dict[Expr, dict[Expr, Expr]] = {}
        for value in operands_first(values):
            if value in values:
                # There is a copy only where its operands have one.
                tried = next((copies[arg].values() for arg in value.args if arg in copies), positions)
                applied = [(loops.substitute(value, {_LEVEL: at}), at) for at in tried]
                copies[value] = {copy: at for copy, at in applied if copy in self.users}
        return copies

    def _function(
        self, value: Expr, extent: Expr, applied: dict[Expr, Expr], sources: dict[Expr, Conditions]
    ) -> _Function:
        """The function with those of its copies that a table can serve, and the guards that they all have."""
        function, guards = _Function(value, extent, {}, (), 0), None
        for copy, at in applied.items():
            # A load gives zero where the value does not count. A table with that little room would be overrun.
            if copy in self.sizes:
                continue
            if at.op != "var":
                holding = sources[at]
            elif (bound := s.lt(at, extent)) in self.known[copy]:
                holding = tuple([_in_own_variable(x, at.attr) for x in self.known[copy] if x is not bound])
            else:
                continue
            guards = tuple([x for x in (holding if guards is None else guards) if x in holding])
            function.copies[copy] = at
            function.visits += self._visits(copy, extent)
        kept = dict.fromkeys(x for x in guards or () if not x.free & ~(value.free | ROW))
        parts = {part for x in kept if x.op == "logical_and" for part in x.args}
        function.guards = tuple([x for x in kept if x not in parts])
        return function

    def _visits(self, copy: Expr, extent: Expr) -> float:
        """How often the copy is evaluated for each item. A loop that depends on more than it does comes back to it."""
        times: dict[Hashable, int] = {}
        for loop in self.loops_of.get(copy, ()):
            run = self.runs.get(loop, loop)
            times[run] = max(times.get(run, 1), ITEMS if loop.free & ~(copy.free | extent.free) else 1)
        return sum(times.values()) or 1 / ITEMS
