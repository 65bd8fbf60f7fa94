"""Where columns are decoded to, and the host as one such place."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import pyarrow as pa
from dask.system import CPU_COUNT

from distrag import metering, settings
from distrag.columns.buffers import on_host
from distrag.partition.decoding import native, planning

# Starting a thread costs about as much as this much work.
_BYTES_FOR_A_THREAD = 256 << 10


def reading_threads(sharers: int = 1) -> int:
    """This process's setting, or else its share of the cores that it may use."""
    return settings.current().read_threads or max(min(CPU_COUNT, len(os.sched_getaffinity(0))) // sharers, 1)


class Target:
    """The host. `threads` is how many one load may use. Only a GPU has a `budget`."""

    budget: int | None = None

    def __init__(self, threads: int) -> None:
        self.threads = threads

    def threads_for(self, size: int) -> int:
        return max(min(self.threads, size // _BYTES_FOR_A_THREAD), 1)

    def loading(self) -> AbstractContextManager[Any]:
        """Around one load. What it made may be used by any thread afterwards."""
        return nullcontext()

    def prepare(self, for_lzma: bool) -> None:
        """Start to build its decoders, if that takes long."""

    def computing(self) -> AbstractContextManager[Any]:
        """Around work on loaded columns, while other loads may be under way."""
        return nullcontext()

    def reading(self, size: int, is_remote: bool) -> AbstractContextManager[Any]:
        return metering.stage("read", size)

    def staging(self, size: int) -> np.ndarray:
        """Arrow's pool keeps its pages, where NumPy's large arrays fault theirs in each time."""
        return np.frombuffer(pa.allocate_buffer(size), np.uint8)

    def decode(self, blocks: np.ndarray, staged: np.ndarray, size: int, raise_problem: Callable[[], None]) -> Any:
        with metering.stage("decompress", size):
            arena, work = self.staging(size), planning.work_of(blocks)
            order, has_counts = planning.longest_first(work), blocks["count_width"] > 0
            for chosen in (order[~has_counts[order]], order[has_counts[order]]):
                threads = self.threads_for(4 * int(work[chosen].sum()))
                native.call("decode_blocks", blocks, chosen, len(chosen), staged, arena, native.codecs(), threads)
        raise_problem()
        return arena

    def release(self) -> None:
        """Give back the memory that pools keep."""
        pa.default_memory_pool().release_unused()

    def adopt(self, array: Any) -> Any:
        """The array in this target's memory."""
        return on_host(array)
