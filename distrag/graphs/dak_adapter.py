"""Every use of the private names of dask-awkward and dask-histogram."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import awkward as ak
import dask_histogram.boost
import dask_histogram.core as histogram_core
import numpy as np
from dask.base import tokenize
from dask.context import globalmethod
from dask.highlevelgraph import Layer
from dask_awkward.layers import AwkwardInputLayer, AwkwardMaterializedLayer, AwkwardTreeReductionLayer
from dask_awkward.lib import core, operations, reducers, structure
from dask_awkward.lib.io import json
from dask_awkward.lib.io.io import FromAwkwardFn, from_map
from dask_awkward.utils import first, second

from distrag.graphs.dask_adapter import Each
from distrag.graphs.layers import Applied, Bookkeeping, Guarded, InputNumber
from distrag.patches import AFTER_PERSIST, ENABLED, Patch, Replacement
from distrag.trace.libraries.lookups import for_tracers
from distrag.trace.recorder import name_of
from distrag.trace.sinks.histogram import HistogramSink
from distrag.trace.sinks.sink import Sink
from distrag.trace.tree import leaves

prepare_whole_reduction = core._prepare_axis_none_chunk
# Each kind of collection, with the key of Dask's configuration that overrides its optimiser.
OPTIMISER_KEYS = {
    core.Array: "awkward_array_optimize",
    core.Scalar: "awkward_scalar_optimize",
    dask_histogram.boost.Histogram: "histogram_optimize",
    histogram_core.AggHistogram: "histogram_optimize",
    histogram_core.PartitionedHistogram: "histogram_optimize",
}


def meta_of(collection: Any) -> Any:
    return collection._meta


def sink_merged_by(tree: AwkwardTreeReductionLayer) -> type[Sink] | None:
    """The kind of sink whose partial results another library's tree adds up."""
    return HistogramSink if tree.concat_func is histogram_core.hist_safe_sum else None


def input_layer(name: str, function: Any, inputs: Sequence[Any]) -> AwkwardInputLayer:
    """Its constructor would hash the inputs, which takes seconds for 100,000."""
    layer = AwkwardInputLayer(name=name, inputs=[(name, type(function).__name__)], io_func=function)
    (key,) = layer.io_deps
    layer.inputs, layer.io_deps[key], layer.numblocks[key] = inputs, Each(name, inputs), (len(inputs),)
    return layer


def set_divisions(array: core.Array, divisions: tuple[Any, ...]) -> None:
    array._divisions = divisions


def become(array: core.Array, other: core.Array) -> None:
    """In-place assignment."""
    array._dask, array._name, array._meta, array._divisions = other.dask, other.name, other._meta, other.divisions
    vars(array).pop("keys_array", None)


def declared_type(layer: str) -> ak.Array | None:
    """The `meta` that a recent `map_partitions` was given or found."""
    meta = (core.dak_cache.get(layer) or core.dak_cache.get(f"type-{layer}", (None, None)))[1]
    return meta if isinstance(meta, ak.Array) else None


class _GraphCache:
    """dask-awkward's cache of its last thousand graphs, which would keep persisted columns alive.

    Of a graph that has some, this keeps only the type, which `declared_type` asks for.
    """

    def __init__(self, cache: Any) -> None:
        self.cache, self.get, self.clear = cache, cache.get, cache.clear

    def __contains__(self, name: str) -> bool:
        return name in self.cache

    def __getitem__(self, name: str) -> Any:
        return self.cache[name]

    def __setitem__(self, name: str, entry: Any) -> None:
        if entry[0] is not None and any(hasattr(layer, "residences") for layer in entry[0].layers.values()):
            name, entry = f"type-{name}", (None, entry[1])
        self.cache[name] = entry


_FREES_COLUMNS = "Dropping a persisted collection frees its columns."


@AFTER_PERSIST.wraps(_FREES_COLUMNS)
@ENABLED.wraps(_FREES_COLUMNS)
def _cache() -> Iterator[Patch]:
    yield core, "dak_cache", _GraphCache


def is_bookkeeping(layer: Any) -> bool:
    """dask-awkward wraps an input's function that has a declared type."""
    function = getattr(layer, "io_func", None)
    return isinstance(getattr(function, "_io_func", function), Bookkeeping)


