"""Takes a histogram's contents out of it while fills are pending, through boost-histogram's private names."""

from __future__ import annotations

import sys
from collections.abc import Callable
from itertools import repeat
from typing import Any

import boost_histogram as bh
import numpy as np
from boost_histogram import _core

from distrag.compiler.ir.expr import Unsupported
from distrag.trace.sinks.boost_adapter import forget_variances

# The attributes whose use must wait for the fills.
CONTENTS, AXES = "_hist", "axes"
_WITH_VARIANCES = (_core.storage.weight, _core.storage.mean, _core.storage.weighted_mean)
_PLAIN_BINS = (_core.axis.regular_uoflow, _core.axis.variable_uoflow)
_CATEGORIES = (bh.axis.StrCategory, bh.axis.IntCategory)


def kind_of_contents(histogram: bh.Histogram[Any]) -> type:
    return type(histogram._hist)


def grows(histogram: bh.Histogram[Any]) -> bool:
    return any(axis._ax.traits_growth for axis in histogram.axes)


def grows_in_order(histogram: bh.Histogram[Any]) -> bool:
    """Whether it has an axis that grows so that two histograms cannot be added."""
    return any(axis._ax.traits_growth and not isinstance(axis, _CATEGORIES) for axis in histogram.axes)


def takes_any_label(histogram: bh.Histogram[Any]) -> list[bool]:
    """For each axis, whether it is one of strings that grows, so that fills can be made with any labels in it."""
    found = [axis._ax.traits_growth and isinstance(axis, bh.axis.StrCategory) for axis in histogram.axes]
    return [False] * len(found) if any(found) and grows_in_order(histogram) else found


def shape_of(histogram: bh.Histogram[Any], with_edges: bool = True) -> tuple[Any, ...]:
    """Equal for histograms that are filled alike. Names play no part, nor the labels that an axis has grown."""
    shape: list[Any] = [type(histogram._hist)]
    has_growth = grows(histogram)
    for axis, is_free in zip(histogram.axes, takes_any_label(histogram) if has_growth else repeat(False), strict=False):
        shape.append(type(axis._ax))
        is_left_out = is_free or (not with_edges and type(axis._ax) in _PLAIN_BINS)
        for part in () if is_left_out else axis._ax.__getstate__():
            if type(part) is not dict:
                shape.append(part.tobytes() if type(part) is np.ndarray else part)
    if has_growth and grows_in_order(histogram):
        shape.append(np.asarray(histogram.view(flow=True)).tobytes())
    try:
        hash(key := tuple(shape))
    except TypeError:
        raise Unsupported("an axis with a transform of your own") from None
    return key


def _with_labels(histogram: bh.Histogram[Any], labels_of: Callable[[Any], list[str]]) -> Any:
    """Empty contents, with other labels on the axes that take any."""
    axes = [
        type(axis._ax)(labels_of(axis)) if is_free else axis._ax
        for axis, is_free in zip(histogram.axes, takes_any_label(histogram), strict=True)
    ]
    return type(histogram._hist)(axes, histogram.storage)


def blank_like(histogram: bh.Histogram[Any]) -> bh.Histogram[Any]:
    """What fills start from. It has the contents only if they could not be added later."""
    contents = histogram._hist.__copy__() if grows_in_order(histogram) else _with_labels(histogram, lambda _: [])
    for k in range(contents.rank()):
        contents._set_axis_metadata(k, {})
    return bh.Histogram(contents)


def take_fills(histogram: bh.Histogram[Any], filled: bh.Histogram[Any], label_of: Callable[[str], str]) -> None:
    """`filled` was made from `blank_like` it. `label_of` gives the real label for each of its own."""
    contents, has_growth = histogram._hist, grows(histogram)
    if has_growth and any(takes_any_label(filled)):
        added = _with_labels(filled, lambda axis: list(map(label_of, axis)))
        added.view(True)[...] = filled._hist.view(True)
    else:
        added = filled._hist.__copy__()  # copies of the histogram may take it too
    for k in range(contents.rank()):
        added._set_axis_metadata(k, contents.axis(k).raw_metadata)
    if has_growth and grows_in_order(histogram):
        histogram._hist = added
    else:
        contents += added
    if has_growth:
        histogram.axes = histogram._generate_axes_()


def has_views(histogram: bh.Histogram[Any]) -> bool:
    """Whether someone holds a view of the contents. It refers to them, as do the histogram, each axis and this call."""
    if sys.getrefcount(histogram._hist) > 2 + len(histogram.axes):
        # A copy's axes refer to them twice. New ones do so once.
        histogram.axes = ()
        histogram.axes = histogram._generate_axes_()
    return sys.getrefcount(histogram._hist) > 2 + len(histogram.axes)


def note_weights(histogram: bh.Histogram[Any]) -> None:
    """A storage without variances no longer knows them once it took weights."""
    if histogram._hist._storage_type not in _WITH_VARIANCES:
        forget_variances(histogram)
