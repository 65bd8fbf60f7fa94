"""Renders a launch for the CPU, which takes a block of rows at a time; `blocks.h` has the loops.

With short lists, a loop over rows spends most of its time on mispredicted branches. So for each block:

1. All rows are tested for tidiness at once.
2. Statements without loops run as vector code over the items or the rows, with their guards as selections.
3. The other statements run row by row, on rows ordered by their lists' lengths, and read what `staging.py` prepared.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from distrag.compiler.emit.interface import CTYPES, Interface
from distrag.compiler.ir import loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.conditions import conjuncts
from distrag.compiler.ir.expr import Expr
from distrag.compiler.ir.loops import ROW
from distrag.compiler.kernel import Kernel
from distrag.compiler.launch import Builder
from distrag.compiler.passes.body import Body, ItemBuffer, Pass, run_passes
from distrag.compiler.passes.cuts.postpone import postpone
from distrag.compiler.passes.cuts.regions import roll_regions
from distrag.compiler.passes.cuts.unpack import unpack
from distrag.compiler.passes.factor import factor
from distrag.compiler.passes.pool import pool
from distrag.compiler.passes.remember import remember
from distrag.compiler.passes.reroll import reroll, roll_shifts
from distrag.compiler.passes.schedule import looped_lists
from distrag.compiler.passes.tabulate import tabulate
from distrag.cpu.render import HostRenderer
from distrag.cpu.staging import stage_items, vectorises
from distrag.cpu.strips import UPDATES_AT_ONCE, VectorUpdates, flatten_appending, merge_the_rest, runs_in_strips

PASSES: tuple[Pass, ...] = (
    unpack,
    flatten_appending,
    roll_shifts,
    roll_regions,
    reroll,
    pool,
    stage_items,
    factor,
    merge_the_rest,
    remember,
    postpone,
    tabulate,
)

# From this mean length on, a list's own loop is well predicted, and gains by reading only what it needs.
_LONG_LISTS = 12
# For one, two and three lists, how many lengths of each the order of rows tells apart.
_BUCKETS = ((32,), (16, 16), (8, 8, 4))


class _Range(NamedTuple):
    """Some rows or items, as the C++ for the first and for their number. Each is less than all `limits`."""

    first: str
    length: str
    limits: Sequence[Expr]


class _Blocks:
    """Writes the loop over blocks. The work of one row or item is a lambda in it, which a `HostRenderer` writes."""

    def __init__(self, body: Body, has_short_lists: bool) -> None:
        self.interface, self.body, self.has_short_lists = Interface(), body, has_short_lists
        self.packed, self.rows = body.packed, _Range("begin", "end - begin", (body.limit,))
        lengths = dict.fromkeys([*[buffer.length for buffer in body.buffers], *[flat.length for flat in body.flats]])
        # A list's number names the variables for the block's items, as in `first0` and `count0`.
        self.numbers = {length: k for k, length in enumerate(lengths)}
        self.lines: list[str] = []
        self.depth, self.serial = 1, 0

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    @contextmanager
    def braces(self, opening: str) -> Iterator[None]:
        self.line(f"{opening} {{")
        self.depth += 1
        yield
        self.depth -= 1
        self.line("}")

    @contextmanager
    def part(self, opening: str, closing: str, *limits: Expr) -> Iterator[HostRenderer]:
        """A renderer for the body of a lambda, which stands between `opening` and `closing`."""
        part = HostRenderer(self.interface, limits, self.body.buffers, self.numbers)
        part.indent, part.serial, part.has_short_lists = "  " * (self.depth + 1), self.serial, self.has_short_lists
        yield part
        self.serial = part.serial
        for line in part.invariants:
            self.line(line)
        self.line(f"{opening} INLINED {{")
        self.lines.append(part.text())
        self.line(f"}}{closing}")

    def kernel(self) -> Kernel:
        body, buffers = self.body, self.body.buffers
        staged = list(dict.fromkeys(buffer.length for buffer in buffers))
        offsets = {length: self.interface.field("array", self.packed[length]) for length in self.numbers}

        self.line("const State s = *given;")
        for k, buffer in enumerate(buffers):
            self.line(f"Staged<{CTYPES[buffer.value.dtype]}> room{k};")
        with self.braces("for (i64 begin = s.context.begin, end; begin < s.context.end; begin = end)"):
            self.line("end = op::minimum(begin + BLOCK_ROWS, s.context.end);")
            if body.is_tidy is not s.TRUE:
                closing = ")) return untidy(s.context.status);"
                with self.part("if (!every(begin, end, [&](i64 row)", closing, body.limit) as part:
                    part.line(f"return {part.without_branches(body.is_tidy)};")
            for length in staged:
                self.line(f"shorten({offsets[length]}, begin, end);")
            for length, k in self.numbers.items():
                self.line(
                    f"const i64 first{k} = {offsets[length]}[begin], count{k} = {offsets[length]}[end] - first{k};"
                )
            for length in staged:
                self._stage(length, {k: buffer for k, buffer in enumerate(buffers) if buffer.length is length})
            for flat in body.flats:
                k = self.numbers[flat.length]
                self._statements(flat.statements, _Range(f"first{k}", f"count{k}", flat.limits))
            self._statements(body.statements, self.rows)
        return self.interface.kernel(["\n".join(['extern "C" void run(const State* given) {', *self.lines, "}"])])

    @contextmanager
    def _vector(self, over: _Range) -> Iterator[HostRenderer]:
        opening = f"each({over.first}, {over.length}, [&](i64 row, i64 at, auto& math)"
        with self.part(opening, ");", *over.limits) as part:
            part.is_vector = True
            yield part

    def _stage(self, length: Expr, buffers: Mapping[int, ItemBuffer]) -> None:
        first, count = (f"{name}{self.numbers[length]}" for name in ("first", "count"))
        for k in buffers:
            self.line(f"auto* const staged{k} = room{k}.fit(s.context.status, {count}); if (!staged{k}) return;")
        with self._vector(_Range(first, count, length.args[2:])) as part:
            for k, buffer in buffers.items():
                part.line(f"staged{k}[at] = {part.without_branches(buffer.value)};")
        for k, buffer in buffers.items():
            if buffer.is_summed:
                self.line(f"sum_up(staged{k}, {count});")

    def _statements(self, statements: Sequence[Expr], over: _Range) -> None:
        quick = {statement: runs_in_strips(statement) for statement in statements}
        updates = [statement for statement in statements if quick[statement]]
        for k in range(0, len(updates), UPDATES_AT_ONCE):
            self._strips(VectorUpdates(self.interface, updates[k : k + UPDATES_AT_ONCE]), over)
        for statement in statements:
            if not quick[statement]:
                self._one_by_one(statement, over)

    def _strips(self, strip: VectorUpdates, over: _Range) -> None:
        first, count, limits = over
        with self.braces("if (!s.context.explain)"):
            for cursor in strip.cursors:
                self.line(cursor)
            with self.braces(f"for (i64 done = 0; done < {count}; done += STRIP)"):
                self.line(f"const i64 from = {first} + done, count = op::minimum({count} - done, i64(STRIP));")
                for expr, name in strip.arrays.items():
                    self.line(f"alignas(64) {CTYPES[expr.dtype]} {name}[STRIP];")
                with self._vector(_Range("from", "count", limits)) as part:
                    for expr, name in strip.arrays.items():
                        part.line(f"{name}[at] = {part.without_branches(expr)};")
                    shifts = {name: part.without_branches(expr) for expr, name in strip.shifts.items()}
                for name, value in shifts.items():
                    self.line(f"const i64 {name} = {value};")
                for call in strip.calls:
                    self.line(call)

    def _prefetch(self, body: Expr) -> None:
        """Reads the block's columns into the cache. The processor cannot foresee what rows out of order will read."""
        offsets = {limit: array for length, array in self.packed.items() for limit in length.args[2:]}
        for column, limit in dict.fromkeys(x.args[::2] for x in loops.dependents([body], ROW) if x.op == "load"):
            if column.op == "column" and (limit is self.body.limit or limit in offsets):
                ends = ["begin", "end"]
                if limit in offsets:
                    ends = [f"{self.interface.field('array', offsets[limit])}[{end}]" for end in ends]
                self.line(f"prefetch({self.interface.field('array', column)}, {', '.join(ends)});")

    def _one_by_one(self, body: Expr, over: _Range) -> None:
        count, place, limits = over.length, f"{over.first} + at", over.limits
        if over is self.rows and self.has_short_lists and self._choose_rows(body):
            count, place = "order.count", "begin + order.rows[at]"
        with self.part(f"for (i64 at = 0; at < {count}; ++at) [&](const i64 row)", f"({place});", *limits) as part:
            part.block(body)

    def _choose_rows(self, body: Expr) -> bool:
        """Writes an `order` that leaves out the rows that a cheap guard drops, and sorts the others. False if none."""
        guard = s.both(*filter(runs_in_strips, conjuncts(body.args[0]))) if body.op == "if" else s.TRUE
        lengths = list(filter(vectorises, looped_lists(body)))[: len(_BUCKETS)]
        if guard is s.TRUE and not lengths:
            return False
        self.line("Order order(end - begin);")
        if guard is not s.TRUE:
            with self._vector(self.rows) as part:
                part.line(f"order.keys[at] = {part.without_branches(guard)};")
            self.line("order.keep_marked();")
        if lengths:
            key = s.ZERO
            for length, buckets in zip(lengths, _BUCKETS[len(lengths) - 1], strict=True):
                key = s.add(s.mul(key, buckets), s.least(length, buckets - 1))
            with self.braces("if (order.has_many())"):
                with self._vector(self.rows) as part:
                    part.line(f"order.keys[at] = {part.without_branches(key)};")
                with self.braces("if (order.sort())"):
                    self._prefetch(body)
        return True


def _for_short_lists(body: Body) -> Kernel:
    return _Blocks(run_passes(PASSES, body), has_short_lists=True).kernel()


def _for_long_lists(body: Body) -> Kernel:
    passes = [each for each in PASSES if each is not stage_items]
    return _Blocks(run_passes(passes, body), has_short_lists=False).kernel()


def builder(rows: int, items: int) -> Builder:
    """What builds the CPU's kernel for a launch over so many rows, whose lists hold about so many items."""
    return _for_short_lists if items < _LONG_LISTS * rows else _for_long_lists
