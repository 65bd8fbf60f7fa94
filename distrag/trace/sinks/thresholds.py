"""The exact values at which boost-histogram's regular axis moves on to the next bin."""

from __future__ import annotations

from functools import lru_cache

import numpy as np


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
    bins, integer = np.arange(size + 1), np.dtype(f"int{np.dtype(dtype).itemsize * 8}")

    def real(rank: np.ndarray) -> np.ndarray:
        """Floats in ascending order are their bits in sign and magnitude."""
        return np.copysign(abs(rank).astype(integer).view(dtype), rank.astype(dtype))

    def is_beyond(x: np.ndarray) -> np.ndarray:
        z = (x.astype(np.float64) - start) / width
        past_the_end = size + 1 if overflow else np.where(z == 1, size, size + 1)
        return np.where(z < 1, np.where(z >= 0, np.floor(z * size) + 1, 0), past_the_end) > bins

    infinite = int(np.array(np.inf, dtype).view(integer))
    low, high = np.full(size + 1, -infinite), np.full(size + 1, infinite)
    with np.errstate(all="ignore"):
        while (low + 1 < high).any():
            middle = (low >> 1) + (high >> 1) + (low & high & 1)
            beyond = is_beyond(real(middle))
            low, high = np.where(beyond, low, middle), np.where(beyond, middle, high)
        scale, shift = np.array([size / width, 0.5 - start * size / width], dtype)
        # The estimate only rises with x, so it is right everywhere if it is on both sides of each threshold.
        estimates = real(np.stack([low, high])) * scale + shift
        if not (np.floor(estimates) == bins).all():
            return None
    margin = abs(estimates - np.floor(estimates) - 0.5).max()
    return np.append(real(high), np.array(np.nan, dtype)), float(scale), float(shift), float(margin)
