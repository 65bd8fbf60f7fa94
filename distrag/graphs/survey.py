"""Goes through a graph's layers once: traces those known to be pure, and finds the types of the others."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import awkward as ak
import numpy as np
from dask.highlevelgraph import HighLevelGraph, Layer
from dask_awkward.layers import (
    AwkwardBlockwiseLayer,
    AwkwardInputLayer,
    AwkwardMaterializedLayer,
    AwkwardTreeReductionLayer,
)

from distrag.compiler.ir.expr import NeedsEagerLayout, Unsupported
from distrag.errors import Fallback
from distrag.graphs import dak_adapter, dask_adapter
from distrag.graphs.checking.unguarded import BuiltWithoutDistrag
from distrag.graphs.dak_adapter import describe
from distrag.graphs.dask_adapter import LayerCall
from distrag.graphs.layers import Across, Applied, Broadcasting, Declared, Tree, is_typetracer, touch_all
from distrag.partition.reader import Reader
from distrag.runtime.fused import Fused
from distrag.trace.binding import signature
from distrag.trace.recorder import Trace
from distrag.trace.sinks.demand import Demand
from distrag.trace.source import typetracer_of
from distrag.trace.tracer import Symbolic, Tracer, symbol_of
from distrag.trace.tree import leaves, map_leaves

_PURE_PACKAGES = {
    "awkward",
    "dask_awkward",
    "dask_histogram",
    "numpy",
    "_operator",
    "hist",
    "vector",
    "coffea",
    "correctionlib",
    "distrag",
}
NOT_PURE = "it is not known to be pure; if it is made of Awkward calls, mark it with distrag.fuse"
UNKNOWN: Any = object()
_PARTITIONWISE = (AwkwardBlockwiseLayer, Broadcasting)


def is_pure(function: Any) -> bool:
    inner = dak_adapter.unwrapped(function)
    if dak_adapter.only_moves_data(inner):
        return False
    if isinstance(inner, Fused):
        return inner.pure
    owners = {type(inner).__module__, getattr(inner, "__module__", None) or ""}
    return (
        inner is abs or any(module.partition(".")[0] in _PURE_PACKAGES for module in owners) or hasattr(inner, "ufunc")
    )


def _is_writer(layer: Layer) -> bool:
    """dask-awkward marks the layers of `to_parquet` and the like."""
    return bool((layer.annotations or {}).get("ak_output"))


@dataclass
class SurveyedLayer:
    """A layer. If it is `fused`, `value` is what tracing it gave; else `example` is a typetracer of its partitions.

    Either is UNKNOWN where only running the layer would tell. `stage` counts the unfused layers above.
    """

    stage: int
    call: LayerCall | None = None
    fused: bool = False
    value: Any = UNKNOWN
    example: Any = UNKNOWN
    demanded: Any = UNKNOWN
    aliases: dict[Any, Any] = field(default_factory=dict)


class Survey:
    """`kept_eager` are layers that must not be fused, each with the cause. If it finds more, it is not to be used."""

    def __init__(self, graph: HighLevelGraph, trace: Trace, kept_eager: Mapping[str, Fallback]) -> None:
        self.graph, self.trace, self.kept_eager = graph, trace, dict(kept_eager)
        self.nodes: dict[str, SurveyedLayer] = {}
        self.fallbacks = list(dict.fromkeys(kept_eager.values()))
        self.projections: dict[str, tuple[Any, Any]] = {}
        self.merged: dict[str, str] = {}  # a tree that takes fused contributions, and the layer that makes them
        for name in dask_adapter.in_order(graph):
            self.nodes[name] = self._visit(name, graph.layers[name])

    def _visit(self, name: str, layer: Layer) -> SurveyedLayer:
        inputs = {key: self.nodes[key] for key in self.graph.dependencies.get(name, ()) if key in self.nodes}
        stage = max((node.stage for node in inputs.values()), default=0)
        if isinstance(layer, AwkwardInputLayer):
            return self._reader(name, layer)
        call = dask_adapter.call_of(layer, self.graph) if isinstance(layer, _PARTITIONWISE) else None
        if name not in self.kept_eager:
            if call is None or layer.annotations or not is_pure(call.function):
                self._note_if_fallback(layer)
            elif fused := self._fused(name, call, stage):
                return fused
        if isinstance(layer, AwkwardTreeReductionLayer) and not layer.split_out and inputs[layer.name_input].fused:
            self.merged[name] = layer.name_input
        if isinstance(layer, Across) and layer.fallback:
            self.fallbacks.append(layer.fallback)
        return SurveyedLayer(stage + bool(inputs), call, example=self._example(name, layer, call, inputs))

    def _fused(self, name: str, call: LayerCall, stage: int) -> SurveyedLayer | None:
        """If the layer cannot be traced, this notes why."""
        try:
            return SurveyedLayer(stage, call, fused=True, value=self._traced(call))
        except BuiltWithoutDistrag:
            raise
        except NeedsEagerLayout as reason:
            cause = Fallback(f"all that leads to {describe(call.function)}", str(reason))
            self.kept_eager.update(dict.fromkeys([name, *self._fused_above(name)], cause))
        except Unsupported as reason:
            self.fallbacks.append(Fallback(describe(call.function), str(reason)))
        except Exception as error:  # if the fault is not the tracer's, running the layer raises it again
            cause = Fallback(describe(call.function), f"tracing it raised {type(error).__name__}: {error}")
            self.fallbacks.append(cause)
        return None

    def _note_if_fallback(self, layer: Layer) -> None:
        """For a layer that is not traced. Readers and writers compute nothing, and `fuse` runs its own kernels."""
        if not isinstance(layer, _PARTITIONWISE) or _is_writer(layer):
            return
        function = layer.task.func
        inner = dak_adapter.unwrapped(function)
        if not dak_adapter.only_moves_data(inner) and not isinstance(inner, Fused):
            reason = "it has Dask annotations, or takes a delayed value" if is_pure(function) else NOT_PURE
            self.fallbacks.append(Fallback(describe(function), reason))

    def _fused_above(self, name: str) -> list[str]:
        above = dask_adapter.culled(self.graph, [name]).layers
        return [key for key in above if key in self.nodes and self.nodes[key].fused]

    def _reader(self, name: str, layer: AwkwardInputLayer) -> SurveyedLayer:
        reader = layer.io_func
        if layer.is_projectable:
            example, *self.projections[name] = reader.prepare_for_projection()  # type: ignore[assignment]
        elif layer.is_mockable:
            example = reader.mock()
        else:
            return SurveyedLayer(0)
        if getattr(reader, "return_report", False):
            return SurveyedLayer(0, example=(example, UNKNOWN))
        if isinstance(reader, Reader):
            return SurveyedLayer(0, example=example, aliases=reader.aliases)
        array = dak_adapter.array_in_memory(reader)
        return SurveyedLayer(0, example=example, aliases={} if array is None else dict(signature(array.layout).aliases))

    def _traced(self, call: LayerCall) -> Any:
        if any(self.tracer(name) is UNKNOWN for name in call.inputs):
            for name in call.inputs:  # the workers trace it, so any column may be needed
                self.want_ancestors(name)
            return UNKNOWN
        args = call.arguments(
            lambda name: copy.copy(value) if isinstance(value := self.tracer(name), Tracer) else value
        )
        return dak_adapter.traceable(call.function)(*args, **call.kwargs)

    def want_ancestors(self, name: str) -> None:
        """Every column of the nearest unfused layers, which may be this one itself."""
        stack, seen = [name], {name}
        while stack:
            node = self.nodes[stack.pop()]
            if not node.fused:
                touch_all(node.example)
            elif node.call is not None:
                stack += node.call.inputs.keys() - seen
                seen.update(node.call.inputs)

    def tracer(self, name: str) -> Any:
        """What a fused layer sees of this one."""
        node = self.nodes[name]
        if node.value is UNKNOWN and not node.fused:
            if isinstance(node.example, ak.Array):
                node.value = self.trace.source(node.example, node.aliases)
            elif isinstance(node.example, (bool, int, float, np.generic)):
                node.value = node.example
        return node.value

    def example(self, name: str) -> Any:
        """What an unfused layer sees of this one. For a fused layer, using it tells which fields to write."""
        node = self.nodes[name]
        if node.fused and node.value is not UNKNOWN and node.demanded is UNKNOWN:
            node.demanded = map_leaves(lambda x: Demand(symbol_of(x)) if isinstance(x, Symbolic) else x, node.value)
            node.example = map_leaves(self._example_of, node.demanded)
        return node.example

    def _example_of(self, leaf: Any) -> Any:
        if not isinstance(leaf, Demand):
            return UNKNOWN if id(leaf) in self.trace.sinks else leaf
        meta = leaf.symbol.meta
        if leaf.symbol.origin is None and meta.has_unknown_size:
            leaf.want_all()  # Awkward cannot track the use of a regular dimension whose size only the data tell
            return meta.example
        return leaf.tracked

    def want_all(self, names: Iterable[str]) -> None:
        for name in names:
            touch_all(self.example(name))
            for demand in leaves(self.nodes[name].demanded):
                if isinstance(demand, Demand):
                    demand.want_all()

    def _example(self, name: str, layer: Layer, call: LayerCall | None, inputs: dict[str, SurveyedLayer]) -> Any:
        examples = {key: self.example(key) for key in inputs}
        if isinstance(layer, Tree) and layer.declared is not None:
            self.want_all(inputs)
            return _or_unknown(layer.declared())
        if isinstance(layer, Across):
            return self._sketched(layer, examples)
        found = dask_adapter.literal(layer)
        if found and not inputs:
            return typetracer_of(found[0]) if isinstance(found[0], ak.Array) else UNKNOWN
        awkward_layers = (*_PARTITIONWISE, AwkwardMaterializedLayer, AwkwardTreeReductionLayer)
        runnable = isinstance(layer, awkward_layers) and not _is_writer(layer)
        if (
            runnable
            and call is not None
            and dak_adapter.only_moves_data(call.function)
            and isinstance(examples[next(iter(call.inputs))], tuple)
        ):
            return call.function(*call.arguments(examples.__getitem__))
        if (
            runnable
            and not any(x is UNKNOWN for x in leaves(examples))
            and (call is not None or not isinstance(layer, _PARTITIONWISE))
        ):
            try:
                with np.errstate(all="ignore"):
                    result = self._run_on_examples(name, layer, call, examples)
            except Exception:  # many functions cannot run without data; they get every column instead
                result = UNKNOWN
            if isinstance(result, ak.Array) and ak.backend(result) == "typetracer":
                if isinstance(layer, AwkwardMaterializedLayer) and len(inputs) > 1:
                    self.want_all(inputs)  # the result stands for only one of them
                return result
            if isinstance(result, (bool, int, float, np.generic)) and call is None:
                self.want_all(inputs)
                return result
        self.want_all(inputs)
        if call is not None and isinstance(call.function, Applied):
            return _or_unknown(call.function.declared())
        declared = dak_adapter.declared_type(name)
        return UNKNOWN if declared is None or declared.layout.is_unknown else typetracer_of(declared)

    def _sketched(self, layer: Across, examples: dict[str, Any]) -> Any:
        given = [examples[name] for name in layer.previous_layer_names]
        if isinstance(layer.sketch, Declared) or any(x is UNKNOWN for x in given):
            self.want_all(examples)
            return _or_unknown(layer.sketch()) if isinstance(layer.sketch, Declared) else UNKNOWN
        result = layer.sketch(*given)
        if is_typetracer(result) and isinstance(result, ak.Array):
            return result
        self.want_all(examples)
        return typetracer_of(result) if isinstance(result, ak.Array) else UNKNOWN

    @staticmethod
    def _run_on_examples(name: str, layer: Any, call: LayerCall | None, examples: dict[str, Any]) -> Any:
        if call is not None:
            return call.function(*call.arguments(lambda key: copy.copy(examples[key])), **call.kwargs)
        if isinstance(layer, AwkwardTreeReductionLayer):
            layer = layer.mock()
        return dask_adapter.run_first_task(layer, name, examples)


def _or_unknown(example: Any) -> Any:
    return example if isinstance(example, (ak.Array, np.generic)) else UNKNOWN
