"""Finds the steps of a graph that were built on a count of rows, of which more have since been skipped."""

from __future__ import annotations

from typing import Any

from dask.highlevelgraph import HighLevelGraph

from distrag.graphs import dask_adapter
from distrag.graphs.building import placement
from distrag.partition.skips import Tally


def _is_outdated(layer: Any) -> bool:
    return not all(tally.is_current() for tally in getattr(layer, "tallies", ()))


def tallies_in(graph: HighLevelGraph) -> list[Tally]:
    """What the graph's counts of rows rely on."""
    return [tally for layer in graph.layers.values() for tally in getattr(layer, "tallies", ())]


def with_recounts(graph: HighLevelGraph, wanted: list[str]) -> HighLevelGraph:
    """The graph with its outdated steps built again. It raises for one that cannot be."""
    if not tallies_in(graph):
        return graph
    graph = dask_adapter.culled(graph, wanted)
    for name in dask_adapter.in_order(graph):
        layer = graph.layers[name]
        if _is_outdated(layer) and getattr(layer, "recipe", None):
            result, partitions = layer.recipe.built(graph), len(layer)
            if result.npartitions != partitions:  # the layers below expect as many as before
                ends = [*result.divisions, *[result.divisions[-1]] * partitions][:partitions]
                result = placement.redivided(result, [*ends, result.divisions[-1]])
            graph = HighLevelGraph.merge(graph, layer.recipe.named(result).dask)
    graph = dask_adapter.culled(graph, wanted)
    if outdated := [name for name, layer in graph.layers.items() if _is_outdated(layer)]:
        tally = next(tally for tally in graph.layers[outdated[0]].tallies if not tally.is_current())
        raise ValueError(
            f"the step {outdated[0].rpartition('-')[0]!r} was built on a count of rows, but {tally.loss()} since; "
            "build it again"
        )
    return graph