def array_in_memory(reader: Any) -> ak.Array | None:
    return reader.arr if isinstance(reader, FromAwkwardFn) else None


def unwrapped(function: Any) -> Any:
    while isinstance(function, (core.ArgsKwargsPackedFunction, functools.partial, Applied, Guarded)):
        if isinstance(function, (Applied, Guarded)):
            function = function.function
        else:
            function = function.func if isinstance(function, functools.partial) else function.fn
    return function


def describe(function: Any) -> str:
    """The name under which a layer's function is reported."""
    inner = unwrapped(function)
    if any(inner is fill for fill in _FILLS):
        return "histogram fill"
    return f".{inner.attr}" if isinstance(inner, (core._BehaviorMethodFn, core._BehaviorPropertyFn)) else name_of(inner)


def only_moves_data(function: Any) -> bool:
    """Readers, writers and conversions compute nothing, so there is nothing in them to fuse."""
    module = getattr(function, "__module__", None) or ""
    return module.startswith(("dask_awkward.lib.io", "uproot")) or any(
        function is f for f in (first, second, ak.to_numpy, operations._enforce_concatenated_form)
    )


def reduction_of(function: Any) -> dict[str, Any] | None:
    """The name and options of the reducer, if this reduces one partition along the first axis or all."""
    if not isinstance(function, functools.partial) or function.func is not core._chunk_reducer_non_positional:
        return None
    reducer = function.keywords["reducer"]
    name = {reducers._MinFn: "min", reducers._MaxFn: "max"}.get(type(reducer)) or reducer.__name__
    return {
        "name": name,
        "options": getattr(reducer, "kwargs", {}),
        "mask_identity": function.keywords["mask_identity"],
    }


def sums_lengths(layer: Layer, name: str) -> bool:
    """Whether this is the one task that `num(axis=0)` gives all partitions' lengths to."""
    task = layer.get((name, 0)) if isinstance(layer, AwkwardMaterializedLayer) else None
    return isinstance(task, tuple) and task[0] is structure._numaxis0


def _empty(reference: Any) -> Any:
    if isinstance(reference, tuple):
        return histogram_core.bh.Histogram(*reference[0], storage=reference[1], metadata=reference[2])
    return histogram_core.clone(reference)


def _fill_many(repack: Callable[..., Any], *inputs: Any) -> Any:
    fills, weights, samples, reference = repack(inputs)
    histogram, absent = _empty(reference), [None] * len(fills)
    for data, weight, sample in zip(fills, weights or absent, samples or absent, strict=True):
        histogram.fill(*data, weight=weight, sample=sample)
    return histogram


def _fill_once(trailing: tuple[str, ...], *inputs: Any, histref: Any) -> Any:
    split = len(inputs) - len(trailing)
    return _empty(histref).fill(*inputs[:split], **dict(zip(trailing, inputs[split:], strict=True)))


_FILLS: dict[Any, Callable[..., Any]] = {
    histogram_core._blocked_multi_dak: _fill_many,
    histogram_core._blocked_dak: functools.partial(_fill_once, ("weight", "sample")),
    histogram_core._blocked_dak_ma: functools.partial(_fill_once, ()),
    histogram_core._blocked_dak_ma_w: functools.partial(_fill_once, ("weight",)),
    histogram_core._blocked_dak_ma_s: functools.partial(_fill_once, ("sample",)),
    histogram_core._blocked_dak_ma_w_s: functools.partial(_fill_once, ("weight", "sample")),
}


def traceable(function: Any) -> Any:
    """The same function, without the look at back ends that dask-histogram's fills and some of coffea's tools take."""
    if isinstance(function, Guarded):
        return Guarded(traceable(function.function), function.guards)
    if found := for_tracers(function):
        return found
    inner = function.func if isinstance(function, functools.partial) else function
    if getattr(inner, "__module__", None) != histogram_core.__name__ or inner not in _FILLS:
        return function
    return _FILLS[inner] if inner is function else functools.partial(_FILLS[inner], *function.args, **function.keywords)


