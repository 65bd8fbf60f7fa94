"""Partial results along the first axis are ragged. Here they are laid over each other, so that NumPy can merge them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import awkward as ak
import numpy as np


class Overlay:
    """One cell for each position that any of the `values` has. They are all numbers, or all arrays of one depth."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.numbering, self.size = None, 1
        if isinstance(values[0], ak.Array):
            shapes = [ak.from_regular(ak.zeros_like(x, dtype=np.int8)[np.newaxis], axis=None) for x in values]
            self.numbering = ak.to_packed(ak.count(ak.concatenate(shapes), axis=0))
            self.size = len(ak.ravel(self.numbering))
            self.numbering = self.shaped(np.arange(self.size))

    def spread(self, value: Any) -> np.ndarray:
        """A number for each cell; zero where the value has none."""
        if self.numbering is None:
            return np.asarray(value).reshape(1)
        value = ak.from_regular(value, axis=None)
        places = self.numbering[: len(value)]
        for axis in range(1, value.ndim):
            places = places[ak.local_index(value, axis)]
        numbers = ak.to_numpy(ak.ravel(value))
        result = np.zeros(self.size, numbers.dtype)
        result[ak.to_numpy(ak.ravel(places))] = numbers
        return result

    def shaped(self, numbers: np.ndarray, valid: np.ndarray | None = None) -> Any:
        if self.numbering is None:
            return numbers[0] if valid is None or valid[0] else None
        leaf = ak.to_layout(numbers if valid is None else ak.mask(numbers, valid))
        return ak.transform(lambda layout, **_: leaf if layout.is_numpy else None, self.numbering)
