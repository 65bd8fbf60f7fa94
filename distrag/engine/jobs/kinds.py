"""The columns that files of one kind have. Only such files are joined in a chunk."""

from __future__ import annotations

import threading
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import awkward as ak
from cachetools import LRUCache

from distrag import metering
from distrag.columns import rows
from distrag.columns.buffers import Buffers, Column
from distrag.columns.schema import Schema, first_fields, own_columns, walk
from distrag.columns.spans import Skipped, Span
from distrag.partition.decoding.targets import Target
from distrag.partition.reader import Reader
from distrag.partition.skips import Ledger
from distrag.partition.storage import UnsuitableFileError
from distrag.partition.table import Request, Table

# A function is taken to use all the columns of a narrow table, so many of a wider one, and an eighth at least.
_USED_COLUMNS, _LEAST_USED_SHARE = 32, 1 / 8
_known: LRUCache[object, FileKind] = LRUCache(32)
_lock = threading.Lock()


class FileKind:
    """The columns of all tables with one fingerprint. `keys` has the forms of those that folders' names give."""

    def __init__(self, table: Table, keys: Mapping[str, Any]) -> None:
        self.table, self.description = table, table.description
        self.form = form = self.description.form
        self._has_fields = form.is_record and not form.is_tuple
        self._fields = dict(zip(form.fields, form.contents, strict=True)) if self._has_fields else {}
        self._keys = {name: each for name, each in keys.items() if self._has_fields and name not in self._fields}
        if self._keys:
            self._fields |= self._keys
            self.form = form.copy(contents=list(self._fields.values()), fields=list(self._fields))
        self.used_share = min(max(_USED_COLUMNS / max(len(form.columns()), 1), _LEAST_USED_SHARE), 1)

    @cached_property
    def schema(self) -> Schema:
        return Schema(self.form)

    def field(self, name: str) -> Any:
        """The form of a top-level field, or of a branch that is named by its path."""
        if name not in self._fields:
            form = self.table.form_with([name])
            if not form.has_field(name):
                raise UnsuitableFileError(f"{self.table.storage.url} has no column {name!r} that can be read")
            self._fields[name] = form.content(name)
        return self._fields[name]

    def has(self, column: Column) -> bool:
        """Whether it is among the columns that are known to be here."""
        fields = [walk(self._fields[name], (name,)) for name in first_fields([column]) if name in self._fields]
        nodes = chain(*fields) if self._has_fields else walk(self.form)
        return any(column in own_columns(node, path) for path, node in nodes)

    def request(self, columns: Collection[Column]) -> Request:
        """Its schema has just their fields, and so is quick to walk."""
        if not self._has_fields:
            return Request(self.schema, columns)
        names = list(first_fields(columns))
        return Request(Schema(ak.forms.RecordForm(list(map(self.field, names)), names)), columns)

    def load(self, spans: Sequence[Span], request: Request, target: Target) -> Buffers:
        """Lists start at their content's first item, so the buffers of several loads fit together."""
        form = request.schema.form
        buffers = Reader(form, None, keys=self._keys).load(spans, request, target)
        with target.loading():
            return rows.cut(form, buffers, 0, buffers.length)

    def damage(self, span: Span, request: Request, target: Target) -> list[Skipped]:
        """The span's clusters in which these columns cannot be read."""
        with metering.noting_skips() as skipped:
            Reader(request.schema.form, None, Ledger(), keys=self._keys).load([span], request, target)
        return sorted(skipped, key=lambda each: each.start)


def kind_of_table(table: Table, keys: Mapping[str, Any]) -> FileKind:
    key = type(table), table.fingerprint, repr(keys)
    with _lock:
        if key not in _known:
            _known[key] = FileKind(table, keys)
        _known[key].table = table  # an earlier job's file may be gone
        return _known[key]
