"""The fused layers of a graph as one query."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from distrag.compiler.ir.expr import Unsupported
from distrag.engine.query import Query
from distrag.graphs import dak_adapter
from distrag.graphs.dask_adapter import LayerCall, LayerInput
from distrag.scheduler.tasks import Packed
from distrag.trace.planning import Routine, build_routine, require_within_limit
from distrag.trace.recorder import Trace
from distrag.trace.rowwise import is_rowwise
from distrag.trace.sinks.demand import Demand, Fields
from distrag.trace.tracer import Symbolic, Tracer, symbol_of
from distrag.trace.tree import leaves


class Subgraph:
    """Some layers' own functions, in order, as a function of the layers that they read.

    `outputs` gives, for each layer that is asked for, the fields that are read of it; None stands for all.
    """

    def __init__(
        self, inputs: list[str], steps: dict[str, LayerCall], outputs: list[tuple[str, frozenset[Fields] | None]]
    ) -> None:
        self.inputs, self.outputs = inputs, outputs
        self._steps = Packed("steps", steps)

    @property
    def steps(self) -> dict[str, LayerCall]:
        """They are most of a plan. A worker opens them only if the planned routine does not suit its rows."""
        steps: dict[str, LayerCall] = self._steps.opened()
        return steps

    def __call__(self, *values: Any) -> tuple[Any, ...]:
        known = self.layers(values, None)
        return tuple(known[name] for name, _ in self.outputs)

    def layers(self, values: Sequence[Any], trace: Trace | None) -> dict[str, Any]:
        """What each layer gives, for arrays or for the tracers of a `trace`."""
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
        return known


class LayerQuery(Query):
    function: Subgraph

    def traced(self, trace: Trace, inputs: Sequence[Any]) -> Routine:
        require_within_limit(len(self.function.steps))
        known = self.function.layers(inputs, trace)
        results = [
            Demand(symbol_of(x), wanted) if isinstance(x := known[name], Tracer) and wanted is not None else x
            for name, wanted in self.function.outputs
        ]
        return self.routine(trace, results, known)

    def routine(self, trace: Trace, results: Sequence[Any], known: Mapping[str, Any]) -> Routine:
        """`known` holds what tracing each layer gave."""
        routine = build_routine(trace, tuple(results))
        # A contribution is made to be merged however the rows are cut. So what counts is what it is made from.
        makers = [self.function.steps[name] for name, _ in self.function.outputs[: len(self.merges)]]
        given = [known[x.layer] for call in makers for x in call.args if isinstance(x, LayerInput)]
        arrays = [known[name] for name, _ in self.function.outputs[len(self.merges) :]]
        symbols = [symbol_of(x) for x in leaves([given, arrays]) if isinstance(x, Symbolic)]
        is_plain = all(isinstance(x, Tracer) for x in arrays) and not routine.steps and bool(symbols)
        may_recut = is_plain and not any(merge.by_partition for merge in self.merges)
        routine.is_rowwise = may_recut and is_rowwise(trace, symbols)
        return routine
