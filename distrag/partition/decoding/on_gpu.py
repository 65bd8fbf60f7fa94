"""A GPU as the target. Compressed bytes cross the link where nvCOMP is the faster, and decoded ones otherwise."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import cupy as cp
import numpy as np

from distrag import metering
from distrag.gpu import kernels, memory, nvcomp
from distrag.gpu.transfer import to_device
from distrag.partition.decoding import blocks, native
from distrag.partition.decoding.blocks import FRAME, starts_of
from distrag.partition.decoding.targets import Target

_FORMATS = {blocks.ZSTD: "Zstd", blocks.LZ4: "LZ4", blocks.ZLIB: "Deflate"}
# nvCOMP gives a frame to one warp, which is this many times slower than a core. So it needs many frames to win.
FRAMES_FOR_EACH_CORE = 12
_ZLIB_HEADER, _ZLIB_TRAILER = 2, 4
# One load at a time has the cores, so that the first is on the GPU while the second is read.
_cores = threading.Lock()


@cache
def _idle_streams(device: int) -> queue.LifoQueue[Any]:
    """CuPy's pool keeps freed memory for the stream that took it, so loads reuse a few streams."""
    return queue.LifoQueue()


def _launch(name: str, count: int, *arguments: Any, threads: int = 256) -> None:
    function = kernels.module_function("decoding", lambda: blocks.source("zstd.h", "device.cuh"), name)
    function((count,), (threads,), arguments)


def _rounded(size: int) -> int:
    """Sizes that differ a little take the same block from a pool."""
    step = 1 << max(size.bit_length() - 4, 9)
    return -(-max(size, 1) // step) * step


def _bytes(size: int) -> Any:
    return cp.empty(_rounded(size), np.uint8)[:size]


class GpuTarget(Target):
    budget: int

    def __init__(self, threads: int, budget: int) -> None:
        super().__init__(threads)
        self.device, self.budget = cp.cuda.runtime.getDevice(), budget

    @contextmanager
    def loading(self) -> Iterator[None]:
        with cp.cuda.Device(self.device), memory.within(self.budget):
            try:
                stream = _idle_streams(self.device).get_nowait()
            except queue.Empty:
                stream = cp.cuda.Stream(non_blocking=True)
            try:
                with stream:
                    yield
                stream.synchronize()
            finally:
                _idle_streams(self.device).put(stream)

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

    def _upload(self, pinned: np.ndarray) -> Any:
        with metering.stage("copy", len(pinned)):
            array, stream = _bytes(len(pinned)), cp.cuda.get_current_stream()
            array.data.copy_from_host_async(pinned.ctypes.data, len(pinned), stream)
            stream.synchronize()
        return array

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
        return self._upload(decoded)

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
        places, raw_bytes = starts_of(np.where(table["frames"] > 0, table["size"], 0), 16)
        packed = self._upload(staged)
        with metering.stage("decompress", raw_bytes + size):
            raw, arena, kept = _bytes(raw_bytes), _bytes(size), []
            table["raw"] = np.where(table["frames"] > 0, raw.data.ptr + places, packed.data.ptr + table["at"])
            on_device = cp.asarray(table.view(np.int64))
            for codec in np.unique(frames["codec"]):
                started = _expand(frames[frames["codec"] == codec], table, on_device, packed.data.ptr)
                if not started:
                    return None
                kept += started
            _launch("decode_blocks", len(table), on_device, arena)
            with metering.stage("decompress", sum(array.nbytes for array in kept)):
                found = on_device.get().view(table.dtype)
        if found["status"].any():
            return None
        table[:] = found
        return arena


def _expand(frames: np.ndarray, table: np.ndarray, table_on_device: Any, packed: int) -> list[Any]:
    """Start to decompress frames of one codec. What is returned must live until that is done.

    Nothing is started or returned if one of them is unsound.
    """
    codec, kept = int(frames["codec"][0]), []
    rows = [packed + frames["at"], frames["packed"], frames["size"], table["raw"][frames["block"]] + frames["into"]]
    if codec == blocks.ZLIB:
        rows[0], rows[1] = rows[0] + _ZLIB_HEADER, rows[1] - _ZLIB_HEADER - _ZLIB_TRAILER
        places, total = starts_of(rows[1], 16)
        kept.append(_bytes(total))
        rows.append(kept[0].data.ptr + places)
    starts, lengths, sizes, outputs, *aligned = cp.asarray(np.stack(rows))
    if aligned:
        _launch("align_frames", len(frames), starts, lengths, *aligned)
    written, statuses = cp.zeros(len(frames), np.int64), cp.zeros(len(frames), np.int32)
    if codec == blocks.ZSTD:
        _launch("vet_zstd", len(frames), starts, lengths, sizes, statuses, threads=64)
        if statuses[0].item():
            return []
    name, listed = _FORMATS[codec], cp.asarray(frames.view(np.int64))
    scratch = _bytes(nvcomp.scratch_bytes(name, len(frames), int(rows[2].max()), int(rows[2].sum())))
    nvcomp.decompress(name, starts, lengths, sizes, written, scratch, outputs, statuses)
    _launch("check_frames", len(frames), table_on_device, listed, written, statuses)
    return [*kept, starts, written, statuses, listed, scratch]
