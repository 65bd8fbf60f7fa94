"""Writes the work of one row or item for the CPU, with as few branches on the data as it can."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from distrag.compiler.emit.interface import Interface
from distrag.compiler.emit.render import Renderer
from distrag.compiler.ir import loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, with_args
from distrag.compiler.passes.body import ItemBuffer
from distrag.compiler.passes.schedule import leaves_early, unbranched
from distrag.cpu.staging import has_quick_form, is_light


class HostRenderer(Renderer):
    """Renders one lambda of `blocks.py`. `numbers` are those of the lists whose items the block has in `buffers`."""

    def __init__(
        self, interface: Interface, limits: Sequence[Expr], buffers: Sequence[ItemBuffer], numbers: Mapping[Expr, int]
    ) -> None:
        super().__init__(interface, *limits)
        self.buffers, self.numbers = buffers, numbers
        self.is_vector = False
        self.has_short_lists = True
        self.invariants: list[str] = []  # these lines go before the function
        self.light: set[str] = set()  # the folds for `any` and `all` that do not leave at once

    def scalar(self, expr: Expr) -> str:
        if expr.op == "staged":
            buffer, place = self.buffers[expr.attr], expr.args[0]
            k = self.numbers[buffer.length]
            if buffer.is_summed or self.is_in_range(place, buffer.length.args[2]):
                return f"staged{expr.attr}[{self.name(place)} - first{k}]"
            return f"op::load(staged{expr.attr}, op::subtract({self.name(place)}, first{k}), count{k})"
        if expr.op == "load" and expr.args[2] is s.UNLIMITED and expr.args[1].op == "cast":
            return f"{self.name(expr.args[0])}[{self.name(expr.args[1].args[0])}]"  # a narrower gather
        if self.is_vector and expr.free and has_quick_form(expr):
            return f"math.{expr.op}({', '.join(map(self.name, expr.args))})"
        return super().scalar(expr)

    def gathering(self, expr: Expr, name: str) -> Expr:
        """A light test for `any` or `all` has no branches, and its loop leaves early only after several items."""
        if expr.op != "fold" or not leaves_early(expr) or not self.has_short_lists:
            return super().gathering(expr, name)
        last, own = expr.args[0], 0
        while last.op in ("for", "if"):
            last, own = last.args[-1], 1 << last.attr if last.op == "for" else own
        parts = list(loops.dependents(last.args, own))
        if not own or not is_light(parts):
            return super().gathering(expr, name)
        self.line(f"i64 {name}_tests = 0;")
        self.light.add(name)
        return super().gathering(with_args(expr, [unbranched(expr.args[0], own)]), name)

    def fold_in(self, kind: str, name: str, value: str) -> None:
        if name not in self.light:
            super().fold_in(kind, name, value)
            return
        self.line(f"{name} {'|' if kind == 'logical_or' else '&'}= {value};")
        self.line(f"if (outlasts({name}_tests) && {name} == {int(kind == 'logical_or')}) goto {name}_done;")

    def without_branches(self, expr: Expr) -> str:
        """The name of an expression without loops, after evaluating all its parts, on both sides of any choice."""
        if not self.has(expr):
            known = len(self.lines)
            args = [self.without_branches(arg) for arg in expr.args]
            choice = "({0} & {1}) | (!{0} & {2})" if expr.dtype == "bool" else "{} ? {} : {}"
            self.define(expr, choice.format(*args) if expr.op == "select" else self.scalar(expr))
            if not expr.free:
                self.invariants += [line.strip() for line in self.lines[known:]]
                del self.lines[known:]
        return self.name(expr)
