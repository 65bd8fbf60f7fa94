"""Every use of the private state in which dask-histogram's lazy histogram keeps its fills and its graph."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any

import boost_histogram as bh
import dask_awkward as dak
import numpy as np
from dask.base import is_dask_collection
from dask_histogram import core
from dask_histogram.boost import Histogram

from distrag.graphs.building import graphs
from distrag.graphs.building.bodies import bodies_of
from distrag.graphs.building.operands import by_value
from distrag.graphs.histograms import fills
from distrag.patches import ENABLED, Patch, Replacement

_UNBUILT = "__not_yet_calculated__"


def _was_never_filled(self: Histogram) -> bool:
    return self._staged is None and self._dask_name.startswith("empty-histogram-")


def _fill(self: Histogram, *args: Any, weight: Any = None, sample: Any = None, threads: Any = None) -> Histogram:
    if len(args) != self.ndim and not (len(args) == 1 and getattr(args[0], "ndim", 0) == 2):
        raise ValueError(f"Cannot interpret input data: the histogram has {self.ndim} axes, and {len(args)} are filled")
    if self._staged is None and not _was_never_filled(self):  # it was persisted, or built without distrag
        self._earlier = dak.Scalar(self._dask, self._dask_name, dtype=np.dtype(np.uint8))
    fill = by_value({"args": args, "kwargs": {"weight": weight, "sample": sample}})
    self._staged, self._dask, self._dask_name = [*(self._staged or ()), fill], None, _UNBUILT
    return self


def _start(self: Histogram) -> bh.Histogram[Any]:
    """What it holds before any fill, as after `h[...] = values`."""
    start = bh.Histogram(*self.axes, storage=self.storage_type())
    if not self.empty(flow=True):
        np.asarray(start.view(flow=True))[...] = np.asarray(self.view(flow=True))
    return start


def _has_foreign(arguments: fills.Arguments) -> bool:
    """Dask's arrays and data frames are left to dask-histogram."""
    return any(not isinstance(x, graphs.LAZY) and is_dask_collection(x) for x in arguments)


def _arguments(self: Histogram) -> list[fills.Arguments]:
    return [[*fill["args"], fill["kwargs"]["weight"], fill["kwargs"]["sample"]] for fill in self._staged or ()]


def _build(self: Histogram) -> None:
    """dask-histogram's own drops `sample=`, and forgets the fills so far once the graph has been looked at."""
    staged = _arguments(self)
    if any(map(_has_foreign, staged)):
        data, weights, samples = zip(*[(tuple(fill[:-2]), *fill[-2:]) for fill in staged], strict=True)
        parts = core._partitioned_histogram_multifill(data, self._histref, weights, samples)
        result = core._reduction(parts, self._split_every)
    else:
        result = fills.filled(_start(self), vars(self).get("_earlier"), staged)
    self._staged_result = core.AggHistogram(result.dask, result.name, self._histref)
    self._dask, self._dask_name = result.dask, result.name


def _built(self: Histogram) -> tuple[Any, str]:
    """The graph that dask-histogram gives a new histogram cannot be computed."""
    if _was_never_filled(self):
        result = fills.filled(_start(self), None, [])
        return result.dask, result.name
    if self._dask_name == _UNBUILT:
        _build(self)
    return self._dask, self._dask_name


def _in_memory(results: list[Any], kind: type, attributes: dict[str, Any], orders: dict[int, list[Any]]) -> Any:
    histogram = kind(fills.with_labels_in(orders, results[0]))
    vars(histogram).pop("_dask", None)
    vars(histogram).update(copy.deepcopy(attributes))
    return histogram


def _postcompute(self: Histogram) -> tuple[Any, ...]:
    """dask-histogram's own holds the lazy histogram and its graph, so `Client.compute` cannot pickle it."""
    attributes = {key: x for key, x in vars(self).items() if not key.startswith("_")}
    return _in_memory, (self._in_memory_type, attributes, fills.label_orders(self.axes, _arguments(self)))


def _factory(own: Callable[..., Any]) -> Callable[..., Any]:
    def partitioned_factory(*data: Any, weights: Any = None, sample: Any = None, **options: Any) -> Any:
        given = by_value([*data, weights, sample])
        *columns, weights, sample = given if _has_foreign(given) else fills.in_step(given)
        return own(*columns, weights=weights, sample=sample, **options)

    return partitioned_factory


@ENABLED.wraps("dask-histogram's factories take their arguments as a fill does.")
def _patches() -> Iterator[Patch]:
    yield bodies_of(core), "partitioned_factory", _factory


@ENABLED.replaces("Lazy histograms give what `hist` gives for the same fills, and `Client.compute` takes them.")
def _replacements() -> Iterator[Replacement]:
    yield Histogram, "fill", _fill
    yield Histogram, "_build_taskgraph", _build
    yield Histogram, "dask", property(lambda self: _built(self)[0])
    yield Histogram, "dask_name", property(lambda self: _built(self)[1])
    yield Histogram, "__dask_postcompute__", _postcompute
