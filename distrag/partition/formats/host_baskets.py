"""Takes a TTree's baskets apart in Python: those inside the tree's record, and those that the native decoder leaves.

A basket holds a key, its entries' bytes, and mostly a table of where they start. With ROOT's feature
kGenerateOffsetMap the table holds sizes instead, or is left out where a counter branch tells them.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from distrag.partition.formats.frames import expanded
from distrag.partition.formats.root_file import LONG_TEXT, REFERENCED, Scanner, fetched
from distrag.partition.storage import Storage

_SIZES, _CONTENT = struct.Struct(">2x4xi"), struct.Struct(">iiB")
# A key of the least size. Its three sizes, its names, and after them the entries and the end of their bytes.
_KEY_START, _KEY_END = struct.Struct(">i2xi4xh10x2xBI"), struct.Struct(">10xiix")
_GENERATE_OFFSET_MAP = 1
# The flag of a basket inside the record is a sum of these.
_NO_TABLE, _HAS_BYTES, _HAS_DISPLACEMENTS, _GENERATED = 2, 10, 40, 80


class Basket(NamedTuple):
    """`starts` are places in `data`, which follows `key_bytes` of key. None if the basket does not tell them."""

    key_bytes: int
    entries: int
    data: bytes | memoryview
    starts: np.ndarray | None

    def with_sizes(self, sizes: np.ndarray) -> Basket:
        if len(sizes) != self.entries or sizes.sum() != len(self.data) or (sizes < 0).any():
            raise ValueError("a basket does not hold what its counter says")
        return self._replace(starts=np.cumsum(sizes) - sizes)

    def without_process_ids(self) -> Basket:
        """For a basket of TObjects' bits, whose items otherwise have four bytes or six."""
        data, places, at = bytes(self.data), [], 0
        while at < len(data):
            places.append(at)
            at += 6 if data[at + 3] & REFERENCED else 4
        starts = None if self.starts is None else 4 * np.searchsorted(places, self.starts)
        return self._replace(data=b"".join(data[at : at + 4] for at in places), starts=starts)

    def as_stored(self) -> bytes:
        """As ROOT would write it with no compression and no features."""
        table = b""
        if self.starts is not None:
            table = np.hstack([self.entries + 1, self.starts + self.key_bytes, 0]).astype(">i4").tobytes()
        size = len(self.data) + len(table)
        # Objects refer to each other by places that count the key, so a blank title keeps its length.
        title = bytes(self.key_bytes - _KEY_START.size - _KEY_END.size)
        start = _KEY_START.pack(self.key_bytes + size, size, self.key_bytes, LONG_TEXT, len(title))
        return b"".join([start, title, _KEY_END.pack(self.entries, self.key_bytes + len(self.data)), self.data, table])


class BasketIndex(NamedTuple):
    """Where a branch's baskets lie in the file, and their borders in `rows`. Those `inside` the record follow them."""

    places: np.ndarray
    sizes: np.ndarray
    rows: np.ndarray
    inside: Callable[[], list[Basket]]


def _content(scanner: Scanner) -> tuple[int, int, int, int]:
    """What follows the key proper: the feature bits, the entries, where their bytes end, and the flag."""
    features = scanner.take(1)[0] if scanner.unpack(_SIZES)[0] < 0 else 0
    if features & ~_GENERATE_OFFSET_MAP:
        raise NotImplementedError(f"a basket has the unknown I/O features {features:#04x}")
    entries, end, flag = scanner.unpack(_CONTENT)
    return features, entries, end, flag


def _numbers(scanner: Scanner, count: int) -> np.ndarray:
    return np.frombuffer(scanner.take(4 * count), ">i4").astype(np.int64)


def _checked(basket: Basket) -> Basket:
    if basket.entries < 0 or basket.key_bytes < _KEY_START.size + _KEY_END.size:
        raise ValueError("a basket's key is wrong")
    if basket.starts is not None and (np.diff(basket.starts, prepend=0, append=len(basket.data)) < 0).any():
        raise ValueError("a basket's entries run backwards or past its end")
    return basket


def _free_basket(stored: bytes) -> Basket:
    """One that has a place of its own in the file."""
    scanner = Scanner(stored)
    key = scanner.key()
    features, entries, end, _ = _content(scanner)
    if key.stored != len(stored):
        raise ValueError("a basket's key disagrees with the tree")
    scanner = Scanner(expanded(memoryview(stored)[key.header :], key.size))
    data, starts = scanner.take(end - key.header), None
    if scanner.at < key.size:
        table = _numbers(scanner, entries + 1)[1:]
        starts = np.cumsum(table) if features & _GENERATE_OFFSET_MAP else table - key.header
    return _checked(Basket(key.header, entries, data, starts))


def inside_baskets(array: bytes | memoryview) -> list[Basket]:
    """Those that were still being filled when the tree was written, from the bytes of their TObjArray."""
    scanner, baskets = Scanner(array), []
    for _ in range(scanner.enter_array()):
        if (after := scanner.enter_item()) is None:
            continue
        key, starts = scanner.key(), None
        _, entries, end, flag = _content(scanner)
        if 0 < flag < _GENERATED and flag % _HAS_BYTES != _NO_TABLE and entries:
            starts = _numbers(scanner, scanner.word())[:entries] - key.header
            if flag > _HAS_DISPLACEMENTS:
                _numbers(scanner, scanner.word())
        if entries:
            baskets.append(_checked(Basket(key.header, entries, scanner.take(end)[key.header :], starts)))
        scanner.at = after
    return baskets


def basket_table(index: BasketIndex) -> tuple[np.ndarray, bytes]:
    """For each basket that has rows: its place, bytes, first row and end, and whether that place is in these bytes.

    They hold the baskets from inside the record, as if each stood on its own.
    """
    table, embedded = np.zeros((5, len(index.places)), np.int64), b""
    table[0], table[1], table[2], table[3] = index.places, index.sizes, index.rows[:-1], index.rows[1:]
    row = int(index.rows[-1])
    for basket in index.inside():
        stored = basket.as_stored()
        table = np.column_stack([table, [len(embedded), len(stored), row, row := row + basket.entries, 1]])
        embedded += stored
    lengths = table[3] - table[2]
    if index.rows[0] or (lengths < 0).any():
        raise ValueError("its baskets are out of order")
    return table if lengths.all() else table[:, lengths > 0], embedded


def overlapping(table: np.ndarray, start: int, stop: int) -> np.ndarray:
    """The part of a table of baskets that holds these rows."""
    firsts, ends = table[2:4]
    held = int(ends[-1]) if len(ends) else 0
    if held < stop:
        raise ValueError(f"baskets for only {held:,} rows")
    if stop - start == held:
        return table
    return table[:, np.searchsorted(ends, start, "right") : np.searchsorted(firsts, stop)]


def baskets_with(storage: Storage, index: BasketIndex, start: int, stop: int) -> tuple[list[Basket], int]:
    """The baskets that hold these rows, and the row where the first one starts."""
    table, embedded = basket_table(index)
    chosen, baskets = overlapping(table, start, stop).T.tolist(), []
    free = iter(fetched(storage, [(place, place + size) for place, size, _, _, is_inside in chosen if not is_inside]))
    for place, size, first, end, is_inside in chosen:
        baskets.append(_free_basket(embedded[place : place + size] if is_inside else next(free)))
        if baskets[-1].entries != end - first:
            raise ValueError("a basket's key disagrees with the tree")
    return baskets, chosen[0][2]
