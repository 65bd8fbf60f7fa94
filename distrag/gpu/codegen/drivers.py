"""The GPU's translation units: a kernel's source with the driver that suits it."""

from __future__ import annotations

from distrag.compiler.emit.headers import header, prelude
from distrag.compiler.kernel import Kernel
from distrag.gpu.codegen import tuning
from distrag.gpu.codegen.kernel import GpuKernel

GRID = 0  # in place of a team's number of threads: all that are resident


def _part(name: str) -> str:
    return header(name, "distrag.gpu.codegen")


def queues(kernel: GpuKernel) -> int:
    """In how many queues a warp keeps its rows apart by length, if in any."""
    if kernel.has_gate:
        return tuning.QUEUES_BY_DEPTH[3 if kernel.loop_depth > 2 else 2]
    if kernel.has_independent_items and kernel.loop_depth < 2:
        return 0
    # Two loops without tables do too little for each item to repay the scattered reads.
    return tuning.QUEUES_BY_DEPTH[min(kernel.loop_depth, 3)] if kernel.table_bytes or kernel.loop_depth > 2 else 0


def by_items(kernel: GpuKernel) -> bool:
    return kernel.has_independent_items and not queues(kernel)


def is_state_in_memory(kernel: Kernel) -> bool:
    return kernel.state_bytes > tuning.LARGEST_STATE


def fewest_blocks(kernel: GpuKernel) -> int:
    """How many blocks must fit on a multiprocessor, which limits each thread's registers."""
    size = kernel.size
    if size > tuning.LARGE_KERNEL:
        return 1
    if size > tuning.MEDIUM_KERNEL or kernel.table_bytes:
        return tuning.BLOCKS_OF_LARGE
    return tuning.BLOCKS_OF_MEDIUM if size > tuning.SMALL_KERNEL or kernel.loop_depth > 1 else tuning.BLOCKS_OF_SMALL


def _defined(**macros: int) -> str:
    return "".join(f"#define {name} {value:d}\n" for name, value in macros.items())


def _start(kernel: Kernel, **macros: int) -> str:
    macros.update(BLOCK=tuning.BLOCK, LOCAL_TABLE_ITEMS=tuning.LOCAL_TABLE_ITEMS)
    macros.update(STATE_IN_MEMORY=is_state_in_memory(kernel))
    return _defined(**macros) + prelude() + _part("prelude.cuh") + kernel.source


def rows_source(kernel: GpuKernel) -> str:
    macros = {"ACCUMULATES": kernel.accumulates, "QUEUES": queues(kernel), "BY_ITEMS": by_items(kernel)}
    items = kernel.team_source if by_items(kernel) else None
    return (
        _start(kernel, FEWEST_BLOCKS=fewest_blocks(kernel), IS_FLAT=kernel.is_flat, **macros)
        + _part("rows.cuh")
        + (items or "")
    )


def teams_source(kernel: GpuKernel, team: int) -> str:
    """`team` is the number of threads for each row, or GRID."""
    assert kernel.team_source is not None
    return _start(kernel, TEAM=team, TEAM_TABLE_WORDS=tuning.TEAM_TABLE_WORDS) + _part("teams.cuh") + kernel.team_source


def folds_source(kernel: Kernel) -> str:
    return _start(kernel) + header("reduce.cuh", "distrag.gpu.codegen.segmented")


def cells_source() -> str:
    return header("operations.h") + _part("cells.cuh")


def scan_source() -> str:
    return _defined(BLOCK=tuning.BLOCK, ITEMS_AT_ONCE=tuning.ITEMS_AT_ONCE) + header("operations.h") + _part("scan.cuh")
