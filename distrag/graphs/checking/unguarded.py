"""Checks for the layers that distrag did not build: those from before `enable`, and those of other libraries."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import awkward as ak
import dask_awkward as dak
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask_awkward.layers import AwkwardBlockwiseLayer, AwkwardInputLayer, AwkwardMaterializedLayer

from distrag.graphs import dak_adapter, dask_adapter
from distrag.graphs.building import calls, indexing
from distrag.graphs.checking.meetings import Meeting, Pairing
from distrag.graphs.layers import Applied, Guard, Guarded
from distrag.patches import ENABLED, Patch
from distrag.trace.recorder import name_of
from distrag.trace.tracer import Tracer, symbol_of
from distrag.trace.types import parts

_BY_AXIS = (ak.sort, ak.argsort, ak.combinations, ak.argcombinations, ak.local_index, ak.pad_none)
_BY_TYPE = (ak.run_lengths, ak.ravel, ak.flatten, ak.unflatten, operator.getitem)
_IS_CHECKED = "_distrag_checked_divisions"


class BuiltWithoutDistrag(NotImplementedError):
    """A layer would give an answer for each partition, where eager Awkward gives one for the whole array."""

    @classmethod
    def by(cls, function: Any) -> BuiltWithoutDistrag:
        return cls(
            f"{name_of(function)} was called while distrag was not enabled, so its answer would depend on where each "
            "partition ends. Call distrag.enable() before you build the graph; or, to treat each partition alone, "
            "give your own function to map_partitions"
        )


def _has_several_leaves(array: ak.Array) -> bool:
    return any(len(getattr(part, "contents", ())) > 1 for part in parts(array.layout.form.type))


def _spans_partitions(function: Any, axis: Any, args: Sequence[Any], is_lazy: Sequence[bool]) -> bool:
    array = args[0]
    if function in _BY_AXIS:
        return (calls.depth_of_axis(array, axis) or 0) <= 0
    if function is ak.run_lengths:
        return bool(array.layout.minmax_depth[0] == 1)
    if function in (ak.ravel, ak.flatten):
        return axis is None and _has_several_leaves(array)
    if function is ak.drop_none:
        return bool(array.layout.is_option and not calls.depth_of_axis(array, axis))
    if function is ak.unflatten:
        return not is_lazy[1] and calls.depth_of_axis(array, axis) == 0
    if function is operator.getitem:
        return isinstance(args[1], ak.Array) and is_lazy[1] and indexing.lists_positions(args[1])
    rows = calls.along_rows(args, right=True)
    return any(not lazy and any(x is row for row in rows) and len(x) > 1 for x, lazy in zip(args, is_lazy, strict=True))


@dataclass(frozen=True)
class _FirstAxis:
    """Refuses a call along the first axis. Whether it is one depends on the types of its arguments."""

    function: Any
    axis: Any
    lazy: frozenset[int]

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        examples = [symbol_of(x).meta.example if isinstance(x, Tracer) else x for x in inputs]
        if _spans_partitions(self.function, self.axis, examples, [k in self.lazy for k in range(len(inputs))]):
            raise BuiltWithoutDistrag.by(self.function)
        return inputs


def _rule_of(function: Any, options: Mapping[str, Any]) -> Pairing | None:
    if function is ak.unflatten:
        return Pairing.COUNTS if options["axis"] == 0 else None
    return Pairing.MASK if function is operator.getitem else Pairing.BROADCAST


def _is_cut_later(graph: HighLevelGraph, name: str) -> bool:
    """Whether a layer below this one may rely on its divisions, which dask-awkward keeps even when rows are dropped."""
    below, seen = [name], {name}
    for current in below:
        for each in graph.dependents[current] - seen:
            if isinstance(graph.layers[each], AwkwardMaterializedLayer) and not each.startswith("concatenate"):
                return True
            below.append(each)
            seen.add(each)
    return False


def _may_have_dropped_rows(graph: HighLevelGraph, name: str) -> bool:
    """Whether dask-awkward's own `drop_none` is among the layers whose divisions this one has kept."""
    above, seen = [name], {name}
    for current in above:
        layer, inputs = graph.layers[current], graph.dependencies.get(current, set())
        if not isinstance(layer, AwkwardBlockwiseLayer) or isinstance(layer.task.func, Applied):
            continue
        called, options = dak_adapter.awkward_call(layer.task.func, layer.task.kwargs) or (None, {})
        for example in map(dak_adapter.declared_type, inputs if called is ak.drop_none else ()):
            axis = options.get("axis")
            if (axis or 0) <= 0 if example is None else _spans_partitions(called, axis, [example], [True]):
                return True
        above += inputs - seen
        seen |= inputs
    return False


