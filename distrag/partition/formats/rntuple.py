"""RNTuples. distrag decodes numbers, strings, lists, arrays and records of them; uproot reads other fields."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import awkward as ak
import numpy as np
from uproot.const import rntuple_col_num_to_dtype_dict, rntuple_col_type_to_num_dict

from distrag import metering
from distrag.columns import rows
from distrag.columns.buffers import CONTENT, Buffers, Column, Path
from distrag.columns.schema import children, name_of, narrowed, own_columns, walk
from distrag.cpu import toolchain
from distrag.partition.decoding import blocks
from distrag.partition.decoding.batch import Batch
from distrag.partition.decoding.targets import Target
from distrag.partition.formats import page_lists, rntuple_adapter
from distrag.partition.formats.page_lists import CLUSTER, ENTRIES
from distrag.partition.storage import Storage, UnreadableFileError, blaming
from distrag.partition.table import Description, Request, Table, invalidity

_TYPE_NAMES = {number: name for name, number in rntuple_col_type_to_num_dict.items()}
_INDEXES = (blocks.INDEX, blocks.SPLIT_INDEX)


def _encoding(record: Any) -> tuple[int, int] | None:
    """A column's encoding, and the bytes of a number."""
    name = _TYPE_NAMES.get(record.type, "switch")
    if name in ("switch", "real32trunc", "real32quant") or record.first_element_index:
        return None
    if name == "bit":
        return blocks.BITS, 1
    starts = {"splitindex": blocks.SPLIT_INDEX, "index": blocks.INDEX, "splitint": blocks.ZIGZAG, "split": blocks.SPLIT}
    encoding = next((encoding for start, encoding in starts.items() if name.startswith(start)), blocks.PLAIN)
    return encoding, np.dtype(rntuple_col_num_to_dtype_dict[record.type]).itemsize


class _Stream(NamedTuple):
    """One of the file's columns. For an index, `items` counts what its lists hold in each cluster."""

    number: int
    encoding: int
    width: int
    pages: np.ndarray
    items: np.ndarray | None


def _number(form: Any) -> int:
    return int(form.form_key.split("-")[1])


