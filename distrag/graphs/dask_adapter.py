"""Every use of Dask's private names: reading layers, and making new ones."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from dask._task_spec import Alias, DataNode, GraphNode, Task, TaskRef, convert_legacy_graph, parse_input
from dask.base import _extract_graph_and_keys
from dask.blockwise import Blockwise, BlockwiseDep, blockwise, blockwise_token
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.local import get_sync


class LayerInput:
    """Stands, among a call's arguments, for the matching partition of a layer."""

    def __init__(self, layer: str) -> None:
        self.layer = layer


class LayerCall(NamedTuple):
    """What a layer does to each partition. `inputs` gives the number of partitions of each layer that it reads."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: dict[str, int]

    @property
    def partitions(self) -> int:
        return max(self.inputs.values())

    def arguments(self, value_of: Callable[[str], Any]) -> tuple[Any, ...]:
        return tuple(value_of(x.layer) if isinstance(x, LayerInput) else x for x in self.args)


def graph_of(collections: list[Any]) -> tuple[Any, list[Any]]:
    graph, keys = _extract_graph_and_keys(collections)
    return graph, keys


def culled(graph: HighLevelGraph, names: Sequence[str]) -> HighLevelGraph:
    """As `cull_layers`, but in linear time, and in the layers' own order, which decides what error is the earliest."""
    kept, stack = set(names), list(names)
    while stack:
        fresh = graph.dependencies[stack.pop()] - kept
        kept |= fresh
        stack += fresh
    layers = {name: layer for name, layer in graph.layers.items() if name in kept}
    return HighLevelGraph(layers, {name: graph.dependencies[name] for name in layers})


def with_layer(name: str, layer: Any, inputs: Sequence[Any]) -> HighLevelGraph:
    """As `from_collections`, which looks at each layer again in Python, and so is slow for a long chain of calls."""
    graphs = [x.__dask_graph__() for x in inputs]
    if not all(isinstance(graph, HighLevelGraph) for graph in graphs):
        return HighLevelGraph.from_collections(name, layer, dependencies=inputs)
    own = HighLevelGraph({name: layer}, {name: {key for x in inputs for key in x.__dask_layers__()}})
    whole = HighLevelGraph({}, {})
    for part in [*graphs, own] if len(graphs) == 1 else [own, *graphs]:
        whole.layers.update(part.layers)  # type: ignore[attr-defined]
        whole.dependencies.update(part.dependencies)  # type: ignore[attr-defined]
    return whole


def in_order(graph: HighLevelGraph) -> list[str]:
    """Each layer after those it reads, and otherwise in the order in which they were made."""
    order: dict[str, None] = {}
    place = {name: k for k, name in enumerate(graph.layers)}
    stack = list(graph.layers)[::-1]
    while stack:
        waiting = [name for name in graph.dependencies.get(stack[-1], ()) if name not in order and name in place]
        if waiting:
            stack += sorted(waiting, key=place.__getitem__, reverse=True)
        else:
            order[stack.pop()] = None
    return list(order)


def literal(layer: Layer) -> list[Any]:
    """The first value of a layer that holds plain data, as `delayed(x)` and `persist` make; else nothing."""
    if type(layer) is not MaterializedLayer or not len(layer):
        return []
    key = next(iter(layer))
    node = convert_legacy_graph({key: layer[key]}).get(key)  # a future is its own alias, and is dropped
    return [node.value] if isinstance(node, DataNode) else []


