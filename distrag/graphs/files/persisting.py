"""`persist`: a collection's columns stay on the workers."""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Sequence
from typing import Any

import dask
import dask_awkward as dak
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask_awkward.layers import AwkwardBlockwiseLayer, AwkwardInputLayer

from distrag import settings as configuration
from distrag.columns import awkward_adapter
from distrag.graphs import dak_adapter, dask_adapter
from distrag.graphs.dask_adapter import LayerCall, LayerInput
from distrag.graphs.files.inputs_adapter import FileInput, source_of
from distrag.graphs.files.residences import Residence, held_by, residence_of
from distrag.graphs.survey import is_pure
from distrag.partition.reader import Reader
from distrag.partition.resident import Shard
from distrag.patches import AFTER_PERSIST, ENABLED
from distrag.scheduler import grouping
from distrag.scheduler.members import current_client
from distrag.scheduler.roles import Role

_PERSISTED = "persisted-"
# With two, a lost worker's share goes to two others.
_SHARDS_FOR_A_SLOT = 2
# Before an adaptive cluster has a worker, nothing tells how many it will have.
_SHARDS_WITHOUT_WORKERS = 64


def persist(events: Any) -> Any:
    """The same collection, with its columns kept on the workers' GPUs, or in the memory of CPU workers.

    Each column is loaded when a query first needs it. Dropping the collection frees the memory.
    """
    if not isinstance(events, dak.Array):
        raise TypeError(f"persist takes a dask-awkward array, not {type(events).__name__}")
    if not (ENABLED.has_begun or AFTER_PERSIST.has_begun):
        AFTER_PERSIST.begin()
    client, graph = current_client(), dask_adapter.culled(events.dask, [events.name])
    inputs = {name: layer for name, layer in graph.layers.items() if isinstance(layer, AwkwardInputLayer)}
    held = held_by(graph)
    sources = {name: held[name].source if name in held else source_of(layer) for name, layer in inputs.items()}
    files = {name: source for name, source in sources.items() if isinstance(source, FileInput)}
    steps = [layer for name, layer in graph.layers.items() if name not in inputs]
    if len(files) < len(inputs) or not files or not all(map(_fuses, steps)):
        return _materialised(events, client)
    name = f"{_PERSISTED}{uuid.uuid4().hex}"
    call = LayerCall(_same, (LayerInput(events.name),), {}, {events.name: events.npartitions})
    layer = AwkwardBlockwiseLayer.from_blockwise(dask_adapter.layer_of(name, call))
    layer.residences = [
        residence_of(key, source, client) or _settled(key, source, client) for key, source in files.items()
    ]
    graph = HighLevelGraph({**graph.layers, name: layer}, {**graph.dependencies, name: {events.name}})
    return dak.Array(graph, name, dak_adapter.meta_of(events), events.divisions)


def _same(partition: Any) -> Any:
    """Its layer keeps the residences for as long as any collection comes from it."""
    return partition


def _settled(input_name: str, source: FileInput, client: Any) -> Residence:
    bounds, places = _placed(grouping.rows_of(*source), client)
    return Residence(input_name, source, bounds, [_shard(client, place) for place in places], client)


def _fuses(layer: Any) -> bool:
    return isinstance(layer, AwkwardBlockwiseLayer) and not layer.annotations and is_pure(layer.task.func)


def _placed(rows: np.ndarray, client: Any) -> tuple[list[int], list[str | None]]:
    """Each worker gets rows in proportion to its slots. Beside GPUs, CPU workers would hold every query up."""
    slots = grouping.slots(client, configuration.current())
    on_gpus = [slot for slot in slots if slot.is_gpu]
    places = [slot.address for slot in on_gpus or slots]
    places = places * _SHARDS_FOR_A_SLOT if len(places) > 1 else places or [None] * _SHARDS_WITHOUT_WORKERS
    bounds = grouping.even_bounds(rows, len(places))
    return bounds, places[: len(bounds) - 1]


def _shard(client: Any, address: str | None, arrays: Sequence[Any] | None = None) -> Any:
    if client is None:
        return Shard(arrays)
    placement = {"workers": [address], "allow_other_workers": True} if address else {}
    with dask.annotate(**Role.SHARD.annotations):
        return client.submit(Shard, arrays, key=f"resident-shard-{uuid.uuid4().hex}", **placement)


def _materialised(events: dak.Array, client: Any) -> dak.Array:
    """What comes from no file, or through a step that is not fused, is computed once and kept whole on the hosts."""
    bounds, places = _placed(np.ones(events.npartitions), client)
    computed = events.persist()
    parts = dask_adapter.values_of(computed.dask, computed.__dask_keys__())
    spans = list(itertools.pairwise(bounds))
    shards = [_shard(client, place, parts[start:stop]) for (start, stop), place in zip(spans, places, strict=True)]
    name, meta = f"{_PERSISTED}{uuid.uuid4().hex}", dak_adapter.meta_of(events)
    reader = Reader(meta.layout.form, None, behavior=meta.behavior, attrs=awkward_adapter.attrs_of(meta))
    residence = Residence(name, FileInput(reader, [()] * events.npartitions), bounds, shards, client)
    arguments = [
        [dask_adapter.reference(residence.key_of(k)), k - start] for start, stop in spans for k in range(start, stop)
    ]
    layers = {residence.layer: residence.as_layer(), name: dask_adapter.task_layer(name, _partition_of, arguments)}
    layers[name].residences = [residence]
    return dak.Array(
        HighLevelGraph(layers, {residence.layer: set(), name: {residence.layer}}), name, meta, events.divisions
    )


def _partition_of(shard: Shard, k: int) -> Any:
    assert shard.arrays is not None
    return shard.arrays[k]
