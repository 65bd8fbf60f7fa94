"""The exact values at which boost-histogram's regular axis moves on to the next bin."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from cachetools import LRUCache, cached

from distrag.trace.sinks.boost_adapter import regular_range

# A round of NumPy's calls costs as much as trying about so many numbers.
_TRIED_AT_ONCE = 1024


def _real(rank: np.ndarray, dtype: str) -> np.ndarray:
    """Floats in ascending order are their bits in sign and magnitude."""
    bits = abs(rank).astype(f"i{np.dtype(dtype).itemsize}")
    return np.copysign(bits.view(dtype), rank.astype(dtype))


def _rank(x: np.ndarray, dtype: str) -> np.ndarray:
    """The inverse of `_real`."""
    bits = abs(x).astype(dtype).view(f"i{np.dtype(dtype).itemsize}").astype(np.int64)
    return np.where(x < 0, -bits, bits)


def _narrowed(
    bin_at: Callable[[np.ndarray], np.ndarray], bins: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Closer ranks, of which the low one is still within each bin or before it, and the high one beyond it."""
    bits = max((_TRIED_AT_ONCE // len(bins)).bit_length() - 1, 1)
    step = np.maximum((high >> bits) - (low >> bits), 1)
    tried = np.minimum(low + step * np.arange(1 << bits)[:, None], high)
    last = (bin_at(tried[1:]) <= bins).sum(axis=0)
    found = tried[last, np.arange(len(bins))]
    return found, np.where(last + 1 < 1 << bits, np.minimum(found + step, high), high)


def _halfway(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return (low >> 1) + (high >> 1) + (low & high & 1)


@lru_cache(maxsize=1024)
def thresholds(
    start: float, width: float, size: int, overflow: bool, dtype: str
) -> tuple[np.ndarray, float, float, float] | None:
    """A table, a scale, a shift and a margin; None where `dtype` is too coarse for the axis.

    With bins counted from underflow, `table[k]` is the least number beyond bin k, and `x * scale + shift`
    rounds down to the bin of `x` or to the one before. Which it is changes within the margin of one half.
    """
    if not width > 0:
        return None
    bins = np.arange(size + 1)

    def bin_at(rank: np.ndarray) -> np.ndarray:
        z = (_real(rank, dtype).astype(np.float64) - start) / width
        past_the_end = size + 1 if overflow else np.where(z == 1, size, size + 1)
        return np.where(z < 1, np.where(z >= 0, np.floor(z * size) + 1, 0), past_the_end)

    with np.errstate(all="ignore"):
        # Rounding moves a threshold only so far from its edge.
        edges = start + width * bins / size
        slack = 1e-15 * (abs(edges) + abs(start)) + 1e-323 * width
        infinite = int(_rank(np.array(np.inf), dtype))
        low, high = np.clip([_rank(edges - slack, dtype) - 1, _rank(edges + slack, dtype) + 1], -infinite, infinite)
        low, high = np.where(bin_at(low) <= bins, low, -infinite), np.where(bin_at(high) > bins, high, infinite)
        while len(open_bins := np.flatnonzero(low + 1 < high)):
            low[open_bins], high[open_bins] = _narrowed(bin_at, open_bins, low[open_bins], high[open_bins])
        scale, shift = np.array([size / width, 0.5 - start * size / width], dtype)
        # The estimate only rises with x, so it is right everywhere if it is on both sides of each threshold.
        estimates = _real(np.stack([low, high]), dtype) * scale + shift
        if not (np.floor(estimates) == bins).all():
            return None
    margin = abs(estimates - np.floor(estimates) - 0.5).max()
    return np.append(_real(high, dtype), np.array(np.nan, dtype)), float(scale), float(shift), float(margin)


def _binning_of(axis: Any) -> tuple[Any, ...]:
    return axis.size, *regular_range(axis), repr(axis.transform), getattr(axis.transform, "power", None)


@cached(LRUCache(256), _binning_of, threading.Lock())
def ranges(axis: Any) -> tuple[np.ndarray, np.ndarray]:
    """For an axis with a logarithm, a root or a power: where each range of numbers with one bin starts, and that bin.

    The axis itself is asked, because a GPU's `log` and `pow` differ from the host's in the last digit. On either side
    of zero the bin moves only one way, so a range whose ends have the same bin holds no other.
    """

    def bin_at(rank: np.ndarray) -> np.ndarray:
        return np.asarray(axis.index(_real(rank, "float64")))

    infinite = int(np.array(np.inf).view(np.int64))
    ends = np.array([-infinite, 1 - infinite, -1, 0, 1, infinite - 1, infinite])
    low, high, starts = ends[:-1], ends[1:], [ends[:1]]
    while len(low):
        changes = bin_at(low) != bin_at(high)
        starts.append(high[changes & (low + 1 == high)])
        low, high = (x[changes & (low + 1 < high)] for x in (low, high))
        middle = _halfway(low, high)
        low, high = np.concatenate([low, middle]), np.concatenate([middle, high])
    ranks = np.sort(np.concatenate(starts))
    return _real(ranks, "float64"), bin_at(ranks).astype(np.int64)
