"""Renders a row for one thread of a GPU. A warp runs every branch that any of its threads takes, and each costs."""

from __future__ import annotations

from distrag.compiler import loops
from distrag.compiler import scalar as s
from distrag.compiler.expr import COSTLY, Expr, with_args
from distrag.compiler.ranges import Range
from distrag.compiler.render import Interface, Renderer
from distrag.compiler.schedule import leaves_early, unbranched

_MOST_LIGHT_PARTS, _MOST_TINY_PARTS, _AT_ONCE = 32, 8, 4
_HEAVY = COSTLY - {"remainder", "sqrt"} | {"for", "if", "cursor", "fail", "update"}


def _is_light(loop: Expr, most: int) -> bool:
    parts = list(loops.dependents([loop.args[-1]], 1 << loop.attr))
    return loop.args[2].op == "length" and len(parts) <= most and not any(part.op in _HEAVY for part in parts)


class WarpRenderer(Renderer):
    def __init__(self, interface: Interface, *limits: Expr) -> None:
        super().__init__(interface, *limits)
        self.light: set[str] = set()

    def gathering(self, expr: Expr, name: str) -> Expr:
        """Some thread nearly always goes on, so a light test for `any` or `all` is made whole, and on every item."""
        loop = expr.args[-1]
        if expr.op == "fold" and leaves_early(expr) and loop.op == "for" and _is_light(loop, _MOST_LIGHT_PARTS):
            self.light.add(name)
            expr = with_args(expr, [unbranched(loop, 1 << loop.attr)])
        return super().gathering(expr, name)

    def fold_in(self, kind: str, name: str, value: str) -> None:
        if name in self.light:
            self.line(f"{name} {'|' if kind == 'logical_or' else '&'}= {value};")
        else:
            super().fold_in(kind, name, value)

    def count(self, statement: Expr, start: str, stop: str, known: Range | None) -> None:
        """A tiny body takes a few items at once, so that their loads overlap."""
        if not known or not _is_light(statement, _MOST_TINY_PARTS):
            super().count(statement, start, stop, known)
            return
        base, variable = self.fresh("base"), self.fresh("k")
        each = (
            f"for ({self.declared(variable, s.INDEX, known)} = {base}; {variable} < {base} + {_AT_ONCE}; ++{variable})"
        )
        with (
            self.braces(f"ROLLED for (narrow {base} = {start}; {base} < {stop}; {base} += {_AT_ONCE})"),
            self.braces(f'_Pragma("unroll") {each} if ({variable} < {stop})'),
        ):
            self.body(statement, variable)