def call_of(layer: Layer, graph: HighLevelGraph) -> LayerCall | None:
    """None for a layer that is more than one function mapped over partitions."""
    if (
        not isinstance(layer, Blockwise)
        or len(layer.output_indices) != 1
        or layer.io_deps
        or layer.new_axes
        or layer.concatenate
    ):
        return None
    given: dict[Any, Any] = {}
    inputs = {}
    for k, (value, index) in enumerate(layer.indices):
        if index is not None:
            if index != layer.output_indices:
                return None
            inputs[str(value)] = layer.numblocks[str(value)][0]
            value = LayerInput(str(value))
        elif isinstance(value, TaskRef):
            found = literal(graph.layers[value.key]) if isinstance(value.key, str) and value.key in graph.layers else []
            if not found:
                return None
            value = found[0]
        given[blockwise_token(k)] = value
    task = layer.task
    if not inputs or not all(isinstance(arg, (TaskRef, Alias)) and arg.key in given for arg in task.args):
        return None
    if any(isinstance(value, (GraphNode, TaskRef)) for value in task.kwargs.values()):
        return None
    return LayerCall(task.func, tuple(given[arg.key] for arg in task.args), dict(task.kwargs), inputs)


class Each(BlockwiseDep):
    """An argument that differs from task to task. `name` must tell it from every other."""

    produces_tasks = False

    def __init__(self, name: str, items: Sequence[Any]) -> None:
        self.name, self.items, self.numblocks = name, items, (len(items),)

    def __getitem__(self, index: tuple[int, ...]) -> Any:
        return self.items[index[0]]

    def __dask_tokenize__(self) -> str:
        return self.name


def layer_of(name: str, call: LayerCall, first: Each | None = None) -> Blockwise:
    """With `first`, the function takes its item before the other arguments."""
    pairs: list[Any] = [first, "i"] if first else []
    for arg in call.args:
        pairs += [arg.layer, "i"] if isinstance(arg, LayerInput) else [arg, None]
    counts = {layer: (count,) for layer, count in call.inputs.items()}
    layer: Blockwise = blockwise(call.function, name, "i", *pairs, numblocks=counts, **call.kwargs)
    return layer


def inputs_of(layer: Blockwise) -> dict[int, tuple[str, int]]:
    """The layers that it reads and their numbers of partitions, by their places among its function's arguments."""
    pairs = enumerate(layer.indices)
    return {k: (str(name), layer.numblocks[str(name)][0]) for k, (name, index) in pairs if index is not None}


def altered(layer: Blockwise, function: Callable[..., Any], inputs: Mapping[int, tuple[str, int]] | None = None) -> Any:
    """A copy with another function, and maybe other `inputs`, which are as `inputs_of` gives them."""
    result = copy.copy(layer)
    vars(result).pop("_cached_dict", None)
    result.task = Task(layer.task.key, function, *layer.task.args, **layer.task.kwargs)
    if inputs is not None:
        result.indices = tuple(
            (inputs[k][0] if k in inputs else x, index) for k, (x, index) in enumerate(layer.indices)
        )
        result.numblocks = {name: (count,) for name, count in inputs.values()}
    return result


class _Direct(Blockwise):
    """Makes each task in one step. Dask makes it anew for each argument, which takes four times as long."""

    @property
    def _dict(self) -> Any:
        if not self.is_materialized():
            self._cached_dict = {"dsk": self._tasks()}
        return self._cached_dict["dsk"]

    def _tasks(self) -> dict[Any, Any]:
        task, given = self.task, {blockwise_token(k): pair for k, pair in enumerate(self.indices)}
        pairs = [given[arg.key] if isinstance(arg, Alias) else (arg, None) for arg in task.args]
        numbers = [k for (k,) in self.output_blocks or ()] or range(len(self))

        def argument(source: Any, k: int) -> Any:
            k = k if self.numblocks[source][0] > 1 else 0
            return parse_input(self.io_deps[source][k,]) if source in self.io_deps else TaskRef((source, k))

        tasks = {}
        for k in numbers:
            args = [value if index is None else argument(value, k) for value, index in pairs]
            tasks[self.output, k] = Task((self.output, k), task.func, *args, _data_producer=task.data_producer)
        return tasks


