"""The types of an RNTuple's columns, and how NumPy decodes a page of each."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from distrag.partition.decoding.blocks import BITS, INDEX, PLAIN, SPLIT, SPLIT_INDEX, ZIGZAG

BIT, CHAR, SWITCH, TRUNCATED, QUANTISED = 0x00, 0x02, 0x10, 0x1C, 0x1D
# By each type's number: its elements, and the native decoder's encoding if it has one.
_TYPES: list[tuple[np.dtype[np.generic], int | None]] = [
    (np.dtype("?"), BITS),
    *[(np.dtype(code), PLAIN) for code in "u1 u1 i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8".split()],
    *[(np.dtype(code), INDEX) for code in ("i4", "i8")],
    (np.dtype([("index", "i8"), ("tag", "u4")]), None),
    *[(np.dtype(code), ZIGZAG if code[0] == "i" else SPLIT) for code in "i2 u2 i4 u4 i8 u8 f2 f4 f8".split()],
    *[(np.dtype(code), SPLIT_INDEX) for code in ("i4", "i8")],
    *[(np.dtype("f4"), None)] * 2,
]
_PACKED_BITS = {BIT: range(1, 2), TRUNCATED: range(10, 32), QUANTISED: range(1, 33)}


class ColumnRecord(NamedTuple):
    """A column that was added late starts at the element `first`. `low` and `high` bound a quantised one."""

    type: int
    bits: int
    field: int
    representation: int
    first: int
    low: float
    high: float

    def check(self) -> None:
        if self.type >= len(_TYPES):
            raise NotImplementedError(f"its column type {self.type:#04x} is unknown")
        if self.bits not in _PACKED_BITS.get(self.type, [8 * self.dtype.itemsize]):
            raise ValueError(f"a column of type {self.type:#04x} has {self.bits} bits")

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return _TYPES[self.type][0]

    @property
    def encoding(self) -> int | None:
        return _TYPES[self.type][1]

    @property
    def is_index(self) -> bool:
        return self.encoding in (INDEX, SPLIT_INDEX)

    def page_bytes(self, entries: int) -> int:
        return -(-entries * self.bits // 8)

    def decoded(self, page: memoryview, entries: int) -> np.ndarray:
        """An index gives 64 bits, and a quantised column doubles."""
        data, width = np.frombuffer(page, np.uint8), self.dtype.itemsize
        if self.type == BIT:
            return np.unpackbits(data, count=entries, bitorder="little").view(np.bool_)
        if self.type == TRUNCATED:
            return (_unpacked(data, self.bits, entries) << 32 - self.bits).view(np.float32)
        if self.type == QUANTISED:
            return _unpacked(data, self.bits, entries) * ((self.high - self.low) / ((1 << self.bits) - 1)) + self.low
        if self.encoding in (SPLIT, ZIGZAG, SPLIT_INDEX):
            data = np.ascontiguousarray(data.reshape(width, entries).T).reshape(-1)
        if self.encoding == ZIGZAG:
            return (data.view(f"u{width}") >> 1).view(self.dtype) ^ -(data.view(self.dtype) & 1)
        if self.is_index:
            ends = data.view(f"u{width}").astype(np.int64)
            return np.cumsum(ends) if self.encoding == SPLIT_INDEX else ends
        return data.view(self.dtype)


def _unpacked(data: np.ndarray, bits: int, entries: int) -> np.ndarray:
    """Numbers of up to 32 bits that follow each other with no gaps, lowest bit first."""
    padded, starts = np.append(data, np.zeros(8, np.uint8)), np.arange(entries, dtype=np.uint64) * bits
    words = np.ndarray(len(data), "<u8", padded, strides=(1,))[starts >> 3]
    return (words >> (starts & 7) & (1 << bits) - 1).astype(np.uint32)
