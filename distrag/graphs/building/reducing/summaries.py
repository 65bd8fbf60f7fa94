"""What a partition contributes to a statistic of the whole array, and how contributions merge.

A summary is a dict of quantities, each a number or a ragged array of cells. The functions that make one are traced.
Those that merge take each quantity as a NumPy array with a row for each contribution and a column for each cell.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import awkward as ak
import numpy as np

Table = Mapping[Any, np.ndarray]


def _real(x: Any) -> Any:
    return ak.values_astype(x, np.float64)


def sums(axis: Any, x: Any, y: Any, weight: Any, powers: tuple[tuple[Any, int], ...]) -> dict[Any, Any]:
    """The weighted sum of `x**a * y**b` for each pair of powers, and the sum of the weights."""
    x, y = _real(x), None if y is None else _real(y)
    count = ak.count(x if weight is None else x * 0 + weight, axis=axis)
    summary: dict[Any, Any] = {"count": count, "weight": count if weight is None else ak.sum(x * 0 + weight, axis=axis)}
    for a, b in powers:
        term = (y if not a else x * y) if b else x if a == 1 else x**a
        summary[a, b] = ak.sum(term if weight is None else term * weight, axis=axis)
    return summary


def add(table: Table) -> Table:
    return {key: rows.sum(axis=0) for key, rows in table.items()}


def scatters(axis: Any, x: Any, y: Any, weight: Any, pairs: tuple[str, ...]) -> dict[Any, Any]:
    """For each pair such as "xy": the weight, the two means and the covariance where both are there.

    Weights of each sign are kept apart, because a partition whose weights cancel has no mean.
    """
    values = {"x": _real(x), "y": None if y is None else _real(y)}
    signs = {1: None} if weight is None else {1: np.maximum(weight * 1.0, 0), -1: np.minimum(weight * 1.0, 0)}
    present = values["x"] if y is None else values["x"] + values["y"]
    summary: dict[Any, Any] = {"count": ak.count(present if weight is None else present + weight, axis=axis)}
    for pair in pairs:
        a, b = (values[key] for key in pair)
        a, b = (a, b) if a is b else (a + ak.zeros_like(b), b + ak.zeros_like(a))
        for sign, w in signs.items():
            summary[pair, sign, "weight"] = ak.count(a, axis=axis) if w is None else ak.sum(a * 0 + w, axis=axis)
            summary[pair, sign, "a"] = ak.mean(a, w, axis=axis)
            summary[pair, sign, "b"] = summary[pair, sign, "a"] if a is b else ak.mean(b, w, axis=axis)
            summary[pair, sign, "spread"] = ak.var(a, w, axis=axis) if a is b else ak.covar(a, b, w, axis=axis)
    return summary


_MOMENTS = ("weight", "a", "b", "spread")


def chan(weight: np.ndarray, a: np.ndarray, b: np.ndarray, spread: np.ndarray) -> tuple[np.ndarray, ...]:
    """Chan's formula: the spread within the rows, plus that of their means."""
    total = weight.sum(axis=0)

    def mean(rows: np.ndarray) -> Any:
        return np.where(weight != 0, rows * weight, 0).sum(axis=0) / total

    mean_a, mean_b = mean(a), mean(b)
    return total, mean_a, mean_b, mean(spread + (a - mean_a) * (b - mean_b))


def merge_scatters(table: Table) -> Table:
    result: dict[Any, Any] = {"count": table["count"].sum(axis=0)}
    for group in {key[:2] for key in table if key != "count"}:
        keys = [(*group, moment) for moment in _MOMENTS]
        result.update(zip(keys, chan(*[table[key] for key in keys]), strict=True))
    return result


def both_signs(total: Table, pair: str) -> tuple[np.ndarray, ...]:
    signs = [sign for sign in (1, -1) if (pair, sign, "weight") in total]
    return chan(*[np.stack([total[pair, sign, moment] for sign in signs]) for moment in _MOMENTS])


def extremes(axis: Any, x: Any) -> dict[Any, Any]:
    low, high = (f(x, axis=axis, mask_identity=False) for f in (ak.min, ak.max))
    return {"count": ak.count(x, axis=axis), "low": low, "high": high}


def _first(rows: np.ndarray, wanted: np.ndarray) -> Any:
    return np.take_along_axis(rows, wanted.argmax(axis=0)[np.newaxis], axis=0)[0]


def _extreme(ufunc: np.ufunc, rows: np.ndarray, valid: np.ndarray) -> Any:
    return ufunc.reduce(np.where(valid, rows, _first(rows, valid)), axis=0)


def merge_extremes(table: Table) -> Table:
    valid = table["count"] > 0
    low, high = _extreme(np.minimum, table["low"], valid), _extreme(np.maximum, table["high"], valid)
    return {"count": table["count"].sum(axis=0), "low": low, "high": high}


def positions(axis: Any, x: Any, largest: bool) -> dict[Any, Any]:
    """Awkward's search starts from the first item, so NaN wins there and nowhere else.

    `own` is the partition's answer and `best` the answer without NaN. Both count from one; zero is for none.
    """
    search, extreme = (ak.argmax, ak.max) if largest else (ak.argmin, ak.min)
    numbers = ak.nan_to_none(x)
    return {
        "count": ak.count(x, axis=axis),
        "own": search(x, axis=axis, mask_identity=False) + 1,
        "best": search(numbers, axis=axis, mask_identity=False) + 1,
        "value": extreme(numbers, axis=axis, mask_identity=False),
        "length": ak.count(ak.is_none(x, axis=-1), axis=None) if axis is None else ak.num(x, axis=0),
    }


def merge_positions(largest: bool, table: Table) -> Table:
    before = np.cumsum(table["length"], axis=0) - table["length"]
    found, any_item = table["best"] > 0, table["own"] > 0
    value = _extreme(np.maximum if largest else np.minimum, table["value"], found)
    best = np.where(found.any(axis=0), _first(table["best"] + before, found & (table["value"] == value)), 0)
    starts_with_nan = _first(table["own"] != table["best"], any_item)
    own = np.where(starts_with_nan, _first(table["own"] + before, any_item), best)
    count, length = (table[key].sum(axis=0) for key in ("count", "length"))
    return {"count": count, "own": own, "best": best, "value": value, "length": length}
