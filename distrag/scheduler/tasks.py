"""The functions of the tasks that distrag puts in a graph."""

from __future__ import annotations

import hashlib
import threading
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import awkward as ak
from cachetools import LRUCache
from dask.sizeof import sizeof

from distrag import metering
from distrag.columns.spans import Partition
from distrag.engine.feeds import Feed, ResidentFeed
from distrag.engine.merging import size_of
from distrag.engine.query import Query
from distrag.engine.scanning import scan
from distrag.partition.reader import Reader
from distrag.partition.resident import Shard
from distrag.scheduler import versions, worker
from distrag.scheduler.measuring import measured
from distrag.settings import Settings
from distrag.trace.sinks.sink import Merge, Sink

# Dask would take a sink's target for a few bytes, and so neither spill it nor mind moving it.
for _kind in Sink.__subclasses__():
    sizeof.register(_kind.holds)(_kind.size_of)

_unpacked: LRUCache[bytes, Any] = LRUCache(32)
_unpacked_lock = threading.Lock()


class Packed:
    """What many tasks share. It travels as bytes that the scheduler never opens, and that each worker opens once."""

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

    def feed(self, reader: Reader, shard: Shard | None) -> Feed:
        assert self.partitions is not None
        if shard is None:
            return Feed(reader, self.numbers, self.partitions)
        return ResidentFeed(reader, self.numbers, self.partitions, self.collection, self.held, shard)


def run_query(share: Share, packed: Packed, shard: Shard | None, *values: Any) -> Any:
    """The task that runs a query on its share of the partitions.

    `packed` holds the query and, if the task reads an input itself, that input's reader and position.
    The result is the one array asked for, or the tuple of contributions, or both kinds in a tuple that starts with
    the contributions.
    """
    query: Query
    with worker.running(), measured(packed.name, share.numbers.start):
        query, reader, position = packed.opened()
        place = worker.place(query.settings)
        if reader is None:
            answers = query.run(share.numbers.start, values, place)
        else:
            answers = scan(query, share.feed(reader, shard), place, values, position)
    contributions = tuple(merge.pack(answer) for merge, answer in zip(query.merges, answers, strict=False))
    arrays = answers[len(query.merges) :]
    if not arrays:
        return contributions
    return arrays[0] if len(answers) == 1 else (contributions, *arrays)


def take_from_shard(share: Share, packed: Packed, shard: Shard) -> ak.Array:
    """A persisted partition as an array on the host, for work that is not fused."""
    settings: Settings
    with worker.running(), measured(packed.name, share.numbers.start) as meter:
        reader, settings = packed.opened()
        array = share.feed(reader, shard).array(share.numbers.start, worker.place(settings))
        meter.events = len(array)
    return array


def merge_all(layer: str, merges: Sequence[Merge], bundles: Sequence[tuple[Any, ...]]) -> tuple[Any, ...]:
    """A task of the tree, which merges all the contributions of one query at once."""
    with measured(layer, uuid.uuid4().hex), metering.stage("merge", size_of(bundles) + size_of(bundles[0])):
        return tuple(merge.combine(parts) for merge, parts in zip(merges, zip(*bundles, strict=True), strict=True))


@dataclass(frozen=True, eq=False)
class MeasuredInput:
    """An input layer's function, given each partition's number with its argument."""

    layer: str
    function: Callable[..., Any]

    def __call__(self, numbered: tuple[int, Any], *rest: Any) -> Any:
        with worker.running(), measured(self.layer, numbered[0]) as meter:
            with metering.stage("read"):
                result = self.function(numbered[1], *rest)
            array = result[0] if isinstance(result, tuple) else result
            meter.events = len(array) if isinstance(array, ak.Array) else 0
        return result
