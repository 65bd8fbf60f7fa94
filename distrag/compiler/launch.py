"""The statements of one launch, from which each device's kernel is built when it is first needed."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from distrag import cache as kernel_cache
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Detached, Expr, node, walk, without_collection, workspace
from distrag.compiler.ir.loops import FIRST_LEVEL
from distrag.compiler.kernel import Kernel
from distrag.compiler.passes import body as bodies
from distrag.compiler.passes.body import Body, observed
from distrag.compiler.passes.large_launches import divided
from distrag.compiler.passes.tidy import tidy
from distrag.version import __version__

# Runs a device's passes, and renders what they leave. It can be pickled.
Builder = Callable[[Body], Kernel]
# From so many nodes on, rendering takes a new process longer than all else that it does to start the kernel.
_KEPT_FROM = 3000
# A compiler's time grows faster than a kernel, so a longer one is launched in pieces.
MOST_LINES = 10_000


def _compiler_digest() -> str:
    """A digest of all the code that has a say in a kernel."""
    package = Path(__file__).parents[1]
    paths = [path for part in ("compiler", "cpu", "gpu") for path in sorted((package / part).rglob("*.*"))]
    texts = [path.read_bytes() for path in paths if path.suffix in (".py", ".h", ".cuh")]
    return hashlib.sha256(b"".join([__version__.encode(), *texts])).hexdigest()


# It is taken on import, because the package may be upgraded while this process runs.
_COMPILER = _compiler_digest()


class Launch:
    """Statements that run in one kernel, over `rows` rows of the `sources`. They read the earlier `results`."""

    def __init__(self, statements: Sequence[Expr], alike: Mapping[Expr, int], totals: Mapping[Expr, Expr]) -> None:
        """All statements start with the same loop over rows. `alike` and `totals` are for `tidy`."""
        self.rows = statements[0].args[1]
        limit = statements[0].args[2] if len({statement.args[2] for statement in statements}) == 1 else self.rows
        parts = list(walk(statements))
        self.sources = sorted({part.attr[0] for part in parts if part.op == "column"})
        self.results = {part.attr for part in parts if part.op == "result"}
        lists = [part for part in parts if part in alike]
        loads = [part for part in parts if part in totals and totals[part].op == "span"]
        for_row = [statement.args[-1] for statement in statements]
        self._parts = Detached([limit, self.rows], for_row, lists, loads, [totals[load] for load in loads])
        self._groups = [alike[length] for length in lists]
        self._is_kept = len(parts) >= _KEPT_FROM and not any(part.op == "extern" for part in parts)
        self._kernels: dict[tuple[Builder, bool], Kernel] = {}

    def _attached(self) -> tuple[Body, Expr, dict[Expr, int], dict[Expr, Expr]]:
        """The arguments of `tidy`, in the current workspace."""
        (limit, rows), statements, lists, loads, spans = self._parts.attached()
        alike, totals = dict(zip(lists, self._groups, strict=True)), dict(zip(loads, spans, strict=True))
        return Body(statements, limit), rows, alike, totals

    def body(self, assumes_tidy: bool = True) -> Body:
        """What a device's passes start from, in the current workspace."""
        body, rows, alike, totals = self._attached()
        observed("lift", body)
        return observed("tidy", tidy(body, rows, alike, totals)) if assumes_tidy else body

    def kernel(self, build: Builder, assumes_tidy: bool = True) -> Kernel:
        key = build, assumes_tidy
        if key not in self._kernels:
            with workspace(), without_collection():
                is_kept = self._is_kept and not bodies.observers
                self._kernels[key] = self._kept(*key) if is_kept else build(self.body(assumes_tidy))
        return self._kernels[key]

    def _kept(self, build: Builder, assumes_tidy: bool) -> Kernel:
        """The kernel, from the kernel cache if any process has rendered the same launch before."""
        key = _COMPILER, pickle.dumps((build, assumes_tidy, self._groups)), self._parts.digest()
        _, pickled = kernel_cache.fetch(key, ".source", lambda: pickle.dumps(build(self.body(assumes_tidy))))
        kernel: Kernel = pickle.loads(pickled)
        return kernel

    @cached_property
    def pieces(self) -> list[Launch]:
        """Launches that together do the same; none if it cannot be divided."""
        with workspace(), without_collection():
            body, rows, alike, totals = self._attached()
            head = s.ZERO, rows, body.limit
            groups = [[node("for", "void", (*head, x), FIRST_LEVEL) for x in xs] for xs in divided(body.statements)]
            return [Launch(statements, alike, totals) for statements in groups] if len(groups) > 1 else []
