"""Makes collections from functions: for each partition, across partitions, or merged in a tree."""

from __future__ import annotations

import functools
import operator
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import awkward as ak
import dask_awkward as dak
import numpy as np
from dask.base import tokenize
from dask.utils import funcname
from dask_awkward.lib.core import new_array_object, partitionwise_layer

from distrag import settings
from distrag.errors import Fallback
from distrag.graphs import dak_adapter, dask_adapter
from distrag.graphs.building.operands import by_value, with_ordered_keys
from distrag.graphs.checking.meetings import Meeting, Pairing
from distrag.graphs.layers import (
    Across,
    Applied,
    Broadcasting,
    Declared,
    InputNumber,
    Tree,
    is_typetracer,
    map_operands,
)
from distrag.partition.skips import Tally
from distrag.trace.sinks.sink import Merge
from distrag.trace.tree import leaves

Divisions = tuple[Any, ...]
LAZY = (dak.Array, dak.Scalar)


class Presumed(tuple[int, ...]):
    """Known divisions that hold only if the operands on the way to them turn out to have matching partitions."""


class Provisional(Presumed):
    """Divisions that were counted in a collection that skips rows. They hold while the `tallies` do."""

    tallies: Sequence[Tally] = ()


def is_counted(array: dak.Array) -> bool:
    return array.known_divisions and not isinstance(array.divisions, Presumed)


class Together(NamedTuple):
    """Arguments of one call whose partitions are taken to match. Its tasks check that they do."""

    rule: Pairing
    arrays: Sequence[Any] = ()


