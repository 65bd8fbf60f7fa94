"""An RNTuple as a table. The native decoder takes numbers, strings, lists, arrays and records of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import awkward as ak
import numpy as np

from distrag import metering
from distrag.columns.buffers import CONTENT, Column, Path
from distrag.columns.schema import children, own_columns, walk
from distrag.cpu import toolchain
from distrag.partition.decoding.batch import Irregular
from distrag.partition.decoding.blocks import starts_of
from distrag.partition.decoding.targets import Target
from distrag.partition.formats.rntuple.envelopes import Anchor, metadata
from distrag.partition.formats.rntuple.fields import columns_of, fields_of
from distrag.partition.formats.rntuple.on_host import HostRead
from distrag.partition.formats.rntuple.page_lists import COLUMN, STORED, PageLists, entries_by_cluster
from distrag.partition.formats.rntuple.page_load import PageLoad, PageStream
from distrag.partition.formats.root_file import Key, RootFile
from distrag.partition.storage import blaming
from distrag.partition.table import Description, Request, Table


class NtupleTable(Table):
    def __init__(self, root: RootFile, name: str, key: Key) -> None:
        self.storage, self.name, self.uuid = root.storage, name, root.uuid
        self._anchor = Anchor(root.storage, root.record(key))
        schema, extension, page_lists = metadata(self._anchor)
        self._fields = fields_of(schema, extension)
        self._pages = PageLists(page_lists, len(self._fields.columns))
        self.borders, self.entries = starts_of(self._pages.lengths)
        self._row_bytes = self._pages.entries * self._fields.bits / 8 / max(self.entries, 1)
        self.row_bytes = float(self._row_bytes.sum())
        self.footprint = 20_000 + len(schema) + self._pages.footprint
        self._weights: dict[Path, float] = {}
        self._streams: dict[str, dict[Column, PageStream] | None] = {}

    def describe(self) -> Description:
        form, aliases, firsts, unfused = self._fields.form, dict[Path, Path](), dict[str, Path](), {}
        for name, field in children(form):
            self._weigh(name, field)
            if not self._is_native(field):
                unfused[name] = "NumPy"
            elif isinstance(field, ak.forms.ListOffsetForm) and firsts.setdefault(field.form_key, (name,)) != (name,):
                aliases[name,] = firsts[field.form_key]
        return Description(form, dict(self._weights), aliases, unfused, left_out=self._fields.left_out)

    def described_by(self) -> bytes:
        return self._fields.packed

    def form_with(self, fields: Sequence[str]) -> Any:
        return self._fields.form

    def weights(self, fields: Sequence[str]) -> Mapping[Path, float]:
        for name in fields:
            if (name,) not in self._weights and self._fields.form.has_field(name):
                self._weigh(name, self._fields.form.content(name))
        return self._weights

    def _weigh(self, name: str, field: Any) -> None:
        nodes = walk(field, (name,))
        self._weights |= {path: float(sum(self._row_bytes[k] for k in columns_of(node))) for path, node in nodes}

    def _wants_stored_types(self, request: Request) -> bool:
        """A collection from `uproot.dask` has uproot's types, such as float16 for a float that is stored in 16 bits."""

        def fits(as_stored: bool) -> bool:
            return all(self._fields.type_along(path, as_stored) == kind for path, kind in request.types.items())

        return not fits(as_stored=False) and fits(as_stored=True)

    def check(self, request: Request) -> None:
        if not self._wants_stored_types(request):
            super().check(request)

    def through_library(self, request: Request, start: int, stop: int, threads: int) -> Any:
        form = self._fields.stored_form if self._wants_stored_types(request) else self._fields.form
        clusters, layouts = self.clusters_with(start, stop), []
        read = HostRead(self._anchor, self._fields.columns, self._pages, clusters, request.places)
        for name in request.fields:
            activity = f"reading rows {start:,} to {stop:,} of {name!r}"
            with blaming(self.storage.url, activity), metering.stage("decompress"):
                layouts.append(read.layout(form.content(name), (name,), self._pages.lengths[clusters]))
        skip = start - int(self.borders[clusters.start])
        return ak.contents.RecordArray(layouts, list(request.fields))[skip : skip + stop - start]

    def _is_native(self, form: Any) -> bool:
        """Whether the native decoder knows all of these columns. It may still refuse some page."""
        if form.is_record or form.is_regular:
            return all(self._is_native(child) for _, child in children(form))
        if form.is_option or form.is_union or not toolchain.compiler():
            return False
        columns = [self._fields.columns[number] for number in columns_of(form)]
        is_uniform = columns[0].is_index or len({column.dtype for column in columns}) == 1
        is_plain = is_uniform and all(column.encoding is not None and column.first <= 0 for column in columns)
        return is_plain and (form.is_numpy or self._is_native(form.content))

    def _counts(self, form: Any) -> np.ndarray | None:
        """How many items this node has in each cluster, if some column tells."""
        if form.is_regular:
            inner = self._counts(form.content)
            return inner // form.size if inner is not None and form.size else None
        if form.is_record:
            return next((counts for child in form.contents if (counts := self._counts(child)) is not None), None)
        if any(self._fields.columns[number].first > 0 for number in columns_of(form)):
            return None
        return entries_by_cluster(self._pages.of(columns_of(form)), len(self.borders))

    def _streams_of(self, name: str) -> dict[Column, PageStream] | None:
        """None for a field that is read on the host, which also finds what is wrong with one that does not add up."""
        if name not in self._streams:
            form = self._fields.form.content(name)
            found = list(self._find(form, (name,), self._pages.lengths)) if self._is_native(form) else [None]
            self._streams[name] = None if None in found else dict(filter(None, found))
        return self._streams[name]

    def _find(self, form: Any, path: Path, counts: np.ndarray) -> Iterator[tuple[Column, PageStream] | None]:
        if form.is_record or form.is_regular:
            for step, child in children(form):
                yield from self._find(child, (*path, step), counts * form.size if form.is_regular else counts)
            return
        numbers, columns, items = columns_of(form), self._fields.columns, None
        pages, is_index = self._pages.of(numbers), columns[numbers[0]].is_index
        if is_index and (content := form.content if form.is_list else self._fields.collections.get(numbers)):
            items = self._counts(content)
        is_whole = ((pages[STORED] >= 0) & (pages[STORED] <= self._anchor.key_limit)).all()
        if not is_whole or (is_index and items is None) or (entries_by_cluster(pages, len(counts)) != counts).any():
            yield None
            return
        kinds = np.array([(columns[number].encoding, columns[number].dtype.itemsize) for number in numbers])
        encodings, widths = kinds[np.searchsorted(numbers, pages[COLUMN])].T
        dtype = np.dtype(np.int64) if is_index else columns[numbers[0]].dtype
        yield next(iter(own_columns(form, path))), PageStream(numbers, dtype, pages, encodings, widths, items)
        if form.is_list and items is not None:
            yield from self._find(form.content, (*path, CONTENT), items)

    @classmethod
    def decode(cls, parts: Sequence[tuple[Self, int, int]], request: Request, target: Target) -> dict[Column, Any]:
        while True:
            streams: dict[Column, list[PageStream]] = {}
            for name in request.fields:
                found = [each for table, _, _ in parts if (each := table._streams_of(name))]
                if len(found) == len(parts):
                    own = {column: [each[column] for each in found] for column in found[0] if column in request.columns}
                    if all(stream.dtype == each[0].dtype for each in own.values() for stream in each):
                        streams |= own
            if not streams:
                return {}
            load = PageLoad(parts, streams, request)
            try:
                return load.run(target)
            except Irregular as found_one:
                part, column = load.owner(found_one.block)
                parts[part][0]._streams[str(column.path[0])] = None
