"""The numbers that an array holds in memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import awkward as ak
from awkward.contents import Content

from distrag.columns import awkward_adapter as adapter

# Records of more columns than this are rarely used whole.
_WIDE = 32


def buffers_of(layout: Content, field: str | None = None) -> Iterator[tuple[str | None, Any]]:
    """Each column's innermost field, and its buffer: None if it is virtual and not loaded."""
    if layout.is_numpy:
        yield field, adapter.if_loaded(adapter.raw(layout))
    elif layout.is_record or layout.is_union:
        for k, content in enumerate(layout.contents):
            yield from buffers_of(content, layout.fields[k] if layout.is_record else field)
    elif not layout.is_unknown:
        yield from buffers_of(layout.content, field)


def is_heavy(array: ak.Array) -> bool:
    """Whether to touch all its columns would be a waste: there are many, or some would have to be read."""
    some = list(itertools.islice(buffers_of(array.layout), _WIDE + 1))
    return len(some) > _WIDE or any(buffer is None for _, buffer in some)


def have_same_bits(one: Any, other: Any) -> bool:
    if type(one) is not type(other) or one.dtype != other.dtype or one.shape != other.shape:
        return False
    if one.itemsize > 8:
        return bool(one.tobytes() == other.tobytes())
    return bool((one.view(f"u{one.itemsize}") == other.view(f"u{one.itemsize}")).all())
