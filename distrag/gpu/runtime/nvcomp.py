"""nvCOMP's batched decompression, through its C interface. A format is "Zstd", "LZ4" or "Deflate"."""

from __future__ import annotations

import ctypes
from ctypes import c_size_t, c_void_p
from functools import cache
from importlib import import_module
from typing import Any

import cupy as cp

# Blackwell's hardware engine reports no errors, and needs memory of a special kind.
_CUDA_BACKEND = 2


class _Options(ctypes.Structure):
    """Each format's options take 64 bytes, start with the back end, and otherwise default to zero."""

    _fields_ = (("backend", ctypes.c_int), ("rest", ctypes.c_char * 60))


@cache
def _library() -> Any:
    try:
        return import_module("nvidia.libnvcomp").load_library()
    except ModuleNotFoundError:
        return None


def is_installed() -> bool:
    return _library() is not None


def _call(name: str, *arguments: Any) -> None:
    stream = cp.cuda.get_current_stream()
    if status := getattr(_library(), name)(*arguments, c_void_p(stream.ptr)):
        stream.synchronize()  # if the cause is CUDA's, this names it
        raise RuntimeError(f"{name} failed with nvCOMP's status {status}")


def scratch_bytes(name: str, frames: int, largest: int, total: int) -> int:
    needed = c_size_t()
    arguments = c_size_t(frames), c_size_t(largest), _Options(_CUDA_BACKEND), ctypes.byref(needed), c_size_t(total)
    _call(f"nvcompBatched{name}DecompressGetTempSize", *arguments)
    return needed.value


def decompress(
    name: str, starts: Any, lengths: Any, sizes: Any, written: Any, scratch: Any, outputs: Any, statuses: Any
) -> None:
    """All are arrays on the GPU, with an item for each frame. It runs on the current stream."""
    _call(
        f"nvcompBatched{name}DecompressAsync",
        *[c_void_p(array.data.ptr) for array in (starts, lengths, sizes, written)],
        c_size_t(len(starts)),
        c_void_p(scratch.data.ptr),
        c_size_t(scratch.nbytes),
        c_void_p(outputs.data.ptr),
        _Options(_CUDA_BACKEND),
        c_void_p(statuses.data.ptr),
    )
