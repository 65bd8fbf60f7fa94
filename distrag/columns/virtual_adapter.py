"""Virtual arrays whose buffers lie in a store, where kernels take them with no copy on the host.

It uses the private names of Awkward's virtual buffers.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import awkward as ak
import numpy as np
from awkward._nplikes.virtual import VirtualNDArray
from awkward.contents import Content

from distrag.columns import awkward_adapter as adapter
from distrag.columns.buffers import on_host

_INDEXES = ("_offsets", "_starts", "_stops", "_tags", "_index", "_mask")


class BufferStore(Protocol):
    """Has the buffers of one array, by the keys of `ak.from_buffers`."""

    def buffers(self, keys: Sequence[str]) -> Sequence[Any]:
        """Flat, of the form's types, and on either device. Those that are missing are loaded together."""

    def identity(self, key: str) -> Hashable:
        """Equal for two keys only if their buffers hold the same values."""


class _Generator(NamedTuple):
    """Awkward drops it once the buffer is on the host. From then on that copy counts, since Python may write to it."""

    store: BufferStore
    key: str
    generate: Callable[[], np.ndarray]

    def __call__(self) -> np.ndarray:
        return self.generate()


class _Container(NamedTuple):
    store: BufferStore

    def __getitem__(self, key: Any) -> Any:
        return partial(_own_copy, self.store, key)


def _own_copy(store: BufferStore, key: str) -> np.ndarray:
    (buffer,) = store.buffers([key])
    return buffer.copy() if isinstance(buffer, np.ndarray) else on_host(buffer)


def _raw_buffers(layout: Any) -> Iterator[Any]:
    stack = [layout]
    while stack:
        node = stack.pop()
        if node.is_numpy:
            yield adapter.raw(node)
        elif not node.is_unknown:
            yield from (adapter.raw(getattr(node, name)) for name in _INDEXES if hasattr(node, name))
            stack += node.contents if node.is_record or node.is_union else [node.content]


def virtual_layout(form: Any, length: int, store: BufferStore, key_of: Any = "{form_key}-{attribute}") -> Content:
    layout = ak.from_buffers(form, length, _Container(store), key_of, highlevel=False, allow_noncanonical_form=True)
    for buffer in _raw_buffers(layout):
        if isinstance(buffer, VirtualNDArray) and buffer.ndim == 1 and not buffer.is_materialized:
            buffer._generator = _Generator(store, buffer.buffer_key, buffer._generator)
    return layout


def is_in_store(buffer: Any) -> bool:
    return type(getattr(buffer, "_generator", None)) is _Generator


def identity(buffer: Any) -> object:
    """Equal for two buffers only if they hold the same values."""
    if is_in_store(buffer):
        return id(buffer._generator.store), buffer._generator.store.identity(buffer._generator.key)
    return adapter.buffer_identity(buffer)


def loaded_together(buffers: Sequence[Any]) -> list[Any]:
    """The values of buffers of any kind. A store's stay on its device."""
    generators: dict[int, dict[int, _Generator]] = {}
    for k, buffer in enumerate(buffers):
        if is_in_store(buffer):
            generators.setdefault(id(buffer._generator.store), {})[k] = buffer._generator
    found: dict[int, Any] = {}
    for own in generators.values():
        store = next(iter(own.values())).store
        found.update(zip(own, store.buffers([generator.key for generator in own.values()]), strict=True))
    return [found[k] if k in found else adapter.loaded(buffer) for k, buffer in enumerate(buffers)]


def materialize(layout: Content) -> None:
    """In place. The layout then needs no store."""
    virtual = [buffer for buffer in _raw_buffers(layout) if isinstance(buffer, VirtualNDArray)]
    loaded_together(list(filter(is_in_store, virtual)))
    for buffer in virtual:
        buffer.materialize()
