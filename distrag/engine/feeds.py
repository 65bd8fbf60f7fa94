"""What a task takes its rows from: some partitions of files, or of a persisted collection."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import awkward as ak

from distrag.columns import rows
from distrag.columns.buffers import Buffers, Column, on_host
from distrag.columns.spans import Partition, Span
from distrag.engine.place import Place
from distrag.partition.catalogue import resolved
from distrag.partition.decoding.targets import Target
from distrag.partition.parallel import mapped_ahead
from distrag.partition.reader import Reader
from distrag.partition.resident import ResidentChunk, Shard
from distrag.partition.table import Request

# A resident chunk is one launch. With more rows than this, the launch's fixed cost no longer shows.
_RESIDENT_ROWS = 1 << 24
# The bytes that a row is taken to have when a resident chunk is sized, which is before any query is known.
_RESIDENT_ROW_BYTES, _RESIDENT_CHUNKS_IN_A_BUDGET = 128, 8
# While one chunk of remote files is decoded, the next are on their way.
_REMOTE_AHEAD = 3
Loaded = Generator[Buffers, None, None]


class _InTurns(Target):
    """The host, decoding one load at a time. Loads that shared the cores would end, and then wait, all together."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self._turn = threading.Lock()

    def decode(self, *arguments: Any) -> Any:
        with self._turn:
            return super().decode(*arguments)


def _at_least_one(chunks: Iterator[Partition]) -> Iterator[Partition]:
    yield next(chunks, ())
    yield from chunks


def _with_room(load: Callable[[Target], Buffers], place: Place, target: Target) -> Buffers:
    """What does not fit on the GPU is loaded to the host, from where it is sent in parts."""
    try:
        return load(target)
    except MemoryError:
        if target.budget is None:
            raise
    return load(place.host())


def _length_of(span: Span) -> int:
    start, stop = resolved(span)[1:] if span.shares or span.stop is None else (span.start, span.stop)
    return stop - start


class Feed:
    """`numbers` are the partitions' places in their collection."""

    def __init__(self, reader: Reader, numbers: range, partitions: Sequence[Partition]) -> None:
        self.reader, self.numbers, self.partitions = reader, numbers, partitions

    def _partition(self, number: int) -> Partition:
        return self.partitions[number - self.numbers.start]

    def _all(self, groups: Iterable[Partition], request: Request, place: Place) -> Loaded:
        target = place.target()
        ahead = place.ahead if self.reader.spreads else max(place.ahead, place.host().threads - 1)
        if any(span.file.is_remote for partition in self.partitions for span in partition):
            target, ahead = _InTurns(target.threads) if target.budget is None else target, max(ahead, _REMOTE_AHEAD)

        def load(spans: Partition) -> Buffers:
            return _with_room(partial(self.reader.load, spans, request), place, target)

        return mapped_ahead(load, groups, ahead)

    def chunks(self, request: Request, place: Place) -> Loaded:
        """All the rows, in chunks that suit the device and ignore the partitions' borders."""
        spans = [span for number in self.numbers for span in self._partition(number)]
        return self._all(_at_least_one(self.reader.chunks(spans, request, place.chunk_bytes)), request, place)

    def each(self, request: Request, place: Place) -> Loaded:
        return self._all(map(self._partition, self.numbers), request, place)

    def array(self, number: int, place: Place) -> ak.Array:
        return self.reader.array(self.reader.load(self._partition(number), self.reader.request, place.host()))

    def are_equal(self, buffers: Buffers, columns: tuple[Column, ...]) -> bool:
        arrays = [buffers.arrays[column] for column in columns]
        first, *others = arrays if len(set(map(type, arrays))) == 1 else map(on_host, arrays)
        return all(other is first or bool((other == first).all()) for other in others)


