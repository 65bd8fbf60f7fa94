"""A source's buffers as kernels get them: found, cut down to the rows' own part, and put on the device."""

from __future__ import annotations

import weakref
from functools import cached_property
from typing import Any

import awkward as ak
import numpy as np
from awkward.contents import Content

from distrag.columns.awkward_adapter import buffer_identity
from distrag.columns.buffers import CONTENT, Buffers, Column
from distrag.compiler.device import Device
from distrag.compiler.ir.expr import Expr
from distrag.trace.binding import UNBOUNDED, Binding

# Below this mean length, no list is worth a second look at the offsets.
_SHORT_LISTS = 16


class Bound(dict[Expr, bytes]):
    """Each column's address and each level's length, as kernels get them. `buffers` are wherever the array has them."""

    def __init__(self, binding: Binding, layout: Content | Buffers, device: Device) -> None:
        self.buffers, self.limits = binding.bind(layout)
        self.limits.setdefault((), int(layout.length))
        self.device = device
        self._uploaded: dict[object, Any] = {}
        self.list_items = 0
        for column, level in binding.columns.items():
            if column.role in ("offsets", "starts") and not level:
                self.list_items = max(self.list_items, self._items(binding, column, device.backend != "cpu"))
        if device.backend != "cpu":  # regular lists have no offsets
            levels = {column: level for column, level in binding.columns.items() if column.role != "size"}
            own = {column.path for column in levels}
            regular = [x for x in levels.values() if x.count(CONTENT) == 1 and x[:-1] not in own]
            self.list_items = max([self.list_items, *[self.limits[level] for level in regular]])

    def _items(self, binding: Binding, column: Column, for_gpu: bool) -> int:
        """About how many items the rows' lists hold. A slice of an array still has the whole content."""
        level, offsets = (*column.path, CONTENT), self.buffers[column]
        limit = self.limits.get(level, 0)
        if column.role != "offsets" or len(offsets) < 2:
            return 0 if limit == UNBOUNDED else limit  # of some lists only the offsets are read
        if not isinstance(offsets, np.ndarray):
            return limit if limit < _SHORT_LISTS * len(offsets) else min(int(offsets[-1] - offsets[0]), limit)
        items = int(offsets[-1]) - int(offsets[0])
        if for_gpu and 2 * items < limit:
            self._trim(binding, column, level)
        return min(items, limit)

    def _trim(self, binding: Binding, column: Column, level: tuple[Any, ...]) -> None:
        """Send only the part of the content that these rows use."""
        offsets, members = self.buffers[column], binding.levels[level]
        below = [x for x in binding.columns if any(x.path[: len(member)] == member for member in members)]
        low, high = int(offsets.min()), int(offsets.max())
        if 0 <= low <= high <= self.limits[level] and all(
            binding.columns[x] == level and x.role != "bits" for x in below
        ):
            self.buffers.update({x: self.buffers[x][low : high + (x.role == "offsets")] for x in below})
            self.buffers[column], self.limits[level] = offsets - offsets.dtype.type(low), high - low

    def is_in_place(self, again: dict[Column, Any]) -> bool:
        """Whether no buffer is a copy, which could go stale. Copies differ from one search to the next."""
        return all(
            buffer_identity(buffer) == buffer_identity(again[column]) and self._on_device(column) is buffer
            for column, buffer in self.buffers.items()
        )

    def _on_device(self, column: Column) -> Any:
        """Each buffer crosses once, however many columns share it."""
        buffer = self.buffers[column]
        key = buffer_identity(buffer)
        if key not in self._uploaded:
            self._uploaded[key] = self.device.upload(buffer)
        return self._uploaded[key]

    @cached_property
    def offsets(self) -> list[Any]:
        """Those of the rows' own lists."""
        return [x for column, x in self.buffers.items() if column.role == "offsets" and CONTENT not in column.path]

    @cached_property
    def size(self) -> int:
        return sum({buffer_identity(buffer): buffer.nbytes for buffer in self.buffers.values()}.values())

    def __missing__(self, leaf: Expr) -> bytes:
        part = leaf.attr[1]
        value = self.limits[part] if leaf.op == "extent" else self.device.address(self._on_device(part))
        return self.setdefault(leaf, value.to_bytes(8, "little"))


# By the layout's id, for as long as it lives. Most partitions have no second use, so the first only leaves a mark.
_kept: dict[int, dict[object, tuple[Binding, Bound] | str]] = {}
_USED_ONCE, _COPIED = "used once", "copied"
_MOST_KEPT = 32


def bind(binding: Binding, source: ak.Array | Buffers, device: Device) -> Bound:
    """A repeated call on one array skips the search, if the kernels read the array's own memory."""
    if isinstance(source, Buffers):
        return Bound(binding, source, device)
    layout = source.layout
    kept, key = _kept.get(id(layout)), (id(binding), device.identity())
    if kept is None:
        kept = _kept[id(layout)] = {}
        weakref.finalize(layout, _kept.pop, id(layout), None)
    found = kept.get(key)
    if isinstance(found, tuple):
        return found[1]
    bound = Bound(binding, layout, device)
    if len(kept) >= _MOST_KEPT:
        kept.clear()
    if found is _USED_ONCE:
        # A store's buffer gives way to a copy on the host, once Python asks for one.
        is_lasting = not binding.reads_a_store(layout) and bound.is_in_place(binding.bind(layout)[0])
        kept[key] = (binding, bound) if is_lasting else _COPIED
    kept.setdefault(key, _USED_ONCE)
    return bound