def with_direct_layers(graph: HighLevelGraph) -> HighLevelGraph:
    """The same tasks, made sooner where a layer maps one function over partitions."""
    layers = dict(graph.layers)
    for name, layer in graph.layers.items():
        if type(layer) is Blockwise and _is_plain_map(layer):
            layers[name] = object.__new__(_Direct)
            vars(layers[name]).update(vars(layer))
    return HighLevelGraph(layers, graph.dependencies, graph.key_dependencies)


def _is_plain_map(layer: Blockwise) -> bool:
    tokens, axes = set(map(blockwise_token, range(len(layer.indices)))), layer.output_indices
    return (
        len(axes) == 1
        and not (layer.new_axes or layer.task.kwargs)
        and all(index in (None, axes) for _, index in layer.indices)
        and all(isinstance(dep, Each) for dep in layer.io_deps.values())
        and all(isinstance(x, Alias) and x.key in tokens for x in layer.task.args if isinstance(x, GraphNode))
    )


def reference(key: Any) -> Any:
    return TaskRef(key)


def data_layer(values: Mapping[Any, Any]) -> MaterializedLayer:
    """Futures stand for themselves."""
    return MaterializedLayer({key: x if isinstance(x, TaskRef) else DataNode(key, x) for key, x in values.items()})


def values_of(graph: Mapping[Any, Any], keys: Sequence[Any]) -> list[Any]:
    """The futures or values of a persisted collection."""
    return [x.value if isinstance(x := graph[key], DataNode) else x for key in keys]


def task_layer(name: str, function: Callable[..., Any], arguments: Sequence[Sequence[Any]]) -> MaterializedLayer:
    return MaterializedLayer({(name, k): Task((name, k), function, *each) for k, each in enumerate(arguments)})


def task(key: Any, function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    return Task(key, function, *map(TaskRef, inputs))


def single_task(name: str, function: Callable[..., Any], source: str) -> MaterializedLayer:
    return MaterializedLayer({(name, 0): task((name, 0), function, [(source, 0)])})


def run_first_task(layer: Mapping[Any, Any], name: str, inputs: Mapping[str, Any]) -> Any:
    """Run a layer's first output with one value standing for every partition of each input."""

    class Keys:
        def __contains__(self, key: object) -> bool:
            return (
                isinstance(key, tuple)
                and len(key) > 1
                and isinstance(key[0], str)
                and (key[0] in inputs or key in layer)
            )

    tasks = convert_legacy_graph(dict(layer), Keys())
    outside = {key for task in tasks.values() for key in task.dependencies} - tasks.keys()
    return get_sync({**tasks, **{key: DataNode(key, inputs[key[0]]) for key in outside}}, (name, 0))


def with_suffix(key: Any, suffix: str) -> Any:
    """A key, or nested lists of them, as `with_own_keys` names it."""
    if isinstance(key, list):
        return [with_suffix(each, suffix) for each in key]
    return (f"{key[0]}{suffix}", *key[1:]) if isinstance(key, tuple) else f"{key}{suffix}"


def with_own_keys(graph: HighLevelGraph, suffix: str) -> HighLevelGraph:
    """The same work, with `suffix` after the name of each layer and each task. Futures keep their keys."""
    renamed = functools.partial(with_suffix, suffix=suffix)
    tasks = convert_legacy_graph(dict(graph))
    layers = {}
    for name, layer in graph.layers.items():
        keys = {key: renamed(key) for key in layer}
        moved = {
            new: tasks[key].substitute({x: renamed(x) for x in (key, *tasks[key].dependencies) if x in tasks}, new)
            if key in tasks
            else Alias(new, key)
            for key, new in keys.items()
        }
        annotations = {
            kind: {new: value(key) for key, new in keys.items()}.get if callable(value) else value
            for kind, value in (layer.annotations or {}).items()
        }
        futures = {key: layer[key] for key in keys if key not in tasks}
        layers[renamed(name)] = MaterializedLayer({**futures, **moved}, annotations or None)
    return HighLevelGraph(layers, {renamed(x): set(map(renamed, graph.dependencies[x])) for x in graph.layers})
