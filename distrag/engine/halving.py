"""Runs a routine over rows that may not fit in memory at once, and puts the results of pieces together."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import awkward as ak
from dask.utils import format_bytes

from distrag import metering
from distrag.columns import rows
from distrag.columns.buffers import Buffers
from distrag.columns.schema import Schema
from distrag.engine.place import Place
from distrag.graphs.layers import Merge
from distrag.graphs.reductions import size_of
from distrag.partition import resident
from distrag.runtime import executor
from distrag.scheduler import worker
from distrag.trace.planning import Routine

Results = tuple[Any, ...]


def combined(merges: Sequence[Merge], parts: Iterable[Results]) -> Results:
    """Each part starts with a contribution for each merge, and goes on with arrays, which are laid end to end."""
    totals: list[Any] | None = None
    arrays = []
    for part in parts:
        own = part[: len(merges)]
        if totals is not None:
            with metering.stage("merge", 2 * size_of(own)):
                own = tuple(merge.combine(pair) for merge, *pair in zip(merges, totals, own, strict=True))
        totals = list(own)
        arrays.append(part[len(merges) :])
        del part, own
    assert totals is not None
    return (*totals, *map(_concatenated, zip(*arrays, strict=True)))


def _concatenated(arrays: Sequence[ak.Array]) -> ak.Array:
    """Unlike `ak.concatenate`, it keeps the layout, and fields that were left unwritten."""
    if len(arrays) == 1:
        return arrays[0]
    schema = Schema(arrays[0].layout.form)
    with metering.stage("merge"):
        whole = rows.join(schema.form, [schema.buffers(array.layout) for array in arrays])
        metering.held("merge", 2 * rows.size_of(whole))
    return ak.Array(schema.layout(whole), behavior=arrays[0].behavior, attrs=arrays[0].attrs)


class Run:
    """`inputs` are by source number. One that is given as buffers has its form among the `forms`."""

    def __init__(self, routine: Routine, merges: Sequence[Merge], place: Place, partition: int | None) -> None:
        self.routine, self.merges, self.place, self.partition = routine, merges, place, partition

    def __call__(self, inputs: Mapping[int, Any], forms: Mapping[int, Any]) -> Results:
        results = self._attempt(inputs, 0)
        if results is not None:
            return results
        if not self.routine.is_rowwise:
            raise MemoryError(
                f"{self._subject()} does not fit in {self._room()}, and cannot be split, because the analysis works "
                "across its rows; use smaller partitions"
            )
        return combined(self.merges, self._in_halves(inputs, forms))

    def _subject(self) -> str:
        return "a partition" if self.partition is None else f"partition {self.partition}"

    def _room(self) -> str:
        budget = self.place.budget
        return (
            "memory"
            if budget is None
            else f"the GPU's memory (this worker's share of gpu_memory is {format_bytes(budget)})"
        )

    def _attempt(self, inputs: Mapping[int, Any], first_row: int) -> Results | None:
        """None if memory runs out even without resident columns."""
        assert self.place.device is not None
        while True:
            try:
                with metering.stage("compute"):
                    results: Results = executor.run(
                        self.routine, inputs, self.place.device, "cpu", self.partition, first_row
                    )
                return results
            except MemoryError:
                held = resident.device_bytes() if self.place.budget else 0
            if not held:
                return None
            resident.spill(held // 2)

    def _in_halves(self, inputs: Mapping[int, Any], forms: Mapping[int, Any]) -> Iterator[Results]:
        """The error of the earliest operation wins, so an error in one piece does not spare the later ones."""
        whole = {k: self._on_host(k, given, forms) for k, given in inputs.items() if k in self.routine.bindings}
        waiting, errors = self._halved(0, max((buffers.length for _, buffers in whole.values()), default=0)), []
        while waiting:
            worker.check_cancelled()
            start, stop = waiting.pop()
            try:
                results = self._attempt({k: self._cut(inputs[k], *whole[k], start, stop) for k in whole}, start)
            except Exception as error:
                if not executor.is_failed_check(error):
                    raise
                errors.append(error.with_traceback(None))
                continue
            if results is None:
                waiting += self._halved(start, stop)
            else:
                yield results
        if errors:
            raise min(errors, key=executor.check_number)

    def _halved(self, start: int, stop: int) -> list[tuple[int, int]]:
        if stop - start > 1:
            return [((start + stop) // 2, stop), (start, (start + stop) // 2)]
        raise MemoryError(
            f"one event (row {start} of {self._subject()}), with its results, does not fit in {self._room()}"
        )

    def _on_host(self, number: int, given: Any, forms: Mapping[int, Any]) -> tuple[Schema, Buffers]:
        if isinstance(given, Buffers):
            return Schema(forms[number]), rows.host_copy(given)
        schema, binding = Schema(given.layout.form), self.routine.bindings[number]
        return schema, schema.buffers(given.layout, None if self.routine.borrowed else binding.stored())

    def _cut(self, given: Any, schema: Schema, buffers: Buffers, start: int, stop: int) -> Any:
        part = rows.cut(schema.form, buffers, start, stop)
        return ak.Array(schema.layout(part), behavior=given.behavior) if self.routine.borrowed else part
