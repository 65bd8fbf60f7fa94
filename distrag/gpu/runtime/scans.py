"""Running totals, by the kernels of `scan.cuh`.

Nearly every program with a selection needs them, and cuda.compute's scan takes seconds to import and to build.
"""

from __future__ import annotations

import struct

import cupy as cp
import numpy as np

from distrag.gpu.codegen import drivers
from distrag.gpu.codegen.tuning import BLOCK, ITEMS_AT_ONCE, MOST_SCANNING_BLOCKS, WARP
from distrag.gpu.runtime import kernels
from distrag.gpu.runtime.shapes import groups

_SCAN = struct.Struct("6q")
_WARPS, _STEP = BLOCK // WARP, WARP * ITEMS_AT_ONCE


def scan_functions() -> list[cp.RawKernel]:
    return [kernels.module_function("scan", drivers.scan_source, x) for x in ("sum_stretches", "scan_stretches")]


def scan(counts: cp.ndarray) -> cp.ndarray:
    """Zero, then the running totals of 64-bit integers."""
    totals, stream = cp.ndarray(len(counts) + 1, np.int64), cp.cuda.get_current_stream()
    stretch = _STEP * groups(len(totals), _STEP * _WARPS * MOST_SCANNING_BLOCKS)
    blocks = groups(len(totals), stretch * _WARPS)
    sums = cp.cuda.alloc(8 * blocks * (1 + _WARPS))
    state = _SCAN.pack(counts.data.ptr, totals.data.ptr, sums.ptr + 8 * blocks, sums.ptr, len(counts), stretch)
    for function in scan_functions():
        kernels.launch(function.kernel, blocks, 0, stream, state)
    return totals
