"""Columns that stay in a worker's memory: on its GPU while there is room, and else on its host."""

from __future__ import annotations

import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from distrag import metering
from distrag.columns import rows
from distrag.columns.buffers import Buffers, Column
from distrag.columns.spans import Skipped, count_of
from distrag.partition.decoding.targets import Target
from distrag.partition.table import Request

# The rest of a GPU's budget is for loading and computing.
_RESIDENT_SHARE = 0.6
_clock = itertools.count()
_lock = threading.RLock()


@dataclass(eq=False)
class _Bundle:
    """Columns that were loaded together, and so share their memory. Once spilled, they keep their copy on the host."""

    collection: str
    columns: frozenset[Column]
    size: int
    on_host: Buffers | None = None
    on_device: Buffers | None = None
    used: int = 0

    def spill(self) -> None:
        if self.on_device is not None:
            with metering.stage("copy", self.size):
                self.on_host = self.on_host or rows.host_copy(self.on_device)
            self.on_device = None
        _on_device.discard(self)


_on_device: weakref.WeakSet[_Bundle] = weakref.WeakSet()


def device_bytes() -> int:
    with _lock:
        return sum(bundle.size for bundle in _on_device)


def spill(keep: int, spare: Callable[[_Bundle], bool] = lambda bundle: False) -> bool:
    """Move the columns that were used longest ago to the host, until `keep` bytes are left. True if it came to that."""
    with _lock:
        held = device_bytes()
        for bundle in sorted(itertools.filterfalse(spare, _on_device), key=lambda bundle: bundle.used):
            if held <= keep:
                break
            held -= bundle.size
            bundle.spill()
        return held <= keep


def fit(budget: int) -> None:
    spill(int(_RESIDENT_SHARE * budget))


@dataclass
class ResidentChunk:
    """Whole partitions, end to end. `equal` holds the groups of offsets that have been found equal."""

    bundles: list[_Bundle] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    equal: set[Any] = field(default_factory=set)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def is_ready(self, request: Request, target: Target) -> bool:
        """Whether nothing has to be loaded or sent."""
        placed = [bundle.columns for bundle in self.bundles if bundle.on_device or target.budget is None]
        return not set(request.columns).difference(*placed)

    def leave_out(self, skipped: Sequence[Skipped]) -> None:
        """Forgets the columns if they have some of these rows."""
        with self.lock:
            if count_of([*self.skipped, *skipped]) > count_of(self.skipped):
                self.bundles, self.equal = [], set()

    def _missing(self, request: Request) -> set[Column]:
        return set(request.columns).difference(*[bundle.columns for bundle in self.bundles])

    def buffers(
        self, collection: str, request: Request, load: Callable[[Request], Iterator[Buffers]], target: Target
    ) -> Buffers:
        """`load` gives the columns that it is asked for, some at a time."""

        def is_wanted(bundle: _Bundle) -> bool:
            return bundle.collection == collection and not bundle.columns.isdisjoint(request.columns)

        with self.lock:
            if not self.bundles or self._missing(request):
                self._add(collection, Request(request.schema, self._missing(request)), load, target, is_wanted)
            parts = [_placed(bundle, target, is_wanted) for bundle in self.bundles if is_wanted(bundle)]
            parts = parts or [_placed(self.bundles[0], target, is_wanted)]
        if meter := metering.current():
            meter.skipped += self.skipped
        arrays = {column: array for part in parts[::-1] for column, array in part.arrays.items()}
        return Buffers(parts[0].length, {column: arrays[column] for column in request.columns})

    def _add(
        self,
        collection: str,
        request: Request,
        load: Callable[[Request], Iterator[Buffers]],
        target: Target,
        is_wanted: Callable[[_Bundle], bool],
    ) -> None:
        fresh = []
        with metering.noting_skips() as skipped:
            for buffers in load(request):
                # Offsets that an earlier bundle has are kept too: they lie in this one's memory anyway.
                bundle = _Bundle(collection, frozenset(buffers.arrays), rows.size_of(buffers))
                if any(not isinstance(array, np.ndarray) for array in buffers.arrays.values()):
                    with _lock:
                        has_room = _has_room(bundle, target, is_wanted)
                        bundle.on_device = buffers
                        _on_device.add(bundle) if has_room else bundle.spill()
                else:
                    bundle.on_host = buffers
                fresh.append(bundle)
        if self.bundles and len({count_of(x) for x in (skipped, self.skipped, skipped + self.skipped)}) > 1:
            # These columns are damaged in other rows than the earlier ones, and all must have the same rows.
            everything = {*request.columns}.union(*[bundle.columns for bundle in self.bundles])
            self.bundles, self.equal = [], set()
            return self._add(collection, Request(request.schema, everything), load, target, is_wanted)
        self.bundles, self.skipped = self.bundles + fresh, skipped
        return None


def _has_room(bundle: _Bundle, target: Target, is_wanted: Callable[[_Bundle], bool]) -> bool:
    """A query never displaces its own columns: going round and round, it would then find none on the device."""
    room = int(_RESIDENT_SHARE * (target.budget or 0)) - bundle.size
    return room >= 0 and spill(room, is_wanted)


def _placed(bundle: _Bundle, target: Target, is_wanted: Callable[[_Bundle], bool]) -> Buffers:
    with _lock:
        bundle.used = next(_clock)
        found, on_host = bundle.on_device, bundle.on_host
        if found is not None and target.budget is not None:
            return found
        if on_host is None:
            assert found is not None
            return rows.host_copy(found)
        if target.budget is None:
            return on_host
    with target.loading():
        found = rows.moved(on_host, target.adopt)
    with _lock:
        if _has_room(bundle, target, is_wanted):
            bundle.on_device = found
            _on_device.add(bundle)
    return found


class Shard:
    """One worker's share of a persisted collection. If Dask moves or spills it, its columns are loaded again.

    `arrays` are its partitions, where they come from no file.
    """

    def __init__(self, arrays: Sequence[Any] | None = None) -> None:
        self.arrays = arrays
        self.chunks: dict[range, ResidentChunk] = {}
        self.groups: dict[range, list[int] | None] | None = None
        self.lock = threading.Lock()
        self.target: Target | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Shard, (self.arrays,)

    def __sizeof__(self) -> int:
        return 1000 + sum(array.nbytes for array in self.arrays or ())

    def __del__(self) -> None:
        self.chunks.clear()
        if self.target is not None and not sys.is_finalizing():
            self.target.release()
