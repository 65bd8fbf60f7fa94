"""A query: a function of arrays that is run on each chunk, with the routines that it has been compiled to."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import awkward as ak
import numpy as np

from distrag import metering
from distrag.columns import awkward_adapter
from distrag.columns.buffers import Path
from distrag.compiler.ir.expr import Unsupported
from distrag.cpu.toolchain import NO_COMPILER
from distrag.engine.halving import run_chunk
from distrag.engine.merging import Answers
from distrag.engine.place import Place
from distrag.errors import Fallback, report_fallbacks
from distrag.partition.reader import Reader
from distrag.runtime.chunks import for_a_chunk
from distrag.settings import Settings
from distrag.trace.binding import signature
from distrag.trace.planning import Routine, build_routine
from distrag.trace.recorder import Trace, length_classes, trace_inputs, tracing
from distrag.trace.sinks.arrays import Template
from distrag.trace.sinks.sink import Merge
from distrag.trace.tree import leaves


@dataclass(frozen=True)
class Unread:
    """Stands for rows that a task reads itself, and that are laid out just as their reader declares."""

    reader: Reader
    length: int

    def __len__(self) -> int:
        return self.length


class _Planned(NamedTuple):
    """A routine that was compiled before any chunk was seen, and the inputs that it expects."""

    routine: Routine
    sources: Sequence[int]
    layouts: list[str]
    classes: tuple[int, ...]

    def fits(self, arrays: Sequence[ak.Array | Unread]) -> bool:
        for array, source, layout in zip(arrays, self.sources, self.layouts, strict=True):
            if not isinstance(array, Unread) and not self.takes(array, source, layout):
                return False
        lengths = [len(array) for array in arrays]
        return all(length == lengths[first] for length, first in zip(lengths, self.classes, strict=True))

    def takes(self, array: ak.Array, source: int, layout: str) -> bool:
        found, binding = signature(array.layout), self.routine.bindings.get(source)
        if found.layout != layout or awkward_adapter.attrs_of(array).get(awkward_adapter.NAMED_AXES):
            return False
        firsts, groups = dict(found.aliases), binding.sharers.values() if binding else ()
        return all(len({firsts.get(path, path) for path in paths if path not in found.unread}) < 2 for paths in groups)


class Query:
    """`function` is pure, and gives a tuple: a contribution for each of the `merges`, and then arrays.

    It may work across the rows of a chunk, so chunks are neither cut nor joined, unless a subclass finds that its
    routine `is_rowwise`. `reported` holds the fallbacks that the user has been told of.
    """

    def __init__(self, function: Callable[..., Answers], merges: Sequence[Merge], settings: Settings) -> None:
        self.function, self.merges, self.settings = function, merges, settings
        self.reported: set[Fallback] = set()
        self._planned: _Planned | None = None
        self._routines: dict[object, Routine] = {}

    def traced(self, trace: Trace, inputs: Sequence[Any]) -> Routine:
        """The routine for these tracers and constants."""
        return build_routine(trace, tuple(self.function(*inputs)))

    def compile(
        self, values: Sequence[Any], classes: tuple[int, ...], aliases: Sequence[Mapping[Path, Path] | None]
    ) -> Routine:
        """Arrays among the values may be typetracers, with `aliases` declared. Other values become constants."""
        with for_a_chunk(), tracing() as trace:
            tracers = iter(trace_inputs(trace, [x for x in values if isinstance(x, ak.Array)], classes, aliases))
            return self.traced(trace, [next(tracers) if isinstance(x, ak.Array) else x for x in values])

    def plan(
        self, routine: Routine, sources: Sequence[int], examples: Sequence[ak.Array], classes: tuple[int, ...]
    ) -> None:
        """Use this routine for all inputs that are laid out like the `examples`."""
        self._planned = _Planned(routine, sources, [signature(x.layout).layout for x in examples], classes)

    def planned_bytes(self) -> int:
        """Of one chunk's contributions, as far as planning tells."""
        results = leaves(self._planned.routine.results) if self._planned else []
        return sum(x.planned_bytes() for x in results if isinstance(x, Template))

    def run(self, partition: int, values: Sequence[Any], place: Place) -> Answers:
        """On arrays in memory."""
        try:
            if place.device is None:
                raise Unsupported(NO_COMPILER)
            routine, sources = self.routine_for(values)
            inputs = dict(zip(sources, [x for x in values if isinstance(x, ak.Array)], strict=True))
            with place.working():
                return with_attrs(run_chunk(routine, self.merges, place, partition, inputs, {}), values)
        except Unsupported as reason:
            fallback = Fallback("the whole partition", str(reason))
        self._report([fallback])
        with metering.stage("compute"), for_a_chunk():
            return self.function(*values)

    def routine_for(self, values: Sequence[Any]) -> tuple[Routine, Sequence[int]]:
        """Also the source that each array is. A chunk that is not as planned is traced here."""
        arrays = [x for x in values if isinstance(x, (ak.Array, Unread))]
        if self._planned and len(arrays) == len(values) and self._planned.fits(arrays):
            return self._planned.routine, self._planned.sources
        classes = length_classes(arrays)
        parts = [_key_of(x) for x in values]
        key = None if None in parts else (classes, *parts)
        routine = self._routines.get(key)
        if routine is None:
            examples = [x.reader.mock() if isinstance(x, Unread) else x for x in values]
            aliases = [x.reader.aliases if isinstance(x, Unread) else None for x in arrays]
            with metering.stage("compile"):
                routine = self.compile(examples, classes, aliases)
            if key is not None:
                self._routines[key] = routine
        self._report(routine.fallbacks)
        return routine, range(len(arrays))

    def _report(self, fallbacks: Sequence[Fallback]) -> None:
        report_fallbacks([fallback for fallback in fallbacks if fallback not in self.reported], self.settings.fallback)
        self.reported.update(fallbacks)


def with_attrs(results: Answers, values: Sequence[Any]) -> Answers:
    """A reader's declared type lacks the attrs that its partitions have."""
    given = [awkward_adapter.attrs_of(x) for x in values[::-1] if isinstance(x, ak.Array)]
    attrs = {key: value for each in given for key, value in each.items() if key != awkward_adapter.NAMED_AXES}
    return tuple(
        ak.Array(x, attrs={**attrs, **awkward_adapter.attrs_of(x)}) if attrs and isinstance(x, ak.Array) else x
        for x in results
    )


def _key_of(value: Any) -> object:
    """None for a value that cannot be compared with the next chunk's."""
    if isinstance(value, Unread):
        return Unread
    if isinstance(value, ak.Array):
        return signature(value.layout)
    if isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject:
        return type(value), value.dtype, value.shape, value.tobytes()
    return (type(value), repr(value)) if value is None or isinstance(value, (int, float, complex, str)) else None
