"""Columns: the buffers of an array, each named by its place in the type."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

# A step is a field's name, the number of a union's alternative, or CONTENT.
Path = tuple[str | int | None, ...]
CONTENT = None


class Column(NamedTuple):
    """One buffer. `role` is "data", "offsets", "starts", "stops", "index", "tags", "mask", "bits" or "size"."""

    path: Path
    role: str


class Buffers(NamedTuple):
    """Some of an array's buffers, flat and contiguous, on either device. Their layout is known from elsewhere."""

    length: int
    arrays: Mapping[Column, Any]


def on_host(array: Any) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.get()
