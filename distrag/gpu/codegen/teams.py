"""Renders a row for a team of GPU threads, for rows with a list too long for one thread.

Every thread runs the row's scalar code and gets the same values. The team divides each outermost loop, and
of combinations the second too, since their first items have the most partners.
A loop that writes in order runs twice: first to count what each thread writes, then to write it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce

from distrag.compiler.emit.interface import CTYPES, Interface, literal
from distrag.compiler.emit.render import Renderer
from distrag.compiler.ir import loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, node
from distrag.compiler.ir.ops import STATEMENTS
from distrag.compiler.passes.ranges import Range
from distrag.compiler.passes.schedule import looped_lists

_LARGEST_TEAM = 1 << 24


def longest_list(body: Expr) -> Expr:
    """The length of the longest input list that the row loops over, which decides whether it needs a team."""
    return reduce(lambda longest, length: s.greatest(length, longest), looped_lists(body), s.ZERO)


def _writes_in_order(statement: Expr) -> bool:
    if statement.op == "cursor" or (statement.op == "gather" and statement.attr[0] == "table"):
        return True
    return any(_writes_in_order(arg) for arg in statement.args if arg.op in STATEMENTS)


def _loop_over_later_items(loop: Expr) -> Expr | None:
    """The loop right inside this one, if it starts from this one's variable, as in combinations."""
    inner = loop.args[-1]
    return inner if inner.op == "for" and inner.args[0].free >> loop.attr & 1 else None


