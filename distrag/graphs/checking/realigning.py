"""Counts the rows of operands whose partitions do not match, and cuts them anew."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import awkward as ak
import dask_awkward as dak
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, Layer
from dask_awkward.layers import AwkwardInputLayer

from distrag.graphs import dak_adapter, dask_adapter
from distrag.graphs.building import graphs, placement
from distrag.graphs.checking.meetings import Meeting, Pairing
from distrag.graphs.checking.unguarded import guarded
from distrag.graphs.layers import Applied, Broadcasting, Declared, Guarded
from distrag.graphs.names import operation_of

# The names of the meetings that were found so. A later computation may need only partitions that match by chance, so
# it must know. Their rows are counted each time, because a name may outlive the contents of a file.
uneven: set[str] = set()


def _meetings(layer: Layer) -> list[Meeting]:
    function = layer.task.func if isinstance(layer, Blockwise) else None
    return [x for x in function.guards if isinstance(x, Meeting)] if isinstance(function, (Applied, Guarded)) else []


def with_checks(graph: HighLevelGraph) -> HighLevelGraph:
    """The graph with a check at every meeting, but for those that are known to be uneven, which are realigned."""
    graph = guarded(graph)
    for name in dask_adapter.in_order(graph) if uneven else ():
        for meeting in _meetings(graph.layers[name]):
            if meeting.name in uneven:
                graph = _realigned(graph, name, meeting)
    return graph


def _operands(graph: HighLevelGraph, name: str, meeting: Meeting) -> list[dak.Array]:
    """As collections, whose types are not needed."""
    inputs, untyped = dask_adapter.inputs_of(graph.layers[name]), Declared(ak.forms.EmptyForm())
    return [
        dak.Array(dask_adapter.culled(graph, [above]), above, untyped(), graphs.unknown(count))
        for above, count in map(inputs.__getitem__, meeting.places)
    ]


def _rows(meeting: Meeting, operands: Sequence[dak.Array]) -> list[Any]:
    """For each operand, a lazy list of how many rows each partition has, or asks for."""
    if meeting.rule is Pairing.COUNTS:
        return [placement.totals(ak.num, operands[0], axis=0), placement.totals(ak.sum, operands[1])]
    return [placement.totals(ak.num, x, axis=0) for x in operands]


def _all_of(example: ak.Array) -> Any:
    return Declared.of(example)(example)


def _realigned(graph: HighLevelGraph, name: str, meeting: Meeting) -> HighLevelGraph:
    """The layer keeps its name and its number of partitions, so the layers below it stay as they are."""
    layer: Any = graph.layers[name]
    operands = _operands(graph, name, meeting)
    divisions = [placement.borders(counts) for counts in placement.counted(_rows(meeting, operands))]
    for operand, own in zip(operands, divisions, strict=True):
        placement.set_counted(operand, own)
    if meeting.rule is not Pairing.COUNTS:
        operands, _ = placement.recut(operation_of(name), operands, meeting.rule, sketch=_all_of)
    elif divisions[0][-1] == divisions[1][-1] and list(divisions[1]) == sorted(divisions[1]):
        operands[0] = placement.redivided(operands[0], divisions[1], _all_of)

    before = dask_adapter.inputs_of(layer)
    inputs = before | {k: (x.name, x.npartitions) for k, x in zip(meeting.places, operands, strict=True)}
    function = replace(layer.task.func, guards=tuple(x for x in layer.task.func.guards if x is not meeting))
    above = HighLevelGraph.merge(graph, *[x.dask for x in operands])
    needed = set(graph.dependencies[name]) - {x for x, _ in before.values()} | {x for x, _ in inputs.values()}
    layer = Broadcasting.of(dask_adapter.altered(layer, function, inputs))
    return HighLevelGraph({**above.layers, name: layer}, {**above.dependencies, name: needed})


def _doubtful(graph: HighLevelGraph, counts_too: bool) -> Iterator[tuple[str, Meeting]]:
    """The meetings of arrays that come from different sources, or through different masks."""
    origins: dict[str, frozenset[str]] = {}
    for name in dask_adapter.in_order(graph):
        layer = graph.layers[name]
        if not isinstance(layer, Blockwise) or isinstance(layer, AwkwardInputLayer) or layer.io_deps:
            origins[name] = frozenset([] if dak_adapter.is_bookkeeping(layer) else [name])
            continue
        origins[name] = frozenset().union(
            *[origins.get(x, ()) for x, count in layer.numblocks.items() if count != (1,)]
        )
        for meeting in _meetings(layer):
            operands = [dask_adapter.inputs_of(layer)[k][0] for k in meeting.places]
            differ = counts_too if meeting.rule is Pairing.COUNTS else len({origins[x] for x in operands}) > 1
            if differ and not meeting.is_settled and meeting.name not in uneven:
                yield name, meeting
            if meeting.rule is Pairing.MASK:
                origins[name] |= {operands[1]}


def search(graph: HighLevelGraph, counts_too: bool = True) -> None:
    """Add to `uneven` by counting, in one pass, the rows at the meetings that are in doubt. Most graphs have none."""
    graph = guarded(graph)
    rows = {
        meeting.name: _rows(meeting, _operands(graph, name, meeting)) for name, meeting in _doubtful(graph, counts_too)
    }
    for name, (first, *others) in placement.counted(rows).items():
        if any(counts != first for counts in others):
            uneven.add(name)
