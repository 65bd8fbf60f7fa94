"""Runs a query over a feed: the rows go from the files, or from resident memory, straight to the kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import awkward as ak

from distrag import metering
from distrag.columns.buffers import Buffers, Column
from distrag.compiler.ir.expr import Unsupported
from distrag.engine.feeds import Feed
from distrag.engine.halving import run_chunk
from distrag.engine.merging import Answers, combined
from distrag.engine.place import Place
from distrag.engine.query import Query, Unread, with_attrs
from distrag.partition.table import Request
from distrag.runtime import executor
from distrag.trace.planning import Routine


class _Unshared(Exception):
    """Lists that the first file declares alike differ here, so the kernels that were planned do not fit."""


def scan(query: Query, feed: Feed, place: Place, values: Sequence[Any] = (), position: int = 0) -> Answers:
    """`values` are the query's other inputs, and the feed has this `position` among all of them."""
    return _Scan(query, feed, place, values, position).answers()


class _Scan:
    def __init__(self, query: Query, feed: Feed, place: Place, values: Sequence[Any], position: int) -> None:
        self.query, self.feed, self.place, self.values, self.position = query, feed, place, values, position
        self.meter = metering.current() or metering.Meter()

    def answers(self) -> Answers:
        is_alone = not any(isinstance(value, ak.Array) for value in self.values)
        plan = self._plan(0) if is_alone else None
        if is_alone and plan is None:
            return combined(self.query.merges, map(self._through_arrays, self.feed.numbers))
        request = self._request(plan)
        with self.place.working():
            if plan and plan[0].is_rowwise and self.feed.reader.may_recut(request):
                try:
                    return combined(self.query.merges, self._by_chunks(request, *plan))
                except Exception as error:
                    # An error must name its partition and row, which chunks do not keep.
                    if not isinstance(error, (_Unshared, MemoryError)) and not executor.is_failed_check(error):
                        raise
                self.meter.events = 0
            return combined(self.query.merges, self._by_partitions(request))

    def _with(self, value: Any) -> list[Any]:
        return [*self.values[: self.position], value, *self.values[self.position :]]

    def _plan(self, length: int) -> tuple[Routine, Sequence[int]] | None:
        """None unless the kernels are all that reads the rows."""
        if self.place.device is None:
            return None
        try:
            routine, sources = self.query.routine_for(self._with(Unread(self.feed.reader, length)))
        except Unsupported:
            return None
        return None if routine.borrowed or routine.steps else (routine, sources)

    def _number(self, sources: Sequence[int]) -> int:
        return sources[sum(isinstance(value, ak.Array) for value in self.values[: self.position])]

    def _request(self, plan: tuple[Routine, Sequence[int]] | None) -> Request:
        """Where damage is skipped, every pass reads the same columns, and so skips the same rows."""
        reader = self.feed.reader
        if plan is None or reader.skips:
            return reader.request
        binding = plan[0].bindings.get(self._number(plan[1]))
        return Request(reader.schema, binding.stored() if binding else ())

    def _run(self, routine: Routine, sources: Sequence[int], buffers: Buffers, partition: int | None) -> Answers:
        self.place.check_cancelled()
        number = self._number(sources)
        for paths in routine.bindings[number].sharers.values() if number in routine.bindings else ():
            loaded = tuple(column for path in paths if (column := Column(path, "offsets")) in buffers.arrays)
            if len(loaded) > 1 and not self.feed.are_equal(buffers, loaded):
                raise _Unshared
        given = [value for value in self._with(buffers) if isinstance(value, (ak.Array, Buffers))]
        inputs, forms = dict(zip(sources, given, strict=True)), {number: self.feed.reader.schema.form}
        results = run_chunk(routine, self.query.merges, self.place, partition, inputs, forms)
        self.meter.events += buffers.length
        return with_attrs(results, self.values)

    def _by_chunks(self, request: Request, routine: Routine, sources: Sequence[int]) -> Iterator[Answers]:
        with closing(self.feed.chunks(request, self.place)) as chunks:
            for buffers in chunks:
                results = self._run(routine, sources, buffers, None)
                del buffers  # before the next one is asked for
                yield results

    def _by_partitions(self, request: Request) -> Iterator[Answers]:
        with closing(self.feed.each(request, self.place)) as partitions:
            for number, buffers in zip(self.feed.numbers, partitions, strict=False):
                plan, results = self._plan(buffers.length), None
                if plan and self._request(plan).columns.keys() <= buffers.arrays.keys():
                    try:
                        results = self._run(*plan, buffers, number)
                    except _Unshared:
                        results = None
                del buffers
                yield results or self._through_arrays(number)

    def _through_arrays(self, number: int) -> Answers:
        self.place.check_cancelled()
        array = self.feed.array(number, self.place)
        self.meter.events += len(array)
        return self.query.run(number, self._with(array), self.place)
