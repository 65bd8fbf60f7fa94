"""A GPU as the target. Compressed bytes cross the link where nvCOMP is the faster, and decoded ones otherwise."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import cupy as cp
import numpy as np

from distrag import metering
from distrag.gpu.runtime import kernels, memory, nvcomp
from distrag.gpu.runtime.transfer import to_device
from distrag.partition.decoding import blocks, native
from distrag.partition.decoding.blocks import FRAME, starts_of
from distrag.partition.decoding.targets import Target

_FORMATS = {blocks.ZSTD: "Zstd", blocks.LZ4: "LZ4", blocks.ZLIB: "Deflate"}
# nvCOMP gives a frame to one warp, which is this many times slower than a core. So it needs many frames to win.
FRAMES_FOR_EACH_CORE = 12
_ZLIB_HEADER, _ZLIB_TRAILER = 2, 4
# One load at a time has the cores, so that the first is on the GPU while the second is read.
_cores = threading.Lock()
# One piece is copied while another is decompressed.
_BAYS = 2


class _Bay:
    """Where one decompression at a time has its stream and its working memory, which is five times the result.

    CuPy's pool keeps freed memory for the stream that took it. So nothing that lives longer splits the large block.
    """

    def __init__(self) -> None:
        self.stream, self.size = cp.cuda.Stream(non_blocking=True), 0

    def workspace(self, *sizes: int) -> list[Any]:
        starts, total = starts_of(np.array(sizes), 512)
        if _rounded(total) > self.size:
            memory.pool().free_all_blocks(self.stream)
            self.size = _rounded(total)
        block = _bytes(self.size if 2 * total > self.size else total)
        return [block[start : start + size] for start, size in zip(starts, sizes, strict=True)]


class _Streams:
    """All loads on a device share `common`, so that any of them can reuse the memory of a piece that is done."""

    def __init__(self) -> None:
        self.common, self._idle = cp.cuda.Stream(non_blocking=True), queue.LifoQueue[_Bay]()
        for _ in range(_BAYS):
            self._idle.put(_Bay())

    @contextmanager
    def bay(self) -> Iterator[_Bay]:
        """Its work comes after the common stream's so far."""
        bay = self._idle.get()
        try:
            bay.stream.wait_event(self.common.record())
            with bay.stream:
                yield bay
        finally:
            self._idle.put(bay)


_streams: dict[int, _Streams] = {}


def _launch(name: str, count: int, *arguments: Any, threads: int = 256) -> None:
    function = kernels.module_function("decoding", lambda: blocks.source("zstd.h", "device.cuh"), name)
    function((count,), (threads,), arguments)


