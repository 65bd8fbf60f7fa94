"""Finds, in a real array, the buffers and lengths that a program reads."""

from __future__ import annotations

import json
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from awkward import contents
from awkward.contents import Content

from distrag.columns import awkward_adapter as adapter
from distrag.columns import virtual_adapter as virtual
from distrag.columns.buffers import CONTENT, Buffers, Column, Path

UNBOUNDED = 2**62


class Signature(NamedTuple):
    """What a program may assume of an input: its layout, and which of its lists share their offsets.

    Lists whose offsets were not read are `unread`.
    """

    layout: str
    aliases: tuple[tuple[Path, Path], ...]
    unread: frozenset[Path] = frozenset()


_signatures: dict[int, Signature] = {}


def signature(layout: Content) -> Signature:
    """Layouts never change, so each is described once."""
    key = id(layout)
    found = _signatures.get(key)
    if found is None:
        lists: dict[Path, Any] = {}
        described, firsts = repr(_describe(layout, (), lists)), dict[object, Path]()
        pairs = [(path, firsts.setdefault(virtual.identity(offsets), path)) for path, offsets in lists.items()]
        unread = frozenset(path for path, offsets in lists.items() if adapter.is_placeholder(offsets))
        found = _signatures[key] = Signature(described, tuple(pair for pair in pairs if pair[0] != pair[1]), unread)
        weakref.finalize(layout, _signatures.pop, key, None)
    return found


def _described(parameters: Mapping[str, Any]) -> object:
    """NanoEvents have a text for each of 1,500 columns, which JSON would take ten times as long over."""
    is_text = all(type(value) is str for value in parameters.values())
    return sorted(parameters.items()) if is_text else json.dumps(parameters, sort_keys=True, default=repr)


def _describe(layout: Any, path: Path, lists: dict[Path, Any]) -> list[Any]:
    parameters = adapter.parameters_of(layout)
    facts: list[Any] = [type(layout).__name__, parameters and _described(parameters)]
    if layout.is_numpy:
        return [*facts, layout.dtype.str[1:], layout.inner_shape]
    if layout.is_record or layout.is_union:
        steps = layout.fields if layout.is_record else range(len(layout.contents))
        facts.append(layout.is_tuple if layout.is_record else type(layout.index).__name__)
        return facts + [(k, _describe(c, (*path, k), lists)) for k, c in zip(steps, layout.contents, strict=True)]
    if layout.is_unknown:
        return facts
    if isinstance(layout, contents.ListOffsetArray):
        lists[path] = adapter.raw(layout.offsets)
        facts.append(type(layout.offsets).__name__)
    elif isinstance(layout, contents.ListArray):
        facts.append(type(layout.starts).__name__)
    elif layout.is_indexed:
        facts.append(type(layout.index).__name__)
    else:
        facts += [getattr(layout, name, None) for name in ("size", "valid_when", "lsb_order")]
    return [*facts, _describe(layout.content, (*path, CONTENT), lists)]


@dataclass(frozen=True)
class Binding:
    """A level is a set of buffers that one position indexes. `levels` names the nodes where each starts.

    `sharers` names, for offsets that several lists are taken to share, those lists. They are read from the first.
    """

    columns: Mapping[Column, Path]
    levels: Mapping[Path, tuple[Path, ...]]
    flexible: bool
    sharers: Mapping[Column, tuple[Path, ...]]

    def stored_as(self, column: Column) -> Column:
        return Column(self.sharers[column][0], column.role) if column in self.sharers else column

    def stored(self) -> frozenset[Column]:
        return frozenset(map(self.stored_as, self.columns))

    def bind(self, source: Content | Buffers) -> tuple[dict[Column, Any], dict[Path, int]]:
        """The buffers, and for each level a length that all its buffers have room for."""
        if isinstance(source, Buffers):
            found = {column: _readable(source.arrays[self.stored_as(column)]) for column in self.columns}
            limits = {**dict.fromkeys(self.levels, UNBOUNDED), (): source.length}
        else:
            found, limits = self._search(source)
        for column, level in self.columns.items():
            if column.role != "size":
                room = len(found[column]) * (8 if column.role == "bits" else 1) - (column.role == "offsets")
                limits[level] = min(limits.get(level, UNBOUNDED), room)
        if limits.get((), UNBOUNDED) < source.length:
            raise ValueError(f"invalid layout: an array of length {source.length} has a buffer of {limits[()]} items")
        return found, limits

    def _search(self, layout: Content) -> tuple[dict[Column, Any], dict[Path, int]]:
        nodes: dict[Path, Any] = {(): self._standard(layout)}
        buffers, limits = {}, dict.fromkeys(self.levels, UNBOUNDED)
        for column, buffer in zip(self.columns, virtual.loaded_together(self._raw(nodes)), strict=True):
            buffers[column] = _readable(buffer)
            if self.flexible and column.role in ("starts", "stops", "index"):
                buffers[column] = buffers[column].astype(np.int64, copy=False)
        for level, members in self.levels.items():
            for path in members:
                length = adapter.known_length(self._node(nodes, path)) if path else int(layout.length)
                if length is not None:
                    limits[level] = min(limits[level], length)
        return buffers, limits

    def reads_a_store(self, layout: Content) -> bool:
        return any(map(virtual.is_in_store, self._raw({(): self._standard(layout)})))

    def _raw(self, nodes: dict[Path, Any]) -> list[Any]:
        """Each column's buffer, not loaded if it is virtual."""
        found = []
        for column in self.columns:
            node, role = self._node(nodes, self.stored_as(column).path), column.role
            if role == "size":
                found.append(np.array([node.inner_shape[0] if node.is_numpy else node.size], np.int64))
            else:
                found.append(adapter.raw(node if role == "data" else getattr(node, "mask" if role == "bits" else role)))
        return found

    def _node(self, nodes: dict[Path, Any], path: Path) -> Any:
        found = nodes.get(path)
        if found is None:
            parent, step = self._node(nodes, path[:-1]), path[-1]
            if parent.is_numpy:
                parent = contents.NumpyArray(adapter.loaded(adapter.raw(parent))).to_RegularArray()
            if step is CONTENT:
                found = parent.content
            elif parent.is_record:
                # `content` would trim a longer field, and that can change its layout.
                found = parent.contents[parent.field_to_index(step)]
            else:
                found = adapter.field_of(parent, str(step)) if parent.is_indexed else parent.content(step)
            found = nodes[path] = self._standard(found)
        return found

    def _standard(self, layout: Any) -> Any:
        if not self.flexible:
            return layout
        if layout.is_option:
            return layout.to_IndexedOptionArray64()
        return layout.project() if layout.is_indexed and not layout.content.is_record else layout


def _readable(buffer: Any) -> Any:
    if not buffer.dtype.isnative:
        buffer = buffer.astype(buffer.dtype.newbyteorder("="))
    if not buffer.flags.c_contiguous or not getattr(buffer.flags, "aligned", True):
        buffer = buffer.copy()
    return buffer.view(np.uint8) if buffer.dtype.kind == "b" else buffer
