"""The current GPU as a device. All work goes on the caller's stream, in memory from CuPy's pool."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import lru_cache

import cupy as cp
import numpy as np

from distrag import metering
from distrag.compiler.device import KernelCall, Loader, Outcome, Output, SizedKernel
from distrag.compiler.emit.headers import gather_source
from distrag.compiler.kernel import Kernel
from distrag.compiler.launch import Launch
from distrag.gpu.codegen.segmented.kernel import SegmentedKernel, builder
from distrag.gpu.codegen.tuning import BLOCK, ITEMS_AT_ONCE, MOST_BLOCKS
from distrag.gpu.runtime import kernels
from distrag.gpu.runtime.loaded import loaders_for
from distrag.gpu.runtime.scans import scan
from distrag.gpu.runtime.segmented import after_algorithms
from distrag.gpu.runtime.shapes import groups
from distrag.gpu.runtime.stage import RunningStage
from distrag.gpu.runtime.transfer import to_device


@lru_cache(maxsize=1024)
def _table(content: bytes, dtype: str, device: int) -> cp.ndarray:
    """It outlives the call and serves every stream, so it comes from no pool, and is complete on return."""
    values = np.frombuffer(content, dtype)
    table = cp.ndarray(len(values), dtype, cp.cuda.MemoryPointer(cp.cuda.Memory(max(len(content), 1)), 0))
    table.set(values)
    cp.cuda.get_current_stream().synchronize()
    return table


class Gpu:
    """The GPU that is current in the calling thread."""

    backend = "cuda"

    def identity(self) -> object:
        return cp.cuda.runtime.getDevice()

    def kernel(self, launch: Launch, rows: int, items: int, assumes_tidy: bool) -> Kernel:
        return launch.kernel(builder(rows, items, assumes_tidy), assumes_tidy)

    def loaders(self, wanted: Sequence[SizedKernel], primitives: Collection[str]) -> list[Loader]:
        return loaders_for([each for each in wanted if not isinstance(each.kernel, SegmentedKernel)], primitives)

    def table(self, content: bytes, dtype: str) -> cp.ndarray:
        return _table(content, dtype, cp.cuda.runtime.getDevice())

    def upload(self, buffer: np.ndarray | cp.ndarray) -> cp.ndarray:
        if isinstance(buffer, np.ndarray):
            with metering.stage("copy", buffer.nbytes):
                return to_device(buffer)
        return buffer if buffer.device.id == cp.cuda.runtime.getDevice() else buffer.copy()

    def download(self, array: cp.ndarray) -> np.ndarray:
        with metering.stage("copy", array.nbytes):
            # A copy to ordinary memory would hold up other threads' CUDA calls for as long as it waits.
            cp.cuda.get_current_stream().synchronize()
            result: np.ndarray = array.get()
        return result

    def address(self, array: cp.ndarray) -> int:
        return int(array.data.ptr)

    def primitive(self, op: str, array: cp.ndarray) -> cp.ndarray:
        if op == "scan":
            return scan(array)
        algorithms = kernels.on_demand("runtime.algorithms")
        if op == "argsort":
            return algorithms.sorted_with_order(array)[1]
        unique, firsts = algorithms.distinct(array)
        return unique if op == "unique" else firsts

    def empty(self, length: int, dtype: str) -> cp.ndarray:
        return cp.ndarray(length, dtype)

    def gather(self, kernel: str, items: int, columns: int, *words: int) -> None:
        if items:
            blocks = min(groups(items, BLOCK * ITEMS_AT_ONCE), MOST_BLOCKS), min(columns, MOST_BLOCKS)
            # CuPy passes an array of one raw item by value.
            packed = np.array(words, np.int64).view(f"V{8 * len(words)}")
            kernels.module_function("gather", gather_source, kernel)(blocks, (BLOCK,), (items, packed))

    def execute(self, outputs: Sequence[Output], calls: Sequence[KernelCall], explain: int = 0) -> Outcome:
        return RunningStage(outputs, [after_algorithms(call, len(outputs)) for call in calls], explain)
