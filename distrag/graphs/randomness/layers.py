"""Random numbers as a layer of a dask-awkward graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import awkward as ak
import dask_awkward as dak
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask_awkward.layers import AwkwardBlockwiseLayer, AwkwardInputLayer

from distrag.columns import awkward_adapter
from distrag.graphs import dask_adapter
from distrag.graphs.building import graphs, placement
from distrag.graphs.dask_adapter import LayerCall, LayerInput
from distrag.graphs.layer_query import Subgraph
from distrag.graphs.layers import Broadcasting, Guarded
from distrag.graphs.randomness.numbering import spans_of
from distrag.graphs.survey import is_pure
from distrag.randomness.drawing import draw
from distrag.randomness.lowering import Sampling, result_type
from distrag.runtime.fused import fuse
from distrag.trace.tracer import Symbolic, trace_among


@dataclass(eq=False)
class Draw:
    """Takes `like`, its partition's span, the inputs of `origin`, and the parameters.

    A traced `like` knows its rows' places. Without the plugin it has lost them, so `origin` traces it again.
    """

    sampling: Sampling
    origin: Subgraph

    def __call__(self, like: ak.Array, span: ak.Array, *rest: Any) -> ak.Array:
        inputs, parameters = rest[: len(self.origin.inputs)], rest[len(self.origin.inputs) :]
        if isinstance(like, Symbolic):
            return draw(self.sampling, like, span, parameters)
        if ak.backend(like) == "typetracer":
            arrays = [x for x in parameters if isinstance(x, ak.Array)]
            _touch_structure(like.layout)
            for array in arrays:
                ak.typetracer.touch_data(array)
            return result_type(self.sampling.distribution, like, *arrays)
        return fuse(self._from_origin, fallback="ignore")(span, inputs, parameters)

    def _from_origin(self, span: Any, inputs: Sequence[Any], parameters: Sequence[Any]) -> Any:
        known = self.origin.layers(inputs, trace_among([span]))
        return draw(self.sampling, known[self.origin.outputs[0][0]], span, parameters)


def _touch_structure(layout: Any) -> None:
    """Tells column projection that the lists and options are needed, and their items are not."""
    while layout.is_list or layout.is_option or layout.is_indexed:
        awkward_adapter.touch(layout)
        layout = layout.content
    awkward_adapter.touch_shape(layout)


def _origin(like: dak.Array) -> tuple[Subgraph, dict[str, int]]:
    """The traceable layers that make `like`, and the number of partitions of each other layer that they read."""
    graph, steps, inputs = like.dask, {}, {}
    stack, seen = [(like.name, like.npartitions)], {like.name}
    while stack:
        name, partitions = stack.pop()
        layer = graph.layers[name]
        mapped = isinstance(layer, AwkwardBlockwiseLayer) and not isinstance(layer, AwkwardInputLayer)
        call = dask_adapter.call_of(layer, graph) if mapped and not layer.annotations else None
        if call is None or not is_pure(call.function):
            inputs[name] = partitions
            continue
        steps[name] = call
        stack += [(above, count) for above, count in call.inputs.items() if above not in seen]
        seen.update(call.inputs)
    ordered = {name: steps[name] for name in dask_adapter.in_order(graph) if name in steps}
    return Subgraph(list(inputs), ordered, [(like.name, None)]), inputs


def draw_lazily(sampling: Sampling, like: dak.Array, parameters: Sequence[Any]) -> dak.Array:
    rows = [like, *[x for x in parameters if isinstance(x, dak.Array)]]
    (like, *arrays), divisions, together = placement.aligned("distrag.random", rows, keeps_first=True)
    placed = iter(arrays)
    parameters = [next(placed) if isinstance(x, dak.Array) else x for x in parameters]
    example = result_type(sampling.distribution, *[ak.Array(x.layout) for x in (like, *arrays)])
    origin, inputs = _origin(like)
    spans = spans_of(like)
    lazy = [like, spans, *[x for x in parameters if isinstance(x, (dak.Array, dak.Scalar))]]
    given = [LayerInput(x.name) if isinstance(x, (dak.Array, dak.Scalar)) else x for x in parameters]
    counts = {**inputs, **{x.name: x.npartitions for x in lazy}}
    name = f"random-{tokenize(sampling, like, spans, parameters)}"
    places = {id(x): 2 + len(inputs) + k for k, x in enumerate(parameters)} | {id(like): 0}
    function = Guarded(Draw(sampling, origin), graphs.meeting_of(name, together, lambda x: places[id(x)]))
    call = LayerCall(function, (*map(LayerInput, (like.name, spans.name, *inputs)), *given), {}, counts)
    kind = (
        Broadcasting.of
        if any(x.npartitions < like.npartitions for x in arrays)
        else AwkwardBlockwiseLayer.from_blockwise
    )
    layer = kind(dask_adapter.layer_of(name, call))
    above = HighLevelGraph.merge(*[x.dask for x in lazy])
    graph = HighLevelGraph({**above.layers, name: layer}, {**above.dependencies, name: set(counts)})
    return dak.Array(graph, name, example, divisions)
