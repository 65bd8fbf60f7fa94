"""The CPU as a device. Under Dask one thread runs a partition; `fuse` may divide the rows among several."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import numpy as np

from distrag.compiler.abi import CONTEXT, STATUS, Cells, Context, Status
from distrag.compiler.device import DeviceArray, KernelCall, Loader, Outcome, Output, SizedKernel
from distrag.compiler.emit.headers import gather_source
from distrag.compiler.ir.scalar import identity
from distrag.compiler.kernel import Kernel
from distrag.compiler.launch import Launch
from distrag.cpu import blocks, toolchain

# Rows and items that repay starting a thread, even in the lightest kernel.
_WORK_FOR_A_THREAD = 1 << 18
_GATHERED_BY_A_THREAD = 1 << 20
_StatusWords = ctypes.c_uint64 * (STATUS.size // 8)


class Cpu:
    """The host's processor. `cores` tells how many threads a launch may take. It is asked only for large ones."""

    backend = "cpu"

    def __init__(self, cores: Callable[[], int] = lambda: 1) -> None:
        self.cores = cores

    def identity(self) -> object:
        return "cpu"

    def kernel(self, launch: Launch, rows: int, items: int, assumes_tidy: bool) -> Kernel:
        return launch.kernel(blocks.builder(rows, items), assumes_tidy)

    def loaders(self, wanted: Sequence[SizedKernel], primitives: Collection[str]) -> list[Loader]:
        lines = sum({each.kernel.digest: each.kernel.lines for each in wanted}.values())
        found = {kernel.digest: toolchain.loader(kernel, rows + items, lines) for kernel, rows, items, _ in wanted}
        return list(filter(None, found.values()))

    def upload(self, buffer: DeviceArray) -> np.ndarray:
        return buffer if isinstance(buffer, np.ndarray) else buffer.get()

    def table(self, content: bytes, dtype: str) -> np.ndarray:
        return np.frombuffer(content, dtype)

    def download(self, array: np.ndarray) -> np.ndarray:
        return array

    def address(self, array: np.ndarray) -> int:
        return array.ctypes.data

    def primitive(self, op: str, array: np.ndarray) -> np.ndarray:
        if op == "scan":
            totals = np.zeros(len(array) + 1, np.int64)
            np.cumsum(array, out=totals[1:])
            return totals
        if op == "argsort":
            return np.argsort(array, kind="stable")
        return np.unique(array) if op == "unique" else np.unique(array, return_index=True)[1]

    def empty(self, length: int, dtype: str) -> np.ndarray:
        return np.empty(length, dtype)

    def gather(self, kernel: str, items: int, columns: int, *words: int) -> None:
        function, packed = _gathers()[kernel], np.array(words, np.int64).tobytes()
        threads = self._threads(min(items, items * columns // _GATHERED_BY_A_THREAD))
        if threads == 1:
            function(ctypes.c_int64(0), ctypes.c_int64(items), packed)
            return
        edges = [ctypes.c_int64(items * k // threads) for k in range(threads + 1)]
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(function, edges, edges[1:], [packed] * threads))

    def execute(self, outputs: Sequence[Output], calls: Sequence[KernelCall], explain: int = 0) -> Outcome:
        arrays = [_allocate(output) for output in outputs]
        return _Finished(arrays, [self._launch(each, outputs, arrays, explain) for each in calls])

    def _threads(self, useful: int) -> int:
        return max(min(useful, self.cores()), 1) if useful > 1 else 1

    def _launch(self, call: KernelCall, outputs: Sequence[Output], arrays: list[np.ndarray], explain: int) -> Status:
        rows = call.end - call.begin
        # Each further thread clears and merges its own copy of the cells that accumulate.
        copied = [k for k, output in enumerate(outputs) if output.kind != "set"]
        work_for_one = _WORK_FOR_A_THREAD + sum([outputs[k].length for k in copied])
        threads = self._threads(min(rows, (rows + call.items) // work_for_one))
        if threads == 1:
            return _run(call, call.begin, call.end, call.arguments(_cells(arrays)), explain)
        copies = [
            [_allocate(x) if k in copied else arrays[k] for k, x in enumerate(outputs)] for _ in range(threads - 1)
        ]
        states = [call.arguments(_cells(own)) for own in (arrays, *copies)]
        edges = [call.begin + rows * k // threads for k in range(threads + 1)]
        toolchain.load(call.kernel)
        with ThreadPoolExecutor(threads - 1) as pool:
            others = [pool.submit(_run, call, edges[k], edges[k + 1], states[k], explain) for k in range(1, threads)]
            statuses = [_run(call, edges[0], edges[1], states[0], explain), *[other.result() for other in others]]
        with np.errstate(all="ignore"):
            for own in copies:
                for k in copied:
                    getattr(np, outputs[k].kind)(arrays[k], own[k], out=arrays[k])
        return max(statuses, key=lambda status: status.error)


@cache
def _gathers() -> ctypes.CDLL:
    return toolchain.library(gather_source())


def _cells(arrays: Sequence[np.ndarray]) -> list[Cells]:
    return [Cells(array.ctypes.data, len(array)) for array in arrays]


def _run(call: KernelCall, begin: int, end: int, arguments: bytes, explain: int) -> Status:
    words = _StatusWords()
    toolchain.load(call.kernel)(CONTEXT.pack(*Context(ctypes.addressof(words), explain, begin, end)) + arguments)
    status = Status._make(STATUS.unpack(words))
    if status.scratch_used:
        raise MemoryError(f"there is no memory for the table of {status.scratch_used:,} bytes that one row needs")
    return status


@dataclass
class _Finished:
    arrays: list[np.ndarray]
    statuses: list[Status]

    def array(self, output: int) -> np.ndarray:
        return self.arrays[output]

    on_host = array

    def wait(self) -> list[Status]:
        return self.statuses


def _allocate(output: Output) -> np.ndarray:
    if output.kind in ("set", "add"):
        return (np.empty if output.kind == "set" else np.zeros)(output.length, output.dtype)
    return np.full(output.length, identity(output.kind, output.dtype), output.dtype)
