"""The CPU as a device. One thread runs a partition; Dask supplies the parallelism."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from distrag.compiler.scalar import identity
from distrag.compiler.state import CONTEXT, SCRATCH_USED, STATUS_WORDS, Cells, Outcome, Output, Work
from distrag.cpu import toolchain


class Cpu:
    backend = "cpu"

    def identity(self) -> object:
        return "cpu"

    def upload(self, buffer: Any) -> np.ndarray:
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

    def execute(self, outputs: Sequence[Output], work: Sequence[Work], explain: int = 0) -> Outcome:
        arrays = [_allocate(output) for output in outputs]
        cells = [Cells(array.ctypes.data, len(array)) for array in arrays]
        statuses = []
        for kernel, begin, end, arguments, _ in work:
            status = (ctypes.c_uint64 * STATUS_WORDS)()
            context = CONTEXT.pack(ctypes.addressof(status), explain, begin, end, *[0] * 8)
            toolchain.load(kernel)(context + arguments(cells))
            if status[SCRATCH_USED]:
                raise MemoryError(
                    f"there is no memory for the table of {status[SCRATCH_USED]:,} bytes that one row needs"
                )
            statuses.append(list(status))
        return _Finished(arrays, statuses)


@dataclass
class _Finished:
    arrays: list[np.ndarray]
    statuses: list[list[int]]

    def array(self, output: int) -> np.ndarray:
        return self.arrays[output]

    on_host = array

    def wait(self) -> list[list[int]]:
        return self.statuses


def _allocate(output: Output) -> np.ndarray:
    if output.kind in ("set", "add"):
        return (np.empty if output.kind == "set" else np.zeros)(output.length, output.dtype)
    return np.full(output.length, identity(output.kind, output.dtype), output.dtype)
