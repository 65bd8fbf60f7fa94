"""Opens a file's table by its content, and keeps the metadata while the file stays as it is."""

from __future__ import annotations

import threading

from cachetools import LRUCache

from distrag import metering
from distrag.columns.spans import File
from distrag.partition.formats import uproot_adapter
from distrag.partition.formats.parquet import ParquetTable
from distrag.partition.formats.rntuple import NtupleTable
from distrag.partition.formats.ttree import TreeTable
from distrag.partition.storage import Storage, UnreadableFileError, blaming
from distrag.partition.table import Table

MAGIC = (b"root", b"PAR1")
_KEPT_BYTES = 256 << 20
_tables: LRUCache[object, Table] = LRUCache(_KEPT_BYTES, getsizeof=lambda table: min(table.footprint, _KEPT_BYTES))
_lock = threading.Lock()


def table_of(file: File) -> Table:
    storage = Storage(file.url, file.options or {})
    key = file.url, file.tree, storage.size, storage.stamp
    with _lock:
        table = _tables.get(key)
    if table is None:
        with metering.stage("read"), blaming(file.url, "reading its metadata"):
            table = _open(storage, file.tree)
        table.footprint += storage.held_bytes()
        with _lock:
            _tables[key] = table
    return table


def _open(storage: Storage, tree: str | None) -> Table:
    start = storage.read(0, 4)
    if start == b"PAR1":
        return ParquetTable(storage)
    if start != b"root":
        found = f"it starts with {start!r}" if start else "it has no bytes"
        raise UnreadableFileError(f"{storage.url} is neither a ROOT file nor a Parquet file: {found}")
    key = uproot_adapter.find_key(storage, tree)
    return NtupleTable(storage, key) if key.fClassName == uproot_adapter.RNTUPLE else TreeTable(storage, key)
