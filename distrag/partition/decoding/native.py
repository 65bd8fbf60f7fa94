"""Builds and calls `host.h`. Its threads never hold the GIL, unless a codec's system library is missing."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any

import cramjam
import numpy as np
import xxhash

from distrag.cpu import toolchain
from distrag.partition.decoding import blocks
from distrag.partition.decoding.codecs import CODECS, LIBRARIES, XXH3, XXH64

_HASHES = {XXH64: xxhash.xxh64_intdigest, XXH3: xxhash.xxh3_64_intdigest}


@ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)
def _through_python(codec: int, into: int, size: int, start: int, packed: int) -> int:
    data = ctypes.string_at(start, packed)
    if codec in _HASHES:
        return _HASHES[codec](data)
    output = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(into))
    try:
        return CODECS[codec].in_python(data, output.data)
    except cramjam.DecompressionError:
        return 0  # no frame is empty, so the caller reports the damage


@cache
def codecs() -> ctypes.Array[ctypes.c_void_p]:
    """The C++'s `Libraries`."""
    functions: list[Any] = [_through_python]
    for name, symbols in LIBRARIES.items():
        try:
            functions += [getattr(ctypes.CDLL(name), symbol) for symbol in symbols]
        except (OSError, AttributeError):
            functions += [None] * len(symbols)
    return (ctypes.c_void_p * len(functions))(*[ctypes.cast(function, ctypes.c_void_p) for function in functions])


@cache
def _library() -> ctypes.CDLL:
    return toolchain.library(blocks.source(*blocks.XZ_SOURCE, "host.h"), "-pthread")


def call(name: str, *arguments: Any) -> None:
    """Arrays are passed by address, and numbers in 64 bits."""
    passed = [
        ctypes.c_void_p(x.ctypes.data) if isinstance(x, np.ndarray) else ctypes.c_int64(x) if isinstance(x, int) else x
        for x in arguments
    ]
    getattr(_library(), name)(*passed)
