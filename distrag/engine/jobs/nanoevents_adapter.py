"""A chunk as NanoEvents, through coffea's private names.

coffea names each buffer by a small program over the branches, such as `Jet_pt,!load,!content`. Buffers that are a
branch's own stay on the device, and the usual cross-references are made there. coffea computes the others on the host.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import awkward as ak
import fsspec
import numpy as np
import pyarrow.parquet as pq
import uproot
from cachetools import LRUCache
from coffea.nanoevents import BaseSchema, NanoEventsFactory, factory
from coffea.nanoevents.mapping.base import Accessed, BaseSourceMapping
from coffea.nanoevents.util import tuple_to_key

from distrag import metering
from distrag.columns import rows
from distrag.columns import virtual_adapter as virtual
from distrag.columns.buffers import Buffers, Column
from distrag.engine.jobs.base_forms_adapter import base_form
from distrag.engine.jobs.chunks import Chunk
from distrag.engine.jobs.derived_buffers import FlatLists, derived
from distrag.engine.jobs.kinds import FileKind
from distrag.engine.jobs.loading import ChunkColumns
from distrag.engine.jobs.metadata import WatchedMetadata
from distrag.engine.jobs.portions import OpenPortion
from distrag.partition.coffea_adapter import OwnBuffer, columns_of_branch, own_buffer

# Every chunk's buffers have the same keys, so that each key is parsed once.
_key_of = partial(factory._key_formatter, "chunk/tree/0-0")
_lock = threading.Lock()


@lru_cache(maxsize=1 << 14)
def _program(key: str) -> tuple[str, ...]:
    return tuple(BaseSourceMapping.interpret_key(key)[-1])


def _branches(key: str) -> list[str]:
    return [name for name, step in pairwise(_program(key)) if step.startswith("!load")]


def _holds_numbers(form: Any) -> bool:
    return bool(form.is_numpy and not form.inner_shape)


class _Built(NamedTuple):
    """A schema's view of some branches. `added` is what the schema has put into the metadata."""

    schema: Any
    form: Any
    dtypes: Mapping[str, np.dtype[Any]]
    added: Mapping[str, Any]


class _NanoStore(BaseSourceMapping):  # type: ignore[misc]
    def __init__(self, columns: ChunkColumns, dtypes: Mapping[str, np.dtype[Any]]) -> None:
        super().__init__(None, 0, columns.length, access_log=[])
        self._columns, self._dtypes = columns, dtypes
        self._made: dict[str, Any] = {}

    def _own(self, key: str) -> OwnBuffer | None:
        return own_buffer(_program(key), self._columns.kind.field)

    def _whole(self, name: str) -> list[Column]:
        return columns_of_branch(name, self._columns.kind.field(name))

    def identity(self, key: str) -> Hashable:
        own = self._own(key) if _program(key)[1:] == ("!load", "!offsets") else None
        return self._columns.identity(own.column) if own else _program(key)

    def buffers(self, keys: Sequence[str]) -> list[Any]:
        missing = {key: self._own(key) for key in keys if key not in self._made}
        inputs = [x for key, own in missing.items() if not own for name in _branches(key) for x in self._whole(name)]
        arrays = self._columns.buffers([*[own.column for own in missing.values() if own], *inputs]).arrays
        for key, own in missing.items():
            if own is None:
                with metering.stage("compute"):
                    array = self._derived(key, arrays)
            else:
                self._access_log.append(Accessed(_program(key)[0], key))
                array = own.taken_from(arrays)
            self._made[key] = array.astype(self._dtypes[key], copy=False)
        return [self._made[key] for key in keys]

    def _derived(self, key: str, arrays: Mapping[Column, Any]) -> Any:
        branches = {}
        for name in _branches(key):
            form = self._columns.kind.field(name)
            if _holds_numbers(form):
                branches[name] = arrays[Column((name,), "data")]
            elif hasattr(form, "offsets") and _holds_numbers(form.content):
                branches[name] = FlatLists(*[arrays[column] for column in self._whole(name)])
        array = derived(_program(key), branches)
        if array is None:
            return np.ascontiguousarray(self[key]).reshape(-1)
        self._access_log.extend(Accessed(name, key) for name in _branches(key))
        return array

    def forget(self) -> None:
        self._made = {}

    # What coffea's programs ask of a source

    def _column_source(self, uuid: str, path: str) -> None:
        return None

    def get_column_handle(self, source: None, name: str, allow_missing: bool) -> str:
        return name

    def extract_column(self, name: str, *_: Any, **__: Any) -> ak.Array:
        request = self._columns.kind.request(self._whole(name) or [Column((name,), "data")])
        arrays = self._columns.buffers(request.columns).arrays
        buffers = Buffers(self._columns.length, {column: arrays[column] for column in request.columns})
        return ak.Array(_without_options(request.schema.layout(rows.host_copy(buffers)).content(name), name))

    @classmethod
    def _extract_base_form(cls, source: Any) -> Any:
        raise NotImplementedError

    def __len__(self) -> int:
        return self._columns.length

    def __iter__(self) -> Any:
        return iter(self._dtypes)


