"""What runs for each partition: the fused work of many layers, as one task."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import awkward as ak
from cachetools import LRUCache

from distrag.compiler.expr import Unsupported
from distrag.cpu.toolchain import NO_COMPILER
from distrag.errors import Fallback, report_fallbacks
from distrag.runtime import devices, executor
from distrag.runtime.fused import length_classes, trace_inputs
from distrag.runtime.snapshot import Unrepeatable, snapshot
from distrag.scheduler import dak_adapter, versions, worker
from distrag.scheduler.dask_adapter import Call
from distrag.settings import Settings
from distrag.trace import awkward_adapter
from distrag.trace.binding import Signature, signature
from distrag.trace.demand import Demand, Fields
from distrag.trace.planning import Routine, build_routine
from distrag.trace.recorder import Trace, name_of, tracing
from distrag.trace.tracer import Tracer, symbol_of


def describe(function: Any) -> str:
    """The name under which a layer's function is reported."""
    inner = dak_adapter.unwrapped(function)
    return "histogram fill" if dak_adapter.is_fill(function) else dak_adapter.behaviour_name(inner) or name_of(inner)


@dataclass
class Recipe:
    """The layers' own functions, in order. It runs on tracers to be compiled, and on arrays where it cannot be.

    `outputs` gives, for each layer that is asked for, the fields that are read of it; None stands for all.
    """

    inputs: list[str]
    steps: dict[str, Call]
    outputs: list[tuple[str, frozenset[Fields] | None]]

    def run(self, values: Sequence[Any], trace: Trace | None = None) -> tuple[Any, ...]:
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
        return tuple(known[name] for name, _ in self.outputs)

    def compile(self, values: Sequence[Any], classes: tuple[int, ...]) -> Routine:
        """Arrays among the values may be typetracers. Other values become constants."""
        with tracing() as trace:
            tracers = iter(trace_inputs(trace, [x for x in values if isinstance(x, ak.Array)], classes))
            results = self.run([next(tracers) if isinstance(x, ak.Array) else x for x in values], trace)
            pairs = zip(results, [wanted for _, wanted in self.outputs], strict=True)
            return build_routine(
                trace,
                tuple(
                    Demand(symbol_of(x), wanted) if wanted is not None and isinstance(x, Tracer) else x
                    for x, wanted in pairs
                ),
            )


@dataclass
class Prepared:
    """A routine that was compiled with the graph, and the inputs that it expects."""

    routine: Routine
    sources: list[int]
    signatures: list[Signature]
    classes: tuple[int, ...]

    def fits(self, arrays: Sequence[ak.Array]) -> bool:
        for array, (layout, aliases) in zip(arrays, self.signatures, strict=True):
            found = signature(array.layout)
            if found.layout != layout or not set(aliases) <= set(found.aliases):
                return False
        lengths = [len(array) for array in arrays]
        named = any(awkward_adapter.attrs_of(array).get(awkward_adapter.NAMED_AXES) for array in arrays)
        return not named and all(length == lengths[first] for length, first in zip(lengths, self.classes, strict=True))


@dataclass
class Work:
    """`reported` holds the fallbacks that the user has been told of."""

    recipe: Recipe
    prepared: Prepared | None
    settings: Settings
    reported: set[Fallback]
    routines: dict[Any, Routine] = field(default_factory=dict)

    def __call__(self, partition: int, values: Sequence[Any]) -> tuple[Any, ...]:
        device = devices.choose(self.settings.device)
        arrays = [x for x in values if isinstance(x, ak.Array)]
        try:
            if device is None:
                raise Unsupported(NO_COMPILER)
            routine, sources = self._routine(values, arrays)
            self._report(routine.fallbacks)
            results = executor.run(routine, dict(zip(sources, arrays, strict=True)), device, partition=partition)
        except Unsupported as reason:
            fallback = Fallback("the whole partition", str(reason))
        else:
            attrs = {key: value for array in arrays[::-1] for key, value in awkward_adapter.attrs_of(array).items()}
            return tuple(_with_attrs(x, attrs) for x in results) if attrs else results
        self._report([fallback])
        return self.recipe.run(values)

    def _routine(self, values: Sequence[Any], arrays: list[ak.Array]) -> tuple[Routine, Sequence[int]]:
        """A partition that is not as the graph declared, or comes with a computed number, is traced here."""
        if self.prepared and len(arrays) == len(values) and self.prepared.fits(arrays):
            return self.prepared.routine, self.prepared.sources
        classes, sources = length_classes(arrays), range(len(arrays))
        try:
            key = (classes, *[signature(x.layout) if isinstance(x, ak.Array) else snapshot(x) for x in values])
        except Unrepeatable:
            return self.recipe.compile(values, classes), sources
        if key not in self.routines:
            self.routines[key] = self.recipe.compile(values, classes)
        return self.routines[key], sources

    def _report(self, fallbacks: Sequence[Fallback]) -> None:
        report_fallbacks([fallback for fallback in fallbacks if fallback not in self.reported], self.settings.fallback)
        self.reported.update(fallbacks)


def _with_attrs(result: Any, attrs: dict[str, Any]) -> Any:
    """A reader's declared type lacks the attrs that its partitions have."""
    if not isinstance(result, ak.Array):
        return result
    attrs = {key: value for key, value in attrs.items() if key != awkward_adapter.NAMED_AXES}
    return ak.Array(result, attrs={**attrs, **awkward_adapter.attrs_of(result)})


_unpacked: LRUCache[bytes, Work] = LRUCache(32)
_unpacked_lock = threading.Lock()


class FusedTask:
    """Travels as bytes that the scheduler never opens, and that each worker opens once.

    Its result is the one `array` asked for, or the tuple of `merged` contributions, or both kinds in a tuple
    that starts with the contributions.
    """

    def __init__(self, name: str, work: Work | bytes, merged: int) -> None:
        self.name, self.merged = name, merged
        self._work = None if isinstance(work, bytes) else work
        self._packed = work if isinstance(work, bytes) else None

    def __reduce__(self) -> tuple[Any, ...]:
        self._packed = self._packed or versions.pack(self._work)
        return FusedTask, (self.name, self._packed, self.merged)

    def __dask_tokenize__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return self.name

    def __call__(self, block: tuple[int], *values: Any) -> Any:
        with worker.running():
            results = self._opened()(block[0], values)
        contributions, arrays = results[: self.merged], results[self.merged :]
        if not arrays:
            return contributions
        return arrays[0] if len(results) == 1 else (contributions, *arrays)

    def _opened(self) -> Work:
        if self._work is None:
            assert self._packed is not None
            key = hashlib.sha256(self._packed).digest()
            with _unpacked_lock:
                if key not in _unpacked:
                    _unpacked[key] = versions.unpack(self._packed)
                self._work = _unpacked[key]
        return self._work
