"""ROOT's compression, in Python: for metadata, and for the baskets and pages that the native decoders leave."""

from __future__ import annotations

import zlib
from collections.abc import Iterator

import numpy as np
import xxhash

from distrag.partition.decoding.codecs import CODECS, Codec

_HEADER = 9


def _bare_deflate(packed: bytes | memoryview, into: memoryview) -> int:
    found = zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed, len(into))
    into[: len(found)] = found
    return len(found)


# The codec of ROOT's first years is read only here.
_BY_TAG = {codec.tag.encode(): codec for codec in (*CODECS, Codec("OLD", "CS", 1 << 11, _bare_deflate, {}))}


def _frames(data: memoryview, size: int) -> Iterator[tuple[Codec, memoryview, slice]]:
    """Each frame's codec, its bytes, and its place in the result."""
    at = filled = 0
    while filled < size:
        header = bytes(data[at : at + _HEADER])
        packed, made = int.from_bytes(header[3:6], "little"), int.from_bytes(header[6:], "little")
        at += _HEADER + packed
        if not (codec := _BY_TAG.get(header[:2])):
            raise ValueError("it is compressed in no known way")
        if at > len(data) or not 0 < made <= min(size - filled, packed * codec.most_expansion):
            raise ValueError("the sizes of its compressed frames do not add up")
        yield codec, data[at - packed : at], slice(filled, filled := filled + made)


def expanded(stored: bytes | memoryview, size: int) -> memoryview:
    """The `size` bytes that were stored. What takes as many bytes as that is not compressed."""
    data = memoryview(stored)
    if len(data) == size:
        return data
    frames, result = list(_frames(data, size)), np.empty(size, np.uint8)
    for codec, packed, place in frames:
        if codec.name == "LZ4":
            checksum, packed = packed[:8], packed[8:]
            if xxhash.xxh64_digest(packed) != checksum:
                raise ValueError("an LZ4 checksum is wrong")
        if codec.in_python(packed, result[place].data) != place.stop - place.start:
            raise ValueError("a compressed frame is shorter than its header says")
    return result.data
