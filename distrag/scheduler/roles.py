"""The roles that the scheduler plugin treats apart. A task states its role in one of Dask's annotations."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum
from typing import Any

_ANNOTATION = "distrag_role"


class Role(Enum):
    # Runs a query, on whichever worker is free.
    QUERY = "query"
    # Holds persisted columns.
    SHARD = "shard"
    # Uses a shard's columns, and so runs where that is.
    RESIDENT = "resident"

    @property
    def annotations(self) -> dict[str, str]:
        return {_ANNOTATION: self.value}

    @classmethod
    def of(cls, annotations: Mapping[str, Any] | None) -> Role | None:
        return cls(annotations[_ANNOTATION]) if annotations and _ANNOTATION in annotations else None
