"""Adds the histograms of several partitions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import boost_histogram as bh
import numpy as np
from dask.sizeof import sizeof


@sizeof.register(bh.Histogram)  # type: ignore[untyped-decorator]
def bytes_of(histogram: Any) -> int:
    """Dask would take it for a few bytes, and so neither spill it nor mind moving it."""
    return int(histogram.view(flow=True).nbytes)


def add_histograms(parts: Sequence[Any]) -> Any:
    """The parts stay as they are, because a task may run again."""
    for k, axis in enumerate(parts[0].axes):
        if isinstance(axis, bh.axis.Regular) and axis.traits.growth and any(part.axes[k] != axis for part in parts):
            parts = _on_one_axis(parts, k)
    total = parts[0] if len(parts) == 1 else parts[0].copy()
    for part in parts[1:]:
        total += part
    return total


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
