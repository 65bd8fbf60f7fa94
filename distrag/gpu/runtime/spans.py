"""Device memory as cuda.compute is told of it."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import cupy as cp
import numpy as np


class DeviceSpan:
    """An array's address without its memory: an algorithm keeps the last arguments that it was given."""

    def __init__(self, address: int, length: int, dtype: np.dtype[Any]) -> None:
        self.address, self.length, self.dtype, self.data = address, length, dtype, SimpleNamespace(ptr=address)

    @classmethod
    def of(cls, array: cp.ndarray) -> DeviceSpan:
        return cls(array.data.ptr, len(array), array.dtype)

    def part(self, start: int, length: int) -> DeviceSpan:
        return DeviceSpan(self.address + start * self.dtype.itemsize, length, self.dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        layout = {"shape": (self.length,), "typestr": self.dtype.str, "descr": self.dtype.descr, "strides": None}
        return {"version": 3, "data": (self.address, False), **layout}
