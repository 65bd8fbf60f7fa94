"""Cuts and joins the rows of buffers. The layout stays as it is, and so does the sharing of offsets."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from distrag.columns.awkward_adapter import buffer_identity
from distrag.columns.buffers import Buffers, Column, Path, on_host
from distrag.columns.schema import children, narrowed, own_columns, prefixes


def _bits(form: Any, packed: Any, start: int, stop: int) -> np.ndarray:
    unpacked = np.unpackbits(
        on_host(packed[start // 8 : -(-stop // 8)]), bitorder="little" if form.lsb_order else "big"
    )
    return unpacked[start % 8 : start % 8 + stop - start]


def _packed(form: Any, bits: np.ndarray) -> np.ndarray:
    return np.packbits(bits, bitorder="little" if form.lsb_order else "big")


def _reach(starts: Any, stops: Any) -> tuple[int, int]:
    return (max(int(starts.min()), 0), int(stops.max())) if len(starts) else (0, 0)


class _Cutter:
    """Cuts a range of rows from buffers, into `arrays`. `lengths` tells how many items were kept at each place."""

    def __init__(self, buffers: Buffers) -> None:
        self.given, self.present = buffers.arrays, prefixes(buffers.arrays)
        self.arrays: dict[Column, Any] = {}
        self.lengths: dict[Path, int] = {}
        self._offsets: dict[object, tuple[Any, int, int]] = {}

    def cut(self, form: Any, path: Path, start: int, stop: int) -> None:
        self.lengths[path] = stop - start
        columns = list(own_columns(form, path))
        if path not in self.present or not all(column in self.given for column in columns):
            return
        own, reaches = self._own(form, [self.given[column] for column in columns], start, stop)
        self.arrays.update(zip(columns, own, strict=True))
        for k, (step, child) in enumerate(children(form)):
            self.cut(child, (*path, step), *reaches[k if form.is_union else 0])

    def _own(self, form: Any, given: list[Any], start: int, stop: int) -> tuple[list[Any], list[tuple[int, int]]]:
        """A node's own buffers for these items, and the range that they use of its content, or of each alternative."""
        if form.is_numpy:
            size = math.prod(form.inner_shape)
            return [given[0][start * size : stop * size]], []
        if form.is_regular:
            return [], [(start * form.size, stop * form.size)]
        if hasattr(form, "offsets"):
            key = buffer_identity(given[0]), start, stop
            if key not in self._offsets:
                offsets = given[0][start : stop + 1]
                low, high = max(int(offsets[0]), 0), int(offsets[-1])
                self._offsets[key] = offsets - low if low else offsets, low, max(high, low)
            offsets, low, high = self._offsets[key]
            return [offsets], [(low, high)]
        if hasattr(form, "lsb_order"):
            return [_packed(form, _bits(form, given[0], start, stop))], [(start, stop)]
        own = [array[start:stop] for array in given]
        if form.is_list:
            filled = own[0] != own[1]
            low, high = _reach(own[0][filled], own[1][filled])
            return [(ends - low) * filled for ends in own], [(low, high)]
        if not hasattr(form, "index") or form.is_record:
            return own, [(start, stop)]
        index, reaches = own[-1].copy(), []
        for chosen in [own[0] == k for k in range(len(form.contents))] if form.is_union else [index >= 0]:
            reaches.append(_reach(index[chosen], index[chosen] + 1))
            index[chosen] -= reaches[-1][0]
        return [*own[:-1], index], reaches


def cut(form: Any, buffers: Buffers, start: int, stop: int) -> Buffers:
    """A range of the rows, with contents that hold only what those use. The buffers may be on either device."""
    cutter = _Cutter(buffers)
    cutter.cut(form, (), start, stop)
    return Buffers(stop - start, cutter.arrays)


def join(form: Any, parts: Sequence[Buffers]) -> Buffers:
    """The rows of all parts, end to end. If there are several, the result is on the host."""
    if len(parts) == 1:
        return parts[0]
    cutters = [_Cutter(host_copy(part)) for part in parts]
    for cutter, part in zip(cutters, parts, strict=True):
        cutter.cut(form, (), 0, part.length)
    arrays: dict[Column, Any] = {}
    shared: dict[object, np.ndarray] = {}

    def visit(node: Any, path: Path) -> None:
        if not any(path in cutter.present for cutter in cutters):
            return
        for column, dtype in own_columns(node, path).items():
            if all(column in cutter.arrays for cutter in cutters):
                key = column.role, *[id(cutter.arrays[column]) for cutter in cutters]
                if key not in shared:
                    shared[key] = narrowed(_joined(node, path, column, cutters), dtype)
                arrays[column] = shared[key]
        for step, child in children(node):
            visit(child, (*path, step))

    visit(form, ())
    return Buffers(sum(part.length for part in parts), arrays)


def _joined(form: Any, path: Path, column: Column, cutters: list[_Cutter]) -> np.ndarray:
    parts = [cutter.arrays[column] for cutter in cutters]
    if column.role == "bits":
        bits = [_bits(form, part, 0, cutter.lengths[path]) for part, cutter in zip(parts, cutters, strict=True)]
        return _packed(form, np.concatenate(bits))
    if column.role in ("data", "mask", "tags"):
        return np.concatenate(parts)
    lengths = np.array([[cutter.lengths[(*path, step)] for step, _ in children(form)] for cutter in cutters], np.int64)
    shifted = [np.zeros(int(column.role == "offsets"), np.int64)]
    for part, cutter, before in zip(parts, cutters, np.cumsum(lengths, 0) - lengths, strict=True):
        shift = before[cutter.arrays[Column(path, "tags")]] if form.is_union else before[0]
        shifted.append(part[1:] + shift if column.role == "offsets" else np.where(part < 0, -1, part + shift))
    return np.concatenate(shifted)


def moved(buffers: Buffers, move: Any) -> Buffers:
    """The buffers, each taken elsewhere by `move`: once, however many columns share it."""
    distinct = {id(array): array for array in buffers.arrays.values()}
    results = {key: move(array) for key, array in distinct.items()}
    return Buffers(buffers.length, {column: results[id(array)] for column, array in buffers.arrays.items()})


def host_copy(buffers: Buffers) -> Buffers:
    return moved(buffers, on_host)


def size_of(buffers: Buffers) -> int:
    return sum({id(array): array.nbytes for array in buffers.arrays.values()}.values())
