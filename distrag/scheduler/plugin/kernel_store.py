"""The scheduler's store of built kernels, and its record of who is building which."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from cachetools import LRUCache

# Thousands of kernels. One that was dropped is built again by the next worker that needs it.
MOST_BYTES = 512 << 20


class KernelStore:
    def __init__(self, is_present: Callable[[str], bool], most_bytes: int = MOST_BYTES) -> None:
        self.is_present = is_present
        self.built: LRUCache[str, bytes] = LRUCache(most_bytes, getsizeof=len)
        self.building: dict[str, tuple[str, asyncio.Future[bytes | None]]] = {}

    async def claim(self, key: str, worker: str) -> bytes | None:
        """The kernel, once it is there. None tells the worker to build it, and then to call `settle`."""
        while key in self.building:
            payload = await asyncio.shield(self.building[key][1])
            if payload is not None:
                return payload
        if key in self.built:
            return self.built[key]
        if self.is_present(worker):  # one that left while it waited would never settle
            self.building[key] = worker, asyncio.get_running_loop().create_future()
        return None

    def settle(self, key: str, worker: str, payload: bytes | None) -> None:
        """Without a payload the build failed, and the next worker that waits tries it."""
        if payload is not None and len(payload) <= self.built.maxsize:
            self.built[key] = payload
        if key in self.building and self.building[key][0] == worker:
            self.building.pop(key)[1].set_result(payload)

    def abandon(self, worker: str) -> None:
        for key in list(self.building):
            self.settle(key, worker, None)
