"""Takes a call's operands by value: a graph runs later, when the caller's arrays may hold other numbers."""

from __future__ import annotations

import array
import copy
import functools
import weakref
from typing import Any

import awkward as ak
import numpy as np
from dask.base import tokenize

from distrag.graphs.layers import map_operands

# By their tokens, so that a table which many calls use is kept once.
_copies: weakref.WeakValueDictionary[str, np.ndarray] = weakref.WeakValueDictionary()


def by_value(tree: Any) -> Any:
    """The same arguments, sharing no container or buffer that the caller can change."""
    return map_operands(_copied, tree)


def _copied(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        return _buffer(x)
    if isinstance(x, (ak.Array, ak.Record)):
        return (ak.Array if isinstance(x, ak.Array) else ak.Record)(_copied(x.layout), **_trimmings(x))
    if isinstance(x, ak.record.Record):
        return ak.record.Record(_copied(x.array), x.at)
    if isinstance(x, ak.contents.Content):
        return _layout(x)
    if type(x) is functools.partial:
        return functools.partial(x.func, *by_value(x.args), **by_value(x.keywords))
    return copy.copy(x) if isinstance(x, (set, bytearray, array.array)) else x


def _trimmings(x: ak.Array | ak.Record) -> dict[str, Any]:
    return {"behavior": x.behavior, "attrs": dict(x.attrs) or None}


def _can_change(x: Any) -> bool:
    """Whether it, or an array that it is a view of, can be written to. A file that is mapped for reading cannot."""
    return isinstance(x, np.ndarray) and (x.flags.writeable or _can_change(x.base))


def _buffer(x: np.ndarray) -> np.ndarray:
    if x.flags.c_contiguous and not _can_change(x):
        return x
    fresh = x.copy(order="C")  # Dask gives a square matrix and its transposed view one token
    token = tokenize(type(fresh), fresh)
    kept = _copies.setdefault(token, fresh)
    # A computed result may be a view of the copy, and may have been written to.
    return kept if kept is fresh or tokenize(type(kept), kept) == token else fresh


def _is_in_memory(layout: ak.contents.Content) -> bool:
    return bool(ak.backend(layout) == "cpu" and layout.is_all_materialized)


def _layout(layout: ak.contents.Content) -> ak.contents.Content:
    if not _is_in_memory(layout):
        return copy.deepcopy(layout) if ak.backend(layout) == "cuda" else layout
    form, length, buffers = ak.to_buffers(layout)
    return ak.from_buffers(form, length, by_value(buffers), highlevel=False, allow_noncanonical_form=True)


def token_of(x: ak.Array) -> Any:
    """Awkward's own token is the array's address, which stays when its values change."""
    if not _is_in_memory(x.layout):
        return id(x)
    form, length, buffers = ak.to_buffers(x.layout)
    attrs = [(key, value if isinstance(value, (str, int, float)) else id(value)) for key, value in x.attrs.items()]
    return tokenize(form.to_json(), length, buffers, x.behavior and id(x.behavior), attrs)


def with_ordered_keys(tree: Any) -> Any:
    """What to make a token of. Dask's token of a dict ignores the order of its keys, which is that of the fields."""
    if isinstance(tree, dict):
        return "dict", [(key, with_ordered_keys(item)) for key, item in tree.items()]
    return type(tree)(map(with_ordered_keys, tree)) if type(tree) in (list, tuple) else tree