class NtupleTable(Table):
    def __init__(self, storage: Storage, key: Any) -> None:
        self.storage, self._ntuple = storage, key.get()
        records = self._ntuple.column_records
        envelopes = rntuple_adapter.rntuple_page_lists(self._ntuple)
        self._lengths, self._pages, self._suppressed = page_lists.parsed(envelopes, len(records))
        self.borders, self.entries = blocks.starts_of(self._lengths)
        self._lock, self._fields = threading.RLock(), dict[str, dict[Column, _Stream] | None]()
        sizes = [pages[ENTRIES].sum() * record.nbits / 8 for pages, record in zip(self._pages, records, strict=True)]
        self._row_bytes = np.array(sizes) / max(self.entries, 1)
        self.row_bytes = float(self._row_bytes.sum())
        held = sum(pages.nbytes for pages in self._pages)
        self.footprint = 20_000 + 5_000 * len(records) + 500 * len(self._ntuple.footer.cluster_group_records) + held

    @cached_property
    def _form(self) -> Any:
        with self._lock, blaming(self.storage.url, "reading its fields"):
            return rntuple_adapter.rntuple_form(self._ntuple)

    @cached_property
    def _collections(self) -> dict[int, Any]:
        """What the lists of each index column hold."""
        lists = [node for _, node in walk(self._form) if isinstance(node, ak.forms.ListOffsetForm)]
        return {_number(node): node.content for node in lists}

    @cached_property
    def _weights(self) -> dict[Path, float]:
        keyed = [(path, node) for path, node in walk(self._form) if (node.form_key or "").startswith("column-")]
        return {path: float(self._row_bytes[_number(node)]) for path, node in keyed}

    def describe(self) -> Description:
        aliases, firsts = {}, dict[int, Path]()
        for path, node in walk(self._form):
            if isinstance(node, ak.forms.ListOffsetForm) and len(path) == 1 and self._streams(str(path[0])):
                aliases[path] = firsts.setdefault(_number(node), path)
        unfused = {name: "uproot" for name in self._form.fields if self._streams(name) is None}
        return Description(self._form, self._weights, {k: v for k, v in aliases.items() if k != v}, unfused)

    def form_with(self, fields: Sequence[str]) -> Any:
        return self._form

    def weights(self, fields: Sequence[str]) -> Mapping[Path, float]:
        return self._weights

    def through_library(self, request: Request, start: int, stop: int, threads: int) -> Any:
        activity = f"reading rows {start:,} to {stop:,} of {', '.join(map(repr, request.fields))}"
        with self._lock, blaming(self.storage.url, activity), metering.stage("read"):
            layout = rntuple_adapter.rntuple_fields(self._ntuple, request.fields, start, stop)
            if problem := invalidity(layout):
                raise ValueError(f"uproot gave {problem}")
        return layout

    def _counts(self, form: Any) -> np.ndarray | None:
        """How many items this node has in each cluster, if some column tells."""
        if form.is_regular:
            inner = self._counts(form.content)
            return inner // form.size if inner is not None and form.size else None
        if form.is_record:
            return next((counts for child in form.contents if (counts := self._counts(child)) is not None), None)
        if not self._is_plain(form):
            return None
        pages, counts = self._pages[_number(form)], np.zeros(len(self._lengths), np.int64)
        np.add.at(counts, pages[CLUSTER], pages[ENTRIES])
        return counts

    def _is_plain(self, form: Any) -> bool:
        if not isinstance(form, (ak.forms.NumpyForm, ak.forms.ListOffsetForm)):
            return False
        number = _number(form)
        return number not in self._suppressed and _encoding(self._ntuple.column_records[number]) is not None

    def _streams(self, name: str) -> dict[Column, _Stream] | None:
        if name not in self._fields:
            found = dict(self._find(self._form.content(name), (name,), self._lengths))
            is_ours = None not in found.values() and toolchain.compiler()
            self._fields[name] = found if is_ours else None  # type: ignore[assignment]
        return self._fields[name]

    def _find(self, form: Any, path: Path, counts: np.ndarray) -> Iterator[tuple[Column, _Stream | None]]:
        if form.is_record or form.is_regular:
            for step, child in children(form):
                yield from self._find(child, (*path, step), counts * form.size if form.is_regular else counts)
            return
        column = next(iter(own_columns(form, path)), Column(path, "data"))
        found = self._counts(form)
        # Columns that were added while the file was written have fewer items than their parents.
        if found is None or not np.array_equal(found, counts):
            yield column, None
            return
        number = _number(form)
        encoding, width = _encoding(self._ntuple.column_records[number]) or (0, 0)
        items = self._counts(self._collections[number]) if number in self._collections else None
        if encoding in _INDEXES and items is None:
            yield column, None
            return
        yield column, _Stream(number, encoding, width, self._pages[number], items)
        if form.is_list and items is not None:
            yield from self._find(form.content, (*path, CONTENT), items)

    @classmethod
    def decode(cls, parts: Sequence[tuple[Self, int, int]], request: Request, target: Target) -> dict[Column, Any]:
        fields = {name for name in request.fields if all(table._streams(name) is not None for table, _, _ in parts)}
        streams = {
            column: [table._fields[str(column.path[0])][column] for table, _, _ in parts]  # type: ignore[index]
            for column in request.columns
            if column.path[0] in fields
        }
        return _PageLoad(parts, streams, request).run(target) if streams else {}


