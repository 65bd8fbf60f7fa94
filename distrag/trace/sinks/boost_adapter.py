"""Every use of boost-histogram's private names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import boost_histogram as bh
import numpy as np

from distrag.compiler.ir.expr import Unsupported


def regular_range(axis: Any) -> tuple[float, float]:
    """The start and width from which boost computes a bin, after the transform. The edges only round to them."""
    start, width = axis._ax.__getstate__()[-2:]
    return start, width


def variable_edges(axis: Any) -> np.ndarray:
    """Those from which boost computes a bin. A circular axis reports others (boostorg/histogram#438)."""
    return np.asarray(axis._ax.__getstate__()[1], np.float64)


def forget_variances(histogram: bh.Histogram[Any]) -> None:
    """A storage without variances no longer knows them once it took weights, or was added or scaled."""
    histogram._variance_known = False


def add_to(total: Any, other: Any) -> Any:
    """In place. After its own `+=`, even a histogram of plain counts has no variances."""
    is_known = total._variance_known and other._variance_known
    total += other
    total._variance_known = is_known
    return total


def attributes_of_sum(each: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {**each[0], "_variance_known": all(attributes["_variance_known"] for attributes in each)}


def is_plain(histogram: Any) -> bool:
    """Whether it is of a library's own class, and a copy may share all its attributes and those of its axes."""
    attributes = [value for owner in (histogram, *histogram.axes) for value in vars(owner).values()]
    is_own = type(histogram).__module__.partition(".")[0] in ("boost_histogram", "hist")
    return is_own and all(type(value) in (type(None), bool, int, float, str) for value in attributes)


def copy_of_plain(histogram: Any) -> Any:
    """Its `copy` takes as long as all the rest of a small fused call."""
    twin = object.__new__(type(histogram))
    twin._hist = contents = histogram._hist.__copy__()
    vars(twin).update(vars(histogram))
    axes = []
    for k, axis in enumerate(histogram.axes):
        contents._set_axis_metadata(k, vars(axis).copy())
        axes.append(axis._convert_cpp(contents.axis(k)))
    twin.axes = tuple.__new__(type(histogram.axes), axes)
    return twin


def copy_of(histogram: Any) -> Any:
    return copy_of_plain(histogram) if is_plain(histogram) else histogram.copy()


class _Pending:
    """Stands in for the contents of a histogram whose fills have not run yet."""

    def __init__(self, contents: Any) -> None:
        self.contents = contents

    def __getattr__(self, name: str) -> Any:
        if name in ("rank", "axis", "size", "_storage_type"):
            return getattr(self.contents, name)
        raise Unsupported("it reads or copies a histogram that it filled, or returns it inside an object")


def hide_contents(histogram: Any) -> None:
    histogram._hist = _Pending(histogram._hist)


def show_contents(histogram: Any) -> None:
    if isinstance(histogram._hist, _Pending):
        histogram._hist = histogram._hist.contents
