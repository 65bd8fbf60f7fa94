"""Finds the source of a dask-awkward collection, and where each of its partitions starts."""

from __future__ import annotations

import weakref
from typing import Any

import awkward as ak
import dask
import dask_awkward as dak
import numpy as np
from dask.base import tokenize
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph
from dask_awkward.layers import AwkwardInputLayer, AwkwardTreeReductionLayer

from distrag.columns import awkward_adapter
from distrag.graphs import dak_adapter, dask_adapter
from distrag.graphs.layers import Bookkeeping
from distrag.warning import warn

# By the layer's id, for as long as the layer lives: many draws from one source count its rows once.
_counted: dict[int, list[int]] = {}


def spans_of(like: dak.Array) -> dak.Array:
    """For each partition of the source, an array of its first row's number and its length.

    It is an array because a plain number would be traced again for each value.
    """
    graph = like.dask
    source = _source(graph, like.name)
    lengths = _lengths(graph, source)
    if (had := _original_length(graph, source)) != sum(lengths):
        warn(
            f"distrag.random numbers these {sum(lengths)} rows from zero, and not by their places among the {had} of "
            "their source, which slicing or repartitioning lost; draw the numbers before that step"
        )
    spans = np.column_stack([np.cumsum(lengths) - lengths, lengths]).tolist()
    example = ak.to_backend(_span([0, 0]), "typetracer")
    return dak.from_map(Bookkeeping(_span), spans, label="random-spans", token=tokenize(lengths), meta=example)


def _span(numbers: list[int]) -> ak.Array:
    return ak.Array(np.array(numbers, np.int64))


def _partitions(graph: HighLevelGraph, name: str) -> int:
    return sum(isinstance(key, tuple) and key[0] == name for key in graph.layers[name].get_output_keys())


def _source(graph: HighLevelGraph, name: str) -> str:
    """The layer above this one that makes the partitions: a reader, or one that cuts or joins them anew."""
    partitions, queue, found = _partitions(graph, name), [name], []
    seen = {name}
    for current in queue:
        layer = graph.layers[current]
        if not isinstance(layer, Blockwise) or _is_reader(layer):
            found.append(current)
            continue
        for above, index in layer.indices:
            if (
                index is not None
                and isinstance(above, str)
                and above not in seen
                and not dak_adapter.is_bookkeeping(graph.layers[above])
            ):
                seen.add(above)
                if layer.numblocks[above] == (partitions,):
                    queue.append(above)
    # With one partition, a computed number looks like a source too.
    return min(
        found, key=lambda x: (isinstance(graph.layers[x], AwkwardTreeReductionLayer), not _is_reader(graph.layers[x]))
    )


def _is_reader(layer: Any) -> bool:
    """A reader that also reports is followed by a layer that takes the array out of the pair."""
    if isinstance(layer, AwkwardInputLayer):
        return True
    return isinstance(layer, Blockwise) and dak_adapter.only_moves_data(dak_adapter.unwrapped(layer.task.func))


def _original_length(graph: HighLevelGraph, source: str) -> int:
    """How many rows there were before any were cut or joined."""
    above = [name for name in graph.dependencies.get(source, ()) if _partitions(graph, name)]
    if not above or _is_reader(graph.layers[source]):
        return sum(_lengths(graph, source))
    return sum(_original_length(graph, _source(graph, name)) for name in above)


def _lengths(graph: HighLevelGraph, name: str) -> list[int]:
    layer = graph.layers[name]
    if id(layer) not in _counted:
        example = ak.to_backend(_span([0]), "typetracer")
        source = dak.Array(dask_adapter.culled(graph, [name]), name, example, (None,) * (_partitions(graph, name) + 1))
        # A fallback above the source is reported when the user computes.
        with dask.config.set({"distrag.fallback": "ignore"}):
            _counted[id(layer)] = source.map_partitions(_length, meta=example).compute().tolist()
        weakref.finalize(layer, _counted.pop, id(layer), None)
    return _counted[id(layer)]


def _length(partition: ak.Array) -> ak.Array:
    if ak.backend(partition) != "typetracer":
        return _span([len(partition)])
    awkward_adapter.touch_shape(partition.layout)
    return ak.to_backend(_span([0]), "typetracer")
