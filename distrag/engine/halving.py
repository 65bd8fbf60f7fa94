"""Runs a routine over a chunk, and over its halves where that does not fit in memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import awkward as ak

from distrag import metering
from distrag.columns import rows
from distrag.columns.buffers import Buffers
from distrag.columns.schema import Schema
from distrag.engine.merging import Answers, combined
from distrag.engine.place import Place
from distrag.partition import resident
from distrag.runtime import executor
from distrag.trace.planning import Routine
from distrag.trace.sinks.sink import Merge

Inputs = Mapping[int, ak.Array | Buffers]


def run_chunk(
    routine: Routine,
    merges: Sequence[Merge],
    place: Place,
    partition: int | None,
    inputs: Inputs,
    forms: Mapping[int, ak.forms.Form],
) -> Answers:
    """`inputs` are by source number. One that is given as buffers has its form among the `forms`."""
    answers = _attempt(routine, place, partition, inputs, 0)
    if answers is not None:
        return answers
    if not routine.is_rowwise:
        raise MemoryError(
            f"{_subject(partition)} does not fit in {_room(place)}, and cannot be split, because the analysis works "
            "across its rows; use smaller partitions"
        )
    return combined(merges, _in_halves(routine, place, partition, inputs, forms))


def _subject(partition: int | None) -> str:
    return "a partition" if partition is None else f"partition {partition}"


def _room(place: Place) -> str:
    if place.budget is None:
        return "memory"
    return f"the GPU's memory (this worker's share of gpu_memory is {place.budget / 1e6:,.1f} MB)"


def _attempt(routine: Routine, place: Place, partition: int | None, inputs: Inputs, first_row: int) -> Answers | None:
    """None if memory runs out even without resident columns."""
    assert place.device is not None
    while True:
        try:
            with metering.stage("compute"):
                answers: Answers = executor.run(routine, inputs, place.device, "cpu", partition, first_row)
            return answers
        except MemoryError:
            held = resident.device_bytes() if place.budget else 0
        if not held:
            return None
        resident.spill(held // 2)


def _in_halves(
    routine: Routine, place: Place, partition: int | None, inputs: Inputs, forms: Mapping[int, ak.forms.Form]
) -> Iterator[Answers]:
    """The error of the earliest operation wins, so an error in one half does not spare the later ones."""
    whole = {k: _on_host(routine, k, given, forms) for k, given in inputs.items() if k in routine.bindings}

    def halves(start: int, stop: int) -> list[tuple[int, int]]:
        if stop - start > 1:
            return [((start + stop) // 2, stop), (start, (start + stop) // 2)]
        raise MemoryError(
            f"one event (row {start} of {_subject(partition)}), with its results, does not fit in {_room(place)}"
        )

    def cut(given: Any, schema: Schema, buffers: Buffers, start: int, stop: int) -> ak.Array | Buffers:
        part = rows.cut(schema.form, buffers, start, stop)
        return ak.Array(schema.layout(part), behavior=given.behavior) if routine.borrowed else part

    waiting, errors = halves(0, max((buffers.length for _, buffers in whole.values()), default=0)), []
    while waiting:
        place.check_cancelled()
        start, stop = waiting.pop()
        try:
            half = {k: cut(inputs[k], *whole[k], start, stop) for k in whole}
            answers = _attempt(routine, place, partition, half, start)
        except Exception as error:
            if not executor.is_failed_check(error):
                raise
            errors.append(error.with_traceback(None))
            continue
        if answers is None:
            waiting += halves(start, stop)
        else:
            yield answers
    if errors:
        raise min(errors, key=executor.check_number)


def _on_host(
    routine: Routine, number: int, given: ak.Array | Buffers, forms: Mapping[int, ak.forms.Form]
) -> tuple[Schema, Buffers]:
    if isinstance(given, Buffers):
        return Schema(forms[number]), rows.host_copy(given)
    schema = Schema(given.layout.form)
    return schema, schema.buffers(given.layout, None if routine.borrowed else routine.bindings[number].stored())