def _without_options(layout: Any, name: str) -> Any:
    """Parquet's columns may all be declared to have nulls. NanoEvents have none, and coffea makes floats NaN."""
    if layout.is_list:
        lists = layout if layout.is_regular else layout.to_ListOffsetArray64(True)
        return lists.copy(content=_without_options(lists.content, name))
    if not layout.is_option:
        return layout
    present = layout.project()
    if present.length == layout.length:
        return _without_options(present, name)
    if present.is_numpy and present.dtype.kind == "f":
        return ak.fill_none(layout, present.dtype.type("nan"), axis=0, highlevel=False)
    if present.is_list:
        return _without_options(ak.fill_none(layout, [], axis=0, highlevel=False), name)
    raise ValueError(f"the column {name!r} has missing values, which NanoEvents cannot hold")


class _ChunkFactory(NanoEventsFactory):  # type: ignore[misc]
    """Cross-references find the events through it."""

    def __init__(self, built: _Built, chunk: Chunk, open_file: Callable[[], Any]) -> None:
        self._mode, self._schema, self._mapping = "virtual", built.schema, _NanoStore(chunk.columns, built.dtypes)
        self._built, self._chunk, self._open_file = built, chunk, open_file
        self._metadata = chunk.metadata()
        self._metadata.update(built.added)
        self._events: Callable[[], ak.Array | None] = lambda: None
        chunk.at_end.append(self._mapping.forget)

    @property
    def _partition_key(self) -> str:
        """As coffea has it. Random numbers are keyed by it."""
        about = self._metadata
        file, tree = about["fileuuid"], f"/{about['treename']}"
        if not self._chunk.portions[0].table.uuid:
            self._mapping._file_handle = self.file_handle
            stated = self.file_handle.schema_arrow.metadata or {}
            file, tree = (stated.get(name, b"None").decode() for name in (b"uuid", b"object_path"))
        return str(tuple_to_key((file, tree, f"{about['entrystart']}-{about['entrystop']}")))

    @cached_property
    def file_handle(self) -> Any:
        self._chunk.require_one_file()
        handle = self._open_file()
        self._chunk.at_end.append(handle.close)
        return handle

    def __len__(self) -> int:
        return self._chunk.columns.length

    def events(self) -> ak.Array:
        events = self._events()
        if events is None:
            form = self._built.form
            layout = virtual.virtual_layout(form, len(self), self._mapping, _key_of)
            attrs = {"@events_factory": self, "@form": self._schema.form, "@buffer_key": _key_of}
            layout = layout.with_parameter("metadata", self._metadata)
            events = ak.Array(layout, behavior=self._schema.behavior(), attrs=attrs)
            self._events = weakref.ref(events)
        return events


class NanoEventsMaker:
    """Gives a chunk as NanoEvents. The schema is built once for each set of branches."""

    def __init__(
        self, schema: Any, uproot_options: Mapping[str, Any], iteritems_options: Mapping[str, Any] | None = None
    ) -> None:
        self._schema, self._options, self._iteritems_options = schema, uproot_options, iteritems_options or {}
        self._built: LRUCache[FileKind, _Built] = LRUCache(16)

    def __call__(self, chunk: Chunk) -> ak.Array:
        with _lock:
            built = self._built.get(chunk.columns.kind) or self._build(chunk)
        return _ChunkFactory(built, chunk, partial(self._open, chunk.portions[0])).events()

    def _open(self, each: OpenPortion) -> Any:
        file = each.portion.span.file
        if each.table.name:
            return uproot.open({file.url: None}, **{**(file.options or {}), **self._options})
        system, path = fsspec.core.url_to_fs(file.url, **(file.options or {}))
        return pq.ParquetFile(path, filesystem=system)

    def _build(self, chunk: Chunk) -> _Built:
        each, given, reads = chunk.portions[0], chunk.metadata().unwatched(), []
        base = base_form(each, self._schema, self._iteritems_options, partial(self._open, each))

        def on_read() -> None:
            reads.append(True)
            chunk.require_one_file()

        metadata = base["parameters"]["metadata"] = WatchedMetadata(given, frozenset(given), on_read)
        schema = self._schema(base)
        if not isinstance(schema, BaseSchema):
            raise TypeError(f"the schema must derive from coffea's BaseSchema, but gave {type(schema).__name__}")
        parameters = schema.form["parameters"]
        final = parameters.get("metadata", {})
        final = metadata.unwatched() if final is metadata else final
        added = {name: value for name, value in final.items() if name not in given or given[name] is not value}
        parameters["metadata"] = {}
        form = ak.forms.from_dict(schema.form)
        built = _Built(schema, form, form.expected_from_buffers(_key_of), added)
        if not reads:  # or else it depends on more than the branches
            self._built[chunk.columns.kind] = built
        return built
