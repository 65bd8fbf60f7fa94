"""Renders a row for one thread of a GPU. A warp runs every branch that any of its threads takes, and each costs."""

from __future__ import annotations

from distrag.compiler.emit.interface import CTYPES, Interface
from distrag.compiler.emit.render import Renderer
from distrag.compiler.ir import loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, with_args
from distrag.compiler.ir.ops import COSTLY, STATEMENTS
from distrag.compiler.passes.ranges import Range
from distrag.compiler.passes.schedule import leaves_early, unbranched
from distrag.gpu.codegen import tuning

# A GPU has a remainder and a square root in a few instructions.
_HEAVY = (COSTLY | STATEMENTS) - {"remainder", "sqrt", "seq", "yield", "gather"}


def _is_light(loop: Expr, most: int) -> bool:
    parts = list(loops.dependents([loop.args[-1]], 1 << loop.attr))
    return loop.args[2].op == "length" and len(parts) <= most and not any(part.op in _HEAVY for part in parts)


class WarpRenderer(Renderer):
    """Renders `run_row`, or the parts of a flat kernel."""

    def __init__(self, interface: Interface, *limits: Expr) -> None:
        super().__init__(interface, *limits)
        self.light: set[str] = set()  # the folds for `any` and `all` that never leave early

    def in_two_steps(self, name: str, body: Expr, is_tidy: Expr = s.TRUE) -> str:
        """A structure that first loads what lies at the row, and later runs. So a thread can have several under way.

        Neighbours share cache lines, so a guard would save no reading.
        """
        row, members, loads, registers = s.var(loops.FIRST_LEVEL), [], [], 0
        found = [x for x in loops.dependents([is_tidy, body], loops.ROW) if x.op == "load" and x.args[1] is row]
        for k, load in enumerate([x for x in found if self.is_in_range(*x.args[1:])][: tuning.MOST_EARLY_LOADS]):
            members.append(f"{CTYPES[load.dtype]} m{k};")
            loads.append(f"m{k} = {self.scalar(load)};")
            self.define(load, f"m{k}")
            registers += 2 if load.dtype.endswith("64") else 1
        if is_tidy is not s.TRUE:
            self.block(is_tidy)
            self.line(f"if (!{self.name(is_tidy)}) return untidy(s.context.status);")
        self.block(body)
        repeats = self.size <= tuning.LARGEST_REPEATED and not self.slots and not self.interface.externs
        at_once = max(min(tuning.REGISTERS_FOR_LOADS // max(registers, 1), tuning.ITEMS_AT_ONCE), 1) if repeats else 1
        return "\n".join(
            [
                f"struct {name} {{",
                f"static constexpr int at_once = {at_once}; {' '.join(members)}",
                f"FN void load(const State& s, const i64 row) {{ {' '.join(loads)} }}",
                f"FN void run(const State& s, const i64 row) const {{\n{self.text()}\n}}",
                "};",
            ]
        )

    def gathering(self, expr: Expr, name: str) -> Expr:
        """Some thread nearly always goes on, so a light test for `any` or `all` is made whole, and on every item."""
        loop = expr.args[-1]
        if expr.op == "fold" and leaves_early(expr) and loop.op == "for" and _is_light(loop, tuning.LIGHT_LOOP):
            self.light.add(name)
            expr = with_args(expr, [unbranched(loop, 1 << loop.attr)])
        return super().gathering(expr, name)

    def fold_in(self, kind: str, name: str, value: str) -> None:
        if name in self.light:
            self.line(f"{name} {'|' if kind == 'logical_or' else '&'}= {value};")
        else:
            super().fold_in(kind, name, value)

    def counted_loop(self, statement: Expr, start: str, stop: str, known: Range | None) -> None:
        """A tiny body takes a few items at once, so that their loads overlap."""
        if not known or not _is_light(statement, tuning.TINY_LOOP):
            super().counted_loop(statement, start, stop, known)
            return
        base, variable, step = self.fresh("base"), self.fresh("k"), tuning.ITEMS_AT_ONCE
        each = f"for ({self.declared(variable, s.INDEX, known)} = {base}; {variable} < {base} + {step}; ++{variable})"
        with (
            self.braces(f"ROLLED for (narrow {base} = {start}; {base} < {stop}; {base} += {step})"),
            self.braces(f'_Pragma("unroll") {each} if ({variable} < {stop})'),
        ):
            self.body(statement, variable)
