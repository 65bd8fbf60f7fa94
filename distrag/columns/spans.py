"""Ranges of rows in files, and how files are cut into them."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

# A URL's user and password, and its query. Outside the web and XRootD, a `?` without a `name=` is a wildcard.
_LOGIN = re.compile(r"(?<=://)[^/?@\s]*:[^/?\s]*@")
_QUERY = re.compile(r"^(?:https?|davs?|x?roots?)://[^?]*(\?.*)|://[^?]*(\?[\w.-]+=.*)", re.DOTALL)


def split_query(url: str) -> tuple[str, str]:
    """What comes before a URL's query, and the query with its `?`."""
    found = _QUERY.search(url)
    query = (found[1] or found[2]) if found else ""
    return url.removesuffix(query), query


def public_name(url: str) -> str:
    """The URL without the parts that can hold a password or a token."""
    return _LOGIN.sub("", split_query(url)[0]) if "://" in url else url


class Version(NamedTuple):
    """One state of a file. `digest` is of its first and last bytes, so copies on other hosts have the same.

    A `mark` stands for the bytes in between, but compares only in one `place`: the time of writing does for one inode.
    """

    size: int
    digest: bytes
    place: int | str | None = None
    mark: int | None = None

    def matches(self, other: Version) -> bool:
        return self[:2] == other[:2] and (self.place != other.place or self.mark == other.mark)


class File(NamedTuple):
    """A tree in a file. Without a `tree`, it is the file's only one; without a `version`, the present one.

    `options` are fsspec's. `keys` are the columns that its folders' names give it, as in `year=2018`.
    """

    url: str
    tree: str | None = None
    options: Mapping[str, Any] | None = None
    version: Version | None = None
    keys: tuple[tuple[str, int | str | None], ...] = ()

    @property
    def name(self) -> str:
        """What messages call it."""
        return public_name(self.url)

    @property
    def is_remote(self) -> bool:
        return "://" in self.url and not self.url.startswith("file://")

    @property
    def handle(self) -> str:
        """A digest of all but the version. It tells files apart, credentials included, and gives nothing away."""
        return hashlib.sha256(repr((self.url, self.tree, self.options, self.keys)).encode()).hexdigest()[:32]

    def __repr__(self) -> str:
        return f"File({self.name!r}, {self.tree!r})"


class Span(NamedTuple):
    """A range of rows in one file. Without a `stop`, it runs to the file's end.

    With `shares`, `start` counts not rows but that many equal shares of the file. With `BY_CLUSTER` it counts
    clusters, of which the file has `stop`.
    """

    file: File
    start: int = 0
    stop: int | None = None
    shares: int = 0


Partition = tuple[Span, ...]
BY_CLUSTER = -1


@dataclass(frozen=True)
class Skipped:
    """Rows that could not be read. `stop` is None where the file does not tell how many it has.

    `file` is without credentials. By the `handle`, `read` finds those that it was given before.
    """

    file: str
    start: int
    stop: int | None
    reason: str
    tree: str | None = None
    handle: str = field(default="", repr=False, compare=False)

    @classmethod
    def of(cls, span: Span, reason: str) -> Skipped:
        return cls(span.file.name, span.start, span.stop, reason, span.file.tree, span.file.handle)

    def __str__(self) -> str:
        return f"{'the file' if self.stop is None else f'rows {self.start:,} to {self.stop:,}'}: {self.reason}"


def without_overlaps(skipped: Iterable[Skipped]) -> list[Skipped]:
    """In order, with each row once. Two passes over a file may have cut its rows differently."""
    found: list[Skipped] = []
    for each in sorted(skipped, key=lambda x: (x.file, x.handle, x.start, -(math.inf if x.stop is None else x.stop))):
        last = found[-1] if found and (found[-1].file, found[-1].handle) == (each.file, each.handle) else None
        if last is None:
            found.append(each)
        elif last.stop is not None and (each.stop is None or each.stop > last.stop):
            found.append(replace(each, start=max(each.start, last.stop)))
    return found


def count_of(skipped: Iterable[Skipped]) -> int:
    """How many different rows these are known to have."""
    return sum(each.stop - each.start for each in without_overlaps(skipped) if each.stop is not None)


class Extent(NamedTuple):
    """Rows of a file, with what is needed to cut them. Some formats cost more if cut off their `borders`."""

    file: File
    start: int
    stop: int
    borders: np.ndarray
    row_bytes: float
    cuts_anywhere: bool
    joins: bool = True


def joined(extents: Iterable[Extent]) -> Iterator[Extent]:
    """Each run of them that follow one another in a file, as one."""
    last = None
    for extent in extents:
        if last is not None and (last.file, last.stop) == (extent.file, extent.start):
            extent = extent._replace(start=last.start)
        elif last is not None:
            yield last
        last = extent
    if last is not None:
        yield last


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
    """Where a span of about `most` rows ends: at a cluster's border, if one is near."""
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
