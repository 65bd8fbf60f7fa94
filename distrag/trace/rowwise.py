"""Tells whether each row's part of a value depends on that row alone. If so, partitions may be cut and joined."""

from __future__ import annotations

from collections.abc import Iterable

from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr
from distrag.compiler.ir.loops import FIRST_LEVEL, Loop, Steps
from distrag.compiler.ir.values import Lst
from distrag.trace.recorder import Trace
from distrag.trace.storing import in_steps, in_value
from distrag.trace.tracer import History, Symbol

_POSITIONS = ("add", "subtract", "multiply", "right_shift")


def is_rowwise(trace: Trace, symbols: Iterable[Symbol]) -> bool:
    """Call it once the routine is built, so that the fields which it reads have been computed."""
    judge, histories = _Judge(trace), []
    for symbol in symbols:
        value = symbol.value
        if not isinstance(value, Lst) or not judge.starts_rows(value.steps):
            return False
        if not judge.are_local([*in_steps(value.steps[1:]), *in_value(value.item)]):
            return False
        histories.append(symbol.history)
    seen: set[History] = set(histories)
    while histories:
        history = histories.pop()
        if history.call is not None:
            return False
        for check in history.checks:
            if not judge.are_local(in_steps(check.steps[judge.starts_rows(check.steps) :])):
                return False
        histories += set(history.parents) - seen
        seen.update(history.parents)
    return True


class _Judge:
    def __init__(self, trace: Trace) -> None:
        self.constants = {source.number for source in trace.sources if source.constant is not None}
        self.inputs = [source for source in trace.sources if source.constant is None and not source.flexible]
        self.stored = trace.storer.originals
        self.row = s.var(FIRST_LEVEL)
        self.rows: Expr | None = None
        self.seen: set[tuple[Expr, bool]] = set()

    def starts_rows(self, steps: Steps) -> bool:
        """Whether the first step is the loop over all rows, and over the same rows as in every other value."""
        first = steps[0] if steps else None
        if not isinstance(first, Loop) or first.level != FIRST_LEVEL or first.start is not s.ZERO:
            return False
        if self.rows is None and any(first.stop is source.rows for source in self.inputs):
            self.rows = first.stop
        return first.stop is self.rows

    def are_local(self, exprs: Iterable[Expr]) -> bool:
        """The row's number may only find the row's own items, and the number of rows may not be used at all."""
        stack = [(expr, False) for expr in exprs]
        while stack:
            expr, is_position = each = stack.pop()
            if each in self.seen:
                continue
            self.seen.add(each)
            op, args = expr.op, expr.args
            if op in ("column", "extent") and expr.attr[0] not in self.constants:
                if op == "column" or not expr.attr[1]:
                    return False
            elif expr is self.row and not is_position:
                return False
            elif op == "load" and args[0].op == "column" and args[0].attr[0] not in self.constants:
                if not args[1].free & self.row.free:
                    return False
                stack.append((args[1], True))
            elif op == "load" and args[0] in self.stored:
                steps, value = self.stored[args[0]]
                if not self.starts_rows(steps) or not args[1].free & self.row.free:
                    return False
                stack += [(args[1], True), *[(part, False) for part in (*in_steps(steps[1:]), value)]]
            elif op == "bitwise_and" and args[1].op == "const":  # a bit of a mask; users' numbers are never `const`
                stack.append((args[0], True))
            else:
                stack += [(arg, is_position and op in _POSITIONS) for arg in args[: 1 if op == "rank" else None]]
        return True
