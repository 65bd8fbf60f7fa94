"""Puts the answers for several chunks together."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import awkward as ak

from distrag import metering
from distrag.columns import rows
from distrag.columns.schema import Schema
from distrag.trace.sinks.sink import Merge, kind_of
from distrag.trace.tree import leaves

# What a query gives for a chunk: a contribution for each of its merges, and then arrays.
Answers = tuple[Any, ...]


def size_of(contributions: Any) -> int:
    """The bytes of the sinks and arrays among them."""
    return sum(kind.size_of(x) if (kind := kind_of(x)) else getattr(x, "nbytes", 0) for x in leaves(contributions))


def combined(merges: Sequence[Merge], parts: Iterable[Answers]) -> Answers:
    """Contributions merge as they come, and arrays are laid end to end."""
    totals: list[Any] | None = None
    arrays = []
    for part in parts:
        own = part[: len(merges)]
        if totals is not None:
            with metering.stage("merge", 2 * size_of(own)):
                own = tuple(merge.combine(pair) for merge, *pair in zip(merges, totals, own, strict=True))
        totals = list(own)
        arrays.append(part[len(merges) :])
        del part, own
    assert totals is not None
    return (*totals, *map(_concatenated, zip(*arrays, strict=True)))


def _concatenated(arrays: Sequence[ak.Array]) -> ak.Array:
    """Unlike `ak.concatenate`, it keeps the layout, and fields that were left unwritten."""
    if len(arrays) == 1:
        return arrays[0]
    schema = Schema(arrays[0].layout.form)
    with metering.stage("merge"):
        whole = rows.join(schema.form, [schema.buffers(array.layout) for array in arrays])
        metering.held("merge", 2 * rows.size_of(whole))
    return ak.Array(schema.layout(whole), behavior=arrays[0].behavior, attrs=arrays[0].attrs)
