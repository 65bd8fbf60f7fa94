"""The device memory that one stage writes: statuses, accumulating outputs with their copies, plain outputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import cupy as cp
import numpy as np

from distrag.compiler.scalar import identity
from distrag.compiler.state import STATUS_WORDS, Cells, Outcome, Output
from distrag.gpu.kernels import cells_function

# With one copy of a histogram, atomic adds are 20 to 34 times slower. All copies should fit the L2 cache.
_MOST_COPIES, _FEWEST_COPIES, _COPY_WORDS = 1024, 32, 1 << 20
_ROWS_FOR_EACH_COPY = 512
# Larger outputs have one copy, and come back to the host only when asked for.
_LARGEST_SHARED = _COPY_WORDS // _FEWEST_COPIES


class StageMemory:
    """Small accumulators lie behind the statuses, so one transfer brings all back. Their copies follow."""

    def __init__(self, outputs: Sequence[Output], kernels: int, rows: int, stream: Any) -> None:
        self.outputs, self.kernels, self.stream = outputs, kernels, stream
        small: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
        for k, (dtype, kind, length) in enumerate(outputs):
            if kind != "set" and length <= _LARGEST_SHARED:
                small[kind, dtype].append(k)
        self.first = self.header = kernels * STATUS_WORDS
        self.places: dict[int, int] = {}
        self.banks: list[tuple[str, str, int, int]] = []
        for (kind, dtype), members in small.items():
            start = self.header
            for k in members:
                self.places[k] = self.header
                self.header += outputs[k].length
            self.banks.append((kind, dtype, start, self.header - start))

        self.stride = -(-self.header // 16) * 16
        wanted = min(_MOST_COPIES, _COPY_WORDS // max(self.stride, 1), rows // _ROWS_FOR_EACH_COPY) if small else 0
        self.copies = 1 << wanted.bit_length() - 1 if wanted >= _FEWEST_COPIES else 0
        self.words = cp.empty(self.stride * (1 + self.copies), np.uint64)
        self.words.data.memset_async(0, self.words.nbytes, stream)
        written = self.words.data.ptr + (8 * self.stride if self.copies else 0)
        for kind, dtype, start, length in self.banks:
            _reset(written + 8 * start, kind, dtype, length, self.stride, max(self.copies, 1))

        self.arrays: list[Any] = []
        self.cells: list[Cells] = []
        for k, (dtype, kind, length) in enumerate(outputs):
            if k in self.places:
                self.arrays.append(cp.ndarray(length, dtype, self.words.data + 8 * self.places[k]))
                self.cells.append(Cells(written + 8 * self.places[k], length, self.stride, max(self.copies - 1, 0)))
            else:
                self.arrays.append((cp.zeros if kind == "add" else cp.empty)(length, dtype))
                self.cells.append(Cells(self.arrays[k].data.ptr, length))
                _reset(self.cells[k].address, kind, dtype, length, 0, 1)

    def status_address(self, kernel: int) -> int:
        return int(self.words.data.ptr) + 8 * STATUS_WORDS * kernel

    def collect(self) -> Outcome:
        """Merge the copies and wait for the stream. It may be called again after more kernels."""
        for kind, dtype, start, length in self.banks if self.copies else ():
            merged = self.words.data.ptr + 8 * start
            arguments = (
                np.uint64(merged),
                np.uint64(merged + 8 * self.stride),
                length,
                self.stride,
                np.int32(self.copies),
            )
            cells_function(f"merge_{kind}_{dtype}")((length // 8 + 1,), (256,), arguments)
        header = np.empty(self.header, np.uint64)
        if self.header:
            self.words.data.copy_to_host_async(header.ctypes.data, header.nbytes, self.stream)
            self.stream.synchronize()
        on_host = [
            header[self.places[k] :][:length].view(dtype) if k in self.places else None
            for k, (dtype, _, length) in enumerate(self.outputs)
        ]
        return Outcome(self.arrays, on_host, header[: self.first].reshape(self.kernels, STATUS_WORDS))


def _reset(address: int, kind: str, dtype: str, length: int, stride: int, copies: int) -> None:
    if kind not in ("set", "add") and length:
        word = np.array(identity(kind, dtype), dtype).view(np.uint64)[()]
        cells_function("fill_cells")(
            (min(length // 256 + 1, 4096), copies), (256,), (np.uint64(address), length, stride, word)
        )
