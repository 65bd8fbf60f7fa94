"""One run of a function on symbolic arrays."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import awkward as ak
import numpy as np

from distrag.columns import awkward_adapter as adapter
from distrag.columns.buffers import Path
from distrag.compiler.ir import lists
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, Unsupported, workspace
from distrag.compiler.ir.values import RUNTIME_SIZE, Lst, Opt, Scope, Value, Void
from distrag.errors import Fallback
from distrag.patches import TRACING
from distrag.trace.advice import without_fused_form
from distrag.trace.binding import signature
from distrag.trace.inference import run_on_types
from distrag.trace.single import RecordTracer
from distrag.trace.sinks.demand import Demand
from distrag.trace.sinks.sink import Sink
from distrag.trace.source import Source, as_array, typetracer_of
from distrag.trace.table import Operation, find_entry
from distrag.trace.tracer import History, Symbol, Symbolic, symbol_of, wrap
from distrag.trace.tree import leaves, map_leaves
from distrag.trace.types import Meta, conform_array, parts, scalar_meta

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
def tracing() -> Iterator[Trace]:
    trace = Trace()
    with workspace(), TRACING.lasting(), trace.cleanup:
        try:
            yield trace
        finally:
            trace.is_open = False


class Trace:
    def __init__(self) -> None:
        self.is_open = True
        self.cleanup = ExitStack()
        self.sources: list[Source] = []
        self.sinks: dict[int, Sink] = {}  # by the target's id
        self.lengths: dict[Expr | None, int] = {}
        self.used_lengths = False
        self.next_order = itertools.count().__next__
        self._metas: dict[object, Meta] = {}
        self._types: dict[object, Any] = {}
        self._constants: dict[int, tuple[Any, Any]] = {}

    def source(self, tracked: ak.Array, aliases: Mapping[Path, Path] | None = None, **options: Any) -> Any:
        """A tracer for an array that is supplied when the program runs."""
        source = Source(len(self.sources), tracked, aliases or {}, **options)
        self.sources.append(source)
        meta = self.meta_of(tracked)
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
            array = as_array(table)
            tracer = self.source(typetracer_of(array), dict(signature(array.layout).aliases), constant=array)
            self._constants[id(table)] = table, tracer
        return self._constants[id(table)][1]

    def length_of(self, symbol: Symbol) -> int:
        assert isinstance(symbol.value, Lst)
        length = self.lengths.get(lists.length(symbol.value))
        if length is None:
            raise Unsupported("it takes len() of a computed array; ak.num(array, axis=0) fuses")
        self.used_lengths = True
        return length

    def has_named_records(self) -> bool:
        return any(part.parameter("__record__") for meta in self._metas.values() for part in parts(meta.item))

    def meta_of(self, example: Any) -> Meta:
        """Equal types share one `Meta`, so that a call on them is typed once."""
        if isinstance(example, ak.Array):
            attrs = tuple((key, id(value)) for key, value in adapter.attrs_of(example).items())
            key: object = (example.layout.form.to_json(), id(example.behavior), attrs)
            if key not in self._metas:
                clean = typetracer_of(example)
                self._metas[key] = Meta(clean, clean.layout.form.type)
            return self._metas[key]
        if isinstance(example, ak.Record):
            whole = self.meta_of(
                ak.Array(example.layout.array, behavior=example.behavior, attrs=adapter.attrs_of(example))
            )
            return self._metas.setdefault(whole, Meta(whole.example[0], whole.item))
        may_be_none = isinstance(example, adapter.MaybeNone)
        number = example.content if may_be_none else example
        if number is adapter.unknown_length or type(number) is int:
            number = np.int64(0)
        if getattr(number, "shape", None) != ():
            raise Unsupported("its result is neither an array nor a number")
        return self._metas.setdefault((number.dtype, may_be_none), scalar_meta(number.dtype, may_be_none))

    def meta_of_type(self, item: ak.types.Type, behavior: Any) -> Meta:
        key = (id(item), id(behavior))
        if key not in self._types:
            example = ak.Array(adapter.blank(ak.forms.from_type(item)), behavior=behavior)
            self._types[key] = self.meta_of(example), item, behavior
        found: Meta = self._types[key][0]
        return found

    def infer(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The `Meta` of each result, in the shape of the results."""
        key = (
            function,
            _type_key((args, kwargs), isinstance(function, np.ufunc) or getattr(function, "is_elementwise", False)),
        )
        if key not in self._types:
            result = run_on_types(function, (args, kwargs), lambda tracer: symbol_of(tracer).meta.example, Symbolic)
            # The arguments are kept alive, because the key may hold their ids.
            self._types[key] = map_leaves(self.meta_of, result), args, kwargs
        return self._types[key][0]

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.is_open:
            raise TypeError("this array was traced by distrag.fuse, and cannot be used after the function returned")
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
            return self._results(operation, entry.lower(operation, *args, **kwargs), metas)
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
        return self.tracer(values, metas, operation.history)

    def tracer(self, value: Value, meta: Meta, history: History) -> Any:
        if meta.is_scalar and isinstance(value, Opt) and not meta.is_record:
            meta = self.meta_of(adapter.MaybeNone(meta.example))
        symbol = Symbol(self, meta, conform_array(value, meta), history)
        return RecordTracer(symbol) if meta.is_record else wrap(symbol)

    def eagerly(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], reason: str) -> Any:
        """Record a call for eager Awkward, and give tracers of its results."""
        arguments = map_leaves(lambda x: Demand(symbol_of(x)) if isinstance(x, Symbolic) else x, (args, kwargs))
        demands = [x for x in leaves(arguments) if isinstance(x, Demand)]
        try:
            result = run_on_types(function, arguments, lambda demand: demand.tracked, Demand)
        except Unsupported as further:
            raise _whole_fallback(function, reason, further) from None
        call = EagerCall(function, arguments, [], Fallback(name_of(function), reason))
        history = History([demand.symbol.history for demand in demands], call=call)

        def tracer(example: Any) -> Any:
            meta = self.meta_of(example)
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


def _type_key(x: Any, numbers_by_type: bool) -> Any:
    if isinstance(x, Symbolic):
        return symbol_of(x).meta
    if isinstance(x, (tuple, list)):
        return (type(x), *[_type_key(item, numbers_by_type) for item in x])
    if isinstance(x, dict):
        return (dict, *[(key, _type_key(item, numbers_by_type)) for key, item in x.items()])
    if isinstance(x, slice):
        return (slice, *[_type_key(bound, False) for bound in (x.start, x.stop, x.step)])
    if numbers_by_type and isinstance(x, (float, np.generic)):
        return type(x), getattr(x, "dtype", None)
    return (type(x), x) if x is None or isinstance(x, (str, bytes, int, float, np.generic)) else id(x)
