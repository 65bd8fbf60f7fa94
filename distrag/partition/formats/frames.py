"""ROOT's compression, in Python: for metadata, and for the baskets and pages that the native decoders leave."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator

import cramjam
import numpy as np
import xxhash

_HEADER = 9
# No codec makes more than this of one byte.
_MOST_EXPANSION = 1 << 16


def _lz4(packed: memoryview, into: np.ndarray) -> int:
    if xxhash.xxh64_digest(packed[8:]) != packed[:8]:
        raise ValueError("an LZ4 checksum is wrong")
    return int(cramjam.lz4.decompress_block_into(packed[8:], into.data, output_len=len(into)))


def _bare_deflate(packed: memoryview, into: np.ndarray) -> int:
    found = zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed, len(into))
    into[: len(found)] = np.frombuffer(found, np.uint8)
    return len(found)


_CODECS: dict[bytes, Callable[..., int]] = {
    b"ZS": cramjam.zstd.decompress_into,
    b"ZL": cramjam.zlib.decompress_into,
    b"XZ": cramjam.xz.decompress_into,
    b"L4": _lz4,
    b"CS": _bare_deflate,
}


def _frames(data: memoryview, size: int) -> Iterator[tuple[bytes, memoryview, slice]]:
    """Each frame's codec, its bytes, and its place in the result."""
    at = filled = 0
    while filled < size:
        header = bytes(data[at : at + _HEADER])
        packed, made = int.from_bytes(header[3:6], "little"), int.from_bytes(header[6:], "little")
        at += _HEADER + packed
        if header[:2] not in _CODECS:
            raise ValueError("it is compressed in no known way")
        if at > len(data) or not 0 < made <= min(size - filled, packed * _MOST_EXPANSION):
            raise ValueError("the sizes of its compressed frames do not add up")
        yield header[:2], data[at - packed : at], slice(filled, filled := filled + made)


def expanded(stored: bytes | memoryview, size: int) -> memoryview:
    """The `size` bytes that were stored. What takes as many bytes as that is not compressed."""
    data = memoryview(stored)
    if len(data) == size:
        return data
    frames, result = list(_frames(data, size)), np.empty(size, np.uint8)
    for codec, packed, place in frames:
        if _CODECS[codec](packed, result[place]) != place.stop - place.start:
            raise ValueError("a compressed frame is shorter than its header says")
    return result.data
