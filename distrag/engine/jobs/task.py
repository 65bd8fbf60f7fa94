"""One task of a job: cuts its portions into chunks, calls the function on each, and copes with what goes wrong."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

from distrag import metering
from distrag.columns.spans import Skipped, Span
from distrag.engine.jobs.chunks import Chunk
from distrag.engine.jobs.garbage import collect_all, older_objects_frozen
from distrag.engine.jobs.job import Job, cut_at_clusters
from distrag.engine.jobs.loading import ChunkColumns, LoadedRows, Lookahead, UnequalLists
from distrag.engine.jobs.metadata import NeedsOneFile
from distrag.engine.jobs.portions import DatasetLabel, OpenPortion, Portion
from distrag.engine.jobs.totals import Total
from distrag.engine.place import Place
from distrag.errors import FallbackError
from distrag.gpu import health
from distrag.partition import catalogue, resident
from distrag.partition.storage import ReadError

# Each call costs the same time in Python, so chunks are large. Their size follows from the files and the device
# alone, so a task that runs again has the same chunks, and writes the same skims.
_HOST_ROWS, _GPU_ROWS, _HOST_BYTES = 1 << 21, 1 << 24, 256 << 20
# Memory must also hold the next chunks, and what the function makes. On the host, running out kills the worker.
_CHUNKS_IN_MEMORY, _HOST_BYTES_FOR_A_ROW = 16, 4096
_HOST_AHEAD, _GPU_AHEAD = 1, 2
# Rows that fail in a call, but load when the damage is looked for, are skipped after so many calls.
_MOST_READS = 3


class _Call(NamedTuple):
    """A chunk that waits for its call. Its first row is the `first` of the `load`."""

    portions: Sequence[OpenPortion]
    load: LoadedRows
    first: int
    attempts: int = 0
    trusts_counters: bool = True

    @property
    def rows(self) -> int:
        return sum(each.rows for each in self.portions)

    def split(self, groups: Sequence[Sequence[OpenPortion]]) -> list[_Call]:
        """The groups hold all its rows, in order."""
        firsts = itertools.accumulate((sum(each.rows for each in group) for group in groups), initial=self.first)
        return [_Call(group, self.load, first) for group, first in zip(groups, firsts, strict=False)]

    def by_file(self) -> list[_Call]:
        return self.split([[each] for each in self.portions])

    def halves(self) -> list[_Call]:
        if middle := len(self.portions) // 2:
            return self.split([self.portions[:middle], self.portions[middle:]])
        (only,) = self.portions
        middle = only.start + only.rows // 2
        return self.split([[only.cut(only.start, middle)], [only.cut(middle, only.stop)]])


class JobTask:
    """`memory` is its share of the host's. `total` holds all that is done so far, also after `run` has raised."""

    def __init__(self, job: Job, portions: Sequence[Portion], place: Place, memory: int) -> None:
        self.job, self.portions, self.place, self._memory = job, portions, place, memory
        self.total: Total = job.new_total()
        self._meter, self._claimed_bytes = metering.current() or metering.Meter(), 0
        depth = _HOST_AHEAD if place.budget is None else _GPU_AHEAD
        self._ahead = Lookahead(self._loads(), job.function.digest, depth)
        # Whether a dataset's files may be joined. Its first call, which is on one file, tells.
        self._joins: dict[DatasetLabel, bool] = {}
        # Once memory has run out, chunks have at most so many rows, and nothing is loaded ahead.
        self._most_rows: int | None = None
        self._files = ExitStack()
        self._recalled: dict[LoadedRows, Any] = {}

    def run(self) -> Total:
        with older_objects_frozen(), self._files, closing(self._ahead):
            for load in self._ahead:
                if load in self._recalled:
                    self._add(self._recalled.pop(load), load.length)
                    continue
                runs = itertools.groupby(load.portions, lambda each: each.portion.dataset)
                waiting = deque(_Call(load.portions, load, 0).split([list(run) for _, run in runs]))
                while waiting:
                    self.place.check_cancelled()
                    call = waiting.popleft()
                    waiting.extendleft(reversed(self._smaller(call) or self._attempt(call)))
        return self.total

    def _capacity(self, each: OpenPortion) -> int:
        """The rows of this kind that one load takes."""
        budget = self.place.budget
        if budget is None:
            rows = min(_HOST_ROWS, self._memory // _HOST_BYTES_FOR_A_ROW)
            size = min(_HOST_BYTES, self._memory // _CHUNKS_IN_MEMORY)
        else:
            rows, size = _GPU_ROWS, budget // _CHUNKS_IN_MEMORY
        return max(min(rows, int(size / max(each.table.row_bytes * each.kind.used_share, 1))), 1)

    def _opened(self) -> Iterator[OpenPortion]:
        """None is larger than a load, unless the user has made it so."""
        by_span = {id(portion.span): portion for portion in self.portions}

        def opened(span: Span) -> OpenPortion | ReadError:
            try:
                return self.job.opened(by_span[id(span)])
            except ReadError as error:
                return error

        results = catalogue.side_by_side(opened, [portion.span for portion in self.portions])
        for portion, each in zip(self.portions, results, strict=True):
            if isinstance(each, ReadError):
                self.total.skipped.append((portion, self.job.reason_to_skip(each, portion, None)))
                continue
            # A job reads each file once, so a worker's memory need not grow with their number.
            self._files.callback(catalogue.forget, each.portion.span.file)
            each.table.prepare(self.place.target())
            if portion.is_chunk:
                yield each
            else:
                yield from self.job.fixed_chunks(each) or cut_at_clusters(each, self._capacity(each), True, False)

    def _loads(self) -> Iterator[LoadedRows]:
        """The first is short, so that the function starts early, and shows which columns the others need."""
        group: list[OpenPortion] = []
        filled, room = 0.0, 0.0
        for each in self._opened():
            share, recalled = each.rows / self._capacity(each), self.job.recalled(each)
            if group and (filled + share > room or each.kind is not group[0].kind or recalled is not None):
                yield self._load_of(group)
                group, filled, room = [], 0.0, 1.0
            if recalled is None:
                group.append(each)
                filled += share
            else:
                self._recalled[load := LoadedRows([each], self.place)] = recalled
                load.drop()
                yield load
        if group:
            yield self._load_of(group)

    def _load_of(self, portions: Sequence[OpenPortion]) -> LoadedRows:
        load = LoadedRows(portions, self.place)
        if self._most_rows is not None:
            load.drop()
        return load

    def _smaller(self, call: _Call) -> list[_Call]:
        """What to call instead, if it is known beforehand that the chunk will not do."""
        first, is_joined = call.portions[0].portion, len(call.portions) > 1
        if is_joined and (
            any(each.portion.is_chunk for each in call.portions) or not self._joins.get(first.dataset, True)
        ):
            return call.by_file()
        if is_joined and first.dataset not in self._joins:
            return call.split([call.portions[:1], call.portions[1:]])
        return call.halves() if not first.is_chunk and call.rows > (self._most_rows or call.rows) else []

    def _attempt(self, call: _Call) -> list[_Call]:
        """Gives the calls that are needed to make up for this one."""
        load, first = call.load, call.first
        if load.is_dropped:
            load, first = LoadedRows(call.portions, self.place), 0
            load.guess(self._ahead.foreseen(load.kind))
        columns = ChunkColumns(call.portions, load, first, self._ahead.note, call.trusts_counters)
        chunk = Chunk(columns, list(map(self.job.metadata, call.portions)), self._unclaimed_bytes)
        dataset = call.portions[0].portion.dataset
        try:
            with self.place.working(), self.place.target().computing(), metering.stage("python"):
                result = self.job.call(chunk)
        except (Exception, NeedsOneFile, UnequalLists) as raised:
            error = columns.failure or raised
            if not isinstance(error, MemoryError):
                return self._after(error, call, chunk)
            del error
        else:
            self._add(result, columns.length)
            return []
        finally:
            self._joins[dataset] = self._joins.get(dataset, True) and not chunk.needs_one_file
            chunk.close()
        return self._with_less_memory(call)

    def _unclaimed_bytes(self) -> int:
        before, self._claimed_bytes = self._claimed_bytes, self._meter.bytes_read
        return self._claimed_bytes - before

    def _add(self, result: Any, rows: int) -> None:
        self.total.add(result)
        self.total.chunks += 1
        self._meter.events += rows

    def _after(self, error: BaseException, call: _Call, chunk: Chunk) -> list[_Call]:
        if isinstance(error, UnequalLists):
            return [call._replace(trusts_counters=False)]
        if isinstance(error, FallbackError) or getattr(error, "names_cause", False) or health.sticky_error():
            raise error
        if len(call.portions) > 1:  # so that the error names its file, and takes no other file with it
            return call.by_file()
        if not isinstance(error, Exception):
            raise error
        (each,), again = call.portions, call._replace(attempts=call.attempts + 1)
        request = chunk.columns.failed_request
        if request is None and call.attempts < self.job.retries:
            return [again]
        if request is not None and isinstance(error, ReadError) and self.job.skips_damage:
            damage = each.kind.damage(each.portion.span, request, self.place.host())
            if damage:
                return self._around(damage, call)
            if again.attempts < _MOST_READS:
                return [again]
        self.total.skipped.append((each.portion, self.job.reason_to_skip(error, each.portion, each)))
        return []

    def _around(self, damage: Sequence[Skipped], call: _Call) -> list[_Call]:
        (each,) = call.portions
        self.total.skipped += [(each.cut(x.start, x.stop or 0).portion, x.reason) for x in damage]
        starts, stops = [each.start, *[x.stop or 0 for x in damage]], [*[x.start for x in damage], each.stop]
        sound = [each.cut(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]
        return [_Call([part], call.load, call.first + part.start - each.start) for part in sound]

    def _with_less_memory(self, call: _Call) -> list[_Call]:
        was_roomy, portion = self._most_rows is None, call.portions[0].portion
        call.load.drop()
        self._ahead.drop()
        if self.place.budget is not None:
            resident.spill(resident.device_bytes())
        collect_all()
        self._most_rows = max(-(-call.rows // 2), 1)
        if not portion.is_chunk and call.rows > 1:
            return call.halves()
        if was_roomy:
            return [call]
        advice = "; use smaller chunks, or leave their size to distrag" if portion.is_chunk else ""
        room = "memory" if self.place.budget is None else f"{self.place.budget / 1e6:,.0f} MB of the GPU's memory"
        raise MemoryError(f"{portion}, with what the function makes of them, do not fit in {room}{advice}")


def surveyed(job: Job, portion: Portion, parts: int, least_rows: int) -> list[list[Portion]]:
    """The portion as about so many tasks. One that cannot be opened is left to its task, which knows what to do."""
    try:
        whole = job.opened(portion)
    except ReadError:
        return [[portion]]
    chunks = job.fixed_chunks(whole)
    if chunks is None:
        size = max(-(-whole.rows // parts), least_rows)
        return [[each.portion] for each in cut_at_clusters(whole, size, True, False)]
    step = -(-len(chunks) // parts)
    return [[each.portion for each in chunks[k : k + step]] for k in range(0, len(chunks), step)]
