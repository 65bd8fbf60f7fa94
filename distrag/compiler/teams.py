"""Renders a row for a team of GPU threads, for rows with a list too long for one thread.

Every thread runs the row's scalar code and gets the same values. The team divides each outermost loop.
A loop that writes in order runs twice: first to count what each thread writes, then to write it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce

from distrag.compiler import loops
from distrag.compiler import scalar as s
from distrag.compiler.expr import STATEMENTS, Expr, rewriter, walk
from distrag.compiler.loops import ROW
from distrag.compiler.render import Interface, Renderer


def looped_lists(body: Expr) -> list[Expr]:
    """The lengths of the input lists that bound the row's loops."""
    bounds = [expr.args[1] for expr in walk([body]) if expr.op == "for"]
    return [expr for expr in walk(bounds) if expr.op in ("span", "length") and expr.free == ROW and not expr.costly]


def longest_list(body: Expr) -> Expr:
    return reduce(lambda longest, length: s.greatest(length, longest), looped_lists(body), s.ZERO)


def _writes_in_order(statement: Expr) -> bool:
    if statement.op == "cursor" or (statement.op == "gather" and statement.attr[0] == "table"):
        return True
    return any(_writes_in_order(arg) for arg in statement.args if arg.op in STATEMENTS)


class TeamRenderer(Renderer):
    def __init__(self, interface: Interface, rows: Expr) -> None:
        super().__init__(interface, rows)
        self.divided = False  # whether each thread is on its own here
        self.advanced: list[str] | None = None  # in a loop that runs twice, the cursors that it moves
        self.communicates = False  # whether any thread needs what another has found
        self.common: set[str] = set()  # the folds and tables of the whole team

    def render(self, body: Expr) -> None:
        def spread(expr: Expr) -> Expr:
            return loops.picked_by_folds(expr) if expr.op == "picked" and expr.free < 2 * ROW else expr

        self.block(rewriter(spread)(body))

    @contextmanager
    def alone(self) -> Iterator[None]:
        """A thread that gives up here must still meet the others afterwards."""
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
        together = [expr for expr in group if expr.op != "pick"]
        self.common.update(names[expr] for expr in together)
        with self.braces(""):
            self.block(loops.merge(self.gathering(expr, names[expr]) for expr in together))
        for expr, name in names.items():
            if expr.op == "pick":
                with self.alone(), self.braces(""):
                    self.block(self.gathering(expr, name))
                self.line(f"{name}_done:;")
            else:
                self.line(
                    f"{name} = team.reduce(fold::{expr.attr}(), {name});" if expr.op == "fold" else "team.sync();"
                )
        self.names.update(names)

    def allocate(self, name: str, ctype: str, capacity: str) -> None:
        if self.divided:
            super().allocate(name, ctype, capacity)
        else:
            self.line(f"TEAM_TABLE({ctype}, {name}, {capacity});")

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
        if self.divided or statement.attr == loops.VARIATION or statement.args[1] is s.ONE:
            super().loop(statement, start, stop)
        elif _writes_in_order(statement):
            self._loop_twice(statement, start, stop)
        else:
            variable = self.fresh("k")
            self.line("if (team.loops) UNROLL")
            header = f"for (i64 {variable} = {start} + team.rank; {variable} < {stop}; {variable} += team.size)"
            with self.alone(), self.braces(header):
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
