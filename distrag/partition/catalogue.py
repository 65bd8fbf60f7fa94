"""Opens a file's table by its content, and keeps the metadata of each version that was opened lately."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from cachetools import LRUCache

from distrag import metering
from distrag.columns.spans import BY_CLUSTER, File, Span
from distrag.partition.decoding.targets import reading_threads
from distrag.partition.formats.opening import open_table
from distrag.partition.parallel import FILES_IN_FLIGHT, mapped_ahead
from distrag.partition.storage import (
    ChangedFileError,
    Storage,
    UnsuitableFileError,
    blaming,
    storage_of,
)
from distrag.partition.table import Table

T = TypeVar("T")
_KEPT_BYTES = 256 << 20
_tables: LRUCache[object, Table] = LRUCache(_KEPT_BYTES, getsizeof=lambda table: min(table.footprint, _KEPT_BYTES))
_lock = threading.Lock()
# Threads that want the same table wait for the first.
_openings: weakref.WeakValueDictionary[object, threading.Lock] = weakref.WeakValueDictionary()


def table_of(file: File) -> Table:
    """The table of the version that the file names, or else of the present one."""
    present = storage_of(file) if file.version is None else None
    version = present.version if present else file.version
    assert version is not None
    key = file.handle, version
    with _lock:
        opening = _openings.setdefault(key, threading.Lock())
    with opening:
        with _lock:
            table = _tables.get(key)
        if table is None or (present and present.stamp != table.storage.stamp):
            table = _opened(present or storage_of(file), file.tree)
            with _lock:
                _tables[key] = table
        elif not present:
            table.storage.confirm()
    return table


def forget(file: File) -> None:
    """Drops the table of a file's version that will not be read again soon."""
    with _lock:
        _tables.pop((file.handle, file.version), None)


def _opened(storage: Storage, tree: str | None) -> Table:
    try:
        with metering.stage("read"), blaming(storage.url, "reading its metadata"):
            table = open_table(storage, tree)
    finally:
        storage.forget_ends()
        storage.confirm()
    table.footprint += storage.held_bytes()
    return table


def resolved(span: Span) -> tuple[Table, int, int]:
    """The span's table, and its rows in it."""
    found = table_of(span.file)
    start, stop = span.start, found.entries if span.stop is None or span.shares else span.stop
    if span.shares == BY_CLUSTER:
        if len(found.borders) != span.stop:
            raise ChangedFileError(
                f"{span.file.name} had {span.stop} row groups when it was opened, and now has {len(found.borders)}"
            )
        start, stop = np.append(found.borders, found.entries)[start : start + 2].tolist()
    elif span.shares > 0:
        share = -(-found.entries // span.shares)
        start, stop = min(start * share, stop), min((start + 1) * share, stop)
    if not 0 <= start <= stop <= found.entries:
        raise UnsuitableFileError(f"{span.file.name} has {found.entries:,} rows, so not rows {start:,} to {stop:,}")
    return found, start, stop


def side_by_side(function: Callable[[Span], T], spans: Sequence[Span]) -> Iterator[T]:
    """Like `map`, for a function that opens its span's file. Files are opened in threads, ahead of the caller."""
    with _lock:
        unopened = {span.file.url: span.file for span in spans if (span.file.handle, span.file.version) not in _tables}
    threads = FILES_IN_FLIGHT if any(file.is_remote for file in unopened.values()) else reading_threads()
    return mapped_ahead(function, spans, threads if len(unopened) > 1 else 0)
