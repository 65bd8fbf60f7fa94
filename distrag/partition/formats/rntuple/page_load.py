"""Loads an RNTuple's pages through the native decoder, and cuts the columns from them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from distrag.columns import rows
from distrag.columns.buffers import Buffers, Column
from distrag.columns.schema import name_of, narrowed
from distrag.partition.decoding import blocks
from distrag.partition.decoding.batch import Batch
from distrag.partition.decoding.targets import Target
from distrag.partition.formats.rntuple.page_lists import CLUSTER
from distrag.partition.storage import UnreadableFileError
from distrag.partition.table import Request, Table


class PageStream(NamedTuple):
    """The pages of one buffer, each from one of the file's `columns`, and all decoded to `dtype`.

    For an index, `items` counts what its lists hold in each cluster.
    """

    columns: tuple[int, ...]
    dtype: np.dtype[np.generic]
    pages: np.ndarray
    encodings: np.ndarray
    widths: np.ndarray
    items: np.ndarray | None


class PageLoad:
    """The pages of some columns over consecutive clusters. A column that several fields use is decoded once."""

    def __init__(
        self, parts: Sequence[tuple[Table, int, int]], streams: dict[Column, list[PageStream]], request: Request
    ) -> None:
        self.tables, self.request = [table for table, _, _ in parts], request
        self.clusters = [table.clusters_with(start, stop) for table, start, stop in parts]
        self.skip = parts[0][1] - int(self.tables[0].borders[self.clusters[0].start])
        self.is_whole = not self.skip and parts[-1][2] in (self.tables[-1].entries, *self.tables[-1].borders.tolist())
        self.rows = sum(stop - start for _, start, stop in parts)
        self.streams = {column: each[0] for column, each in streams.items()}
        self.keys = {column: tuple(stream.columns for stream in each) for column, each in streams.items()}
        self.slices: dict[object, slice] = {}
        tables, self.columns, used = [], [], 0
        for column, each in streams.items():
            if self.keys[column] not in self.slices:
                tables.append(self._blocks(each))
                self.slices[self.keys[column]] = slice(used, used := used + len(tables[-1]))
                self.columns.append(column)
        self.blocks = np.concatenate(tables)
        # Until the GPU needs it, `raw` carries each block's table.
        self.origins, self.places = self.blocks["raw"].copy(), self.blocks["at"].copy()

    def _blocks(self, streams: list[PageStream]) -> np.ndarray:
        tables, base = [], 0
        for k, (stream, clusters) in enumerate(zip(streams, self.clusters, strict=True)):
            low, high = clusters.start, clusters.stop
            chosen = slice(*np.searchsorted(stream.pages[CLUSTER], [low, high]))
            pages = stream.pages[:, chosen]
            table = np.zeros(pages.shape[1], blocks.BLOCK)
            table["at"], table["stored"], table["checksummed"], table["entries"] = pages[:CLUSTER]
            table["encoding"], table["width"], table["raw"] = stream.encodings[chosen], stream.widths[chosen], k
            if stream.items is not None:
                starts, total = blocks.starts_of(stream.items[low:high])
                table["base"], table["rows"] = base + starts[pages[CLUSTER] - low], stream.items[pages[CLUSTER]]
                base += total
            tables.append(table)
        return np.concatenate(tables)

    def owner(self, block: int) -> tuple[int, Column]:
        """The part and the column that a page belongs to."""
        columns = zip(self.columns, self.slices.values(), strict=True)
        return int(self.origins[block]), next(column for column, own in columns if block < own.stop)

    def _blame(self, block: int, problem: str) -> Exception:
        part, column = self.owner(block)
        url, name = self.tables[part].storage.url, name_of(column.path)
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
                is_index = self.streams[column].items is not None
                starts, size = blocks.starts_of(table["entries"] * (8 if is_index else table["width"]))
                start = batch.reserve(size + 8 * is_index)
                table["values"] = start + 8 * is_index + starts
                places[key] = start, start + size + 8 * is_index, is_index
        arena, found, arrays = batch.decode(), {}, {}
        for column, key in self.keys.items():
            (start, stop, is_index), dtype = places[key], self.request.columns[column]
            if (key, column.role, dtype) not in found:
                array = arena[start:stop].view(self.streams[column].dtype)
                if is_index:
                    array[:1] = 0
                    if len(array) > 1:
                        self._check_joints(self.slices[key])
                found[key, column.role, dtype] = narrowed(
                    array[1:] - array[:-1] if is_index and column.role == "data" else array, dtype
                )
            arrays[column] = found[key, column.role, dtype]
        if self.is_whole:
            return arrays
        return dict(rows.cut(self.request.schema.form, Buffers(0, arrays), self.skip, self.skip + self.rows).arrays)