class _PageLoad:
    """The pages of some columns over consecutive clusters. A column that several fields use is decoded once."""

    def __init__(
        self, parts: Sequence[tuple[NtupleTable, int, int]], streams: dict[Column, list[_Stream]], request: Request
    ) -> None:
        self.tables, self.request = [table for table, _, _ in parts], request
        self.clusters = [
            (int(np.searchsorted(table.borders, start, "right")) - 1, int(np.searchsorted(table.borders, stop)))
            for table, start, stop in parts
        ]
        self.skip = parts[0][1] - int(self.tables[0].borders[self.clusters[0][0]])
        self.rows = sum(stop - start for _, start, stop in parts)
        self.keys = {column: tuple(stream.number for stream in each) for column, each in streams.items()}
        self.slices: dict[tuple[int, ...], slice] = {}
        tables, self.names, used = [], [], 0
        for column, each in streams.items():
            if self.keys[column] not in self.slices:
                tables.append(self._blocks(each))
                self.slices[self.keys[column]] = slice(used, used := used + len(tables[-1]))
                self.names.append(name_of(column.path))
        self.blocks = np.concatenate(tables)
        # Until the GPU needs it, `raw` carries each block's table.
        self.origins, self.places = self.blocks["raw"].copy(), self.blocks["at"].copy()

    def _blocks(self, streams: list[_Stream]) -> np.ndarray:
        tables, base = [], 0
        for k, (stream, (low, high)) in enumerate(zip(streams, self.clusters, strict=True)):
            pages = stream.pages[:, slice(*np.searchsorted(stream.pages[CLUSTER], [low, high]))]
            table = np.zeros(pages.shape[1], blocks.BLOCK)
            table["at"], table["stored"], table["checksummed"], table["entries"] = pages[:CLUSTER]
            table["encoding"], table["width"], table["raw"] = stream.encoding, stream.width, k
            if stream.items is not None:
                starts, total = blocks.starts_of(stream.items[low:high])
                table["base"], table["rows"] = base + starts[pages[CLUSTER] - low], stream.items[pages[CLUSTER]]
                base += total
            tables.append(table)
        return np.concatenate(tables)

    def _blame(self, block: int, problem: str) -> Exception:
        name = next(name for name, own in zip(self.names, self.slices.values(), strict=True) if block < own.stop)
        url = self.tables[self.origins[block]].storage.url
        return UnreadableFileError(f"{url} has a damaged page of {name!r} (at byte {self.places[block]:,}): {problem}")

    def _check_joints(self, own: slice) -> None:
        """Within a page the decoder has checked the lists. Each cluster's last must end with the cluster's items."""
        table = self.blocks[own]
        ends_cluster = np.append(table["base"][1:] != table["base"][:-1], True)
        is_short = ends_cluster & (table["last"] != table["base"] + table["rows"])
        for k in np.flatnonzero(is_short | (np.append(table["first"][1:], table["last"][-1]) < table["last"]))[:1]:
            raise self._blame(own.start + k, blocks.PROBLEMS[blocks.BAD_OFFSETS])

    def run(self, target: Target) -> dict[Column, Any]:
        batch = Batch(self.blocks, self.origins, [table.storage for table in self.tables], target, self._blame)
        places = {}
        for column, key in self.keys.items():
            if key not in places:
                table = self.blocks[self.slices[key]]
                is_index = column.role == "offsets" or bool(np.isin(table["encoding"], _INDEXES).any())
                starts, size = blocks.starts_of(table["entries"] * (8 if is_index else table["width"]))
                start = batch.reserve(size + 8 * is_index)
                table["values"], places[key] = (
                    start + 8 * is_index + starts,
                    (start, start + size + 8 * is_index, is_index),
                )
        arena, found, arrays = batch.decode(), {}, {}
        for column, key in self.keys.items():
            (start, stop, is_index), dtype = places[key], self.request.columns[column]
            if (key, column.role) not in found:
                array = arena[start:stop].view(np.int64 if is_index else dtype)
                if is_index:
                    array[:1] = 0
                    if len(array) > 1:
                        self._check_joints(self.slices[key])
                found[key, column.role] = narrowed(
                    array[1:] - array[:-1] if is_index and column.role == "data" else array, dtype
                )
            arrays[column] = found[key, column.role]
        if not self.skip and self.rows == sum(
            t._lengths[slice(*c)].sum() for t, c in zip(self.tables, self.clusters, strict=True)
        ):
            return arrays
        return dict(rows.cut(self.request.schema.form, Buffers(0, arrays), self.skip, self.skip + self.rows).arrays)