class ResidentFeed(Feed):
    """`partitions` are all of the shard's, which are those numbered `held`."""

    def __init__(
        self,
        reader: Reader,
        numbers: range,
        partitions: Sequence[Partition],
        collection: str,
        held: range,
        shard: Shard,
    ) -> None:
        super().__init__(reader, numbers, partitions)
        self.collection, self.held, self.shard = collection, held, shard
        self._latest: ResidentChunk | None = None

    def _partition(self, number: int) -> Partition:
        return self.partitions[number - self.held.start]

    def _length(self, number: int) -> int:
        if self.shard.arrays is not None:
            return len(self.shard.arrays[number - self.held.start])
        return sum(map(_length_of, self._partition(number)))

    def _groups(self, place: Place) -> dict[range, list[int] | None]:
        """Partitions that are kept as one chunk, and the rows where each starts. They never change."""
        with self.shard.lock:
            if self.shard.groups is None:
                self.shard.groups = self._grouped(place)
            return self.shard.groups

    def _grouped(self, place: Place) -> dict[range, list[int] | None]:
        alone: dict[range, list[int] | None] = {range(k, k + 1): None for k in self.held}
        # Skipped rows would move the later partitions in a chunk, and cross-references count from its start.
        if self.reader.skips or not self.reader.may_recut_all:
            return alone
        room = (place.budget or 0) // _RESIDENT_CHUNKS_IN_A_BUDGET // _RESIDENT_ROW_BYTES
        most, groups = min(room or _RESIDENT_ROWS, _RESIDENT_ROWS), dict[range, list[int] | None]()
        first, starts = self.held.start, [0]
        for number in self.held:
            length = self._length(number)
            if number > first and starts[-1] + length > most:
                groups[range(first, number)], first, starts = starts, number, [0]
            starts.append(starts[-1] + length)
        return {**groups, range(first, self.held.stop): starts}

    def _load(self, group: range, place: Place, target: Target, request: Request) -> Loaded:
        if self.shard.arrays is not None:
            arrays = [self.shard.arrays[number - self.held.start] for number in group]
            parts = [request.schema.buffers(array.layout, request.columns) for array in arrays]
            yield rows.join(request.schema.form, parts)
            return
        spans = [span for number in group for span in self._partition(number)]
        for part in self._few_fields_each(spans, request, place):
            yield _with_room(partial(self.reader.load, spans, part), place, target)

    def _few_fields_each(self, spans: list[Any], request: Request, place: Place) -> list[Request]:
        """A load holds several times what it gives, so many columns are loaded a few at a time."""
        if self.reader.skips or not spans or len(request.fields) < 2:
            return [request]
        count = int(self.reader.size_of(spans, request) // (2 * max(place.chunk_bytes, 1))) + 1
        step = max(len(request.fields) // count, 1)
        return [request.only(request.fields[k : k + step]) for k in range(0, len(request.fields), step)]

    def _chunk(self, group: range, request: Request, place: Place, target: Target) -> Buffers:
        chunk = self.shard.chunks.setdefault(group, ResidentChunk())
        self.shard.target = target if self.shard.target is None or target.budget else self.shard.target
        if skipper := self.reader.skipper:
            chunk.leave_out([each for k in group for span in self._partition(k) for each in skipper.known(span)])
        return chunk.buffers(self.collection, request, partial(self._load, group, place, target), target)

    def _parts(self, request: Request, place: Place, target: Target, whole: bool) -> Loaded:
        groups = {
            g: starts
            for g, starts in self._groups(place).items()
            if g.start < self.numbers.stop and self.numbers.start < g.stop
        }
        is_ready = all(g in self.shard.chunks and self.shard.chunks[g].is_ready(request, target) for g in groups)
        loaded = mapped_ahead(lambda group: self._chunk(group, request, place, target), groups, 0 if is_ready else 1)
        for buffers, (group, starts) in zip(loaded, groups.items(), strict=True):
            wanted = range(max(group.start, self.numbers.start), min(group.stop, self.numbers.stop))
            self._latest = self.shard.chunks[group]
            for part in [wanted] if whole else [range(k, k + 1) for k in wanted]:
                if part == group or starts is None:
                    yield buffers
                else:
                    self._latest = None
                    bounds = starts[part.start - group.start], starts[part.stop - group.start]
                    yield rows.cut(request.schema.form, buffers, *bounds)

    def chunks(self, request: Request, place: Place) -> Loaded:
        return self._parts(request, place, place.target(), True)

    def each(self, request: Request, place: Place) -> Loaded:
        return self._parts(request, place, place.target(), False)

    def array(self, number: int, place: Place) -> ak.Array:
        one = ResidentFeed(
            self.reader, range(number, number + 1), self.partitions, self.collection, self.held, self.shard
        )
        with place.working():
            (buffers,) = one.each(self.reader.request, place)
            return self.reader.array(buffers)

    def are_equal(self, buffers: Buffers, columns: tuple[Column, ...]) -> bool:
        known = set() if self._latest is None else self._latest.equal
        if columns not in known and super().are_equal(buffers, columns):
            known.add(columns)
        return columns in known
