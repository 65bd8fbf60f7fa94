"""The kinds of layer that distrag adds to a graph. Each knows the type of its result without running."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar

import awkward as ak
import numpy as np
from dask.blockwise import Blockwise
from dask.highlevelgraph import MaterializedLayer
from dask_awkward.layers import AwkwardBlockwiseLayer, AwkwardMaterializedLayer, AwkwardTreeReductionLayer
from tlz import identity

from distrag.columns import awkward_adapter
from distrag.errors import Fallback
from distrag.graphs.checking.meetings import Meeting
from distrag.trace.sinks.sink import Merge
from distrag.trace.tracer import Symbolic
from distrag.trace.tree import leaves, map_leaves


def is_typetracer(x: Any) -> bool:
    return isinstance(x, (ak.Array, ak.Record)) and not isinstance(x, Symbolic) and ak.backend(x) == "typetracer"


def touch_all(tree: Any) -> None:
    for leaf in leaves(tree):
        if is_typetracer(leaf):
            ak.typetracer.touch_data(leaf)


def map_operands(function: Callable[[Any], Any], tree: Any) -> Any:
    """`map_leaves` that also reaches the bounds of slices."""
    return map_leaves(
        lambda x: slice(*map(function, (x.start, x.stop, x.step))) if isinstance(x, slice) else function(x), tree
    )


@dataclass(frozen=True)
class Declared:
    """The type of a result: an array or one `record` of this `form`, or else one like `number`.

    Called in place of a task, it needs all of its inputs and gives an example of the result.
    """

    form: ak.forms.Form | None = None
    behavior: Any = None
    attrs: Any = None
    record: bool = False
    number: Any = None

    @classmethod
    def of(cls, example: Any) -> Declared:
        example = example.content if isinstance(example, awkward_adapter.MaybeNone) else example
        if isinstance(example, ak.contents.Content) or (isinstance(example, np.ndarray) and example.ndim):
            example = ak.Array(example)
        if isinstance(example, ak.record.Record):
            example = ak.Record(example)
        if isinstance(example, (ak.Array, ak.Record)):
            record = isinstance(example, ak.Record)
            form = (example.layout.array if record else example.layout).form
            behavior = example.behavior  # shared where it can be pickled, because it is large
            behavior = dict(behavior) if isinstance(behavior, MappingProxyType) else behavior
            return cls(form, behavior, dict(example.attrs) or None, record)
        dtype = example.dtype if hasattr(example, "dtype") else np.asarray(example).dtype
        return cls(number=np.ones((), dtype)[()] if dtype.kind in "biufcmM" else None)

    def __getstate__(self) -> dict[str, Any]:
        """As in Awkward, attrs that start with @ stay in their process."""
        attrs = {key: value for key, value in (self.attrs or {}).items() if not key.startswith("@")}
        return {**vars(self), "attrs": attrs or None}

    def __call__(self, *inputs: Any) -> Any:
        touch_all(inputs)
        if self.form is None:
            return self.number
        array = ak.Array(awkward_adapter.blank(self.form), behavior=self.behavior, attrs=self.attrs)
        return array[0] if self.record else array


@dataclass(frozen=True)
class InputNumber:
    """Stands, among a call's arguments, for one of the layer's inputs."""

    number: int


# Takes a layer's inputs, and gives them back or raises.
Guard = Callable[[Sequence[Any]], Sequence[Any]]


def _passing(guards: Sequence[Guard], inputs: Sequence[Any]) -> Sequence[Any]:
    for guard in guards:
        inputs = guard(inputs)
    return inputs


@dataclass(frozen=True, eq=False)
class Guarded:
    """A layer's own function, after checks of its inputs."""

    function: Callable[..., Any]
    guards: tuple[Guard, ...]

    def __call__(self, /, *inputs: Any, **kwargs: Any) -> Any:
        return self.function(*_passing(self.guards, inputs), **kwargs)


@dataclass(frozen=True, eq=False)
class Applied:
    """A function with all its arguments but the lazy ones. `pick` chooses one of several results."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    declared: Declared
    pick: Any = None
    guards: tuple[Meeting, ...] = ()

    def __call__(self, *given: Any) -> Any:
        inputs = _passing(self.guards, given)
        args, kwargs = map_operands(
            lambda x: inputs[x.number] if isinstance(x, InputNumber) else x, (self.args, self.kwargs)
        )
        try:
            result = self.function(*args, **kwargs)
        except Exception:
            if not any(map(is_typetracer, inputs)):
                raise
            return self.declared(*inputs)  # a gap in the typetracer; a real error comes again with the data
        return result if self.pick is None else result[self.pick]


@dataclass(frozen=True)
class Bookkeeping:
    """The function of an input that distrag adds itself, and that holds no events."""

    function: Callable[..., ak.Array]

    def __call__(self, *args: Any) -> ak.Array:
        return self.function(*args)


class Broadcasting(Blockwise):
    """One function for each partition, with an input of one partition that goes to all.

    Outside distrag, dask-awkward would chain its own kind of layer with the next, lose track of that input, and hang.
    """

    @classmethod
    def of(cls, layer: Blockwise) -> Broadcasting:
        result = object.__new__(cls)
        result.__dict__.update(vars(layer))
        return result

    def mock(self) -> Any:
        return AwkwardBlockwiseLayer.from_blockwise(self).mock()


class Across(AwkwardMaterializedLayer):
    """Tasks that are not one function mapped over partitions. `sketch` takes an example of each input.

    If it `moves_rows`, its partitions no longer match those of its inputs. Such layers are few, and are listed in
    `moving`, so that no call has to search a large graph for them.
    """

    moving: ClassVar[weakref.WeakValueDictionary[int, Across]] = weakref.WeakValueDictionary()

    def __init__(
        self,
        name: str,
        tasks: Mapping[Any, Any],
        inputs: Sequence[str],
        sketch: Callable[..., Any],
        moves_rows: bool,
        fallback: Fallback | None,
    ) -> None:
        super().__init__(dict(tasks), previous_layer_names=list(inputs))
        self.name, self.sketch, self.fallback = name, sketch, fallback
        if moves_rows:
            self.moving[id(self)] = self

    def mock(self) -> MaterializedLayer:
        return MaterializedLayer({(self.name, 0): (self.sketch, *[(name, 0) for name in self.previous_layer_names])})


class Tree(AwkwardTreeReductionLayer):
    """Merges the partitions of `source`, in order, and `fan_in` at a time."""

    def __init__(
        self, name: str, source: str, partitions: int, merge: Merge, fan_in: int, declared: Declared | None = None
    ) -> None:
        nodes = f"node-{name}"
        super().__init__(name, source, partitions, merge.combine, identity, merge.finish, fan_in, tree_node_name=nodes)
        self.merge, self.declared = merge, declared

    def mock(self) -> Any:
        if self.declared is None:
            return super().mock()
        return MaterializedLayer({(self.name, 0): (self.declared, (self.name_input, 0))})
