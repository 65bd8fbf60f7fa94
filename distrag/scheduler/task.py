"""The functions of the tasks that distrag puts in a graph."""

from __future__ import annotations

import hashlib
import threading
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import awkward as ak
from cachetools import LRUCache

from distrag import metering, settings
from distrag.columns.spans import Partition
from distrag.engine.feeds import Feed, ResidentFeed
from distrag.engine.place import Place
from distrag.engine.query import Work
from distrag.engine.scanning import Scan
from distrag.graphs.layers import Merge
from distrag.graphs.reductions import combine_each, size_of
from distrag.partition.resident import Shard
from distrag.scheduler import reports, versions, worker

_unpacked: LRUCache[bytes, Any] = LRUCache(32)
_unpacked_lock = threading.Lock()


class Packed:
    """Travels as bytes that the scheduler never opens, and that each worker opens once."""

    def __init__(self, name: str, content: Any) -> None:
        self.name = name
        self._content = None if isinstance(content, bytes) else content
        self._bytes = content if isinstance(content, bytes) else None

    def __reduce__(self) -> tuple[Any, ...]:
        self._bytes = self._bytes or versions.pack(self._content)
        return Packed, (self.name, self._bytes)

    def __dask_tokenize__(self) -> str:
        return self.name

    def __sizeof__(self) -> int:
        return len(self._bytes or b"")

    def opened(self) -> Any:
        if self._content is None:
            assert self._bytes is not None
            key = hashlib.sha256(self._bytes).digest()
            with _unpacked_lock:
                if key not in _unpacked:
                    _unpacked[key] = versions.unpack(self._bytes)
                self._content = _unpacked[key]
        return self._content


@dataclass(frozen=True, slots=True)
class Share:
    """The partitions that one task covers. If they are persisted, `partitions` are all that the shard has `held`."""

    numbers: range
    partitions: Sequence[Partition] | None = None
    collection: str = ""
    held: range = range(0)

    def feed(self, reader: Any, shard: Shard | None) -> Feed:
        assert self.partitions is not None
        if shard is None:
            return Feed(reader, self.numbers, self.partitions)
        return ResidentFeed(reader, self.numbers, self.partitions, self.collection, self.held, shard)


@dataclass(frozen=True)
class Fused:
    """Its result is the one array asked for, or the tuple of contributions, or both kinds in a tuple that starts
    with the contributions."""

    layer: str

    def __call__(self, share: Share, plan: Packed, shard: Shard | None, *values: Any) -> Any:
        with worker.running(), reports.measured(self.layer, share.numbers.start):
            work: Work = plan.opened()
            if share.partitions is None:
                results = work(share.numbers.start, values, Place(work.settings))
            else:
                results = Scan(work, share.feed(work.reader, shard), values)()
        contributions = tuple(merge.pack(result) for merge, result in zip(work.merges, results, strict=False))
        arrays = results[len(work.merges) :]
        if not arrays:
            return contributions
        return arrays[0] if len(results) == 1 else (contributions, *arrays)


@dataclass(frozen=True)
class FromShard:
    """A persisted partition as an array on the host, for work that is not fused."""

    layer: str
    settings: settings.Settings

    def __call__(self, share: Share, reader: Packed, shard: Shard) -> ak.Array:
        with worker.running(), reports.measured(self.layer, share.numbers.start) as meter:
            array = share.feed(reader.opened(), shard).array(share.numbers.start, Place(self.settings))
            meter.events = len(array)
        return array


def merge_all(layer: str, merges: Sequence[Merge], bundles: Sequence[tuple[Any, ...]]) -> tuple[Any, ...]:
    with reports.measured(layer, uuid.uuid4().hex), metering.stage("merge", size_of(bundles) + size_of(bundles[0])):
        return combine_each(merges, bundles)
