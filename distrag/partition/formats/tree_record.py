"""Parses a TTree's record with `tree_record.h`, which lists 1,500 branches in under a millisecond and without the GIL.

It knows top-level branches of numbers, arrays and vectors, as every version of ROOT since 5 writes them.
"""

from __future__ import annotations

import ctypes
import math
import re
import struct
from collections.abc import Callable
from functools import cache, lru_cache, partial
from importlib.resources import files

import numpy as np
import pyarrow as pa

from distrag.cpu import toolchain
from distrag.partition.formats.branches import BranchSummary, Numbers, TreeHeader
from distrag.partition.formats.host_baskets import BasketIndex, inside_baskets
from distrag.partition.formats.root_file import MAP_OFFSET, Key, Scanner

_ENTRY_FIELDS, _TEXTS = 12, 5
_SMALLEST_BRANCH = 64
# By the tree's version: its entries and bytes, its number of cluster ranges, and its auto-flush setting.
_HEADERS = {
    16: struct.Struct(">qq76x"),
    17: struct.Struct(">qq80x"),
    18: struct.Struct(">qq80xq8x"),
    19: struct.Struct(">qq48xi32xq8x"),
    20: struct.Struct(">qq48xi32xq8x"),
}
_VECTOR_HEADER = 10
_VECTOR = re.compile(r"(?:vector|ROOT::VecOps::RVec)<([\w ]+)>")
_DIMENSION = re.compile(r"\[([1-9][0-9]*)\]")
_LEAF_TYPES = {
    "TLeafO": "bool",
    "TLeafB": "int8",
    "TLeafS": "int16",
    "TLeafI": "int32",
    "TLeafL": "int64",
    "TLeafG": "int64",
    "TLeafF": "float32",
    "TLeafD": "float64",
}
_ITEM_TYPES = {
    "bool": "bool",
    "char": "int8",
    "short": "int16",
    "int": "int32",
    "long": "int64",
    "Long64_t": "int64",
    "unsigned char": "uint8",
    "unsigned short": "uint16",
    "unsigned int": "uint32",
    "unsigned long": "uint64",
    "ULong64_t": "uint64",
    "float": "float32",
    "double": "float64",
}


def source() -> str:
    return files("distrag.partition.formats").joinpath("tree_record.h").read_text()


@cache
def _list_branches() -> Callable[..., int]:
    function, address, number = toolchain.library(source()).list_branches, ctypes.c_void_p, ctypes.c_int64
    function.argtypes = (address, number, number, number, *(address, number) * 3, number, address)
    return function


def leaf_numbers(leaf_type: str, is_unsigned: bool, title: str, length: int, is_list: bool) -> Numbers | None:
    """A leaf's title has the sizes of its arrays, as in x[n][3], and its `length` is their product."""
    primitive, shape = _LEAF_TYPES.get(leaf_type), tuple(map(int, _DIMENSION.findall(title)))
    if primitive is None or math.prod(shape) != length:
        return None
    return Numbers(f"u{primitive}" if is_unsigned and "int" in primitive else primitive, shape, is_list, 0)


def _item_type(class_name: str) -> str | None:
    """Of a vector of numbers."""
    vector = _VECTOR.fullmatch(class_name)
    return _ITEM_TYPES.get(vector[1]) if vector else None


class _Listing:
    """The names, types and titles of a tree's branches. Files that have the same share one."""

    def __init__(self, packed: bytes) -> None:
        texts = packed.decode(errors="surrogateescape").split("\0")[:-1]
        self.names, self.types, self.leaf_titles, self.counters, self.titles = (texts[k::_TEXTS] for k in range(_TEXTS))
        # Of two that share a name, the first.
        self.numbers = dict(zip(reversed(self.names), reversed(range(len(self.names))), strict=True))
        self.packed, self.is_flat = packed, all(self.types)
        self.has_objects = not all(kind.startswith("TLeaf") or _item_type(kind) for kind in set(self.types))


_listing = lru_cache(maxsize=32)(_Listing)


