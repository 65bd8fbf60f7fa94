"""A launch as `explain` tells of it: its kernel for one device, and what drives that."""

from __future__ import annotations

from collections.abc import Iterator

from distrag.compiler.ir.expr import workspace
from distrag.compiler.kernel import Kernel
from distrag.compiler.launch import MOST_LINES, Launch
from distrag.cpu import blocks
from distrag.gpu.codegen import drivers, tuning
from distrag.gpu.codegen.kernel import GpuKernel, build_kernel
from distrag.gpu.codegen.segmented.folds import kind_of
from distrag.gpu.codegen.segmented.kernel import FOR_FOLDS, FOR_SORTS
from distrag.gpu.codegen.segmented.sorts import sortable

_PRIMITIVES = {
    "gpu": {
        "scan": "a scan",
        "argsort": "cuda.compute's radix_sort",
        **dict.fromkeys(["unique", "firsts"], "cuda.compute's unique_by_key"),
    },
    "cpu": {
        "scan": "NumPy's cumsum",
        "argsort": "NumPy's argsort",
        **dict.fromkeys(["unique", "firsts"], "NumPy's unique"),
    },
}


def kernel_of(launch: Launch, device: str) -> Kernel:
    """For tidy rows with short lists."""
    return launch.kernel(build_kernel if device == "gpu" else blocks.builder(rows=1, items=0))


def driver_of(launch: Launch, device: str) -> str:
    """The data are not known yet, so it also tells what longer lists would change."""
    kernel = kernel_of(launch, device)
    parts = list(_on_gpu(launch, kernel)) if isinstance(kernel, GpuKernel) else ["a loop over blocks of rows"]
    if kernel.lines > MOST_LINES and launch.pieces:
        parts[0] += f", in {len(launch.pieces)} pieces"
    return "; ".join(parts)


def _on_gpu(launch: Launch, kernel: GpuKernel) -> Iterator[str]:
    if kernel.is_flat:
        yield "rows and items dealt out to all threads"
    elif drivers.queues(kernel):
        yield "warps that queue their rows"
    else:
        yield f"a thread for each {'item' if drivers.by_items(kernel) else 'row'}"
    if kernel.team_source:
        yield f"teams of threads for lists from {min(x.mean for x in tuning.TIERS if x.threads > 1):,} items"
    with workspace():
        body = launch.body()
        if sortable(body.statements):
            yield f"cuda.compute's segmented_sort for {FOR_SORTS[0]}"
        if kind := kind_of(body):
            yield f"cuda.compute's segmented_reduce for {FOR_FOLDS[kind]}"


def primitive_of(op: str, device: str) -> str:
    return _PRIMITIVES[device][op]