@ENABLED.wraps("Divisions that dask-awkward kept after `drop_none` count as unknown.")
def _patches() -> Iterator[Patch]:
    def checked(original: property) -> property:
        def divisions(array: dak.Array) -> Any:
            found = original.__get__(array)
            if _IS_CHECKED not in vars(array):
                vars(array)[_IS_CHECKED] = True
                is_built = isinstance(array.dask, HighLevelGraph)  # a persisted collection has a plain dict
                if is_built and None not in found and _may_have_dropped_rows(array.dask, array.name):
                    dak_adapter.set_divisions(array, found := (None,) * len(found))
            return found

        return property(divisions)

    yield dak.Array, "divisions", checked


def _check_slice(graph: HighLevelGraph, name: str) -> None:
    """dask-awkward's own takes rows if it ends before it starts, and stops at a partition that its step skips."""
    if shares := dak_adapter.shares_of_slice(graph.layers[name]):
        (above,), (last, rows) = graph.dependencies[name], shares[-1]
        may_stop_early = rows.step > 1 and (above, last + 1) in graph.layers[above].get_output_keys()
        if may_stop_early or any(rows.stop < 0 for _, rows in shares):
            raise BuiltWithoutDistrag.by(operator.getitem)


def _guards_for(graph: HighLevelGraph, name: str) -> tuple[Guard, ...]:
    """There are none for a function of the user's own, which sees one partition on purpose."""
    layer = graph.layers[name]
    if not isinstance(layer, AwkwardBlockwiseLayer) or isinstance(layer, AwkwardInputLayer):
        return ()
    function = layer.task.func
    if isinstance(function, (Applied, Guarded)):
        return ()
    places = tuple(k for k, (_, count) in dask_adapter.inputs_of(layer).items() if count > 1)
    if not places:
        return ()
    guards: list[Guard] = []
    rule = None
    if found := dak_adapter.awkward_call(function, layer.task.kwargs):
        called, options = found
        rule = _rule_of(called, options)
        if called is operator.getitem:
            is_in_doubt = len(places) > 1
        elif called is ak.drop_none:
            is_in_doubt = _is_cut_later(graph, name)
        else:
            has_rows = any(isinstance(x, (np.ndarray, ak.Array, list)) for x, _ in layer.indices)
            is_in_doubt = has_rows or called in (*_BY_AXIS, *_BY_TYPE)
        if is_in_doubt:
            guards.append(_FirstAxis(called, options.get("axis"), frozenset(places)))
    elif dak_adapter.method_of(function) or dak_adapter.is_lookup(dak_adapter.unwrapped(function)):
        rule = Pairing.BROADCAST
    if rule and len(places) > 1:
        guards.append(Meeting(name, rule, places))
    for k, columns in enumerate(dak_adapter.columns_of_fills(function, len(layer.indices))):
        guards.append(Meeting(f"{name}/{k}", Pairing.EQUAL, tuple(place for place in places if place in columns)))
    return tuple(guards)


def guarded(graph: HighLevelGraph) -> HighLevelGraph:
    layers: dict[str, Any] = dict(graph.layers)
    for name, layer in layers.items():
        _check_slice(graph, name)
        if guards := _guards_for(graph, name):
            layers[name] = dask_adapter.altered(layer, Guarded(layer.task.func, guards))
    return HighLevelGraph(layers, graph.dependencies)
