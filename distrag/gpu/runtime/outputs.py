"""The device memory that one stage writes: statuses, accumulating outputs with their copies, plain outputs."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import cupy as cp
import numpy as np

from distrag.compiler.abi import STATUS, Cells, Status
from distrag.compiler.device import Output
from distrag.compiler.ir.scalar import DTYPES, identity
from distrag.gpu.codegen.tuning import BLOCK, WARP
from distrag.gpu.runtime.kernels import cells_function
from distrag.gpu.runtime.layout import StageLayout

_MOST_FILLING_BLOCKS = 4096
_NO_WORDS = np.empty(0, np.uint64)
_DTYPES = {name: np.dtype(name) for name in DTYPES}


class _Landing(threading.local):
    """Pinned memory for a thread's headers: a copy into ordinary memory takes twice as long."""

    words = _NO_WORDS
    address = 0
    sender: StageMemory | None = None

    def reserve(self, sender: StageMemory) -> None:
        if self.sender is not None:  # an exception left its header unread
            self.sender.stream.synchronize()
        self.sender, words = sender, sender.layout.header
        if len(self.words) < words:
            memory = cp.cuda.alloc_pinned_memory(16 * words)
            self.words, self.address = np.frombuffer(memory, np.uint64, 2 * words), memory.ptr


_landing = _Landing()


class StageMemory:
    """The outputs of a stage of so many `kernels`, on the current stream."""

    def __init__(self, outputs: Sequence[Output], kernels: int, layout: StageLayout) -> None:
        self.outputs, self.kernels, self.layout = outputs, kernels, layout
        self.stream = cp.cuda.get_current_stream()
        self.memory = cp.cuda.alloc(layout.total_bytes)
        self.address: int = self.memory.ptr
        self.large: dict[int, cp.ndarray] = {}
        self.cells: list[Cells] = []
        for k, (dtype, _, length) in enumerate(outputs):
            if k in layout.cells:
                offset, *rest = layout.cells[k]
                self.cells.append(Cells(self.address + offset, *rest))
            else:
                array = self.large[k] = cp.ndarray(length, _DTYPES[dtype])
                self.cells.append(Cells(array.data.ptr, length))
        self.header = _NO_WORDS

    def clear(self) -> None:
        layout = self.layout
        self.memory.memset_async(0, layout.total_bytes, self.stream)
        for kind, dtype, is_copied, start, length in layout.banks:
            if kind != "add":
                address = self.address + 8 * (start + is_copied * layout.stride)
                _fill(address, kind, dtype, length, layout.stride, layout.copies if is_copied else 1)
        for k, array in self.large.items():
            dtype, kind, length = self.outputs[k]
            if kind != "set":
                _fill(array.data.ptr, kind, dtype, length, 0, 1)

    def status_address(self, kernel: int) -> int:
        return self.address + STATUS.size * kernel

    def array(self, k: int) -> cp.ndarray:
        if k in self.large:
            return self.large[k]
        return cp.ndarray(self.outputs[k].length, self.outputs[k].dtype, self.memory + 8 * self.layout.places[k])

    def on_host(self, k: int) -> np.ndarray | None:
        place = self.layout.places.get(k)
        return (
            None if place is None else self.header[place : place + self.outputs[k].length].view(self.outputs[k].dtype)
        )

    def send(self) -> None:
        """Merge the copies, and start the header on its way to the host. More kernels may follow, and this again."""
        layout = self.layout
        for kind, dtype, is_copied, start, length in layout.banks:
            if is_copied:
                merged = self.address + 8 * start
                arguments = (merged, merged + 8 * layout.stride, length, layout.stride, np.int32(layout.copies))
                cells_function(f"merge_{kind}_{dtype}")((length * WARP // BLOCK + 1,), (BLOCK,), arguments)
        if layout.header:
            _landing.reserve(self)
            self.memory.copy_to_host_async(_landing.address, 8 * layout.header, self.stream)

    def receive(self) -> list[Status]:
        """Wait for what was sent, and give the statuses."""
        if words := self.layout.header:
            if _landing.sender is not self:
                self.send()
            self.stream.synchronize()
            self.header, _landing.sender = _landing.words[:words].copy(), None
        return [Status._make(STATUS.unpack_from(self.header.data, STATUS.size * k)) for k in range(self.kernels)]


def _fill(address: int, kind: str, dtype: str, length: int, stride: int, copies: int) -> None:
    if length:
        word = np.array(identity(kind, dtype), dtype).view(np.uint64)[()]
        blocks = min(length // BLOCK + 1, _MOST_FILLING_BLOCKS)
        cells_function("fill_cells")((blocks, copies), (BLOCK,), (address, length, stride, word))
