"""A GPU as the target. Compressed bytes cross the link where the GPU is the faster, and decoded ones otherwise."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import cupy as cp
import numpy as np

from distrag import metering
from distrag.gpu.runtime import kernels, memory, nvcomp
from distrag.gpu.runtime.transfer import to_device
from distrag.partition.decoding import blocks, native, planning
from distrag.partition.decoding.blocks import AGAIN, FRAME, starts_of
from distrag.partition.decoding.codecs import CODECS, NUMBERS
from distrag.partition.decoding.planning import rounded
from distrag.partition.decoding.targets import Target

# One load at a time has the cores, so that the first is on the GPU while the second is read. Waiting for a
# server takes no cores.
_cores = threading.Lock()
# One load is copied while two are decompressed: the second fills the GPU as the first one's warps fall idle.
_BAYS = 3
# Only LZMA's long launches lack this priority, so that other loads' short ones need not wait for all their frames.
_URGENT = -1
_XZ_KERNELS = "expand_usual_xz", "expand_any_xz", "seal_xz"


class _Bay:
    """Where one decompression at a time has its streams and its working memory, up to five times the result.

    CuPy's pool keeps freed memory for the stream that took it. So nothing that lives longer splits the large block.
    """

    def __init__(self) -> None:
        self.stream, self.slow = cp.cuda.Stream(non_blocking=True, priority=_URGENT), cp.cuda.Stream(non_blocking=True)
        self.size = 0

    def workspace(self, *sizes: int) -> list[Any]:
        starts, total = starts_of(np.array(sizes), 512)
        if rounded(total) > self.size:
            memory.pool().free_all_blocks(self.stream)
            self.size = rounded(total)
        block = _bytes(self.size if 2 * total > self.size else total)
        return [block[start : start + size] for start, size in zip(starts, sizes, strict=True)]


class _Streams:
    """All loads on a device share `common`, so that any of them can reuse the memory of a chunk that is done."""

    def __init__(self) -> None:
        self.common, self._idle = cp.cuda.Stream(non_blocking=True, priority=_URGENT), queue.LifoQueue[_Bay]()
        # It blocks, so it keeps its order with the default stream, which the user's own code may use.
        self.computing = cp.cuda.Stream(priority=_URGENT)
        for _ in range(_BAYS):
            self._idle.put(_Bay())

    @contextmanager
    def bay(self) -> Iterator[_Bay]:
        """Its work comes after the common stream's so far."""
        with metering.waiting():
            bay = self._idle.get()
        try:
            bay.stream.wait_event(self.common.record())
            with bay.stream:
                yield bay
        finally:
            try:
                # After an error, launches may still be writing to memory that the next load is about to take.
                bay.slow.synchronize()
                bay.stream.synchronize()
            finally:
                self._idle.put(bay)


_streams: dict[int, _Streams] = {}


def _function(name: str) -> cp.RawKernel:
    parts = (*blocks.XZ_SOURCE, "xz.cuh") if name in _XZ_KERNELS else ("zstd.h", "device.cuh")
    return kernels.module_function(parts, lambda: blocks.source(*parts), name)


@cache
def _build_ahead(device: int, name: str) -> None:
    """A module takes seconds to compile. If that fails, it fails again for the load that needs it."""

    def build() -> None:
        with cp.cuda.Device(device):
            _function(name)

    pool = ThreadPoolExecutor(1, "distrag-decoder")
    pool.submit(build)
    pool.shutdown(wait=False)


def _launch(name: str, count: int, *arguments: Any, threads: int = 256) -> None:
    if count:
        _function(name)((count,), (threads,), arguments)


def _bytes(size: int) -> Any:
    return cp.empty(rounded(size), np.uint8)[:size]


