"""Puts a histogram together from the sums that the kernels made."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from distrag.trace.sinks import boost_adapter
from distrag.trace.sinks.arrays import ArrayTemplate, Results, Template

# Up to this many bins an empty histogram is kept, because copying one is quicker than making one.
_KEPT_BINS = 100_000


@dataclass
class Blank:
    """How to make a histogram like a given one. `start` is a copy of it, if it is small or has contents."""

    cls: Any
    axes: tuple[Any, ...]
    storage: Any
    attributes: dict[str, Any]
    start: Any
    is_empty: bool

    @classmethod
    def like(cls, histogram: Any) -> Blank:
        is_empty = histogram.empty(flow=True)
        start = boost_adapter.copy_of(histogram) if not is_empty or histogram.size <= _KEPT_BINS else None
        return cls(
            type(histogram), tuple(histogram.axes), histogram.storage_type, dict(vars(histogram)), start, is_empty
        )

    @cached_property
    def extents(self) -> list[int]:
        return [axis.extent for axis in self.axes]

    @cached_property
    def _is_plain(self) -> bool:
        return boost_adapter.is_plain(self.start)

    def make(self, grown: dict[int, Any]) -> Any:
        if self.start is not None and self.is_empty and not grown:
            return boost_adapter.copy_of_plain(self.start) if self._is_plain else self.start.copy()
        histogram = self.cls(*[grown.get(k, axis) for k, axis in enumerate(self.axes)], storage=self.storage())
        vars(histogram).update(copy.deepcopy(self.attributes))
        return histogram


@dataclass
class Labelled:
    """A growing axis that each fill gives one label."""

    labels: list[Any]
    used: int

    def values(self, results: Results) -> tuple[list[Any], list[int]]:
        """The value of each code, and the codes that occur, in the order in which they first do."""
        codes = {label: k for k, label in enumerate(dict.fromkeys(self.labels))}
        occurring = [
            codes[label] for label, used in zip(self.labels, results.on_host(self.used), strict=True) if used > 0
        ]
        return list(codes), list(dict.fromkeys(occurring))


@dataclass
class Discovered:
    """A growing axis that is filled from a column."""

    examples: ArrayTemplate
    firsts: int

    def values(self, results: Results) -> tuple[list[Any], list[int]]:
        return self.examples.assemble(results.for_host()).to_list(), np.argsort(results.on_host(self.firsts)).tolist()


@dataclass
class HistogramTemplate(Template):
    blank: Blank
    storage: str
    weighted: bool
    sums: dict[str, int]
    growing: dict[int, Labelled | Discovered]

    def planned_bytes(self) -> int:
        return 8 * len(self.sums) * math.prod(self.blank.extents)

    def assemble(self, results: Results) -> Any:
        shape = list(self.blank.extents)
        grown, moves = {}, {}
        for k, growth in self.growing.items():
            values, order = growth.values(results)
            shape[k], occurring = len(values), [values[code] for code in order]
            alone = self.blank.cls(self.blank.axes[k])
            axis = grown[k] = (alone.fill(occurring) if order else alone).axes[0]
            moves[k] = order, [axis.index(value) + axis.traits.underflow for value in occurring]
        histogram = self.blank.make(grown)
        view = np.asarray(histogram.view(flow=True))  # while the kernels still run
        sums = {key: results.on_host(output).reshape(shape, order="F") for key, output in self.sums.items()}
        for k, (codes, bins) in moves.items():
            sums = {key: _moved(cells, k, codes, bins, grown[k].extent) for key, cells in sums.items()}
        self._store(view, sums)
        if self.weighted and self.storage == "Double":
            boost_adapter.forget_variances(histogram)
        return histogram if self.blank.is_empty else boost_adapter.add_to(self.blank.start.copy(), histogram)

    def _store(self, view: np.ndarray, sums: dict[str, np.ndarray]) -> None:
        if view.dtype.names is None:
            view[...] = sums["weight"]
            return
        if "sample" in sums:
            sums["sample"] = np.divide(
                sums["sample"], sums["weight"], out=np.zeros(view.shape), where=sums["weight"] != 0
            )
        for name, cells in zip(view.dtype.names, sums.values(), strict=True):
            view[name] = cells


def _moved(cells: np.ndarray, axis: int, codes: list[int], bins: list[int], extent: int) -> np.ndarray:
    source = np.moveaxis(cells, axis, 0)
    target = np.zeros((extent, *source.shape[1:]), cells.dtype)
    np.add.at(target, np.array(bins, np.int64), source[np.array(codes, np.int64)])
    return np.moveaxis(target, 0, axis)
