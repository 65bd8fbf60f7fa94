"""What Awkward takes for the names of fields in square brackets."""

from __future__ import annotations

from typing import Any


def is_fields(item: Any) -> bool:
    return isinstance(item, str) or (isinstance(item, list) and bool(item) and all(isinstance(x, str) for x in item))


def require_field_path(where: Any, change: str) -> None:
    """`change` is "assigned" or "removed". The error is eager Awkward's."""
    if not all(isinstance(x, str) for x in (where if isinstance(where, tuple) else (where,))):
        raise TypeError(f"only fields may be {change} in-place (by field name)")
