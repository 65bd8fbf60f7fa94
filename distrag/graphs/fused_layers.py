"""Makes the layers of a rewritten graph: fused tasks with their tree of merges, and the inputs that are left."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Sequence
from typing import Any

from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask_awkward.layers import AwkwardInputLayer
from tlz import identity

from distrag.engine.reports import Expected
from distrag.graphs import dak_adapter, dask_adapter, reductions
from distrag.graphs.dask_adapter import LayerCall, LayerInput, layer_of, single_task
from distrag.graphs.files.inputs_adapter import FileInput
from distrag.graphs.files.residences import Residence, residence_of
from distrag.graphs.layer_query import LayerQuery
from distrag.graphs.layers import Tree
from distrag.graphs.names import label_of
from distrag.partition.reader import Reader
from distrag.scheduler import grouping
from distrag.scheduler.roles import Role
from distrag.scheduler.tasks import MeasuredInput, Packed, Share, merge_all, run_query, take_from_shard
from distrag.settings import Settings
from distrag.trace.sinks.sink import Merge

# Dask queues tasks, whatever they depend on, once there are more than this many for each thread.
_QUEUED_FROM = 2
_THREADS_WITHOUT_A_CLIENT = 32
# Large results are merged in smaller groups than `fan_in`, down to pairs.
_BYTES_IN_A_MERGE = 1 << 30


class FusedLayers:
    """`layers` and `dependencies` start as the graph's own. `expected` tells a report which tasks will send one."""

    def __init__(self, layers: dict[str, Any], dependencies: dict[str, Any], settings: Settings, client: Any) -> None:
        self.layers, self.dependencies, self.settings, self.client = layers, dependencies, settings, client
        self.slots = grouping.slots(client, settings)
        self.expected: dict[str, Expected] = {}
        self.roles: dict[str, Role] = {}

    def source(self, name: str) -> FileInput | None:
        layer = self.layers[name]
        is_ours = isinstance(layer, AwkwardInputLayer) and isinstance(layer.io_func, Reader)
        return FileInput(layer.io_func, layer.inputs) if is_ours else None

    def add(self, query: LayerQuery, inputs: dict[str, int], trees: Sequence[str], arrays: Sequence[str]) -> str:
        """`trees` are merged across partitions; `arrays` are wanted partition by partition. Gives the tasks' layer."""
        partitions = max(inputs.values())
        scanned = next((name for name, count in inputs.items() if count == partitions and self.source(name)), None)
        others = {name: count for name, count in inputs.items() if name != scanned}
        source = self.source(scanned) if scanned else None
        residence = residence_of(scanned, source, self.client) if scanned and source else None
        bounds: Sequence[int] = range(partitions + 1)
        reader, position = None, 0
        if scanned and source:
            reader, position = source.reader, list(inputs).index(scanned)
            if not arrays and set(others.values()) <= {1}:
                bounds = residence.bounds if residence else grouping.task_bounds(grouping.sizes_of(*source), self.slots)
        outputs = [(name, fields and sorted(fields)) for name, fields in query.function.outputs]
        token = tokenize(outputs, self.settings, repr(bounds), residence and residence.name, reader and reader.state)
        prefix = "resident-fused" if residence else "read-fused" if source else "fused"
        task = f"{prefix}-{label_of([*trees, *arrays])}-{token}"
        is_only = not trees and len(arrays) == 1
        name = arrays[0] if is_only and not residence else task
        shares = _Shares(bounds, source, residence)
        self._add_tasks(name, run_query, shares, Packed(task, (query, reader, position)), others)
        self.expected[task] = Expected(len(shares), scanned, name)

        contributions = f"contributions-of-{task}" if arrays else task
        if is_only and residence:
            self._map(arrays[0], identity, task, partitions)
        for k, part in enumerate([contributions, *arrays] if arrays and not is_only else []):
            self._map(part, operator.itemgetter(k), task, partitions)
        if trees:
            merged = f"merge-{label_of(trees)}-{token}"
            together = Merge(functools.partial(merge_all, merged, query.merges))
            fan_in = min(max(_BYTES_IN_A_MERGE // max(query.planned_bytes(), 1), 2), self.settings.fan_in)
            self.layers[merged] = Tree(merged, contributions, len(shares), together, fan_in)
            self.dependencies[merged], self.expected[merged] = {contributions}, Expected(len(self.layers[merged]))
            for k, tree in enumerate(trees):
                finish = functools.partial(reductions.finish_one, k, query.merges[k])
                self.layers[tree], self.dependencies[tree] = single_task(tree, finish, merged), {merged}
        return name

    def expected_of(self, culled: Any) -> dict[str, Expected]:
        """For a graph that needs only some partitions."""
        return {k: x._replace(tasks=len(culled.layers.get(x.layer or k, ()))) for k, x in self.expected.items()}

    def with_roles(self, graph: HighLevelGraph) -> HighLevelGraph:
        """Last of all, because Dask does not fuse layers whose annotations differ."""
        layers = dict(graph.layers)
        for name in self.roles.keys() & layers.keys():
            layers[name] = copy.copy(layers[name])
            layers[name].annotations = {**(layers[name].annotations or {}), **self.roles[name].annotations}
        return HighLevelGraph(layers, graph.dependencies, graph.key_dependencies)

    def finish_input(self, name: str) -> None:
        """For an input that is still read as arrays."""
        layer, source = self.layers[name], self.source(name)
        count, residence = len(layer.inputs), source and residence_of(name, source, self.client)
        if source and residence:
            token = tokenize(name, residence.name, sorted(source.reader.request.columns, key=repr))
            task = f"resident-to-array-{token}"
            shares = _Shares(range(count + 1), source, residence)
            self._add_tasks(task, take_from_shard, shares, Packed(task, (source.reader, self.settings)), {})
            self._map(name, identity, task, count)
            self.expected[task] = Expected(count, name)
        elif not layer.produces_tasks and not dak_adapter.is_bookkeeping(layer):
            function = MeasuredInput(name, layer.io_func)
            self.layers[name] = dak_adapter.input_layer(name, function, list(enumerate(layer.inputs)))
            self.expected[name] = Expected(count, name)

    def _map(self, name: str, function: Any, source: str, partitions: int) -> None:
        self.layers[name] = layer_of(name, LayerCall(function, (LayerInput(source),), {}, {source: partitions}))
        self.dependencies[name] = {source}

    def _add_tasks(self, name: str, function: Any, shares: _Shares, plan: Packed, inputs: dict[str, int]) -> None:
        """Many tasks depend on the plan, which Dask then sends to each worker once. A few carry it themselves:
        Dask would put them all on the first worker that has it."""
        self.dependencies[name], carried = set(inputs), plan
        self.roles[name] = Role.RESIDENT if shares.residence else Role.QUERY
        threads = sum(slot.threads for slot in self.slots) if self.client else _THREADS_WITHOUT_A_CLIENT
        if len(shares) > _QUEUED_FROM * threads:
            key = f"plan-for-{plan.name}"
            self.layers[key], self.dependencies[key] = dask_adapter.data_layer({key: plan}), set()
            self.dependencies[name].add(key)
            carried = dask_adapter.reference(key)
        if shares.residence is None:
            call = LayerCall(function, (carried, None, *map(LayerInput, inputs)), {}, inputs)
            self.layers[name] = layer_of(name, call, dask_adapter.Each(name, shares))
            return
        residence = shares.residence
        self.layers[residence.layer], self.dependencies[residence.layer] = residence.as_layer(), set()
        self.dependencies[name].add(residence.layer)
        arguments = [
            [share, carried, dask_adapter.reference(residence.key_of(share.numbers.start))]
            + [dask_adapter.reference((other, k if count > 1 else 0)) for other, count in inputs.items()]
            for k, share in enumerate(shares)
        ]
        self.layers[name] = dask_adapter.task_layer(name, function, arguments)


class _Shares(Sequence[Share]):
    """Made as they are asked for, so that a graph holds each partition once."""

    def __init__(self, bounds: Sequence[int], source: FileInput | None, residence: Residence | None) -> None:
        self.bounds, self.partitions, self.residence = bounds, source and source.partitions, residence

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, k: Any) -> Any:
        numbers = range(self.bounds[k], self.bounds[k + 1])
        if self.partitions is None:
            return Share(numbers)
        if self.residence is None:
            return Share(numbers, self.partitions[numbers.start : numbers.stop])
        held = self.residence.held_with(numbers.start)
        return Share(numbers, self.partitions[held.start : held.stop], self.residence.name, held)
