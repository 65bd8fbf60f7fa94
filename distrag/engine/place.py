"""Where a task runs: its device, its share of the cores and of the GPU's memory."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from distrag.partition import resident
from distrag.partition.decoding.targets import Target, reading_threads
from distrag.runtime import devices
from distrag.settings import Settings, size_in_bytes

# The decoded bytes of one chunk. On the host it should stay in the cache; a GPU wants thousands of frames at once.
HOST_CHUNK, GPU_CHUNK = 32 << 20, 512 << 20
# How many chunks are loaded while one is computed. On a GPU each holds about six times its size meanwhile.
HOST_AHEAD, GPU_AHEAD = 1, 3
_CHUNKS_IN_A_BUDGET = 32
# A GPU runs one task's chunks at a time, so that what does not fit is that task's own.
_gpu_turn = threading.RLock()
_running: set[int] = set()


class Sharing(NamedTuple):
    """How many workers, this one among them, use its cores and its GPU."""

    on_host: int = 1
    on_gpu: int = 1


_ALONE = Sharing()


class Place:
    """Where a query runs. `budget` is None on the CPU. `check_cancelled` raises once the result is not wanted."""

    def __init__(
        self, settings: Settings, sharing: Sharing = _ALONE, check_cancelled: Callable[[], None] = lambda: None
    ) -> None:
        self.device, self.check_cancelled = devices.choose(settings.device), check_cancelled
        self.threads, self.budget = settings.read_threads or reading_threads(sharing.on_host), None
        self.chunk_bytes, self.ahead = HOST_CHUNK, HOST_AHEAD
        if self.device is not None and self.device.backend == "cuda":
            from distrag.gpu.runtime import memory  # noqa: PLC0415 (it loads CUDA)

            whole = memory.default_budget() if settings.gpu_memory is None else size_in_bytes(settings.gpu_memory)
            self.budget = max(whole // sharing.on_gpu, 1)
            self.chunk_bytes, self.ahead = min(GPU_CHUNK, self.budget // _CHUNKS_IN_A_BUDGET), GPU_AHEAD

    def host(self) -> Target:
        """Tasks that run side by side in one process share its threads."""
        return Target(max(self.threads // max(len(_running), 1), 1))

    def target(self) -> Target:
        if self.budget is None:
            return self.host()
        from distrag.partition.decoding.on_gpu import GpuTarget  # noqa: PLC0415 (it loads CUDA)

        return GpuTarget(self.threads, self.budget)

    @contextmanager
    def working(self) -> Iterator[None]:
        if self.budget is not None:
            from distrag.gpu.runtime import memory  # noqa: PLC0415 (it loads CUDA)

            with _gpu_turn:
                resident.fit(self.budget)
                with memory.within(self.budget):
                    yield
            return
        thread = threading.get_ident()
        is_outermost = thread not in _running
        _running.add(thread)
        try:
            yield
        finally:
            if is_outermost:
                _running.discard(thread)
