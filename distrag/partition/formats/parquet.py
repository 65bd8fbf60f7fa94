"""Parquet files, which pyarrow decodes. Its buffers are used as they are."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distrag import metering
from distrag.columns.buffers import Path
from distrag.partition.decoding.blocks import starts_of
from distrag.partition.formats import arrow_adapter
from distrag.partition.formats.parquet_columns import columns_of_schema
from distrag.partition.storage import Storage, UnsuitableFileError, blaming
from distrag.partition.table import Description, Request, Table


class _RemoteFile(io.RawIOBase):
    def __init__(self, storage: Storage) -> None:
        self.storage, self.position = storage, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = offset + (0, self.position, self.storage.size)[whence]
        return self.position

    def read(self, size: int = -1) -> bytes:
        data = self.storage.read(self.position, self.storage.size if size < 0 else self.position + size)
        self.position += len(data)
        return data


class ParquetTable(Table):
    def __init__(self, storage: Storage) -> None:
        self.storage, self._metadata = storage, None
        with self._open() as file:
            self._metadata, self._columns = file.metadata, columns_of_schema(file.schema_arrow.serialize().to_pybytes())
        self._form, self._leaves = self._columns.form, self._columns.leaves
        if self._columns.count != file.metadata.num_columns:
            raise ValueError(f"its {file.metadata.num_columns} columns do not match the type {self._form.type}")
        self._groups = [file.metadata.row_group(k) for k in range(file.metadata.num_row_groups)]
        self.borders, self.entries = starts_of(np.array([group.num_rows for group in self._groups], np.int64))
        self.row_bytes = sum(group.total_byte_size for group in self._groups) / max(self.entries, 1)
        self.footprint = 20_000 + 10 * file.metadata.serialized_size
        self._weights: dict[Path, float] = {}

    def _open(self) -> Any:
        path = self.storage.path
        source = pa.OSFile(path) if path else _RemoteFile(self.storage)
        return pq.ParquetFile(source, metadata=self._metadata, pre_buffer=not path, page_checksum_verification=True)

    def describe(self) -> Description:
        fields, attrs, left_out = self._form.fields or [""], self._columns.attrs, self._columns.left_out
        if left_out and not self._leaves:
            reasons = "; ".join(f"{name}: {reason}" for name, reason in left_out.items())
            raise UnsuitableFileError(f"{self.storage.url} has no column that can be read ({reasons})")
        unfused = dict.fromkeys(fields, "pyarrow")
        return Description(self._form, dict(self.weights(fields)), {}, unfused, attrs, left_out, spreads=False)

    def described_by(self) -> bytes:
        return self._columns.packed

    def form_with(self, fields: Sequence[str]) -> Any:
        return self._form

    def weights(self, fields: Sequence[str]) -> Mapping[Path, float]:
        """From the first row group. Values take more room once decoded than in a dictionary."""
        if not self._weights and self.entries:
            group = next(group for group in self._groups if group.num_rows)
            chunks = [group.column(k) for k in self._leaves]
            sizes = [max(chunk.total_uncompressed_size, 4 * chunk.num_values) / group.num_rows for chunk in chunks]
            self._weights = dict(zip(self._leaves.values(), sizes, strict=True))
        return self._weights

    def _leaves_for(self, request: Request) -> list[int]:
        """Offsets come only with some leaf beneath them."""
        chosen = {k for k, path in self._leaves.items() if path in request.places}
        for place in request.types.keys() - set(self._leaves.values()):
            below = [k for k, path in self._leaves.items() if path[: len(place)] == place[: len(path)]]
            chosen.add(min(below, key=lambda k: self.weights([]).get(self._leaves[k], 0)))
        return sorted(chosen)

    def through_library(self, request: Request, start: int, stop: int, threads: int) -> Any:
        groups = self.clusters_with(start, stop)
        leaves, skip = self._leaves_for(request), start - int(self.borders[groups[0]])
        with blaming(self.storage.url, f"reading rows {start:,} to {stop:,}"), metering.stage("decompress"):
            file = self._open()
            try:
                table = arrow_adapter.read_leaves(file, groups, leaves, threads)
            finally:
                file.close(force=True)
            if table.num_rows != sum(self._groups[k].num_rows for k in groups):
                raise ValueError(f"pyarrow gave {table.num_rows:,} rows")
            metering.held("decompress", table.nbytes)
            metering.count_bytes(sum(self._groups[g].column(k).total_compressed_size for g in groups for k in leaves))
            layout = arrow_adapter.layout_of(table)
            return layout if layout.length == stop - start else layout[skip : skip + stop - start]
