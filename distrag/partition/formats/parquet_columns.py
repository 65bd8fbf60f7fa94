"""Which of a Parquet file's columns Awkward has types for."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import pyarrow as pa

from distrag.columns.schema import walk
from distrag.partition.formats import arrow_adapter

# Awkward refuses a type with any of these.
_REFUSALS = (TypeError, ValueError, NotImplementedError)
_LISTS = {pa.ListType: pa.list_, pa.LargeListType: pa.large_list}


class ParquetColumns:
    """Parquet numbers its columns in the order of the type's leaves. `leaves` has the place of each that is kept."""

    def __init__(self, packed: bytes) -> None:
        self.packed, schema = packed, pa.ipc.read_schema(pa.py_buffer(packed))
        self.left_out: dict[str, str] = {}
        self.count, self._kept = 0, list[int]()
        kept = pa.schema(self._members(list(schema), ""), schema.metadata)
        self.form, self.attrs = arrow_adapter.form_of(kept), arrow_adapter.attrs_of(schema)
        paths = [path for path, node in walk(self.form) if node.is_numpy or node.is_unknown]
        self.leaves = dict(zip(self._kept, paths, strict=True))

    def _members(self, fields: list[pa.Field], prefix: str) -> list[pa.Field]:
        kept: dict[str, pa.Field] = {}
        for field in fields:
            if field.name in kept:
                self._leave_out(field.type, f"{prefix}{field.name} (again)", "an earlier column has the same name")
            elif (found := self._pruned(field, prefix + field.name)) is not None:
                kept[field.name] = found
        return list(kept.values())

    def _pruned(self, field: pa.Field, name: str) -> pa.Field | None:
        """With only the members that can be read, or None if nothing is left."""
        kind = field.type
        if pa.types.is_struct(kind):
            members = self._members(list(kind), f"{name}.")
            return field.with_type(pa.struct(members)) if members else None
        if type(kind) in _LISTS:
            item = self._pruned(kind.value_field, name)
            return None if item is None else field.with_type(_LISTS[type(kind)](item))
        if not _has_form(field):
            self._leave_out(kind, name, f"Awkward has no type for {kind}")
            return None
        self._kept += range(self.count, self.count + _leaf_count(kind))
        self.count += _leaf_count(kind)
        return field

    def _leave_out(self, kind: pa.DataType, name: str, reason: str) -> None:
        self.left_out[name] = reason
        self.count += _leaf_count(kind)


def _has_form(field: pa.Field) -> bool:
    try:
        arrow_adapter.form_of(pa.schema([field]))
    except _REFUSALS:
        return False
    return True


def _leaf_count(kind: Any) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_leaf_count(kind.field(k).type) for k in range(kind.num_fields)) or 1


# Files that have the same schema share one.
columns_of_schema = lru_cache(maxsize=16)(ParquetColumns)