def lazy_among(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_operands(lambda x: found.append(x) if isinstance(x, LAZY) else None, tree)
    return found


def unknown(partitions: int) -> Divisions:
    return (None,) * (partitions + 1)


def example_of(x: Any) -> Any:
    """A typetracer for a lazy array or record, and a number for a lazy number."""
    if isinstance(x, (dak.Array, dak.Record)):
        return dak_adapter.meta_of(x)
    if isinstance(x, np.ndarray) and not x.ndim:
        return x[()]  # typetracers take no array without dimensions
    return np.ones((), x.dtype)[()] if isinstance(x, dak.Scalar) else x


def infer(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """An example of the call's result. Where typetracers fail, arrays without rows tell the type or the real error."""
    args, kwargs = map_operands(example_of, (args, dict(kwargs)))
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        try:
            return function(*args, **kwargs)
        except (TypeError, RuntimeError, AssertionError, AttributeError):
            if not any(map(is_typetracer, leaves((args, kwargs)))):
                raise
        args, kwargs = map_operands(_without_rows, (args, kwargs))
        return function(*args, **kwargs)


def _without_rows(x: Any) -> Any:
    return ak.typetracer.length_zero_if_typetracer(x) if isinstance(x, ak.Array) else x


def collection(name: str, layer: Any, inputs: Sequence[Any], declared: Declared, divisions: Divisions) -> Any:
    graph = dask_adapter.with_layer(name, layer, inputs)
    if declared.record:
        return dak.Record(graph, name, declared())
    if declared.form is not None:
        return new_array_object(graph, name, meta=declared(), divisions=divisions)
    # A Scalar must have a dtype, even if it stands for a string or for a plan of work.
    return dak.Scalar(graph, name, dtype=np.dtype(np.uint8) if declared.number is None else declared.number.dtype)


def meeting_of(name: str, together: Together, place_of: Callable[[dak.Array], int]) -> tuple[Meeting, ...]:
    """Nothing if there is nothing to check: an array of one partition is whole, and goes to every task."""
    lazy = [x for x in together.arrays if isinstance(x, dak.Array)]
    lazy = [x for x in lazy if x.npartitions > 1 or together.rule is Pairing.EQUAL]
    if len({x.name for x in lazy}) < 2:
        return ()
    is_settled = together.rule is not Pairing.COUNTS and all(map(is_counted, lazy))
    return (Meeting(name, together.rule, tuple(dict.fromkeys(map(place_of, lazy))), is_settled),)


def _applied(
    kind: str,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    declared: Declared,
    pick: Any,
    together: Sequence[Together] = (),
) -> tuple[str, Applied, list[Any]]:
    # Each of several meetings may have to cut an array its own way, so each is given an object of its own.
    key = id if len(together) > 1 else operator.attrgetter("name")
    inputs = {key(x): x for x in lazy_among((args, kwargs))}
    places = {each: k for k, each in enumerate(inputs)}
    arguments = map_operands(lambda x: InputNumber(places[key(x)]) if isinstance(x, LAZY) else x, (args, dict(kwargs)))
    args, kwargs = by_value(arguments)
    label = re.sub("[ _]", "-", funcname(function).strip("_."))
    token = tokenize(kind, function, with_ordered_keys((args, kwargs)), pick, [x.name for x in inputs.values()])
    name = f"{label}-{token}"
    meetings = [meeting_of(f"{name}/{k}", each, lambda x: places[key(x)]) for k, each in enumerate(together)]
    return name, Applied(function, args, dict(kwargs), declared, pick, sum(meetings, ())), list(inputs.values())


def _partitionwise(applied: Applied, name: str, inputs: Sequence[Any]) -> Any:
    layer = partitionwise_layer(applied, name, *inputs)
    return Broadcasting.of(layer) if len({x.npartitions for x in inputs}) > 1 else layer


def mapped(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    declared: Declared,
    divisions: Divisions,
    pick: Any = None,
    together: Sequence[Together] = (),
) -> Any:
    """The call for each partition. A lazy argument of one partition goes to all."""
    name, applied, inputs = _applied("each", function, args, kwargs, declared, pick, together)
    return collection(name, _partitionwise(applied, name, inputs), inputs, declared, divisions)


def once(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    declared: Declared,
    divisions: Divisions = (None, None),
    pick: Any = None,
    fallback: Fallback | None = None,
    moves_rows: bool = True,
) -> Any:
    """The call as one task, outside the kernels. Its lazy arguments have one partition."""
    name, applied, inputs = _applied("once", function, args, kwargs, declared, pick)
    tasks = {(name, 0): dask_adapter.task((name, 0), applied, [(x.name, 0) for x in inputs])}
    sketch = declared if declared.form is None else applied
    layer = Across(name, tasks, [x.name for x in inputs], sketch, moves_rows, fallback)
    return collection(name, layer, inputs, declared, divisions)


def across(
    label: str,
    tasks: Sequence[tuple[Callable[..., Any], Sequence[Any]]],
    inputs: Sequence[Any],
    declared: Declared,
    divisions: Divisions,
    sketch: Callable[..., Any] | None = None,
    moves_rows: bool = True,
    name: str | None = None,
) -> Any:
    """One partition for each of the `tasks`: a function, and the keys of its arguments."""
    name = name or f"{label}-{tokenize(tasks, declared.form)}"
    graph = {(name, k): dask_adapter.task((name, k), function, keys) for k, (function, keys) in enumerate(tasks)}
    layer = Across(name, graph, [x.name for x in inputs], sketch or declared, moves_rows, None)
    if tallies := [tally for x in inputs for tally in getattr(getattr(x, "divisions", ()), "tallies", ())]:
        layer.tallies = tallies
        divisions = divisions if divisions[0] is None else Presumed(divisions)
    return collection(name, layer, inputs, declared, divisions)


def merged(label: str, source: dak.Array, merge: Merge, declared: Declared, divisions: Divisions = (None, None)) -> Any:
    name = f"{label}-{tokenize(source, merge)}"
    tree = Tree(name, source.name, source.npartitions, merge, settings.current().fan_in, declared)
    return collection(name, tree, [source], declared, divisions)


def summarised(
    label: str,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    merge: Merge,
    declared: Declared,
    divisions: Divisions = (None, None),
    together: Sequence[Together] = (),
) -> Any:
    """`function` gives each partition's contribution: numbers and arrays, alone or in dicts, lists and tuples."""
    partitions = max(x.npartitions for x in lazy_among(args))
    name, applied, inputs = _applied("summary", function, args, {}, Declared(), None, together)
    layer = _partitionwise(applied, name, inputs)
    source = collection(name, layer, inputs, Declared(ak.forms.EmptyForm()), unknown(partitions))
    return merged(label, source, merge, declared, divisions)


def _raise(error: Exception) -> NoReturn:
    raise error


def failing(error: Exception, declared: Declared) -> Any:
    """An error that depends on the data comes from the call that computes, even if it is known before."""
    return across("error", [(functools.partial(_raise, error), [])], [], declared, unknown(1))