def _header(scanner: Scanner, class_name: str) -> tuple[TreeHeader, int]:
    """Reads up to the first branch, and also gives the number of branches."""
    if class_name != "TTree":
        scanner.enter()
    version, _ = scanner.enter()
    if version not in _HEADERS:
        raise ValueError(f"a TTree of version {version}")
    title = scanner.title()
    for _base in ("TAttLine", "TAttFill", "TAttMarker"):
        scanner.skip_part()
    entries, total_bytes, *rest = scanner.unpack(_HEADERS[version])
    ranges, auto_flush = [0, 0, *rest][-2:]
    if version >= 19:
        scanner.take(2 * (1 + 8 * ranges))
    if version >= 20:
        scanner.skip_part()
    return TreeHeader(entries, total_bytes, 0 if ranges else max(auto_flush, 0), title), scanner.enter_array()


class TreeRecord:
    """The top-level branches. If the tree `is_flat`, there are no others.

    It raises ValueError or struct.error if it cannot list them. Only uproot can then tell whether they are damaged.
    """

    def __init__(self, record: memoryview, key: Key, file_bytes: int) -> None:
        scanner, size = Scanner(record), len(record)
        self.header, count = _header(scanner, key.class_name)
        if count > size // _SMALLEST_BRANCH:
            raise ValueError(f"{count:,} branches")
        self._number = np.dtype(np.uint32 if max(file_bytes, self.header.entries) < 1 << 32 else np.int64)
        self._entries, used = np.zeros((count, _ENTRY_FIELDS), np.int64), np.zeros(2, np.int64)
        # Arrow's pool keeps its pages, where NumPy's large arrays fault theirs in each time.
        texts, kept = (np.frombuffer(pa.allocate_buffer(size * k), np.uint8) for k in (1, self._number.itemsize // 4))
        if not _list_branches()(
            *(np.frombuffer(record, np.uint8).ctypes.data, size, key.header + MAP_OFFSET, scanner.at),
            *[each for array in (self._entries, texts, kept) for each in (array.ctypes.data, len(array))],
            *(self._number.itemsize, used.ctypes.data),
        ):
            raise ValueError("branches that cannot be told apart")
        self._kept, self._listing = kept[: used[1]].copy(), _listing(texts[: used[0]].tobytes())
        self.names, self.is_flat = self._listing.names, self._listing.is_flat
        self.footprint = self._entries.nbytes + self._kept.nbytes + int(used[0])

    def described_by(self) -> bytes | None:
        """What the branches' types follow from, their titles, and which are short. None if classes have a say too."""
        if self._listing.has_objects:
            return None
        entries, _, _, is_unsigned, length = self._entries[:, :5].T
        facts = [entries < self.header.entries, is_unsigned, length, self._entries[:, -1]]
        return self._listing.packed + np.array(facts, np.int32).tobytes()

    def has(self, name: str) -> bool:
        return name in self._listing.numbers

    def is_elsewhere(self, name: str) -> bool:
        """Whether TBranch::SetFile has sent the branch's baskets to another file."""
        return self.has(name) and bool(self._entries[self._listing.numbers[name], -1])

    def summary(self, name: str) -> BranchSummary | None:
        """None unless this is a top-level branch of a kind that is known here."""
        if (k := self._listing.numbers.get(name)) is None:
            return None
        entries, total_bytes, compression, is_unsigned, length = self._entries[k, :5].tolist()
        counter, brackets = self._listing.counters[k], "".join(self._listing.leaf_titles[k].partition("[")[1:])
        numbers = _numbers(self._listing.types[k], is_unsigned, brackets, length, bool(counter))
        return numbers and BranchSummary(
            numbers, counter or None, entries, total_bytes, compression, self._listing.titles[k]
        )

    def basket_index(self, name: str) -> BasketIndex:
        count, sizes, places, rows, inside, inside_bytes = self._entries[self._listing.numbers[name], 5:11].tolist()
        return BasketIndex(
            np.frombuffer(self._kept, self._number, count, places),
            np.frombuffer(self._kept, self._number, count, sizes),
            np.frombuffer(self._kept, self._number, count + 1, rows),
            partial(inside_baskets, self._kept[inside : inside + inside_bytes].data) if inside_bytes else list,
        )


@lru_cache(maxsize=1024)
def _numbers(kind: str, is_unsigned: bool, brackets: str, length: int, is_list: bool) -> Numbers | None:
    if item := _item_type(kind):
        return Numbers(item, (), True, _VECTOR_HEADER)
    return leaf_numbers(kind, is_unsigned, brackets, length, is_list)