def _copied(records: np.ndarray) -> Any:
    """Blocks or frames on the GPU, with a row for each."""
    return cp.asarray(records.view(np.int64).reshape(len(records), records.itemsize // 8))


def _fetched(array: Any) -> np.ndarray:
    """It waits first, because a copy to ordinary memory holds up other threads' CUDA calls for as long as it waits.

    A stream's own wait would spin, and so take a core for each load that is under way.
    """
    cp.cuda.get_current_stream().record(cp.cuda.Event(block=True, disable_timing=True)).synchronize()
    copy: np.ndarray = array.get()
    return copy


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

    def prepare(self, for_lzma: bool) -> None:
        for name in ["decode_blocks", "expand_usual_xz"] if for_lzma else ["decode_blocks"]:
            _build_ahead(self.device, name)

    def computing(self) -> AbstractContextManager[Any]:
        """Its kernels start as soon as some frames are done. The default stream's would wait for a whole load's."""
        stream: AbstractContextManager[Any] = self.streams.computing
        return stream

    @contextmanager
    def reading(self, size: int, is_remote: bool) -> Iterator[None]:
        with nullcontext() if is_remote else metering.holding(_cores), super().reading(size, is_remote):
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

    def decode(self, table: np.ndarray, staged: np.ndarray, size: int, raise_problem: Callable[[], None]) -> Any:
        share = planning.host_share(table, self.threads, nvcomp.is_installed())
        if planning.suits_gpu(table, share):
            try:
                arena = self._decode_here(table, share, staged, size)
            except (cp.cuda.runtime.CUDARuntimeError, cp.cuda.driver.CUDADriverError) as fault:
                self._look_for_damage(table, staged, size, raise_problem, fault)
                raise
            if arena is not None:
                return arena
        # Also where the GPU found a problem: the host's libraries have the last word on damage.
        with metering.holding(_cores):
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

    def _decode_here(self, table: np.ndarray, share: np.ndarray, staged: np.ndarray, size: int) -> Any:
        """None if any block was refused."""
        arena, found = _bytes(size), table.copy()
        found["count_width"][share] = 0
        with self.streams.bay() as bay:
            is_sound = _Decompression(bay, self, found, share, staged).run(arena)
        if not is_sound:
            return None
        table[:] = found
        return arena


class _Decompression:
    """One batch in a bay. It must be dropped, and so its working memory freed, before another load gets the bay."""

    def __init__(self, bay: _Bay, target: Target, table: np.ndarray, share: np.ndarray, staged: np.ndarray) -> None:
        self.bay, self.target, self.table, self.share, self.staged = bay, target, table, share, staged
        self.space, own = planning.workspace_for(table, share), table.copy()
        own["frames"][share] = 0
        self.frames = np.zeros(int(own["frames"].sum()), FRAME)
        native.call("list_frames", own, len(own), staged, self.frames)
        self.launches = planning.by_codec(self.frames)
        scratch = max(map(_scratch_bytes, self.launches.values()), default=0)
        self.sizes = len(staged), self.space.size, planning.realigned_bytes(self.frames), scratch
        self.packed, self.raw, self.realigned, self.scratch = bay.workspace(*self.sizes)
        expanded, stored = self.raw.data.ptr + self.space.places, self.packed.data.ptr + table["at"]
        table["raw"] = np.where(table["frames"] > 0, expanded, stored)

    def run(self, arena: Any) -> bool:
        """Whether every block was sound. The table is as the GPU leaves it."""
        table = self.table
        _upload(self.staged, self.packed)
        with metering.stage("decompress", sum(self.sizes) + arena.nbytes):
            on_device = _copied(table)
            others = [frames for codec, frames in self.launches.items() if CODECS[codec].in_nvcomp]
            if not all(self._through_nvcomp(frames, on_device) for frames in others):
                return False
            xz = self.launches.get(NUMBERS["LZMA"], self.frames[:0])
            xz_on_device = self._expand_xz("expand_usual_xz", xz, on_device)
            is_sound = self._expand_on_host()
            self.bay.stream.wait_event(self.bay.slow.record())
            if not is_sound:
                return False
            table[:] = self._decode(on_device, xz_on_device, arena)
            again = np.flatnonzero(table["status"] == AGAIN)
            if len(again):
                table[again] = self._decode_again(again, xz[np.isin(xz["block"], again)], arena)
        return not table["status"].any()

    def _through_nvcomp(self, frames: np.ndarray, on_device: Any) -> bool:
        """Start to decompress frames of one codec, unless one of them is unsound."""
        codec = CODECS[frames["codec"][0]]
        assert codec.in_nvcomp
        rows = planning.nvcomp_rows(frames, self.table, self.packed.data.ptr, self.realigned.data.ptr)
        starts, lengths, sizes, outputs, *moved = cp.asarray(rows)
        if moved:
            _launch("align_frames", len(frames), starts, lengths, *moved)
        written, statuses = cp.zeros(len(frames), np.int64), cp.zeros(len(frames), np.int32)
        if codec.name == "ZSTD":
            _launch("vet_zstd", len(frames), starts, lengths, sizes, statuses, threads=64)
            if _fetched(statuses[:1])[0]:
                return False
        nvcomp.decompress(codec.in_nvcomp, starts, lengths, sizes, written, self.scratch, outputs, statuses)
        _launch("check_frames", len(frames), on_device, _copied(frames), written, statuses)
        return True

    def _expand_xz(self, kernel: str, frames: np.ndarray, on_device: Any) -> Any:
        """Start to decompress them on the slow stream, and give their copy on the GPU."""
        copied = _copied(frames)
        self.bay.slow.wait_event(self.bay.stream.record())
        with self.bay.slow:
            _launch(kernel, len(frames), on_device, copied, self.packed, self.raw, threads=32)
        return copied

    def _expand_on_host(self) -> bool:
        if not self.share.any():
            return True
        work, raw = planning.work_of(self.table), self.target.staging(self.space.from_host)
        order = planning.longest_first(work)
        chosen, threads = order[self.share[order]], self.target.threads_for(4 * int(work[self.share].sum()))
        places = self.space.places
        with _cores:
            native.call(
                "expand_blocks", self.table, chosen, len(chosen), self.staged, raw, places, native.codecs(), threads
            )
        _upload(raw, self.raw)
        return not self.table["status"].any()

    def _decode(self, on_device: Any, xz: Any, arena: Any) -> np.ndarray:
        _launch("decode_blocks", len(on_device), on_device, arena, np.False_)
        _launch("seal_xz", len(xz), on_device, xz, self.packed, arena)
        if self.table["count_width"].any():
            _launch("decode_blocks", len(on_device), on_device, arena, np.True_)
        return _fetched(on_device).ravel().view(self.table.dtype)

    def _decode_again(self, numbers: np.ndarray, frames: np.ndarray, arena: Any) -> np.ndarray:
        table = self.table[numbers]
        table["status"] = table["count_width"] = 0
        frames["block"] = np.searchsorted(numbers, frames["block"])
        on_device = _copied(table)
        xz = self._expand_xz("expand_any_xz", frames, on_device)
        self.bay.stream.wait_event(self.bay.slow.record())
        return self._decode(on_device, xz, arena)


def _scratch_bytes(frames: np.ndarray) -> int:
    name, sizes = CODECS[frames["codec"][0]].in_nvcomp, frames["size"]
    return nvcomp.scratch_bytes(name, len(frames), int(sizes.max()), int(sizes.sum())) if name else 0