def columns_of_fills(function: Any, count: int) -> list[list[int]]:
    """If this is one of dask-histogram's, the places of each fill's arguments among the layer's `count` inputs."""
    inner = unwrapped(function)
    if inner is not histogram_core._blocked_multi_dak:
        return [list(range(count))] if any(inner is fill for fill in _FILLS) else []
    fills, *extras, _ = function.args[0]([InputNumber(k) for k in range(count)])
    each = zip(fills, *filter(None, extras), strict=True)
    return [[x.number for x in leaves(fill) if isinstance(x, InputNumber)] for fill in each]


# dask-awkward calls some of Awkward's functions through objects that hold the options.
_CALLERS: dict[type, Callable[..., Any]] = {
    structure._ArgCartesianFn: ak.argcartesian,
    structure._ArgCombinationsFn: ak.argcombinations,
    structure._ArgsortFn: ak.argsort,
    structure._BroadcastArraysFn: ak.broadcast_arrays,
    structure._CartesianFn: ak.cartesian,
    structure._CombinationsFn: ak.combinations,
    structure._DropNoneFn: ak.drop_none,
    structure._FlattenFn: ak.flatten,
    structure._PadNoneFn: ak.pad_none,
    structure._SortFn: ak.sort,
    structure._WhereFn: ak.where,
    structure._WithFieldFn: ak.with_field,
    structure._ZipDictInputFn: ak.zip,
    structure._ZipListInputFn: ak.zip,
    operations.ConcatenateFnAxisGT0: ak.concatenate,
}


def awkward_call(function: Any, kwargs: Mapping[str, Any]) -> tuple[Any, Mapping[str, Any]] | None:
    """The function and options, if this is how one of dask-awkward's own functions or operators calls Awkward.

    Where it passes Awkward's function as it is, it always names the behaviour, which a user's own call seldom does.
    """
    if type(function) in _CALLERS:
        return _CALLERS[type(function)], {**vars(function), **getattr(function, "kwargs", {})}
    is_awkwards = (getattr(function, "__module__", None) or "").startswith(
        "awkward.operations"
    ) and "behavior" in kwargs
    is_ufunc = isinstance(function, np.ufunc) or getattr(type(function), "is_elementwise", False)
    return (function, kwargs) if is_awkwards or is_ufunc or function is operator.getitem else None


def shares_of_slice(layer: Layer) -> list[tuple[int, slice]]:
    """If this is dask-awkward's own slice of the first axis: each partition that it takes, and the rows of that."""
    tasks = layer.values() if type(layer) is AwkwardMaterializedLayer else ()
    return [(x[1][1], x[2]) for x in tasks if isinstance(x, tuple) and x[0] is core._zero_getitem]


def method_of(function: Any) -> tuple[str, dict[str, Any]] | None:
    """The name and the keyword arguments, if this calls a behaviour's method."""
    return (function.attr, function.kwargs) if isinstance(function, core._BehaviorMethodFn) else None


def with_keywords(method: Any, kwargs: Mapping[str, Any]) -> Any:
    return core._BehaviorMethodFn(method.attr, **kwargs)


def is_lookup(function: Any) -> bool:
    """Whether this is how correctionlib or coffea evaluates a table, whose arguments broadcast."""
    return getattr(function, "__module__", None) in ("correctionlib.highlevel", "coffea.lookup_tools.lookup_base")


def _from_json_map(function: Any, *inputs: Any, token: Any = None, **options: Any) -> Any:
    """dask-awkward leaves the paths out of the token, so two reads of different files can become one layer."""
    return from_map(function, *inputs, token=tokenize(token, inputs), **options)


def optimised_by(optimise: Callable[..., Any]) -> Iterator[Replacement]:
    """With one function for all of them, Dask hands over arrays, scalars and histograms together.

    It is set on the classes, because clusters pass Dask's configuration on as JSON, which cannot hold a function.
    """
    for owner, key in OPTIMISER_KEYS.items():
        yield owner, "__dask_optimize__", globalmethod(optimise, key=key)


@ENABLED.replaces("Reads of different JSON files get different names.")
def _json() -> Iterator[Replacement]:
    yield json, "from_map", _from_json_map
