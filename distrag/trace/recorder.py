"""One run of a function on symbolic arrays."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import awkward as ak
import numpy as np

from distrag.columns import awkward_adapter as adapter
from distrag.columns.buffers import Path
from distrag.compiler.ir import lists
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Unsupported, without_collection, workspace
from distrag.compiler.ir.values import RUNTIME_SIZE, Lst, Opt, Scope, Value, Void
from distrag.errors import Fallback
from distrag.patches import TRACING
from distrag.trace.advice import without_fused_form
from distrag.trace.binding import signature
from distrag.trace.inference import Inference, run_on_types
from distrag.trace.single import RecordTracer
from distrag.trace.sinks.demand import Demand
from distrag.trace.sinks.sink import Sink
from distrag.trace.source import Source, as_array, typetracer_of
from distrag.trace.storing import Storer
from distrag.trace.table import Operation, find_entry
from distrag.trace.tracer import Derivation, History, Symbol, Symbolic, symbol_of, wrap
from distrag.trace.tree import leaves, map_arguments, map_leaves
from distrag.trace.types import Meta, conform_array

# Answered by the type alone.
_QUERIES = {ak.fields, ak.type, ak.parameters, ak.is_tuple, ak.is_categorical}
_NEED_VALUES = {ak.to_layout, ak.to_list, ak.to_numpy, ak.to_cupy, ak.to_json, ak.to_buffers, ak.backend}


@dataclass(eq=False)
class EagerCall:
    """A call that runs in eager Awkward between kernels. Its results, as a record or a list, are `sources`."""

    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    sources: list[Source]
    fallback: Fallback
    is_reported: bool = True  # not if the host is the right place for it


def name_of(function: Any) -> str:
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", None) or type(function).__name__
    if function is operator.getitem:
        return "slicing"
    if getattr(ak, name, None) is function:
        return f"ak.{name}"
    if getattr(ak.str, name, None) is function:
        return f"ak.str.{name}"
    return f"np.{name}" if getattr(np, name, None) is function else name


@contextmanager
def tracing(inference: Inference | None = None) -> Iterator[Trace]:
    trace = Trace(inference or Inference())
    with workspace(), without_collection(), TRACING.lasting(), trace.cleanup:
        try:
            yield trace
        finally:
            trace.is_open = False


class Trace:
    def __init__(self, inference: Inference) -> None:
        self.inference, self.is_open = inference, True
        self.cleanup = ExitStack()
        self.sources: list[Source] = []
        self.sinks: dict[int, Sink] = {}  # by the target's id
        self.next_order = itertools.count().__next__
        self.storer = Storer()
        self._calls_open = 0
        self._constants: dict[int, tuple[Any, Any]] = {}

    def source(
        self, tracked: ak.Array, aliases: Mapping[Path, Path] | None = None, meta: Meta | None = None, **options: Any
    ) -> Any:
        """A tracer for an array that is supplied when the program runs. `meta` may differ from it in layout."""
        source = Source(len(self.sources), tracked, aliases or {}, **options)
        self.sources.append(source)
        meta = meta or self.inference.meta_of(tracked)
        try:
            value = source.value()
        except Unsupported:
            if meta.obstacle is None:
                raise
            value = Lst(lists.tabulated(Scope(), source.rows or s.ZERO, lambda *_: Void()).steps, Void(), RUNTIME_SIZE)
        return wrap(Symbol(self, meta, value, History(), (source, ())))

    def constant(self, table: Any) -> Any:
        """A tracer for an array that the function holds."""
        if id(table) not in self._constants:
            if any(isinstance(leaf, Symbolic) for leaf in leaves(table)):
                raise Unsupported("it builds an array from a Python list of traced values")
            if isinstance(table, Mapping):
                raise Unsupported("it takes a dict for a record")
            array = as_array(table)
            tracer = self.source(typetracer_of(array), dict(signature(array.layout).aliases), constant=array)
            self._constants[id(table)] = table, tracer
        return self._constants[id(table)][1]

    def meta_of_type(self, item: ak.types.Type, behavior: Any) -> Meta:
        return self.inference.meta_of_type(item, behavior)

    def infer(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The `Meta` of each result, in the shape of the results."""
        return self.inference.result_of(function, *map_arguments(_meta_or_itself, args, kwargs))

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.is_open:
            raise TypeError("this array was traced by distrag, and cannot be used after the function returned")
        if function in _QUERIES:
            return function(symbol_of(args[0]).meta.example, *args[1:], **kwargs)
        if function in _NEED_VALUES or kwargs.get("highlevel") is False:
            raise Unsupported(f"{name_of(function)} needs the array's values or layout in Python")
        try:
            entry = find_entry(function)
            if entry is None:
                raise Unsupported(without_fused_form(function))
            metas = self.infer(function, args, kwargs)
            operation = Operation(self)
            operation.result = metas
            self._calls_open += 1
            try:
                values = entry.lower(operation, *args, **kwargs)
            finally:
                self._calls_open -= 1
            results = self._results(operation, values, metas)
            if isinstance(results, Symbolic) and args and isinstance(args[0], Symbolic):
                names = [x for x in leaves((args[1:], kwargs.get("where"))) if isinstance(x, str)]
                symbol_of(results).made_by = Derivation(function, symbol_of(args[0]), names)
            return results
        except Unsupported as reason:
            return self.eagerly(function, args, kwargs, str(reason))

    def _results(self, operation: Operation, values: Any, metas: Any) -> Any:
        if isinstance(metas, dict):
            return {key: self._results(operation, values[key], meta) for key, meta in metas.items()}
        if not isinstance(metas, Meta):
            return type(metas)(self._results(operation, *pair) for pair in zip(values, metas, strict=True))
        if isinstance(values, Symbol):  # a field of a source, of any type
            return wrap(Symbol(self, metas, values.value, values.history, values.origin))
        if metas.obstacle:
            raise Unsupported(metas.obstacle)
        tracer = self.tracer(values, metas, operation.history)
        if not self._calls_open:  # inside a behaviour's override, values must stay in the loops of the outer call
            symbol = symbol_of(tracer)
            symbol.value = self.storer.bounded(symbol.value, symbol.history)
        return tracer

    def tracer(self, value: Value, meta: Meta, history: History) -> Any:
        if meta.is_scalar and isinstance(value, Opt) and not meta.is_record:
            meta = self.inference.meta_of(adapter.MaybeNone(meta.example))
        symbol = Symbol(self, meta, conform_array(value, meta), history)
        return RecordTracer(symbol) if meta.is_record else wrap(symbol)

    def eagerly(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], reason: str) -> Any:
        """Record a call for eager Awkward, and give tracers of its results."""
        arguments = map_arguments(lambda x: Demand(symbol_of(x)) if isinstance(x, Symbolic) else x, args, kwargs)
        demands = [x for x in leaves(arguments) if isinstance(x, Demand)]
        try:
            result = run_on_types(function, arguments, lambda demand: demand.tracked, Demand)
        except Unsupported as further:
            raise _whole_fallback(function, reason, further) from None
        call = EagerCall(function, arguments, [], Fallback(name_of(function), reason))
        history = History([demand.symbol.history for demand in demands], call=call)

        def tracer(example: Any) -> Any:
            meta = self.inference.meta_of(example)
            if meta.is_record:
                raise Unsupported("its result is a single record")
            if meta.is_scalar:
                for demand in demands:
                    demand.want_all()
                example = ak.Array(adapter.blank(ak.forms.from_type(meta.item)))
            symbol = symbol_of(self.source(example, flexible=True))
            call.sources.append(self.sources[-1])
            if meta.is_scalar:
                assert isinstance(symbol.value, Lst)
                origin = (self.sources[-1], (0,)) if meta.obstacle else None
                return wrap(Symbol(self, meta, lists.at(Scope(), symbol.value, s.ZERO), history, origin))
            return wrap(Symbol(self, meta, symbol.value, history, symbol.origin))

        try:
            return map_leaves(tracer, result)
        except Unsupported as further:
            raise _whole_fallback(function, reason, further) from None


def _whole_fallback(function: Any, reason: str, further: Unsupported) -> Unsupported:
    return Unsupported(f"{name_of(function)}: {reason}{'' if str(further) == reason else f', and {further}'}")


def _meta_or_itself(x: Any) -> Any:
    return symbol_of(x).meta if isinstance(x, Symbolic) else x


def length_classes(arrays: Sequence[Sized]) -> tuple[int, ...]:
    """For each array, the first one of the same length."""
    lengths = list(map(len, arrays))
    return tuple(map(lengths.index, lengths))


def trace_inputs(
    trace: Trace, arrays: Sequence[ak.Array], classes: Sequence[int], declared: Sequence[Any] = ()
) -> list[Any]:
    """Tracers for these arrays, as the trace's first sources. Those of one `length_classes` share their rows.

    Where an array's aliases are not `declared`, its buffers tell.
    """
    tracers: list[Any] = []
    for array, first, aliases in itertools.zip_longest(arrays, classes, declared):
        rows = trace.sources[first].rows if first < len(tracers) else None
        tracers.append(trace.source(typetracer_of(array), aliases or dict(signature(array.layout).aliases), rows=rows))
    return tracers
