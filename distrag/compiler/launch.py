"""The statements of one launch, from which each device's kernel is built when it is first needed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, Frozen, walk, workspace
from distrag.compiler.kernel import build_kernel
from distrag.compiler.passes.tidy import Tidied, tidy
from distrag.compiler.program import Kernel

# It takes the statements, and a limit on the row's variable.
Builder = Callable[[Tidied, Expr], Kernel]


class Launch:
    def __init__(self, statements: Sequence[Expr], alike: Mapping[Expr, int], totals: Mapping[Expr, Expr]) -> None:
        """All statements start with the same loop over rows. The rest is for `tidy`."""
        self.rows = statements[0].args[1]
        limit = statements[0].args[2] if len({statement.args[2] for statement in statements}) == 1 else self.rows
        parts = list(walk(statements))
        self.sources = sorted({part.attr[0] for part in parts if part.op == "column"})
        lists = [part for part in parts if part in alike]
        loads = [part for part in parts if part in totals and totals[part].op == "span"]
        bodies = [statement.args[-1] for statement in statements]
        self._parts = Frozen([limit, self.rows], bodies, lists, loads, [totals[load] for load in loads])
        self._groups = [alike[length] for length in lists]
        self._kernels: dict[tuple[Builder, bool], Kernel] = {}

    def kernel(self, build: Builder = build_kernel, assumes_tidy: bool = True) -> Kernel:
        key = build, assumes_tidy
        if key not in self._kernels:
            with workspace():
                (limit, rows), bodies, lists, *totals = self._parts.thawed()
                tidied = Tidied(bodies, s.TRUE, {})
                if assumes_tidy:
                    alike = dict(zip(lists, self._groups, strict=True))
                    tidied = tidy(bodies, rows, alike, dict(zip(*totals, strict=True)))
                if limit is not rows:  # a flat loop takes the content of all rows up to the limit
                    tidied = tidied._replace(packed={})
                self._kernels[key] = build(tidied, limit)
        return self._kernels[key]
