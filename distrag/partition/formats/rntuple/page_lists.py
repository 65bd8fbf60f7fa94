"""Where an RNTuple's pages lie. A wide file lists tens of thousands, so they are gathered as arrays."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence

import numpy as np

from distrag.partition.formats.rntuple.envelopes import CHECKSUM_BYTES, Frame

# The rows of a table of pages. STORED counts the checksum, and is negative for a locator of another kind.
AT, STORED, CHECKSUMMED, ENTRIES, CLUSTER, COLUMN = range(6)
_SUMMARY, _COUNT, _SIZE = struct.Struct("<QQ"), struct.Struct("<I"), struct.Struct("<q")
_LIST = np.dtype([("size", "<i8"), ("count", "<u4")])
_PAGE = np.dtype([("entries", "<i4"), ("size", "<i4"), ("at", "<i8")])
_FLAG_BITS, _SHARDED = 56, 1


def _gathered(data: bytes, places: np.ndarray, dtype: np.dtype[np.void]) -> np.ndarray:
    everywhere = np.ndarray(max(len(data) - dtype.itemsize + 1, 0), f"V{dtype.itemsize}", data, strides=(1,))
    return everywhere[places].view(dtype)


def _column_lists(cluster: Frame, most: int) -> list[int]:
    """Where each column's list of pages starts."""
    (count,), places, data, size_at = cluster.unpack(_COUNT), [], cluster.data, _SIZE.unpack_from
    at = cluster.at
    for _ in range(min(count, most)):
        places.append(at)
        at += abs(size_at(data, at)[0])
    if count > most or at > cluster.end:
        raise ValueError("a cluster lists too many columns")
    return places


class PageLists:
    """`lengths` has the rows of each cluster, and `entries` the elements of each column.

    A cluster lists no pages for a column that is suppressed in it, or that was added later.
    """

    def __init__(self, envelopes: Iterable[Frame], columns: int) -> None:
        self._lengths, self._rows = list[int](), 0
        nothing = np.zeros(0, _PAGE), np.zeros(0, np.int32), np.zeros(0, np.int32)
        parts = [nothing, *(self._parts(envelope, columns) for envelope in envelopes)]
        pages, clusters, owners = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(owners, kind="stable")
        order = order[pages["entries"][order] != 0]
        self._pages, self._clusters = pages[order], clusters[order]
        self._starts = np.searchsorted(owners[order], np.arange(columns + 1))
        self.lengths = np.array(self._lengths, np.int64)
        self.entries = np.bincount(owners, abs(pages["entries"].astype(np.int64)), columns)
        self.footprint = self._pages.nbytes + self._clusters.nbytes + 24 * columns

    def _parts(self, envelope: Frame, columns: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """An envelope's pages, and the cluster and the column of each."""
        first = len(self._lengths)
        for summary in envelope.frames():
            start, length = summary.unpack(_SUMMARY)
            if length >> _FLAG_BITS & _SHARDED or start != self._rows:
                raise NotImplementedError("its clusters are sharded or out of order")
            self._lengths.append(length % (1 << _FLAG_BITS))
            self._rows += self._lengths[-1]
        found = [_column_lists(cluster, columns) for cluster in envelope.frames()]
        widths, places = np.array([*map(len, found)], int), np.concatenate([np.zeros(0, int), *filter(None, found)])
        lists = _gathered(envelope.data, places, _LIST)
        counts = lists["count"].astype(np.int64)
        if (
            first + len(found) != len(self._lengths)
            or (_LIST.itemsize + counts * _PAGE.itemsize > -lists["size"]).any()
        ):
            raise ValueError("its page list does not add up")
        pages = np.repeat(places + _LIST.itemsize, counts) + _ranks(counts) * _PAGE.itemsize
        clusters = np.repeat(np.arange(first, len(self._lengths), dtype=np.int32), widths)
        owners = _ranks(widths).astype(np.int32)
        return _gathered(envelope.data, pages, _PAGE), np.repeat(clusters, counts), np.repeat(owners, counts)

    def of(self, columns: Sequence[int]) -> np.ndarray:
        """The table of these columns' pages, by cluster. They are one field's alternative representations."""
        chosen = np.concatenate([np.arange(*self._starts[column : column + 2]) for column in columns])
        chosen = chosen[np.argsort(self._clusters[chosen], kind="stable")]
        pages, owners = self._pages[chosen], np.searchsorted(self._starts, chosen, "right") - 1
        checked, entries = pages["entries"] < 0, abs(pages["entries"].astype(np.int64))
        stored = np.where(pages["size"] < 0, -1, pages["size"] + np.int64(CHECKSUM_BYTES) * checked)
        return np.array([pages["at"], stored, checked, entries, self._clusters[chosen], owners], np.int64)


def _ranks(counts: np.ndarray) -> np.ndarray:
    """Counts up from zero within each of these runs."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def in_clusters(pages: np.ndarray, low: int, high: int) -> np.ndarray:
    return pages[:, slice(*np.searchsorted(pages[CLUSTER], [low, high]))]


def entries_by_cluster(pages: np.ndarray, clusters: int) -> np.ndarray:
    counts = np.zeros(clusters, np.int64)
    np.add.at(counts, pages[CLUSTER], pages[ENTRIES])
    return counts
