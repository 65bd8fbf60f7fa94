"""The blocks of one load: fetched in merged ranges, checked, and decoded into one arena."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from distrag import metering
from distrag.partition.decoding import blocks, native
from distrag.partition.decoding.blocks import RANGE, starts_of
from distrag.partition.decoding.targets import Target
from distrag.partition.parallel import FILES_IN_FLIGHT, mapped_ahead
from distrag.partition.storage import Storage

# Ranges this close are read as one, and a longer range is cut so that threads share it. XRootD sends at most
# 2 MB in one part.
_LOCAL_GAP, _REMOTE_GAP = 4 << 10, 64 << 10
_LOCAL_RANGE, _REMOTE_RANGE = 1 << 20, 2_000_000
_OPEN_FILES = 64
_ALIGNMENT = 256


class Irregular(Exception):
    """A block is valid, but laid out in a way that only uproot reads."""

    def __init__(self, block: int) -> None:
        self.block = block


class Batch:
    """`origins` gives each block's place in `stores`; bytes among those are blocks that are already in memory."""

    def __init__(
        self,
        table: np.ndarray,
        origins: np.ndarray,
        stores: Sequence[Storage | bytes],
        target: Target,
        blame: Callable[[int, str], Exception],
    ) -> None:
        self.blocks, self.target, self.blame = table, target, blame
        self._arena_bytes = 0
        sizes = np.array([len(store) if isinstance(store, bytes) else store.size for store in stores])[origins]
        at, stored = table["at"], table["stored"]
        for k in np.flatnonzero((at < 0) | (stored < 0) | (stored > sizes - at))[:1]:
            raise blame(k, f"it lies past the file's end at byte {sizes[k]:,}, so the file is truncated")
        self.staged = self._fetch(origins, stores)
        self._raise_problem()

    def _fetch(self, origins: np.ndarray, stores: Sequence[Storage | bytes]) -> np.ndarray:
        table, is_remote = self.blocks, any(not isinstance(x, bytes) and x.path is None for x in stores)
        gap, longest = (_REMOTE_GAP, _REMOTE_RANGE) if is_remote else (_LOCAL_GAP, _LOCAL_RANGE)
        order = np.lexsort((table["at"], origins))
        file, start = origins[order], table["at"][order]
        stop = start + table["stored"][order]
        skipped = start[1:] - stop[:-1]
        leads = np.ones(len(order), bool)
        leads[1:] = (np.diff(file) != 0) | (skipped < 0) | (skipped > gap) | (np.diff(start // longest) != 0)
        ranges, owner = np.zeros(np.count_nonzero(leads), RANGE), np.cumsum(leads) - 1
        ranges["file"], ranges["start"] = file[leads], start[leads]
        ranges["length"] = stop[np.roll(leads, -1)] - start[leads]
        ranges["at"], total = starts_of(ranges["length"], 64)
        table["at"][order] = start + (ranges["at"] - ranges["start"])[owner]
        with self.target.reading(total, is_remote):
            staged = self.target.staging(total)
            for first in range(0, len(stores), _OPEN_FILES):
                low, high = np.searchsorted(ranges["file"], [first, first + _OPEN_FILES])
                self._fetch_some(ranges[low:high], stores, staged)
            threads = self.target.threads_for(total if table["checksummed"].any() else total // 16)
            native.call("check_blocks", table, len(table), staged, native.codecs(), threads)
        metering.count_bytes(int(ranges["length"].sum()))
        return staged

    def _fetch_some(self, ranges: np.ndarray, stores: Sequence[Storage | bytes], staged: np.ndarray) -> None:
        with ExitStack() as stack:
            descriptors = np.full(len(stores), -1)
            for k in np.unique(ranges["file"]):
                if not isinstance(store := stores[k], bytes) and store.path is not None:
                    descriptors[k] = store.descriptor()
                    stack.callback(os.close, descriptors[k])
            local = ranges.copy()
            local["file"] = descriptors[ranges["file"]]
            native.call("fetch_ranges", local, len(local), staged, self.target.threads_for(int(local["length"].sum())))
        # What is remote, and what failed: the storage tries again, and names the cause.
        left = ranges[local["done"] < local["length"]]

        def fetch(k: int) -> None:
            own, store = left[left["file"] == k], stores[k]
            spans = [(start, start + length) for start, length in own[["start", "length"]].tolist()]
            with metering.stage("read"):
                parts = [store[a:b] for a, b in spans] if isinstance(store, bytes) else store.read_many(spans)
            for at, part in zip(own["at"], parts, strict=True):
                staged[at : at + len(part)] = np.frombuffer(part, np.uint8)

        list(mapped_ahead(fetch, np.unique(left["file"]).tolist(), FILES_IN_FLIGHT))

    def _raise_problem(self) -> None:
        for k in np.flatnonzero(self.blocks["status"])[:1]:
            status = int(self.blocks["status"][k])
            if status < 0:
                raise MemoryError(f"there is no memory for a block of {self.blocks['size'][k]:,} bytes")
            raise Irregular(k) if status == blocks.IRREGULAR else self.blame(k, blocks.PROBLEMS[status])

    def reserve(self, size: int) -> int:
        """Where in the arena this many bytes are set aside."""
        start = self._arena_bytes
        self._arena_bytes += -(-size // _ALIGNMENT) * _ALIGNMENT
        return start

    def decode(self) -> Any:
        """The arena, as bytes on the target."""
        arena = self.target.decode(self.blocks, self.staged, self._arena_bytes, self._raise_problem)
        del self.staged
        return arena
