"""The GPU's translation units: a kernel's source with the driver that suits it."""

from __future__ import annotations

from distrag.compiler.emit.headers import header, prelude
from distrag.gpu.codegen.kernel import GpuKernel

# A kernel's parameters may take 4 kB. A larger state is passed in memory.
LARGEST_STATE = 3072
BLOCK, GRID = 256, 0
_QUEUES = (0, 0, 16, 32)  # by the depth of the loops
# cuda.compute copies an operator about tenfold when it links: 700 lines took minutes, against seconds alone.
_LONGEST_OPERATOR = 150


def _part(name: str) -> str:
    return header(name, "distrag.gpu.codegen")


def queues(kernel: GpuKernel) -> int:
    """In how many queues a warp keeps its rows apart by length, if in any."""
    if kernel.has_independent_items and kernel.loop_depth < 2:
        return 0
    # Two loops without tables do too little for each item to repay the scattered reads.
    return _QUEUES[min(kernel.loop_depth, 3)] if kernel.table_bytes or kernel.loop_depth > 2 else 0


def by_items(kernel: GpuKernel) -> bool:
    return kernel.has_independent_items and not queues(kernel)


def is_operator(kernel: GpuKernel) -> bool:
    """Whether cuda.compute drives the kernel. It does unless threads gain by working together."""
    together = kernel.accumulates or kernel.is_flat or queues(kernel) or by_items(kernel)
    return not together and kernel.state_bytes <= LARGEST_STATE and kernel.source.count("\n") <= _LONGEST_OPERATOR


def _fewest_blocks(kernel: GpuKernel) -> int:
    """Asking for more resident blocks leaves each thread fewer registers, which only short kernels can spare."""
    lines = kernel.source.count("\n")
    if lines > 400 or kernel.table_bytes:
        return 1 if lines > 800 else 4
    return 5 if lines > 150 or kernel.loop_depth > 1 else 8


def _start(kernel: GpuKernel, **macros: int) -> str:
    macros.update(BLOCK=BLOCK, STATE_IN_MEMORY=kernel.state_bytes > LARGEST_STATE)
    definitions = "".join(f"#define {name} {value:d}\n" for name, value in macros.items())
    return definitions + prelude() + _part("prelude.cuh") + kernel.source


def rows_source(kernel: GpuKernel) -> str:
    if is_operator(kernel):
        return _start(kernel) + _part("transform.cuh")
    macros = {"ACCUMULATES": kernel.accumulates, "QUEUES": queues(kernel), "BY_ITEMS": by_items(kernel)}
    items = kernel.team_source if by_items(kernel) else None
    return (
        _start(kernel, FEWEST_BLOCKS=_fewest_blocks(kernel), IS_FLAT=kernel.is_flat, **macros)
        + _part("rows.cuh")
        + (items or "")
    )


def teams_source(kernel: GpuKernel, team: int) -> str:
    """`team` is the number of threads for each row, or GRID."""
    assert kernel.team_source is not None
    return _start(kernel, TEAM=team) + _part("teams.cuh") + kernel.team_source


def cells_source() -> str:
    return header("operations.h") + _part("cells.cuh")
