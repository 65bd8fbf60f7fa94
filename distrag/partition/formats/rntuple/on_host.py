"""Reads any field of an RNTuple with NumPy, a page at a time. It takes what the native decoder cannot."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from awkward import contents, forms
from awkward.index import Index8, Index64

from distrag.columns.buffers import CONTENT, Path
from distrag.partition.formats.frames import expanded
from distrag.partition.formats.rntuple.column_types import ColumnRecord
from distrag.partition.formats.rntuple.envelopes import CHECKSUM_BYTES, Anchor, has_checksum
from distrag.partition.formats.rntuple.fields import columns_of
from distrag.partition.formats.rntuple.page_lists import AT, STORED, PageLists, entries_by_cluster, in_clusters


class HostRead:
    """Some clusters of a file. Only what lies at `places` is read."""

    def __init__(
        self, anchor: Anchor, columns: Sequence[ColumnRecord], pages: PageLists, clusters: range, places: set[Path]
    ) -> None:
        self.anchor, self.columns, self.pages, self.clusters, self.places = anchor, columns, pages, clusters, places

    def layout(self, form: Any, path: Path, counts: np.ndarray) -> contents.Content:
        """`counts` tells how many items this node has in each cluster."""
        length = int(counts.sum())
        if isinstance(form, forms.UnmaskedForm):
            return contents.UnmaskedArray(self.layout(form.content, (*path, CONTENT), counts))
        if path not in self.places:
            return contents.RecordArray([], [], length)
        if form.is_record:
            members = [
                self.layout(x, (*path, name), counts) for name, x in zip(form.fields, form.contents, strict=True)
            ]
            return contents.RecordArray(members, form.fields, length)
        if form.is_regular:
            items = self.layout(form.content, (*path, CONTENT), counts * form.size)
            return contents.RegularArray(items, form.size, length)
        if form.is_union:
            return self._variant(form, path, counts)
        if not self.columns[columns_of(form)[0]].is_index:
            return contents.NumpyArray(self._elements(form, counts, form.primitive))
        offsets, inner = self._offsets(form, counts)
        if form.is_numpy:
            return contents.NumpyArray(np.diff(offsets).astype(form.primitive))
        items = self.layout(form.content, (*path, CONTENT), inner)
        if form.is_list:
            return contents.ListOffsetArray(Index64(offsets), items)
        return contents.IndexedOptionArray(Index64(np.where(np.diff(offsets), offsets[:-1], -1)), items)

    def _offsets(self, form: Any, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """An index counts from its cluster's start. This also gives the items in each cluster."""
        offsets = np.append(0, self._elements(form, counts, np.int64))
        items = np.where(counts, offsets[np.cumsum(counts)], 0)
        offsets[1:] += np.repeat(np.cumsum(items) - items, counts)
        if (offsets[1:] < offsets[:-1]).any():
            raise ValueError("its lists run backwards")
        return offsets, items

    def _variant(self, form: Any, path: Path, counts: np.ndarray) -> contents.UnionArray:
        switches = self._elements(form, counts, self.columns[columns_of(form)[0]].dtype)
        tags, index = switches["tag"], np.zeros(len(switches), np.int64)
        clusters = np.repeat(range(len(counts)), counts)
        if (tags >= len(form.contents)).any():
            raise ValueError("a variant holds none of its alternatives")
        alternatives = [contents.IndexedOptionArray(Index64(np.array([-1])), contents.EmptyArray())]
        for tag, alternative in enumerate(form.contents[1:], 1):
            chosen = np.flatnonzero(tags == tag)
            own, places = clusters[chosen], switches["index"][chosen]
            items = np.bincount(own, minlength=len(counts))
            if ((places < 0) | (places >= items[own])).any():
                raise ValueError("a variant points past its alternative's end")
            index[chosen] = places + (np.cumsum(items) - items)[own]
            alternatives.append(self.layout(alternative, (*path, tag), items))
        return contents.UnionArray(Index8(tags.astype(np.int8)), Index64(index), alternatives)

    def _elements(self, form: Any, counts: np.ndarray, dtype: Any) -> np.ndarray:
        """From whichever column each cluster uses. One that was added late is zero before its first element."""
        numbers, (low, high) = columns_of(form), (self.clusters.start, self.clusters.stop)
        pages = in_clusters(self.pages.of(numbers), low, high)
        missing = counts - entries_by_cluster(pages, high)[low:]
        if (missing < 0).any() or missing.sum() > max(0, *[self.columns[number].first for number in numbers]):
            raise ValueError("a column has more or fewer elements than its field")
        if (pages[STORED] < 0).any():
            raise NotImplementedError("it has a page of over 2 GB, or one outside the file")
        parts = [[np.zeros(count, dtype)] for count in missing]
        stored = self.anchor.blobs(pages[[AT, STORED]].T.tolist())
        for data, (at, _, checksummed, entries, cluster, number) in zip(stored, pages.T.tolist(), strict=True):
            if checksummed and not has_checksum(data):
                raise ValueError(f"the checksum of the page at byte {at:,} is wrong")
            column, packed = self.columns[number], memoryview(data)[: len(data) - CHECKSUM_BYTES * checksummed]
            parts[cluster - low].append(column.decoded(expanded(packed, column.page_bytes(entries)), entries))
        return np.concatenate([part for own in parts for part in own], dtype=dtype, casting="unsafe")
