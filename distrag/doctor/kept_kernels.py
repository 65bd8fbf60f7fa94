"""What `distrag cache` does."""

from __future__ import annotations

from collections.abc import Sequence

from dask.utils import format_bytes

from distrag import cache


def _amount(entries: Sequence[cache.CacheEntry]) -> str:
    return f"{len(entries):,} file(s), {format_bytes(sum(entry.size for entry in entries))}"


def summary() -> str:
    folder = cache.directory()
    return f"{folder}: {_amount(cache.entries(folder))} of at most {format_bytes(cache.bound())}"


def clear() -> str:
    folder = cache.directory()
    entries = cache.entries(folder)
    for entry in entries:
        entry.path.unlink(missing_ok=True)
    return f"{folder}: removed {_amount(entries)}"
