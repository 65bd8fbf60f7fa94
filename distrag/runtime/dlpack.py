"""Lets Awkward arrays export DLPack, which Awkward can only import. A regular array is not copied."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import awkward as ak

from distrag.patches import AFTER_FUSE, Replacement


def _dense(array: ak.Array) -> Any:
    try:
        return ak.to_cupy(array) if ak.backend(array) == "cuda" else ak.to_numpy(array, allow_missing=False)
    except ValueError as error:
        raise BufferError(
            f"DLPack takes numbers in lists of equal length with none missing, and this {array.type} is not that; "
            "use ak.flatten, or ak.pad_none and ak.fill_none"
        ) from error


def _export(self: ak.Array, **options: Any) -> Any:
    return _dense(self).__dlpack__(**options)


def _device(self: ak.Array) -> Any:
    return _dense(self).__dlpack_device__()


@AFTER_FUSE.replaces("Results export DLPack.")
def _methods() -> Iterator[Replacement]:
    """On `ak.Array` itself, because a result's class belongs to its behaviour."""
    yield ak.Array, "__dlpack__", _export
    yield ak.Array, "__dlpack_device__", _device
