"""The statements of one launch, from which each device's kernel is built when it is first needed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from distrag.compiler.ir.expr import Detached, Expr, walk, workspace
from distrag.compiler.kernel import Kernel
from distrag.compiler.passes.body import Body, observed
from distrag.compiler.passes.tidy import tidy

# Runs a device's passes, and renders what they leave.
Builder = Callable[[Body], Kernel]


class Launch:
    """Statements that run in one kernel, over `rows` rows of the `sources`."""

    def __init__(self, statements: Sequence[Expr], alike: Mapping[Expr, int], totals: Mapping[Expr, Expr]) -> None:
        """All statements start with the same loop over rows. The rest is for `tidy`."""
        self.rows = statements[0].args[1]
        limit = statements[0].args[2] if len({statement.args[2] for statement in statements}) == 1 else self.rows
        parts = list(walk(statements))
        self.sources = sorted({part.attr[0] for part in parts if part.op == "column"})
        lists = [part for part in parts if part in alike]
        loads = [part for part in parts if part in totals and totals[part].op == "span"]
        bodies = [statement.args[-1] for statement in statements]
        self._parts = Detached([limit, self.rows], bodies, lists, loads, [totals[load] for load in loads])
        self._groups = [alike[length] for length in lists]
        self._kernels: dict[tuple[Builder, bool], Kernel] = {}

    def body(self, assumes_tidy: bool = True) -> Body:
        """What a device's passes start from, in the current workspace."""
        (limit, rows), statements, lists, loads, spans = self._parts.attached()
        body = observed("lift", Body(statements, limit))
        if not assumes_tidy:
            return body
        alike, totals = dict(zip(lists, self._groups, strict=True)), dict(zip(loads, spans, strict=True))
        return observed("tidy", tidy(body, rows, alike, totals))

    def kernel(self, build: Builder, assumes_tidy: bool = True) -> Kernel:
        key = build, assumes_tidy
        if key not in self._kernels:
            with workspace():
                self._kernels[key] = build(self.body(assumes_tidy))
        return self._kernels[key]
