"""The fused work of many layers: traced with the graph or on a worker, and run over one partition."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import awkward as ak

from distrag import metering
from distrag.columns import awkward_adapter
from distrag.columns.buffers import Path
from distrag.compiler.ir.expr import Unsupported
from distrag.cpu.toolchain import NO_COMPILER
from distrag.engine.halving import Results, Run
from distrag.engine.place import Place
from distrag.errors import Fallback, report_fallbacks
from distrag.graphs import dak_adapter
from distrag.graphs.dask_adapter import Call, Partition
from distrag.graphs.layers import Merge
from distrag.partition.reader import Reader
from distrag.runtime.fused import length_classes, trace_inputs
from distrag.runtime.snapshot import Unrepeatable, snapshot
from distrag.settings import Settings
from distrag.trace.binding import signature
from distrag.trace.planning import Routine, build_routine
from distrag.trace.recorder import Trace, name_of, tracing
from distrag.trace.rowwise import is_rowwise
from distrag.trace.sinks.bins import HistogramTemplate
from distrag.trace.sinks.demand import Demand, Fields
from distrag.trace.tracer import Symbolic, Tracer, symbol_of
from distrag.trace.tree import leaves


def describe(function: Any) -> str:
    """The name under which a layer's function is reported."""
    inner = dak_adapter.unwrapped(function)
    return "histogram fill" if dak_adapter.is_fill(function) else dak_adapter.behaviour_name(inner) or name_of(inner)


@dataclass
class Recipe:
    """The layers' own functions, in order. It runs on tracers to be compiled, and on arrays where it cannot be.

    `outputs` gives, for each layer that is asked for, the fields that are read of it; None stands for all. The first
    `merged` of them are contributions to trees.
    """

    inputs: list[str]
    steps: dict[str, Call]
    outputs: list[tuple[str, frozenset[Fields] | None]]
    merged: int = 0

    def run(self, values: Sequence[Any], trace: Trace | None = None) -> tuple[Any, ...]:
        known = self._layers(values, trace)
        return tuple(known[name] for name, _ in self.outputs)

    def _layers(self, values: Sequence[Any], trace: Trace | None) -> dict[str, Any]:
        known = dict(zip(self.inputs, values, strict=True))
        for name, call in self.steps.items():
            # A function may assign fields to its argument, which other layers read too.
            args = call.arguments(
                lambda layer: known[layer].__copy__() if isinstance(known[layer], Tracer) else known[layer]
            )
            try:
                known[name] = (dak_adapter.traceable(call.function) if trace else call.function)(*args, **call.kwargs)
            except Unsupported as reason:
                assert trace is not None
                known[name] = trace.eagerly(call.function, args, call.kwargs, str(reason))
        return known

    def compile(
        self, values: Sequence[Any], classes: tuple[int, ...], aliases: Sequence[Mapping[Path, Path] | None]
    ) -> Routine:
        """Arrays among the values may be typetracers, with `aliases` declared. Other values become constants."""
        with tracing() as trace:
            tracers = iter(trace_inputs(trace, [x for x in values if isinstance(x, ak.Array)], classes, aliases))
            known = self._layers([next(tracers) if isinstance(x, ak.Array) else x for x in values], trace)
            results = [
                Demand(symbol_of(x), wanted) if isinstance(x := known[name], Tracer) and wanted is not None else x
                for name, wanted in self.outputs
            ]
            return self.routine(trace, results, known)

    def routine(self, trace: Trace, results: Sequence[Any], known: Mapping[str, Any]) -> Routine:
        """`known` holds what tracing each layer gave."""
        routine = build_routine(trace, tuple(results))
        # A contribution is made to be merged however the rows are cut. So what counts is what it is made from.
        makers = [self.steps[name] for name, _ in self.outputs[: self.merged]]
        given = [known[x.layer] for call in makers for x in call.args if isinstance(x, Partition)]
        arrays = [known[name] for name, _ in self.outputs[self.merged :]]
        symbols = [symbol_of(x) for x in leaves([given, arrays]) if isinstance(x, Symbolic)]
        is_plain = all(isinstance(x, Tracer) for x in arrays) and not routine.steps and bool(symbols)
        routine.is_rowwise = is_plain and is_rowwise(trace, symbols)
        return routine


@dataclass(frozen=True)
class Unread:
    """Stands for rows that a task reads itself, and that are laid out just as their reader declares."""

    reader: Reader
    length: int

    def __len__(self) -> int:
        return self.length


