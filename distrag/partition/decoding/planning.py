"""Which blocks a GPU decompresses and which the host's cores, in what order, and where in working memory."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from distrag.partition.decoding.blocks import starts_of
from distrag.partition.decoding.codecs import CODECS, NUMBERS

# A GPU gives a frame to one warp, which is this many times slower than a core. It wins by running thousands at once.
WARP_SLOWNESS = 12
_ZLIB_HEADER, _ZLIB_TRAILER = 2, 4
_ALIGNMENT = 16


def work_of(table: np.ndarray) -> np.ndarray:
    """About how many nanoseconds a core takes to decompress and decode each block."""
    read_cost = sum(codec.read_cost * (table["codecs"] >> k & 1) for k, codec in enumerate(CODECS))
    work: np.ndarray = table["size"] + read_cost * table["packed"]
    return work


def longest_first(work: np.ndarray) -> np.ndarray:
    """The order that leaves only short things for the end, when threads or warps fall idle."""
    return np.argsort(-work, kind="stable")


def host_share(table: np.ndarray, threads: int, has_nvcomp: bool) -> np.ndarray:
    """Which blocks the host decompresses: those of a codec that the GPU lacks or of several, and those too long.

    The GPU is done when its longest frame is. The host takes the longest ones for as long as that costs it less than
    it saves, so it gets a few huge baskets, all of a small job, and none of many alike.
    """
    known = [1 << k for k, codec in enumerate(CODECS) if codec.has_kernels or (codec.in_nvcomp and has_nvcomp)]
    share = ~np.isin(table["codecs"], [0, *known])
    free = np.flatnonzero((table["frames"] > 0) & ~share)
    work = work_of(table)[free]
    waits = work / table["frames"][free] * WARP_SLOWNESS
    order = longest_first(waits)
    on_host = np.maximum(np.cumsum(work[order]) / threads, np.maximum.accumulate(work[order]))
    taken = np.argmin(np.append(0, on_host) + np.append(waits[order], 0))
    share[free[order[:taken]]] = True
    return share


def suits_gpu(table: np.ndarray, share: np.ndarray) -> bool:
    """If the host decompresses all there is to decompress, it decodes too, and only the columns cross the link."""
    return len(table) > 0 and bool(not share.any() or table["frames"][~share].any())


class Workspace(NamedTuple):
    """Where each block's decompressed bytes start. The host's come first and take `from_host` of the `size`."""

    places: np.ndarray
    from_host: int
    size: int


def workspace_for(table: np.ndarray, share: np.ndarray) -> Workspace:
    sizes = np.where(table["frames"] > 0, table["size"], 0)
    first, from_host = starts_of(sizes * share, _ALIGNMENT)
    later, rest = starts_of(sizes * ~share, _ALIGNMENT)
    return Workspace(np.where(share, first, from_host + later), from_host, from_host + rest)


def by_codec(frames: np.ndarray) -> dict[int, np.ndarray]:
    """The frames of each launch, the longest first."""
    work = frames["size"] + np.array([codec.read_cost for codec in CODECS])[frames["codec"]] * frames["packed"]
    ordered = frames[longest_first(work)]
    return {codec: ordered[ordered["codec"] == codec] for codec in np.unique(frames["codec"]).tolist()}


def realigned_bytes(frames: np.ndarray) -> int:
    """nvCOMP wants a copy of each deflated frame."""
    return starts_of(frames["packed"][frames["codec"] == NUMBERS["ZLIB"]], _ALIGNMENT)[1]


def nvcomp_rows(frames: np.ndarray, table: np.ndarray, packed: int, realigned: int) -> np.ndarray:
    """For frames of one codec: their addresses, lengths, sizes and results' addresses, and for zlib their copies'."""
    rows = [packed + frames["at"], frames["packed"], frames["size"], table["raw"][frames["block"]] + frames["into"]]
    if frames["codec"][0] == NUMBERS["ZLIB"]:
        rows[0], rows[1] = rows[0] + _ZLIB_HEADER, rows[1] - _ZLIB_HEADER - _ZLIB_TRAILER
        rows.append(realigned + starts_of(rows[1], _ALIGNMENT)[0])
    return np.stack(rows)


def rounded(size: int) -> int:
    """Sizes that differ a little take the same block from a pool."""
    step = 1 << max(size.bit_length() - 4, 9)
    return -(-max(size, 1) // step) * step
