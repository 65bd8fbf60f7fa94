"""`fill_flattened` for lazy arrays. This module is what `hist` calls a histogram module."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import awkward as ak
import dask_awkward as dak
from hist import interop

from distrag.patches import ENABLED, Patch


def unpack(array: dak.Array) -> dict[str, dak.Array] | None:
    return {field: array[field] for field in array.fields} or None


def broadcast_and_flatten(args: Sequence[Any]) -> tuple[dak.Array, ...]:
    if any(getattr(x, "fields", None) for x in args):
        raise ValueError("cannot broadcast-and-flatten array with structure (fields)")
    return tuple(ak.flatten(x, axis=None) for x in ak.broadcast_arrays(*args))


def _lazy_first(own: Callable[..., Iterator[Any]]) -> Callable[..., Iterator[Any]]:
    def find_histogram_modules(*objects: Any) -> Iterator[Any]:
        return iter([sys.modules[__name__]]) if any(isinstance(x, dak.Array) for x in objects) else own(*objects)

    return find_histogram_modules


@ENABLED.wraps("`fill_flattened` takes lazy arrays.")
def _patches() -> Iterator[Patch]:
    yield interop, "find_histogram_modules", _lazy_first
