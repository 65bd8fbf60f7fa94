"""Statements without loops, for a strip of 512 rows or items: vector code fills arrays, then cells are updated."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from distrag.compiler.emit.interface import CTYPES, Interface, literal
from distrag.compiler.emit.render import Renderer
from distrag.compiler.ir import loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, node, walk, with_args
from distrag.compiler.ir.loops import FIRST_LEVEL, ROW, Guard
from distrag.compiler.passes.body import Body
from distrag.compiler.passes.flatten import flatten
from distrag.cpu.staging import holds_throughout, vectorises

# A strip takes its statements in groups of so many, since each holds up to two arrays of the strip's values.
UPDATES_AT_ONCE = 8
# Each group computes anew what the statements share. That may make the code so many times as long, plus so many nodes.
_MOST_REPEATS, _FREE_REPEATED_NODES = 4, 2000


def _suits_strips(part: Expr) -> bool:
    is_scattered = part.op == "load" and part.free & ROW and part.args[0].op == "column" and part.args[1].op != "var"
    return part.op != "seq" and not is_scattered


def runs_in_strips(statement: Expr) -> bool:
    """Whether it is vector code that reads no scattered items. Those are faster one by one, and behind their guards."""
    return vectorises(statement) and holds_throughout(_suits_strips, statement)


def _repeats_too_much(statements: Sequence[Expr]) -> bool:
    room = _MOST_REPEATS * sum(1 for _ in walk(statements)) + _FREE_REPEATED_NODES
    parts = (x for k in range(0, len(statements), UPDATES_AT_ONCE) for x in walk(statements[k : k + UPDATES_AT_ONCE]))
    return next(islice(parts, room, None), None) is not None


def _as_append(statement: Expr) -> Expr:
    """The statement without its cursor, if it writes one value after another. Rows must then be taken in order."""
    if statement.op in ("for", "if"):
        return with_args(statement, (*statement.args[:-1], _as_append(statement.args[-1])))
    if statement.op == "cursor" and statement.args[1] is s.ONE and (update := statement.args[2]).op == "update":
        index, value = update.args
        if index is s.var(statement.attr) and not value.free >> statement.attr & 1:
            return node("append", "void", (statement.args[0], value), update.attr)
    return statement


def flatten_appending(body: Body) -> Body:
    """Flattens, after making appends of the writes that can then run in strips."""

    def chosen(statement: Expr) -> Expr:
        appending = _as_append(statement)
        if appending is statement:
            return statement
        alone = flatten(replace(body, statements=[appending]))
        (moved,) = alone.flats[0].statements if alone.flats else alone.statements
        return appending if runs_in_strips(moved) else statement

    return flatten(replace(body, statements=list(map(chosen, body.statements))))


def _appends(statement: Expr) -> bool:
    return statement.op == "append" or (statement.op == "if" and _appends(statement.args[-1]))


def merge_the_rest(body: Body) -> Body:
    """Makes one statement of those that cannot run in strips, or that share too much to be taken a few at a time."""

    def merged(statements: Sequence[Expr]) -> list[Expr]:
        quick = list(filter(runs_in_strips, statements))
        # Only strips keep the order that an append needs.
        staying = set(filter(_appends, quick) if _repeats_too_much(quick) else quick)
        rest = [statement for statement in statements if statement not in staying]
        return [statement for statement in quick if statement in staying] + ([loops.merge(rest)] if rest else [])

    return body.rewritten(merged)


class VectorUpdates:
    """The C++ that applies statements to a strip.

    `arrays` and `shifts` must be computed before `calls` are made. `cursors` are declared once for the block.
    """

    def __init__(self, interface: Interface, statements: list[Expr]) -> None:
        self.interface = interface
        self.arrays: dict[Expr, str] = {}
        self.shifts: dict[Expr, str] = {}
        self.cursors: list[str] = []
        self.calls = [self._call(statement) for statement in statements]

    def _name(self, leaf: Expr) -> str:
        return Renderer(self.interface).name(leaf)

    def _array(self, expr: Expr) -> str:
        if expr.op in ("const", "param"):
            return f"Repeated<{CTYPES[expr.dtype]}>{{{self._name(expr)}}}"
        return self.arrays.setdefault(expr, f"strip{len(self.arrays)}")

    def _call(self, statement: Expr) -> str:
        """The call of the function in `blocks.h` that suits the statement."""
        steps, update = loops.unnest(statement, FIRST_LEVEL + 1)
        guard = s.both(*[step.condition for step in steps if isinstance(step, Guard)])
        (kind, target), (index, value) = update.attr, update.args
        cells = self.interface.cells(kind, target)
        if update.op == "append":
            cursor = f"cursor{len(self.cursors)}"
            self.cursors.append(f"i64 {cursor} = {self._name(index)}[begin];")
            return (
                f"append_some({cells}, {cursor}, {self._array(s.cast(guard, 'int32'))}, {self._array(value)}, count);"
            )
        is_shifted = index.op == "subtract" and index.args[0].op == "var" and not index.args[1].free
        if kind == "set" and guard is s.TRUE and (index.op == "var" or is_shifted):
            first = (
                f"from - {self.shifts.setdefault(index.args[1], f'shift{len(self.shifts)}')}" if is_shifted else "from"
            )
            return f"store_all({cells}, {first}, {self._array(value)}, count);"
        if kind != "set" and index.op in ("const", "param"):
            empty = s.identity(kind, target.dtype)
            values = self._array(s.select(guard, value, s.const(empty, value.dtype)))
            cell, start = self._name(index), literal(empty, target.dtype)
            return f"update_one(fold::{kind}(), {cells}, {cell}, {values}, count, {start});"
        index = index.args[0] if index.op == "cast" and index.args[0].dtype == "int32" else index
        loop, indices = "update_all" if guard is s.TRUE else "update_some", self._array(s.select(guard, index, -1))
        return f"{loop}(fold::{kind}(), {cells}, {indices}, {self._array(value)}, count);"
