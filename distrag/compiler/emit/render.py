"""Writes the work of one row as C++. The same text serves the CPU and the GPU; see `prelude.h`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from distrag.compiler.emit import vectors
from distrag.compiler.emit.interface import CTYPES, Interface, literal
from distrag.compiler.ir import loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, node, with_args
from distrag.compiler.ir.ops import ARRAYS, INLINE, LOOPS, STATEMENTS, Trait, having
from distrag.compiler.passes.ranges import ARITHMETIC, Range, range_of
from distrag.compiler.passes.schedule import inner_choices, invariants, is_short_circuit, leaves_early, schedule, sieve
from distrag.compiler.passes.tidy import MOST_ITEMS

_INFIX = {"logical_and": "&", "logical_or": "|"}
# A compiler stalls on hundreds of nested branches, as a chain of `where` gives. Beyond this they follow one another.
_DEEPEST_INDENT = 64
_COMPARISONS = having(Trait.COMPARISON)


def _tidy_loops(closed: Expr) -> tuple[list[Expr], Expr]:
    """The outermost loops of a fold or pick, as far as they run within tidy lists, and what is inside them."""
    found, statement = [], closed.args[-1]
    while statement.op == "if" or (statement.op == "for" and statement.args[2].op == "length"):
        found += [statement] * (statement.op == "for")
        statement = statement.args[-1]
    return found, statement


def _counts_items(fold: Expr) -> bool:
    """Whether it counts items of one tidy list, and so fits 32 bits."""
    around, last = _tidy_loops(fold)
    if fold.attr != "add" or len(around) != 1 or last.op != "yield":
        return False
    return last.args[0] is s.ONE or (last.args[0].op == "cast" and range_of(last.args[0], ()) is not None)


class Renderer:
    """Renders a row for one thread. The row is less than each of `limits`.

    `block` is the way in. A statement is written by the method of its name, such as `_for`. Each device overrides the
    public methods for loops, tables and folds where it has a better way.
    """

    def __init__(self, interface: Interface, *limits: Expr) -> None:
        self.interface = interface
        self.lines: list[str] = []
        self.cursors: list[str] = []  # their declarations, which go before all lines
        self.indent = "  "
        self.names: dict[Expr, str] = {s.var(loops.FIRST_LEVEL): "row"}
        self.extents: dict[int, tuple[Expr, ...]] = {loops.FIRST_LEVEL: limits}  # what each variable is less than
        self.ranges: dict[str, Range] = {}  # of the variables that are declared narrow
        self.serial = 0
        self.size = 0  # how many values and statements the code evaluates
        self.slots: list[int] = []  # the item size of each place for a table
        self.busy_slots: frozenset[int] = frozenset()
        self.loops_around = self.deepest_loop = 0  # of loops whose lengths differ from row to row
        self.is_in_loop = False
        self.give_up = "return"  # what to do when scratch memory runs out; the host then tries again

    def text(self) -> str:
        return "\n".join(self.cursors + self.lines)

    def line(self, text: str) -> None:
        self.lines.append(self.indent + text)

    def fresh(self, prefix: str) -> str:
        self.serial += 1
        return f"{prefix}{self.serial}"

    @contextmanager
    def braces(self, opening: str) -> Iterator[None]:
        """What is named inside is forgotten at the closing brace."""
        self.line(f"{opening} {{".lstrip())
        names, known, indent, busy_slots = self.names, len(self.names), self.indent, self.busy_slots
        self.indent += "  "
        yield
        while len(names) > known:
            names.popitem()
        self.names, self.indent, self.busy_slots = names, indent, busy_slots
        self.line("}")

    def name(self, expr: Expr) -> str:
        if expr.op == "const":
            return literal(expr.attr, expr.dtype)
        if expr.op in INLINE:
            return self.interface.field("array" if expr.op in ARRAYS else "number", expr)
        name = self.names[expr]
        return f"i64({name})" if name in self.ranges else name

    def indices(self, exprs: Sequence[Expr]) -> list[str]:
        """Their names, as narrow numbers if all are. A GPU's compiler widens a loop whose variable is ever widened."""
        if not all(map(self.range, exprs)):
            return [self.name(expr) for expr in exprs]
        return [f"narrow({expr.attr})" if expr.op == "const" else self.names[expr] for expr in exprs]

    def range(self, expr: Expr) -> Range | None:
        return range_of(expr, ()) if expr.op == "const" else self.ranges.get(self.names.get(expr, ""))

    def declared(self, name: str, dtype: str, known: Range | None) -> str:
        if known is None:
            return f"{CTYPES[dtype]} {name}"
        self.ranges[name] = known
        return f"narrow {name}"

    def has(self, expr: Expr) -> bool:
        return expr.op in INLINE or expr in self.names

    def block(self, *roots: Expr) -> None:
        """Writes these statements, and gives these expressions names, with all that they still need."""
        statements = [part for root in roots for part in (root.args if root.op == "seq" else (root,))]
        if len(self.indent) > _DEEPEST_INDENT:
            for choice in inner_choices(statements, self.names):
                self.block(choice)
        for group in schedule(statements, self.names):
            first = group[0]
            self.size += len(group)
            if first.op in STATEMENTS:
                getattr(self, f"_{first.op}")(first)
            elif first.op in LOOPS:
                self.close_loops(group)
            elif first.op == "select":
                self._select(group)
            elif is_short_circuit(first):
                self._short_circuit(first)
            elif first.op == "argsort":
                self.argsort(first)
            elif first.op == "vector":
                self.interface.has_vectors, self.names[first] = True, self.fresh("vector")
                self.line(vectors.definition(first, self.names[first], list(map(self.name, first.args))))
            elif first.op == "picked":
                self.names[first] = f"{self.name(first.args[0])}_{first.attr}"
            else:
                self.define(first, self.scalar(first))

    def define(self, expr: Expr, value: str, qualifier: str = "const ") -> str:
        name = self.names[expr] = self.fresh("v")
        known = range_of(expr, [self.range(arg) for arg in expr.args])
        self.line(f"{qualifier}{self.declared(name, expr.dtype, known)} = {value};")
        return name

    def scalar(self, expr: Expr) -> str:
        op = expr.op
        if op == "shortcut":  # only vector code tries the guess
            return self.name(expr.args[0])
        if op == "load" and self.is_in_range(*expr.args[1:]):
            return f"{self.name(expr.args[0])}[{self.indices(expr.args[1:2])[0]}{' + 1' * expr.attr}]"
        if op in _COMPARISONS or (op in ARITHMETIC and range_of(expr, [self.range(arg) for arg in expr.args])):
            args = self.indices(expr.args)
        else:
            args = [self.name(arg) for arg in expr.args[: 2 if op == "length" else None]]
        if op in _INFIX:
            return f" {_INFIX[op]} ".join(args)
        if op == "load":
            args[0] += " + 1" * expr.attr
        elif op in ("cast", "truncate", "reinterpret"):
            op += f"<{CTYPES[expr.dtype]}>"
        elif op == "extern":
            self.interface.externs[expr.attr] = expr.attr.declaration
            return f"{expr.attr.symbol}({', '.join(args)})"
        elif op in ("random", "random_place", "hashed_random"):
            self.interface.draws_random = True
        return f"{'called' if self.calls(op) else 'op'}::{op}({', '.join(args)})"

    def calls(self, op: str) -> bool:
        """Whether the operation is not to be inlined here. In a loop, one copy serves many times."""
        return op in self.interface.called and not self.is_in_loop

    def is_in_range(self, index: Expr, limit: Expr) -> bool:
        """Whether the loops around show that a load at this index needs no test."""
        if index.op == "var" and limit in self.extents.get(index.attr, ()):
            return True
        if index.op == "add" and index.args[1].op == "var":
            for extent in self.extents.get(index.args[1].attr, ()):
                if extent.op in ("span", "length") and extent.args[0] is index.args[0] and limit in extent.args[2:]:
                    return True
        return limit is s.UNLIMITED

    def _select(self, group: list[Expr]) -> None:
        condition = self.name(group[0].args[0])
        if all(self.has(arg) for expr in group for arg in expr.args):
            for expr in group:
                self.define(expr, f"{condition} ? {self.name(expr.args[1])} : {self.name(expr.args[2])}")
            return
        names = [self.fresh("v") for _ in group]
        for expr, name in zip(group, names, strict=True):
            self.line(f"{CTYPES[expr.dtype]} {name};")
        for k, opening in ((1, f"if ({condition})"), (2, "else")):
            with self.braces(opening):
                self.block(*[expr.args[k] for expr in group])
                for expr, name in zip(group, names, strict=True):
                    self.line(f"{name} = {self.name(expr.args[k])};")
        self.names.update(zip(group, names, strict=True))

    def _short_circuit(self, expr: Expr) -> None:
        first, second = expr.args
        if self.has(second):
            self.define(expr, self.scalar(expr))
            return
        name = self.define(expr, self.name(first), qualifier="")
        with self.braces(f"if ({'' if expr.op == 'logical_and' else '!'}{name})"):
            self.block(second)
            self.line(f"{name} = {self.name(second)};")

    def close_loops(self, group: list[Expr]) -> None:
        """Run the loops of these folds, picks and tables as one."""
        names = [self.declare(expr) for expr in group]
        nests = [self.gathering(expr, name) for expr, name in zip(group, names, strict=True)]
        with self.braces(""):
            self.block(loops.merge(nests))
        if leaves_early(group[0]):
            self.line(f"{names[0]}_done:;")
        self.names.update(zip(group, names, strict=True))

    def gathering(self, expr: Expr, name: str) -> Expr:
        """The loops of a fold, pick or table, as a statement that gives what they yield to the variable `name`."""

        def gather(last: Expr) -> Expr:
            value, guards = last.args[0], []
            # Where only the second side of a condition can decide `any` or `all`, the first is a plain guard.
            while expr.op == "fold" and is_short_circuit(value) and _INFIX.keys() == {expr.attr, value.op}:
                first, value = value.args
                guards.append(loops.Guard(first if expr.attr == "logical_or" else s.negate(first)))
            return loops.nest(
                tuple(guards), node("gather", "void", (value, *last.args[1:]), (expr.op, expr.attr, name))
            )

        return loops.retarget(expr.args[-1], gather)

    def declare(self, expr: Expr) -> str:
        name = self.fresh(expr.op)
        if expr.op == "fold":
            known = (0, MOST_ITEMS) if _counts_items(expr) else None
            empty = literal(s.identity(expr.attr, expr.dtype), expr.dtype)
            self.line(f"{self.declared(name, expr.dtype, known)} = {empty};")
        elif expr.op == "pick":
            self.declare_pick(expr, name, (0, MOST_ITEMS) if len(_tidy_loops(expr)[0]) == expr.attr[2] else None)
        else:
            self.allocate(name, expr.dtype, self.name(expr.args[0]))
            self.line(f"i64 {name}_used = 0;")
        return name

    def declare_pick(self, pick: Expr, name: str, known: Range | None) -> None:
        _, key_type, depth = pick.attr
        point = "".join(f" {self.declared(f'{name}_{k + 1}', s.INDEX, known)} = 0;" for k in range(depth))
        self.line(f"bool {name}_0 = false; {CTYPES[key_type]} {name}_key = 0;{point}")

    def allocate(self, name: str, dtype: str, capacity: str) -> None:
        """Declares a table, in a slot that no table in scope has.

        A GPU's threads are in different scopes at once. They keep apart only if a slot's tables all have one item size.
        """
        size = np.dtype(dtype).itemsize
        free = [k for k, each in enumerate(self.slots) if each == size and k not in self.busy_slots]
        if not free:
            free.append(len(self.slots))
            self.slots.append(size)
        self.busy_slots |= {free[0]}
        self.line(f"TABLE({CTYPES[dtype]}, {name}, {capacity}, {sum(self.slots[: free[0]])}, {self.give_up});")

    def argsort(self, expr: Expr) -> None:
        keys, length = (self.name(arg) for arg in expr.args)
        name = self.names[expr] = self.fresh("order")
        self.allocate(name, s.INDEX, length)
        self.sort(keys, name, length)

    def sort(self, keys: str, order: str, length: str) -> None:
        self.line(f"argsort({keys}, {order}, {length});")

    def _gather(self, statement: Expr) -> None:
        op, kind, name = statement.attr
        value, *point = (self.indices([arg])[0] for arg in statement.args)
        if op == "marks":
            self.line(f"{name}.mark({value});")
        elif op == "table":
            self.append(name, value)
        elif op == "pick":
            self.offer(kind[0], name, value, point)
        elif op == "entry":
            self.effect(f"{name}[{point[0]}] = {value};")
        else:
            self.fold_in(kind, name, value)

    def offer(self, kind: str, name: str, key: str, point: list[str]) -> None:
        """Gives a pick one more point, which it keeps if that is its best so far."""
        keep = " ".join(f"{name}_{k} = {v};" for k, v in enumerate(["true", *point]))
        if kind == "first":
            self.line(f"{keep} goto {name}_done;")
        else:
            better = f"{key} {'<' if kind == 'minimum' else '>'} {name}_key"
            self.line(f"if (!{name}_0 || {better}) {{ {name}_key = {key}; {keep} }}")

    def append(self, table: str, value: str) -> None:
        self.line(f"{table}[{table}_used++] = {value};")

    def fold_in(self, kind: str, name: str, value: str) -> None:
        if kind in _INFIX:
            decided = "true" if kind == "logical_or" else "false"
            self.line(f"if ({value} == {decided}) {{ {name} = {decided}; goto {name}_done; }}")
        else:
            self.line(f"{name} = fold::{kind}()({name}, {value});")

    def effect(self, text: str) -> None:
        """Writes a line that must run only once, however many threads work on the row."""
        self.line(text)

    def _update(self, statement: Expr) -> None:
        kind, target = statement.attr
        index, value = (self.name(arg) for arg in statement.args)
        space = "called::" if self.calls("update") else ""
        start = "store(" if kind == "set" else f"{space}accumulate(fold::{kind}(), "
        self.effect(f"{start}{self.interface.cells(kind, target)}, {index}, {value});")

    def _fail(self, statement: Expr) -> None:
        self.effect(f"fail(s.context.status, s.context.explain, row, {', '.join(map(self.name, statement.args))});")

    def _if(self, statement: Expr) -> None:
        with self.braces(f"if ({self.name(statement.args[0])})"):
            self.block(statement.args[1])

    def _for(self, statement: Expr) -> None:
        start, stop = self.indices(statement.args[:2])
        hoisted = invariants(statement)
        if all(self.has(expr) for expr in hoisted):
            self.loop(statement, start, stop)
            return
        with self.braces(f"if ({start} < {stop})"):
            self.block(*hoisted)
            self.loop(statement, start, stop)

    def range_of_variable(self, loop: Expr) -> Range | None:
        first, last = (self.range(arg) for arg in loop.args[:2])
        return (0, max(last[1] - 1, 0)) if first and last else None

    def loop(self, statement: Expr, start: str, stop: str) -> None:
        known = self.range_of_variable(statement)
        if parts := sieve(statement):
            self._sifted_loop(*parts, start, stop, known)
        else:
            self.counted_loop(statement, start, stop, known)

    def counted_loop(self, statement: Expr, start: str, stop: str, known: Range | None) -> None:
        variable = self.fresh("k")
        header = f"for ({self.declared(variable, s.INDEX, known)} = {start}; {variable} < {stop}; ++{variable})"
        with self.braces(f"ROLLED {header}" if known and statement.args[1].free else header):
            self.body(statement, variable)

    def _sifted_loop(self, test: Expr, rest: Expr, start: str, stop: str, known: Range | None) -> None:
        """Marks which of the next 32 items pass, and then visits those. So no thread idles through a heavy body."""
        base, marks, passed = (self.fresh(prefix) for prefix in ("base", "marks", "k"))
        ctype = "narrow" if known and known[1] <= MOST_ITEMS else "i64"
        with self.braces(f"for ({ctype} {base} = {start}; {base} < {stop}; {base} += 32)"):
            self.line(f"Marks {marks}({stop} - {base});")
            marking = node("gather", "void", test.args[-1].args, ("marks", None, marks))
            self.counted_loop(with_args(test, (*test.args[:-1], marking)), base, f"{base} + {marks}.count", known)
            with self.braces(f"while ({marks}.bits)"):
                self.line(f"const {self.declared(passed, s.INDEX, known)} = {base} + {marks}.take();")
                self.body(rest, passed)

    def body(self, binder: Expr, variable: str) -> None:
        level, outer_names, outer_extents = binder.attr, self.names, self.extents
        # The variable may hide an outer one, and with it all that was known of that one and those above.
        visible = -1 if level == loops.VARIATION else (1 << level) - 1
        self.names = {expr: name for expr, name in outer_names.items() if not expr.free & ~visible}
        self.names[s.var(level)] = variable
        self.extents = {k: extent for k, extent in outer_extents.items() if visible >> k & 1}
        if binder.op == "for":
            self.extents[level] = (binder.args[2],)
        varies = binder.op == "for" and binder.args[1].free != 0
        self.loops_around += varies
        self.deepest_loop = max(self.deepest_loop, self.loops_around)
        was_in_loop, self.is_in_loop = self.is_in_loop, self.is_in_loop or binder.op == "for"
        self.block(binder.args[-1])
        self.loops_around, self.is_in_loop = self.loops_around - varies, was_in_loop
        self.names, self.extents = outer_names, outer_extents

    def _cursor(self, statement: Expr) -> None:
        origins, amount = (self.name(arg) for arg in statement.args[:2])
        cursor, position = self.new_cursor(origins), self.fresh("at")
        with self.braces(""):
            self.line(f"const i64 {position} = {cursor}; {cursor} += {amount};")
            self.block(*invariants(statement))
            self.body(statement, position)

    def new_cursor(self, origins: str) -> str:
        cursor = self.fresh("cursor")
        self.cursors.append(f"  i64 {cursor} = {origins}[row];")
        return cursor