@dataclass
class Prepared:
    """A routine that was compiled with the graph, and the inputs that it expects."""

    routine: Routine
    sources: list[int]
    layouts: list[str]
    classes: tuple[int, ...]

    def fits(self, arrays: Sequence[ak.Array | Unread]) -> bool:
        for array, source, layout in zip(arrays, self.sources, self.layouts, strict=True):
            if not isinstance(array, Unread) and not self._fits(array, source, layout):
                return False
        lengths = [len(array) for array in arrays]
        return all(length == lengths[first] for length, first in zip(lengths, self.classes, strict=True))

    def _fits(self, array: ak.Array, source: int, layout: str) -> bool:
        found, binding = signature(array.layout), self.routine.bindings.get(source)
        if found.layout != layout or awkward_adapter.attrs_of(array).get(awkward_adapter.NAMED_AXES):
            return False
        firsts, groups = dict(found.aliases), binding.sharers.values() if binding else ()
        return all(len({firsts.get(path, path) for path in paths if path not in found.unread}) < 2 for paths in groups)


@dataclass
class Work:
    """`reported` holds the fallbacks that the user has been told of. A task that has a `reader` reads the input
    numbered `scanned` itself."""

    recipe: Recipe
    prepared: Prepared | None
    merges: list[Merge]
    settings: Settings
    reported: set[Fallback]
    reader: Reader | None = None
    scanned: int = 0
    routines: dict[Any, Routine] = field(default_factory=dict)

    def __call__(self, partition: int, values: Sequence[Any], place: Place) -> Results:
        try:
            if place.device is None:
                raise Unsupported(NO_COMPILER)
            routine, sources = self.routine_for(values)
            inputs = dict(zip(sources, [x for x in values if isinstance(x, ak.Array)], strict=True))
            with place.working():
                return self.with_attrs(Run(routine, self.merges, place, partition)(inputs, {}), values)
        except Unsupported as reason:
            fallback = Fallback("the whole partition", str(reason))
        self._report([fallback])
        with metering.stage("compute"):
            return self.recipe.run(values)

    def histogram_bytes(self) -> int:
        """Of one partial result, as far as planning tells."""
        results = leaves(self.prepared.routine.results) if self.prepared else []
        return sum(8 * len(x.sums) * math.prod(x.blank.extents) for x in results if isinstance(x, HistogramTemplate))

    def routine_for(self, values: Sequence[Any]) -> tuple[Routine, Sequence[int]]:
        """A partition that is not as the graph declared, or comes with a computed number, is traced here."""
        arrays = [x for x in values if isinstance(x, (ak.Array, Unread))]
        if self.prepared and len(arrays) == len(values) and self.prepared.fits(arrays):
            return self.prepared.routine, self.prepared.sources
        classes = length_classes(arrays)
        try:
            key = (classes, *[_key_of(x) for x in values])
        except Unrepeatable:
            key = None
        routine = self.routines.get(key)
        if routine is None:
            examples = [x.reader.mock() if isinstance(x, Unread) else x for x in values]
            aliases = [x.reader.aliases if isinstance(x, Unread) else None for x in arrays]
            with metering.stage("compile"):
                routine = self.recipe.compile(examples, classes, aliases)
            if key is not None:
                self.routines[key] = routine
        self._report(routine.fallbacks)
        return routine, range(len(arrays))

    def _report(self, fallbacks: Sequence[Fallback]) -> None:
        report_fallbacks([fallback for fallback in fallbacks if fallback not in self.reported], self.settings.fallback)
        self.reported.update(fallbacks)

    @staticmethod
    def with_attrs(results: Results, values: Sequence[Any]) -> Results:
        """A reader's declared type lacks the attrs that its partitions have."""
        given = [awkward_adapter.attrs_of(x) for x in values[::-1] if isinstance(x, ak.Array)]
        attrs = {key: value for each in given for key, value in each.items() if key != awkward_adapter.NAMED_AXES}
        return tuple(
            ak.Array(x, attrs={**attrs, **awkward_adapter.attrs_of(x)}) if attrs and isinstance(x, ak.Array) else x
            for x in results
        )


def _key_of(value: Any) -> Any:
    return (
        Unread
        if isinstance(value, Unread)
        else signature(value.layout)
        if isinstance(value, ak.Array)
        else snapshot(value)
    )
