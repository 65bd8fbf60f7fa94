"""Virtual arrays whose buffers lie in a store, where kernels take them with no copy on the host.

It uses the private names of Awkward's virtual buffers.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import awkward as ak
import numpy as np
from awkward._nplikes.virtual import VirtualNDArray
from awkward.contents import Content

from distrag.columns import awkward_adapter as adapter
from distrag.columns.buffers import on_host

_HOST = adapter.backend_named("cpu")
_INDEXES = ("_offsets", "_starts", "_stops", "_tags", "_index", "_mask")


class BufferStore(Protocol):
    """Has the buffers of one array, by the keys of `ak.from_buffers`."""

    def buffers(self, keys: Sequence[str]) -> Sequence[Any]:
        """Flat, of the form's types, and on either device. Those that are missing are loaded together."""

    def identity(self, key: str) -> Hashable:
        """Equal for two keys only if their buffers hold the same values."""


class _Generator(NamedTuple):
    """Gives a copy on the host. Awkward then drops it, and from then on the copy counts: Python may write to it."""

    store: BufferStore
    key: str
    length: Callable[[], int] | None

    def __call__(self) -> np.ndarray:
        buffer = self.store.buffers([self.key])[0]
        if self.length is not None:
            if len(buffer) < self.length():
                raise ValueError(
                    f"the buffer {self.key!r} has {len(buffer):,} items, for {self.length():,} in its lists"
                )
            buffer = buffer[: self.length()]
        return buffer.copy() if isinstance(buffer, np.ndarray) else on_host(buffer)

    def shape(self) -> tuple[int]:
        assert self.length is not None
        return (self.length(),)


class _Container(NamedTuple):
    store: BufferStore

    def __getitem__(self, key: Any) -> Any:
        return _Generator(self.store, key, None)


def _is_simple(form: Any) -> bool:
    if form.is_record:
        return all(map(_is_simple, form.contents))
    return _is_simple(form.content) if hasattr(form, "offsets") else form.is_numpy and not form.inner_shape


class _Builder(NamedTuple):
    """NanoAOD has 1,500 buffers, for which `ak.from_buffers` takes longer than many a function does. It also copies
    a list's offsets to the host to find the length of its content."""

    store: BufferStore
    key_of: Callable[..., str]

    def layout(self, form: Any, known: Any, length: Callable[[], int]) -> Content:
        """The length is `known`, or else that is Awkward's unknown length."""
        options = {"parameters": adapter.parameters_of(form)}
        if form.is_record:
            build = self.layout if known is adapter.unknown_length else self.any_layout
            fields, contents = None if form.is_tuple else form.fields, [build(x, known, length) for x in form.contents]
            return ak.contents.RecordArray(contents, fields, known, length, backend=_HOST, **options)
        if form.is_numpy:
            data = self._buffer(form, "data", ak.types.primitive_to_dtype(form.primitive), known, length)
            return ak.contents.NumpyArray(data, backend=_HOST, **options)
        offsets = self._buffer(form, "offsets", ak.index._form_to_dtype[form.offsets], known + 1, lambda: length() + 1)
        index = ak.index.Index(offsets, nplike=_HOST.nplike)
        index._data = offsets  # and not a wrapper of it
        items = cache(lambda: int(loaded_together([offsets])[0][length()]))
        return ak.contents.ListOffsetArray(index, self.layout(form.content, adapter.unknown_length, items), **options)

    def any_layout(self, form: Any, known: int, length: Callable[[], int]) -> Content:
        if form.is_record or _is_simple(form):
            return self.layout(form, known, length)
        container = _Container(self.store)
        layout = ak.from_buffers(form, known, container, self.key_of, highlevel=False, allow_noncanonical_form=True)
        for buffer in _raw_buffers(layout):
            if isinstance(buffer, VirtualNDArray) and buffer.ndim == 1 and not buffer.is_materialized:
                counted = buffer._shape[0] if buffer._shape_is_known else buffer._shape_generator
                buffer._generator = _Generator(self.store, buffer.buffer_key, partial(_count, counted))
        return layout

    def _buffer(self, form: Any, role: str, dtype: Any, known: Any, length: Callable[[], int]) -> Any:
        generator = _Generator(self.store, self.key_of(form_key=form.form_key, form=form, attribute=role), length)
        return VirtualNDArray(_HOST.nplike, (known,), dtype, generator, generator.shape, generator.key)


def _count(counted: int | Callable[[], tuple[int]]) -> int:
    return counted()[0] if callable(counted) else counted


def _raw_buffers(layout: Any) -> Iterator[Any]:
    stack = [layout]
    while stack:
        node = stack.pop()
        if node.is_numpy:
            yield adapter.raw(node)
        elif not node.is_unknown:
            yield from (adapter.raw(getattr(node, name)) for name in _INDEXES if hasattr(node, name))
            stack += node.contents if node.is_record or node.is_union else [node.content]


def virtual_layout(
    form: Any, length: int, store: BufferStore, key_of: Callable[..., str] = "{form_key}-{attribute}".format
) -> Content:
    """`key_of` is as the `buffer_key` of `ak.from_buffers`."""
    return _Builder(store, key_of).any_layout(form, length, lambda: length)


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
