"""Ranges of rows in files, and how files are cut into them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class File(NamedTuple):
    """Without a `tree`, it is the file's only one. `options` are fsspec's."""

    url: str
    tree: str | None = None
    options: Any = None


class Span(NamedTuple):
    """Without a `stop`, it runs to the file's end.

    With `shares`, `start` counts not rows but that many equal shares of the file, or else its clusters.
    """

    file: File
    start: int = 0
    stop: int | None = None
    shares: int = 0


Partition = tuple[Span, ...]
BY_CLUSTER = -1


@dataclass(frozen=True)
class Skipped:
    """Rows that could not be read. `stop` is None where the file does not tell how many it has."""

    file: str
    start: int
    stop: int | None
    reason: str
    tree: str | None = None

    def __str__(self) -> str:
        return f"{'the file' if self.stop is None else f'rows {self.start:,} to {self.stop:,}'}: {self.reason}"


class Extent(NamedTuple):
    """Rows of a file, with what is needed to cut them. Some formats cost more if cut off their `borders`."""

    file: File
    start: int
    stop: int
    borders: np.ndarray
    row_bytes: float
    cuts_anywhere: bool
    joins: bool = True


def cut(extents: Iterable[Extent], size: float, *, in_rows: bool = False, strict: bool = False) -> Iterator[Partition]:
    """Consecutive groups of about `size` bytes or rows. Only if `strict` is none larger."""
    group: list[Span] = []
    used = 0.0
    for extent in extents:
        start, weight = extent.start, 1 if in_rows else max(extent.row_bytes, 1e-3)
        while start < extent.stop:
            room = int((size - used) / weight)
            # A file that fits in a group of its own is not cut to top up another.
            if group and (extent.stop - start > room or not extent.joins):
                yield tuple(group)
                group, used = [], 0.0
                continue
            stop = _stop(extent, start, max(room, 1), strict)
            group.append(Span(extent.file, start, stop))
            start, used = stop, used + (stop - start) * weight if stop == extent.stop else size
    if group:
        yield tuple(group)


def _stop(extent: Extent, start: int, most: int, strict: bool) -> int:
    left = extent.stop - start
    if left <= most:
        return extent.stop
    wanted = start + (most if strict else -(-left // -(-left // most)))
    k = int(np.searchsorted(extent.borders, wanted, "right"))
    before = int(extent.borders[k - 1]) if k else 0
    after = min(int(extent.borders[k]), extent.stop) if k < len(extent.borders) else extent.stop
    if not strict and after - start <= most and before < wanted:
        return after
    if before > start:
        return before
    return wanted if strict or (extent.cuts_anywhere and after - start > 2 * most) else after
