"""Takes a NumPy array of one repeated number, as from `np.ones(len(events))`, for that number."""

from __future__ import annotations

from typing import Any

import numpy as np

from distrag.trace.deferred.buffers import have_same_bits
from distrag.trace.standins.base import StandIn, current


def number_if_uniform(array: Any, beside: Any) -> Any:
    """The array then needs no copy, and no pass that finds its item for each row that `beside` has selected."""
    recording = current()
    if type(array) is not np.ndarray or array.ndim != 1 or not len(array) or array.dtype.kind not in "biuf":
        return array
    if recording is None or not isinstance(beside, StandIn) or beside._recording is not recording:
        return array
    if not beside._node.meta.is_flat or not have_same_bits(array[:1], array[-1:]):
        return array
    is_uniform = have_same_bits(array[1:], array[:-1]) and recording.known_length(beside._node) == len(array)
    return array[0] if is_uniform else array


def without_uniform_arrays(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """The inputs of a ufunc."""
    if len(inputs) != 2:
        return inputs
    return number_if_uniform(*inputs), number_if_uniform(*inputs[::-1])
