"""For `pure=True`: keeps a call's routine, and runs it again for equal arguments without running the function."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import awkward as ak
import boost_histogram as bh
import numpy as np

from distrag.trace.deferred.evaluation import Refusal, Schedule
from distrag.trace.deferred.nodes import Graph, Node
from distrag.trace.deferred.operands import in_memory
from distrag.trace.deferred.recording import Recording
from distrag.trace.recorder import length_classes
from distrag.trace.standins import histograms
from distrag.trace.standins.base import StandIn
from distrag.trace.standins.numeric import DeferredFlat
from distrag.trace.tree import leaves, map_leaves


class Replay(NamedTuple):
    """`arguments` and `constants` give the routine's sources. `lengths` must hold, if the function used any."""

    schedule: Schedule
    arguments: dict[int, int]
    constants: dict[int, ak.Array]
    lengths: list[int] | None
    baggage: list[Any]  # what the function added to that of its arguments

    def run(self, recording: Recording, arrays: Sequence[ak.Array]) -> Any:
        recording.operands.baggage.objects += self.baggage
        inputs = {**self.constants, **{source: arrays[k] for source, k in self.arguments.items()}}
        result = recording.evaluator.execute(self.schedule.routine, inputs, ())[0]
        return map_leaves(recording.evaluator.with_real_attrs, result) if recording.operands.baggage.objects else result


def _key_of(x: Any) -> Any:
    if isinstance(x, ak.Array):
        return ak.Array
    if isinstance(x, (tuple, list)):
        return (type(x), *map(_key_of, x))
    if isinstance(x, dict):
        return (type(x), *x, *map(_key_of, x.values()))
    if isinstance(x, np.ndarray) and type(x) is np.ndarray and not x.dtype.hasobject:
        return x.dtype, x.shape, hashlib.blake2b(x.tobytes()).digest()
    return type(x), repr(x) if isinstance(x, (float, complex, np.generic)) else x


def key_of(recording: Recording, function: Any, arguments: Any, arrays: Sequence[ak.Array]) -> tuple[Any, ...] | None:
    """None if an argument cannot be compared with those of later calls."""
    key: tuple[Any, ...] = (function, *[recording.operands.storage_of(array)[:2] for array in arrays])
    if arrays is not arguments[0] or len(arrays) > 1:
        identities = list(map(id, arrays))
        key += (_key_of(arguments), length_classes(arrays), *map(identities.index, identities))
    try:
        hash(key)
    except TypeError:
        return None
    return key


def replay_of(recording: Recording, result: Any, arrays: Sequence[ak.Array], slots: int) -> Replay | None:
    """None if the call was more than one routine, whose outputs make the result. The arguments took `slots`."""
    given = [recording.argument(array)._operand() for array in arrays]
    if recording.used_values or recording.used_baggage or any(node.call for node in given):
        return None
    nodes: dict[int, Node] = {}
    for leaf in leaves(result):
        if isinstance(leaf, StandIn):
            if leaf._recording is not recording or issubclass(type(leaf), DeferredFlat):
                return None
            nodes[id(leaf)] = leaf._operand()
        elif isinstance(leaf, bh.Histogram) and id(leaf) not in nodes and histograms.is_waiting(leaf):
            if (node := histograms.as_one_node(leaf)) is None:
                return None
            nodes[id(leaf)] = node
    if any(node.meta and node.meta.has_records for node in recording.evaluator.divide(nodes.values())[1]):
        return None
    graph = Graph([*nodes.values(), *recording.unchecked], recording.evaluator.storage_of)

    def results_of(made: list[Any], history_of: Callable[[Any], Any]) -> Any:
        tree = map_leaves(lambda x: made[graph.places[nodes[id(x)]]] if id(x) in nodes else x, result)
        return tree, [history_of(made[graph.places[node]]) for node in recording.unchecked]

    schedule = recording.evaluator.schedule(graph, results_of, {})
    if isinstance(schedule, Refusal):
        return None
    read = {source: graph.distinct[place] for source, place in schedule.sources.items()}
    return Replay(
        schedule,
        {source: given.index(node) for source, node in read.items() if node in given},
        {source: in_memory(node.value) for source, node in read.items() if node not in given},
        list(map(len, arrays)) if recording.used_lengths or any(node not in given for node in read.values()) else None,
        recording.operands.baggage.objects[slots:],
    )
