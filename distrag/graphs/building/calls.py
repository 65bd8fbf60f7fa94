"""A call on lazy arrays, and its graph where each row of the result comes from the same row of the operands."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import awkward as ak
import dask_awkward as dak
import numpy as np

from distrag.graphs.building import graphs, placement
from distrag.graphs.checking.meetings import Pairing
from distrag.graphs.layers import Declared, map_operands
from distrag.trace.recorder import name_of

_signature = functools.cache(inspect.signature)
# The parameters whose list or dict holds several arrays, and is not itself one.
_SEVERAL_ARRAYS = ("arrays", "args", "condlist", "choicelist")


class LazyCall:
    """`call[name]` is an argument, given or default."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.function, self.name = function, name_of(function)
        self.bound = _signature(function).bind(*args, **kwargs)
        self.first = next(iter(self.bound.signature.parameters))

    def __getitem__(self, name: str) -> Any:
        return self.bound.arguments.get(name, self.bound.signature.parameters[name].default)

    def __contains__(self, name: str) -> bool:
        return name in self.bound.signature.parameters

    @property
    def array(self) -> Any:
        return self[self.first]

    @property
    def parts(self) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
        return self.function, self.bound.args, self.bound.kwargs

    @functools.cached_property
    def example(self) -> Any:
        return graphs.infer(*self.parts)

    @property
    def declared(self) -> Declared:
        return Declared.of(self.example)

    def on_whole(self, keeps_rows: bool = False) -> Any:
        return placement.on_whole(*self.parts, keeps_rows)

    def by_rows(
        self, *names: str, right: bool = False, keeps_rows: bool = True, rule: Pairing = Pairing.BROADCAST
    ) -> Any:
        """The arguments of these `names`, or else the first, go row by row."""
        operands: list[Any] = []
        for name in names or (self.first,):
            given = self[name]
            several = name in _SEVERAL_ARRAYS and isinstance(given, (dict, list, tuple))
            operands += (list(given.values()) if isinstance(given, dict) else list(given)) if several else [given]
        return by_rows(*self.parts, operands, right=right, keeps_rows=keeps_rows, rule=rule)


def is_array(x: Any) -> bool:
    if isinstance(x, list):
        return not graphs.lazy_among(x)
    return isinstance(x, (dak.Array, ak.Array, ak.contents.Content)) or (isinstance(x, np.ndarray) and x.ndim > 0)


def as_awkward(x: Any) -> Any:
    return x if isinstance(x, (dak.Array, ak.Array)) else ak.Array(x)


def depth_of_axis(array: Any, axis: Any) -> int | None:
    """The axis counted from the outside; of fields that differ in depth, the shallowest counts."""
    example = graphs.example_of(as_awkward(array))
    axis = example.named_axis.get(axis, axis) if isinstance(axis, str) else axis
    if axis is None:
        return None
    return int(axis) if axis >= 0 else int(axis) + example.layout.minmax_depth[0]


def along_rows(operands: Sequence[Any], right: bool) -> list[Any]:
    """The arrays that have the result's rows. If all are rectilinear, NumPy's rule puts shallow ones further in."""
    arrays = [x for x in operands if is_array(x)]
    layouts = [graphs.example_of(as_awkward(x)).layout for x in arrays]
    if not (right and layouts and all(layout.purelist_isregular for layout in layouts)):
        return arrays
    deepest = max(layout.purelist_depth for layout in layouts)
    return [x for x, layout in zip(arrays, layouts, strict=True) if layout.purelist_depth == deepest]


def placed(
    name: str, arguments: Any, rows: Sequence[Any], rule: Pairing = Pairing.BROADCAST
) -> tuple[Any, placement.Aligned]:
    """The arguments with the same partitions in all `rows`, and with every other lazy array whole."""
    aligned = placement.aligned(name, [as_awkward(x) for x in rows], rule)
    replaced = {
        id(old): new if isinstance(new, dak.Array) else old for old, new in zip(rows, aligned.arrays, strict=True)
    }

    def place(x: Any) -> Any:
        if id(x) in replaced:
            return replaced[id(x)]
        if type(x) in (list, tuple):
            return type(x)(map(place, x))
        if isinstance(x, dict):
            return {key: place(item) for key, item in x.items()}
        return map_operands(functools.partial(placement.gathered, name), x)

    return place(arguments), aligned


def by_rows(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    operands: Sequence[Any],
    *,
    right: bool = False,
    keeps_rows: bool = True,
    rule: Pairing = Pairing.BROADCAST,
) -> Any:
    """`operands` are the arguments that broadcast with each other, by NumPy's rule too if `right`."""
    rows = along_rows(operands, right)
    if not any(isinstance(x, dak.Array) for x in rows):
        return placement.on_whole(function, args, kwargs)
    (args, kwargs), (_, divisions, together) = placed(name_of(function), (args, dict(kwargs)), rows, rule)
    divisions = divisions if keeps_rows else graphs.unknown(len(divisions) - 1)
    return placement.each_result(
        lambda example, pick: graphs.mapped(function, args, kwargs, Declared.of(example), divisions, pick, [together]),
        graphs.infer(function, args, kwargs),
    )
