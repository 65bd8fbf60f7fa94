"""Results that span partitions: what each partition contributes, and how contributions merge in a tree."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import awkward as ak
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask_awkward.layers import AwkwardBlockwiseLayer, AwkwardTreeReductionLayer

from distrag.graphs import dak_adapter
from distrag.graphs.dask_adapter import call_of, layer_of
from distrag.graphs.layers import Tree
from distrag.trace.sinks.sink import Merge
from distrag.trace.types import leaf_type

_MERGING_UFUNCS = {
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "any": np.logical_or,
    "all": np.logical_and,
}


def merge_of(tree: AwkwardTreeReductionLayer) -> Merge:
    if isinstance(tree, Tree):
        return tree.merge
    if sink := dak_adapter.sink_merged_by(tree):
        return sink.merge
    steps = tree.concat_func, tree.tree_node_func, tree.finalize_func or tree.tree_node_func
    return Merge(functools.partial(_combine, *steps[:2]), functools.partial(_finish, steps[0], steps[2]))


def _combine(join: Callable[..., Any], reduce: Callable[..., Any], parts: Sequence[Any]) -> Any:
    return reduce(join(parts))


def _finish(join: Callable[..., Any], finalize: Callable[..., Any], part: Any) -> Any:
    return finalize(join([part]))


def finish_one(k: int, merge: Merge, bundle: tuple[Any, ...]) -> Any:
    return merge.finish(bundle[k])


class Subtotal(NamedTuple):
    """`value` is a number, None, or an array for dask-awkward to merge. Sums of `narrow` floats are kept in float64."""

    value: Any
    narrow: str | None
    dimensions: int
    primitive: str

    @property
    def nbytes(self) -> int:
        return getattr(self.value, "nbytes", 0)


@dataclass(frozen=True)
class Reducer:
    """One of Awkward's reducers along the first axis, or over the `whole` array."""

    name: str
    options: dict[str, Any]
    mask_identity: bool
    whole: bool
    keepdims: bool
    partition: Callable[..., Any]
    arrays: Merge

    def __call__(self, array: Any) -> Subtotal:
        leaf = leaf_type(array.type.content)
        narrow = "float32" if self.name in ("sum", "prod") and getattr(leaf, "primitive", None) == "float32" else None
        wide = ak.values_astype(array, np.float64) if narrow else array
        if array.fields or (array.ndim > 1 and not self.whole):
            value = self.partition(dak_adapter.prepare_whole_reduction(wide) if self.whole else wide)
        else:
            value = getattr(ak, self.name)(wide, axis=None, mask_identity=self.mask_identity, **self.options)
        return Subtotal(value, narrow, array.ndim, getattr(leaf, "primitive", "float64"))

    def combine(self, parts: Sequence[Subtotal]) -> Subtotal:
        values = [part.value for part in parts if part.value is not None]
        if not values:
            return parts[0]
        if isinstance(values[0], ak.Array):
            return parts[0]._replace(value=self.arrays.combine(values))
        with np.errstate(all="ignore"):
            return parts[0]._replace(value=functools.reduce(_MERGING_UFUNCS.get(self.name, np.add), values))

    def finish(self, total: Subtotal) -> Any:
        value, narrow, dimensions, primitive = total
        if isinstance(value, ak.Array):
            result = self.arrays.finish(value)
            return ak.values_astype(result, narrow) if narrow else result
        with np.errstate(over="ignore"):
            value = value.astype(narrow) if narrow and value is not None else value
        if not self.keepdims:
            return value
        number = getattr(ak, self.name)(np.zeros(1, primitive)) if value is None else value
        result = ak.from_numpy(np.full((1,) * dimensions, number), regulararray=True)
        return ak.mask(result, np.full((1,) * dimensions, value is not None)) if self.mask_identity else result


def total_length(lengths: Sequence[Any]) -> Any:
    return np.sum(lengths, dtype=np.int64)


def with_own_reductions(graph: HighLevelGraph, fan_in: int) -> HighLevelGraph:
    """dask-awkward's reductions, restated so that they can be traced and keep float64."""
    layers, dependencies = dict(graph.layers), dict(graph.dependencies)
    for name, layer in graph.layers.items():
        if dak_adapter.sums_lengths(layer, name):
            (lengths,) = dependencies[name]
            layers[name] = Tree(name, lengths, len(layers[lengths]), Merge(total_length), fan_in)
        if not isinstance(layer, AwkwardTreeReductionLayer) or layer.name_input not in graph.layers:
            continue
        if isinstance(layer, Tree) or dak_adapter.sink_merged_by(layer):
            declared = layer.declared if isinstance(layer, Tree) else None
            layers[name] = Tree(name, layer.name_input, layer.npartitions_input, merge_of(layer), fan_in, declared)
        call = call_of(graph.layers[layer.name_input], graph)
        found = call and dak_adapter.reduction_of(call.function)
        if call is None or not found:
            continue
        (source,) = call.inputs
        before = call_of(graph.layers[source], graph)
        whole = before is not None and before.function is dak_adapter.prepare_whole_reduction
        keepdims = layer.finalize_func.keywords["keepdims"]
        reducer = Reducer(**found, whole=whole, keepdims=keepdims, partition=call.function, arrays=merge_of(layer))
        chunks = f"subtotal-{name}"
        own = (before if whole and before else call)._replace(function=reducer)
        layers[chunks] = AwkwardBlockwiseLayer.from_blockwise(layer_of(chunks, own))
        dependencies[chunks] = set(own.inputs)
        layers[name] = Tree(name, chunks, own.partitions, Merge(reducer.combine, reducer.finish), fan_in)
        dependencies[name] = {chunks}
    return HighLevelGraph(layers, dependencies)
