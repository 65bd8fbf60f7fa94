"""Adds the histograms of several partitions."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import boost_histogram as bh
import numpy as np

from distrag.trace.sinks import boost_adapter
from distrag.trace.sinks.bins import Blank

_FEWEST_BYTES_PACKED = 1 << 20
_ADDITIVE = (bh.storage.Double, bh.storage.Int64, bh.storage.Weight)


def bytes_of(target: Any) -> int:
    return int(target.view(flow=True).nbytes)


@dataclass(frozen=True, eq=False)
class BareHistogram:
    """A large one between tasks. Pickle copies a histogram's bins at both ends, and an array at neither."""

    blank: Blank
    bins: np.ndarray

    @property
    def nbytes(self) -> int:
        return self.bins.nbytes

    def __sizeof__(self) -> int:
        return self.nbytes


def packed(histogram: Any) -> Any:
    if histogram.storage_type not in _ADDITIVE or bytes_of(histogram) < _FEWEST_BYTES_PACKED:
        return histogram
    axes = tuple(map(copy.copy, histogram.axes))  # its own axes keep its bins alive
    blank = Blank(type(histogram), axes, histogram.storage_type, dict(vars(histogram)), start=None, is_empty=True)
    return BareHistogram(blank, np.asarray(histogram.view(flow=True)))


def unpacked(part: Any) -> Any:
    if not isinstance(part, BareHistogram):
        return part
    histogram = part.blank.make({})
    np.asarray(histogram.view(flow=True))[...] = part.bins
    return histogram


def add(parts: Sequence[Any]) -> Any:
    """The parts stay as they are, because a task may run again."""
    if len(parts) == 1:
        return parts[0]
    if all(isinstance(part, BareHistogram) and part.blank.axes == parts[0].blank.axes for part in parts):
        return _add_bins(parts)
    parts = list(map(unpacked, parts))
    for k, axis in enumerate(parts[0].axes):
        if isinstance(axis, bh.axis.Regular) and axis.traits.growth and any(part.axes[k] != axis for part in parts):
            parts = _on_one_axis(parts, k)
    return functools.reduce(boost_adapter.add_to, parts[1:], parts[0].copy())


def _add_bins(parts: Sequence[BareHistogram]) -> BareHistogram:
    total = parts[0].bins.copy(order="K")
    with np.errstate(all="ignore"):
        for part in parts[1:]:
            for name in total.dtype.names or [...]:
                total[name] += part.bins[name]
    attributes = boost_adapter.attributes_of_sum([part.blank.attributes for part in parts])
    return BareHistogram(replace(parts[0].blank, attributes=attributes), total)


def _on_one_axis(parts: Sequence[Any], k: int) -> list[Any]:
    """boost-histogram refuses to add regular axes that have grown differently, though their bins line up."""
    ends = [center for part in parts for center in part.axes[k].centers[[0, -1]]]
    common = type(parts[0])(parts[0].axes[k]).fill(ends).axes[0]
    moved = []
    for part in parts:
        wider = type(part)(*part.axes[:k], common, *part.axes[k + 1 :], storage=part.storage_type())
        vars(wider).update(vars(part))
        bins = np.concatenate([[-1], common.index(part.axes[k].centers), [common.size]]) + 1
        np.moveaxis(np.asarray(wider.view(flow=True)), k, 0)[bins] = np.moveaxis(np.asarray(part.view(flow=True)), k, 0)
        moved.append(wider)
    return moved
