"""The device memory that one stage writes: statuses, accumulating outputs with their copies, plain outputs."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import cupy as cp
import numpy as np

from distrag.compiler.abi import STATUS, Cells, Status
from distrag.compiler.device import Output
from distrag.compiler.ir.scalar import DTYPES, identity
from distrag.gpu.runtime.kernels import cells_function

# Outputs may take this much of a block's shared memory. Copies of them stop sooner, as it is taken from the L1 cache.
_SHARED_WORDS, _SHARED_COPY_WORDS = 3584, 512
# With one copy of a histogram in global memory, atomic adds are 20 to 34 times slower. All should fit the L2 cache.
_MOST_COPIES, _FEWEST_COPIES, _COPY_WORDS = 1024, 32, 1 << 20
_WRITERS_FOR_EACH_COPY = 512
# Larger outputs have one copy, and come back to the host only when asked for.
_LARGEST_SMALL = _COPY_WORDS // _FEWEST_COPIES
_NO_WORDS = np.empty(0, np.uint64)
_DTYPES = {name: np.dtype(name) for name in DTYPES}


class _Bank(NamedTuple):
    """Neighbouring small outputs of one kind."""

    kind: str
    dtype: str
    is_copied: bool
    start: int
    length: int


class _Layout(NamedTuple):
    """The header holds the statuses and the small accumulators, so that one transfer brings all back.

    Its copies follow it. `cells` are relative to the header, and `places` are in words.
    """

    header: int
    stride: int
    copies: int
    shared_bytes: int
    banks: list[_Bank]
    places: dict[int, int]
    cells: dict[int, Cells]


@lru_cache(maxsize=256)
def _layout(small: tuple[tuple[int, Output], ...], kernels: int, shared_words: int, most_copies: int) -> _Layout:
    shared, used = {}, 0
    for k, output in sorted(small, key=lambda pair: pair[1].length):
        if used + output.length <= shared_words:
            shared[k], used = used, used + output.length
    lanes = min(max(_SHARED_COPY_WORDS // max(used, 1), 1), 256).bit_length() - 1

    header, places, banks = kernels * STATUS.size // 8, {}, []
    for bank in dict.fromkeys((output.kind, output.dtype, k not in shared) for k, output in small):
        start = header
        for k, output in small:
            if (output.kind, output.dtype, k not in shared) == bank:
                places[k], header = header, header + output.length
        banks.append(_Bank(*bank, start, header - start))
    stride = -(-header // 16) * 16
    wanted = min(most_copies, _COPY_WORDS // max(stride, 1)) if len(shared) < len(small) else 0
    copies = 1 << wanted.bit_length() - 1 if wanted >= _FEWEST_COPIES else 0
    cells = {
        k: Cells(8 * places[k], output.length, place=shared[k] << lanes, lanes=lanes)
        if k in shared
        else Cells(8 * (places[k] + (stride if copies else 0)), output.length, stride, max(copies - 1, 0))
        for k, output in small
    }
    return _Layout(
        header,
        stride,
        copies,
        8 * used << lanes,
        [bank._replace(is_copied=bank.is_copied and copies > 0) for bank in banks],
        places,
        cells,
    )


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
    def __init__(self, outputs: Sequence[Output], kernels: int, writers: int, share: bool, stream: Any) -> None:
        """If `share`, the kernels can keep small outputs in shared memory."""
        self.outputs, self.kernels, self.stream = outputs, kernels, stream
        most_copies = min(_MOST_COPIES, 1 << (writers // _WRITERS_FOR_EACH_COPY).bit_length())
        small = tuple([(k, x) for k, x in enumerate(outputs) if x.kind != "set" and x.length <= _LARGEST_SMALL])
        layout = self.layout = _layout(small, kernels, _SHARED_WORDS if share else 0, most_copies)
        self.memory = cp.cuda.alloc(8 * layout.stride * (1 + layout.copies))
        self.address: int = self.memory.ptr
        self.large: dict[int, Any] = {}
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
        self.memory.memset_async(0, 8 * layout.stride * (1 + layout.copies), self.stream)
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

    def array(self, k: int) -> Any:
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
                cells_function(f"merge_{kind}_{dtype}")((length // 8 + 1,), (256,), arguments)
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
        cells_function("fill_cells")((min(length // 256 + 1, 4096), copies), (256,), (address, length, stride, word))
