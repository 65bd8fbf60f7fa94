"""The graph of a lazy histogram: its fills for each partition, and the sum of those."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import awkward as ak
import boost_histogram as bh
import dask_awkward as dak
import numpy as np
from dask.base import tokenize
from tlz import groupby

from distrag.graphs import dask_adapter
from distrag.graphs.building import calls, graphs
from distrag.graphs.checking.meetings import Pairing
from distrag.graphs.layers import Across, Applied, Declared, InputNumber
from distrag.trace.sinks import ordered, sums
from distrag.trace.sinks.histogram import HistogramSink

_NAME = "histogram fill"
# A fill's coordinates, then its weight and its sample.
Arguments = list[Any]


def _fill(histogram: bh.Histogram[Any], arguments: Arguments) -> bh.Histogram[Any]:
    *coordinates, weight, sample = arguments
    return histogram.fill(*coordinates, weight=weight, sample=sample)


@dataclass(frozen=True)
class Filling:
    """Fills an empty histogram of this kind."""

    axes: tuple[Any, ...]
    storage: Any

    @property
    def __name__(self) -> str:
        return _NAME

    def __call__(self, *fills: Arguments) -> bh.Histogram[Any]:
        histogram = bh.Histogram(*self.axes, storage=self.storage)
        for arguments in fills:
            _fill(histogram, arguments)
        return histogram


class _Placed(NamedTuple):
    """A fill whose columns have the same rows in each of their `partitions`. It has none if no column is lazy."""

    arguments: Arguments
    partitions: int
    together: graphs.Together


def _as_column(x: Any) -> Any:
    if isinstance(x, graphs.LAZY):
        return copy.copy(x)  # each fill has inputs of its own, which can be cut for it alone
    if isinstance(x, (ak.Array, str, bytes)) or not np.ndim(x):
        return x
    column = np.asarray(x)
    return ak.Array(column.tolist() if column.dtype.hasobject else column)


def _placed(given: Arguments) -> _Placed:
    arguments = list(map(_as_column, given))
    if not any(isinstance(x, dak.Array) for x in arguments):
        return _Placed(arguments, 0, graphs.Together(Pairing.EQUAL))
    arguments, aligned = calls.placed(_NAME, arguments, list(filter(calls.is_array, arguments)), Pairing.EQUAL)
    return _Placed(arguments, len(aligned.divisions) - 1, aligned.together)


def in_step(given: Arguments) -> Arguments:
    """One fill's arguments, with columns that are known to differ cut to match."""
    return _placed(given).arguments


def _summed(filling: Filling, fills: Sequence[_Placed]) -> dak.Scalar:
    """Of fills with the same number of partitions. Beside longer ones, a fill would be repeated for each of theirs."""
    arguments = tuple(fill.arguments for fill in fills)
    if not fills[0].partitions:
        return graphs.once(filling, arguments, {}, Declared())
    together = [fill.together for fill in fills]
    return graphs.summarised("histogram-fills", filling, arguments, HistogramSink.merge, Declared(), together=together)


def _fill_more(histogram: bh.Histogram[Any], arguments: Arguments, rows: ak.Array | None) -> bh.Histogram[Any]:
    """A copy, because a task may run again. An Ellipsis stands for the next field of `rows`."""
    columns = iter(() if rows is None else ak.unzip(rows))
    return _fill(histogram.copy(), [next(columns) if x is ... else x for x in arguments])


def _after(earlier: dak.Scalar, fill: _Placed) -> dak.Scalar:
    """A chain of tasks that fill one partition each, in order. They count down, so that the result is number 0."""
    if not fill.partitions:
        return graphs.once(_fill_more, (earlier, fill.arguments, None), {}, Declared())
    columns = [x for x in fill.arguments if isinstance(x, dak.Array)]
    declared = Declared.of(graphs.infer(ak.zip, (columns,), {"depth_limit": 1}))
    unknown = graphs.unknown(fill.partitions)
    rows = graphs.mapped(ak.zip, (columns,), {"depth_limit": 1}, declared, unknown, together=[fill.together])
    numbers = [x for x in fill.arguments if isinstance(x, dak.Scalar)]
    places = itertools.count(2)
    arguments = [
        ... if isinstance(x, dak.Array) else InputNumber(next(places)) if isinstance(x, dak.Scalar) else x
        for x in fill.arguments
    ]
    step = Applied(_fill_more, (InputNumber(0), arguments, InputNumber(1)), {}, Declared())
    name, tasks, before = f"histogram-fills-{tokenize(earlier, rows, fill.arguments)}", {}, earlier.key
    for k, partition in enumerate(rows.keys):
        key = (name, fill.partitions - 1 - k)
        tasks[key], before = dask_adapter.task(key, step, [before, partition, *[x.key for x in numbers]]), key
    inputs = [earlier, rows, *numbers]
    layer = Across(name, tasks, [x.name for x in inputs], Declared(), False, None)
    return graphs.collection(name, layer, inputs, Declared(), (None, None))


def _histogram(*parts: bh.Histogram[Any]) -> bh.Histogram[Any]:
    total: bh.Histogram[Any] = sums.add(parts)
    return total


def label_orders(axes: Sequence[Any], fills: Sequence[Arguments]) -> dict[int, list[Any]]:
    """For each growing category axis to which every fill gives one label: its own labels, and then those."""
    given = {k: [fill[k] for fill in fills] for k, x in enumerate(axes) if x.traits.growth and not x.traits.ordered}
    constant = {k: labels for k, labels in given.items() if all(map(np.isscalar, labels))}
    return {k: list(dict.fromkeys([*axes[k], *labels])) for k, labels in constant.items()}


def with_labels_in(orders: Mapping[int, list[Any]], histogram: bh.Histogram[Any]) -> bh.Histogram[Any]:
    """A sum lists its labels by the first partition that has them. Eager fills list them in the order of the fills."""
    for k, order in orders.items():
        axis, axes = histogram.axes[k], list(histogram.axes)
        present = set(axis)
        if (labels := [x for x in order if x in present]) != list(axis) and len(labels) == axis.size:
            axes[k] = type(axis)(labels, growth=True, __dict__=dict(vars(axis)))
            result = bh.Histogram(*axes, storage=histogram.storage_type())
            vars(result).update(vars(histogram))
            np.asarray(result.view(flow=True))[...] = np.take(histogram.view(flow=True), axis.index(labels), axis=k)
            histogram = result
    return histogram


def filled(start: bh.Histogram[Any], earlier: dak.Scalar | None, fills: Sequence[Arguments]) -> dak.Scalar:
    """A lazy histogram that has the contents of `start`, or else of `earlier`, and then these fills."""
    placed, is_ordered = list(map(_placed, fills)), ordered.depends_on_order(start)
    if earlier is None and (is_ordered or not fills or not start.empty(flow=True)):
        earlier = graphs.once(_histogram, (start,), {}, Declared())
    if is_ordered:
        for fill in placed:
            earlier = _after(earlier, fill)
        return earlier
    filling = Filling(tuple(start.axes), start.storage_type())
    parts = [] if earlier is None else [earlier]
    parts += [_summed(filling, group) for group in groupby(lambda fill: fill.partitions, placed).values()]
    return parts[0] if len(parts) == 1 else graphs.once(_histogram, tuple(parts), {}, Declared())