class TeamRenderer(Renderer):
    """Renders `run_row` for any team of `teams.cuh`, and for the threads of a row's items in `rows.cuh`."""

    def __init__(self, interface: Interface, rows: Expr) -> None:
        super().__init__(interface, rows)
        self.divided = False  # whether each thread is on its own here
        self.advanced: list[str] | None = None  # in a loop that runs twice, the cursors that it moves
        self.communicates = False  # whether any thread needs what another has found
        self.common: set[str] = set()  # the folds, picks and tables of the whole team
        self.is_exact = True  # whether it rounds as one thread does
        self.across: Expr | None = None  # the inner loop that is divided too

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Around code that each thread runs on its own. One that gives up there must still meet the others after it."""
        label = self.fresh("rejoin")
        self.divided, self.give_up = True, f"goto {label}"
        yield
        self.divided, self.give_up = False, "return"
        self.line(f"{label}:;")

    def close_loops(self, group: list[Expr]) -> None:
        if self.divided:
            super().close_loops(group)
            return
        self.communicates = True
        names = {expr: self.declare(expr) for expr in group}
        self.common.update(names.values())
        with self.braces(""):
            self.block(loops.merge(self.gathering(expr, name) for expr, name in names.items()))
        for expr, name in names.items():
            if expr.op == "pick":
                point = "".join(f" {name}_{k + 1} = {name}.best.at[{k}];" for k in range(expr.attr[2]))
                self.line(f"{name}_0 = {name}.agree(team);{point}")
            elif expr.op == "fold":
                self.is_exact &= not (s.is_float(expr.dtype) and expr.attr in ("add", "multiply"))
                self.line(f"{name} = team.reduce(fold::{expr.attr}(), {name});")
            else:
                self.line("team.sync();")
        self.names.update(names)

    def gathering(self, expr: Expr, name: str) -> Expr:
        """A table with an entry for each item needs no counting."""
        loop = expr.args[-1]
        if expr.op == "table" and loop.op == "for" and loop.args[0] is s.ZERO and loop.args[-1].op == "yield":
            entry = node("gather", "void", (*loop.args[-1].args, s.var(loop.attr)), ("entry", None, name))
            return loops.retarget(loop, lambda _: entry)
        return super().gathering(expr, name)

    def declare_pick(self, pick: Expr, name: str, known: Range | None) -> None:
        super().declare_pick(pick, name, known)
        if not self.divided:
            kind, key_type, depth = pick.attr
            fold = "maximum" if kind == "maximum" else "minimum"  # the first point is the best of equal keys
            types = f"fold::{fold}, {CTYPES[key_type]}, {'narrow' if known else 'i64'}, {depth}"
            self.line(f"Pick<{types}> {name}{{{literal(s.identity(fold, key_type), key_type)}}};")

    def offer(self, kind: str, name: str, key: str, point: list[str]) -> None:
        if name in self.common:
            self.effect(f"{name}.offer({', '.join([key, *point])});")
        else:
            super().offer(kind, name, key, point)

    def allocate(self, name: str, dtype: str, capacity: str) -> None:
        if self.divided:
            super().allocate(name, dtype, capacity)
        else:
            self.line(f"TEAM_TABLE({CTYPES[dtype]}, {name}, {capacity});")

    def sort(self, keys: str, order: str, length: str) -> None:
        self.line(f"argsort({keys}, {order}, {length}{'' if self.divided else ', team'});")

    def effect(self, text: str) -> None:
        once = "if (team.leads()) " if not self.divided else "if (writing) " if self.advanced is not None else ""
        self.line(once + text)

    def fold_in(self, kind: str, name: str, value: str) -> None:
        if name in self.common:
            self.effect(f"{name} = fold::{kind}()({name}, {value});")
        else:
            super().fold_in(kind, name, value)

    def append(self, table: str, value: str) -> None:
        if table not in self.common:
            super().append(table, value)
            return
        self.effect(f"{table}[{table}_used] = {value};")
        self.line(f"++{table}_used;")
        self._advances(f"{table}_used")

    def new_cursor(self, origins: str) -> str:
        return self._advances(super().new_cursor(origins))

    def _advances(self, cursor: str) -> str:
        if self.advanced is not None:
            self.advanced.append(cursor)
        return cursor

    def loop(self, statement: Expr, start: str, stop: str) -> None:
        if statement is self.across:
            self.line("ROLLED")
            self._dealt_loop(statement, f"{start} + team.rank % team.across", stop, "team.across")
        elif self.divided or statement.attr == loops.VARIATION or statement.args[1] is s.ONE:
            super().loop(statement, start, stop)
        elif _writes_in_order(statement):
            self._loop_twice(statement, start, stop)
        else:
            self.across = _loop_over_later_items(statement)
            each = " / team.across" if self.across else ""
            self.line(f"if (team.loops) {'ROLLED' if self.across or self.interface.called else 'UNROLL'}")
            with self.alone():
                self._dealt_loop(statement, f"{start} + team.rank{each}", stop, f"team.size{each}")
            self.across = None

    def _dealt_loop(self, statement: Expr, start: str, stop: str, step: str) -> None:
        variable, ends = self.fresh("k"), [self.range(arg) for arg in statement.args[:2]]
        has_room = all(end and end[1] < 2**31 - _LARGEST_TEAM for end in ends)
        declared = self.declared(variable, s.INDEX, self.range_of_variable(statement) if has_room else None)
        with self.braces(f"for ({declared} = {start}; {variable} < {stop}; {variable} += {step})"):
            self.body(statement, variable)

    def _loop_twice(self, statement: Expr, start: str, stop: str) -> None:
        cursors = self.advanced = []
        self.communicates = True
        with self.braces(""):
            self.line(f"const Range mine = share(team, {start}, {stop});")
            opening = len(self.lines)
            with self.braces("for (int writing = 0; writing < 2; ++writing)"):
                with self.alone():
                    super().loop(statement, "min(mine.start, mine.stop)", "mine.stop")
                for c in cursors:
                    self.line(f"if (!writing) {c} = {c}_before + team.scan({c}, {c}_total);")
            self.lines[opening:opening] = [
                f"{self.indent}i64 {c}_before = {c}, {c}_total = 0; {c} = 0;" for c in cursors
            ]
            for c in cursors:
                self.line(f"{c} = {c}_before + {c}_total;")
        self.advanced = None