def _rounded(size: int) -> int:
    """Sizes that differ a little take the same block from a pool."""
    step = 1 << max(size.bit_length() - 4, 9)
    return -(-max(size, 1) // step) * step


def _bytes(size: int) -> Any:
    return cp.empty(_rounded(size), np.uint8)[:size]


def _upload(pinned: np.ndarray, array: Any) -> Any:
    with metering.stage("copy", len(pinned)):
        stream = cp.cuda.get_current_stream()
        array.data.copy_from_host_async(pinned.ctypes.data, len(pinned), stream)
        stream.synchronize()
    return array


class GpuTarget(Target):
    budget: int

    def __init__(self, threads: int, budget: int) -> None:
        super().__init__(threads)
        self.device, self.budget = cp.cuda.runtime.getDevice(), budget
        self.streams = _streams.get(self.device) or _streams.setdefault(self.device, _Streams())

    @contextmanager
    def loading(self) -> Iterator[None]:
        with cp.cuda.Device(self.device), memory.within(self.budget), self.streams.common as stream:
            yield
            stream.synchronize()

    @contextmanager
    def reading(self, size: int) -> Iterator[None]:
        with _cores, super().reading(size):
            yield

    def staging(self, size: int) -> np.ndarray:
        return np.frombuffer(cp.cuda.alloc_pinned_memory(max(size, 1)), np.uint8, size)

    def release(self) -> None:
        with cp.cuda.Device(self.device):
            memory.pool().free_all_blocks()
        super().release()

    def adopt(self, array: Any) -> Any:
        if not isinstance(array, np.ndarray):
            return array
        with metering.stage("copy", array.nbytes):
            return to_device(np.ascontiguousarray(array))

    def _suits_nvcomp(self, table: np.ndarray) -> bool:
        packed = table[table["frames"] > 0]
        if not len(packed):
            return len(table) > 0
        if (packed["codecs"] >> blocks.LZMA).any() or not nvcomp.is_installed():
            return False
        largest = (packed["size"] // packed["frames"]).max()
        return bool(table["size"].sum() >= largest * self.threads * FRAMES_FOR_EACH_CORE)

    def decode(self, table: np.ndarray, staged: np.ndarray, size: int, raise_problem: Callable[[], None]) -> Any:
        if self._suits_nvcomp(table):
            try:
                arena = self._decode_here(table, staged, size)
            except (cp.cuda.runtime.CUDARuntimeError, cp.cuda.driver.CUDADriverError) as fault:
                self._look_for_damage(table, staged, size, raise_problem, fault)
                raise
            if arena is not None:
                return arena
        # Also where the GPU found a problem: the host's libraries have the last word on damage.
        with _cores:
            decoded = super().decode(table, staged, size, raise_problem)
        return _upload(decoded, _bytes(len(decoded)))

    def _look_for_damage(
        self, table: np.ndarray, staged: np.ndarray, size: int, raise_problem: Callable[[], None], fault: Exception
    ) -> None:
        """nvCOMP promises nothing for damaged input, and deflate is checked only afterwards."""
        try:
            Target(self.threads).decode(table, staged, size, raise_problem)
        except OSError as damage:
            damage.names_cause = True  # type: ignore[attr-defined]
            raise damage from fault

    def _decode_here(self, table: np.ndarray, staged: np.ndarray, size: int) -> Any:
        frames = np.zeros(int(table["frames"].sum()), FRAME)
        native.call("list_frames", table, len(table), staged, frames)
        arena = _bytes(size)
        with self.streams.bay() as bay:
            found = _decode_in(bay, table, frames, staged, arena)
        if found is None or found["status"].any():
            return None
        table[:] = found
        return arena


def _decode_in(bay: _Bay, table: np.ndarray, frames: np.ndarray, staged: np.ndarray, arena: Any) -> np.ndarray | None:
    """The table as the GPU leaves it. The working memory is free on return, before another load gets the bay."""
    places, raw_bytes = starts_of(np.where(table["frames"] > 0, table["size"], 0), 16)
    batches = [frames[frames["codec"] == codec] for codec in np.unique(frames["codec"])]
    deflated = frames["packed"][frames["codec"] == blocks.ZLIB]
    sizes = len(staged), raw_bytes, starts_of(deflated, 16)[1], max(map(_scratch_bytes, batches), default=0)
    packed, raw, *spare = bay.workspace(*sizes)
    _upload(staged, packed)
    with metering.stage("decompress", sum(sizes) + arena.nbytes):
        table["raw"] = np.where(table["frames"] > 0, raw.data.ptr + places, packed.data.ptr + table["at"])
        on_device = cp.asarray(table.view(np.int64))
        if not all(_expand(batch, table, on_device, packed.data.ptr, *spare) for batch in batches):
            return None
        _launch("decode_blocks", len(table), on_device, arena)
        found: np.ndarray = on_device.get().view(table.dtype)
    return found


def _scratch_bytes(frames: np.ndarray) -> int:
    sizes = frames["size"]
    return nvcomp.scratch_bytes(_FORMATS[int(frames["codec"][0])], len(frames), int(sizes.max()), int(sizes.sum()))


def _expand(frames: np.ndarray, table: np.ndarray, on_device: Any, packed: int, aligned: Any, scratch: Any) -> bool:
    """Start to decompress frames of one codec, unless one of them is unsound. `on_device` is the table's copy."""
    codec = int(frames["codec"][0])
    rows = [packed + frames["at"], frames["packed"], frames["size"], table["raw"][frames["block"]] + frames["into"]]
    if codec == blocks.ZLIB:
        rows[0], rows[1] = rows[0] + _ZLIB_HEADER, rows[1] - _ZLIB_HEADER - _ZLIB_TRAILER
        rows.append(aligned.data.ptr + starts_of(rows[1], 16)[0])
    starts, lengths, sizes, outputs, *moved = cp.asarray(np.stack(rows))
    if moved:
        _launch("align_frames", len(frames), starts, lengths, *moved)
    written, statuses = cp.zeros(len(frames), np.int64), cp.zeros(len(frames), np.int32)
    if codec == blocks.ZSTD:
        _launch("vet_zstd", len(frames), starts, lengths, sizes, statuses, threads=64)
        if statuses[0].item():
            return False
    nvcomp.decompress(_FORMATS[codec], starts, lengths, sizes, written, scratch, outputs, statuses)
    _launch("check_frames", len(frames), on_device, cp.asarray(frames.view(np.int64)), written, statuses)
    return True
