"""Tells a file's format from its first bytes, and opens its table."""

from __future__ import annotations

from distrag.partition.formats.parquet import ParquetTable
from distrag.partition.formats.rntuple.table import NtupleTable
from distrag.partition.formats.root_file import RNTUPLE, RootFile
from distrag.partition.formats.ttree import TreeTable
from distrag.partition.storage import Storage, UnreadableFileError
from distrag.partition.table import Table

HEAD_BYTES = 16
_ROOT, _PARQUET, _ENCRYPTED_PARQUET = b"root", b"PAR1", b"PARE"
_TEXT = bytes([*b"\t\n\r", *range(0x20, 0x100)])


def is_data(head: bytes) -> bool:
    """From a file's first `HEAD_BYTES`. A text may start with "root" too, but has no control characters."""
    return head[:4] in (_ROOT, _PARQUET, _ENCRYPTED_PARQUET) and bool(head.translate(None, _TEXT))


def open_table(storage: Storage, tree: str | None) -> Table:
    head = storage.read(0, HEAD_BYTES)
    if not is_data(head):
        found = f"it starts with {head[:4]!r}" if head else "it has no bytes"
        kind = "" if head.translate(None, _TEXT) or not head else ", and is text"
        raise UnreadableFileError(f"{storage.url} is neither a ROOT file nor a Parquet file: {found}{kind}")
    if head.startswith(_ENCRYPTED_PARQUET):
        raise NotImplementedError("it is encrypted")
    if head.startswith(_PARQUET):
        return ParquetTable(storage)
    root = RootFile(storage)
    name, key = root.tree(tree)
    return (NtupleTable if key.class_name == RNTUPLE else TreeTable)(root, name, key)
