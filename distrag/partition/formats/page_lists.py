"""Where an RNTuple's pages lie. uproot makes several objects for each page, which takes longer than reading it."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import xxhash

# The rows of a column's table of pages.
AT, STORED, CHECKSUMMED, ENTRIES, CLUSTER = range(5)
_LIST, _SIZE, _SUMMARY = struct.Struct("<qI"), struct.Struct("<q"), struct.Struct("<q8xQ")
_PAGE = np.dtype([("entries", "<i4"), ("size", "<i4"), ("at", "<i8")])
_ENVELOPE_HEAD, _PAGE_LIST, _CHECKSUM, _FLAG_BITS = 16, 3, 8, 56


class PageLists(NamedTuple):
    """The rows of each cluster, a table of pages for each column, and the columns that some cluster leaves out."""

    lengths: np.ndarray
    pages: list[np.ndarray]
    suppressed: set[int]


def _frames(data: bytes, at: int) -> Iterator[int]:
    """Where each frame in the list at this place starts."""
    count, at = _LIST.unpack_from(data, at)[1], at + _LIST.size
    for _ in range(count):
        yield at
        if (size := abs(_SIZE.unpack_from(data, at)[0])) < _SIZE.size:
            raise ValueError("a frame in its page list has no size")
        at += size


def parsed(envelopes: Iterable[bytes], columns: int) -> PageLists:
    lengths, suppressed, parts, runs = list[int](), set(), [], []
    for data in envelopes:
        checksum = int.from_bytes(data[-_CHECKSUM:], "little")
        if data[0] != _PAGE_LIST or xxhash.xxh3_64_intdigest(data[:-_CHECKSUM]) != checksum:
            raise ValueError("the checksum of its page list is wrong")
        clusters = _frames(data, _ENVELOPE_HEAD - _SIZE.unpack_from(data, _ENVELOPE_HEAD)[0])
        for summary, cluster in zip(_frames(data, _ENVELOPE_HEAD), clusters, strict=True):
            for column, at in zip(range(columns), _frames(data, cluster), strict=False):
                count = _LIST.unpack_from(data, at)[1]
                end = at + _LIST.size + count * _PAGE.itemsize
                if _SIZE.unpack_from(data, end)[0] < 0:
                    suppressed.add(column)
                parts.append(data[at + _LIST.size : end])
                runs.append((column, len(lengths), count))
            lengths.append(_SUMMARY.unpack_from(data, summary)[1])
    if any(length >> _FLAG_BITS & 1 for length in lengths):
        raise ValueError("its clusters are sharded, which is not supported")
    found = np.frombuffer(b"".join(parts), _PAGE)
    if (found["size"] < 0).any():
        raise ValueError("it has a page of over 2 GB, or one outside the file, which is not supported")
    table = np.array(runs, np.int64).reshape(-1, 3)
    owners, places = np.repeat(table[:, :2], table[:, 2], axis=0).T
    checked, entries = found["entries"] < 0, abs(found["entries"].astype(np.int64))
    pages = np.array([found["at"], found["size"] + np.int64(_CHECKSUM) * checked, checked, entries, places], np.int64)
    order = np.flatnonzero(entries)[np.argsort(owners[entries > 0], kind="stable")]
    tables = np.split(pages[:, order], np.searchsorted(owners[order], np.arange(1, columns)), axis=1)
    return PageLists(np.array([x % (1 << _FLAG_BITS) for x in lengths], np.int64), tables[:columns], suppressed)
