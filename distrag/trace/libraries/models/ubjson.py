"""A reader for the part of UBJSON that XGBoost writes. Unlike XGBoost's own, it stops at the end of its input."""

from __future__ import annotations

from typing import Any

import numpy as np

_NUMBERS = {b"i": ">i1", b"U": ">u1", b"I": ">i2", b"l": ">i4", b"L": ">i8", b"d": ">f4", b"D": ">f8"}
_CONSTANTS = {b"Z": None, b"T": True, b"F": False}


def loads(content: bytes) -> Any:
    """Arrays of one type become NumPy arrays. Damage raises `ValueError`."""
    return _Reader(content).value()


class _Reader:
    def __init__(self, content: bytes) -> None:
        self._content, self._position = content, 0

    def value(self) -> Any:
        marker = self._take(1)
        if marker in _CONSTANTS:
            return _CONSTANTS[marker]
        if marker == b"S":
            return self._text()
        if marker == b"[":
            return self._array()
        if marker == b"{":
            members = dict[str, Any]()
            while not self._skips(b"}"):
                members.setdefault(self._text(), self.value())
            return members
        return self._numbers(marker, 1).item()

    def _array(self) -> Any:
        marker = self._take(1) if self._skips(b"$") else None
        if self._skips(b"#"):
            count = self._count()
            return self._numbers(marker, count) if marker else [self.value() for _ in range(count)]
        if marker:
            raise ValueError(f"the array at byte {self._position} has no length")
        items = []
        while not self._skips(b"]"):
            items.append(self.value())
        return items

    def _text(self) -> str:
        return self._take(self._count()).decode()

    def _count(self) -> int:
        if not self._skips(b"L"):
            raise ValueError(f"a length is missing at byte {self._position}")
        return int.from_bytes(self._take(8))

    def _numbers(self, marker: bytes, count: int) -> np.ndarray:
        if marker not in _NUMBERS:
            raise ValueError(f"{marker!r} before byte {self._position} marks no value")
        dtype = np.dtype(_NUMBERS[marker])
        return np.frombuffer(self._take(count * dtype.itemsize), dtype)

    def _skips(self, marker: bytes) -> bool:
        if self._take(1) == marker:
            return True
        self._position -= 1
        return False

    def _take(self, size: int) -> bytes:
        start, self._position = self._position, self._position + size
        if self._position > len(self._content):
            raise ValueError(f"it ends too early, after {len(self._content)} bytes")
        return self._content[start : self._position]
