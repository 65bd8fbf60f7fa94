"""Lets coffea's tools take stand-ins where they would make NumPy arrays, through its private names."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any

import awkward as ak
import numpy as np

from distrag.patches import AFTER_FUSE, Patch
from distrag.trace.libraries.coffea_adapter import PHYSLITE, cross_reference, list_starts, with_implementation
from distrag.trace.standins.awkward_adapter import DeferredArray
from distrag.trace.standins.base import StandIn, current, has_stand_ins, real, record
from distrag.trace.standins.numeric import DeferredFlat, as_awkward, as_numpy
from distrag.trace.standins.operations import as_long_as


def place_in_file(factory: Any) -> tuple[str, str, int]:
    """What identifies the file that a `NanoEventsFactory` reads, the tree's path, and the first entry."""
    uuid, tree, entries = sys.modules["coffea.nanoevents.util"].key_to_tuple(factory._partition_key)
    if uuid == "None":  # as in most Parquet files, where the footer's sizes and statistics must do
        footer = factory._mapping._file_handle.metadata
        uuid = repr([footer.num_rows, footer.num_row_groups and footer.row_group(0).to_dict()])
    return uuid, tree, int(entries.partition("-")[0])


def _finding_events(descriptor: Any) -> Any:
    """Cross-references start from the caller's array, to whose stand-in the function may have assigned fields."""

    def events(collection: Any) -> Any:
        recording = current()
        if recording is None:
            return descriptor._impl(collection)
        used_baggage, found = recording.used_baggage, descriptor._impl(collection)
        is_argument = id(found) in recording.operands.arguments
        recording.used_baggage = used_baggage or not is_argument
        if isinstance(found, StandIn) or not (is_argument or isinstance(collection, StandIn)):
            return found
        return recording.argument(found)

    return with_implementation(descriptor, events)


def _recorded(operation: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """`original` is coffea's own function for the operation, which takes a collection and an index."""

    @wraps(original)
    def apply(collection: Any, index: Any) -> Any:
        if current() is not None and isinstance(index, ak.Array) and has_stand_ins((collection, index)):
            return record(operation, (collection, index), {})
        return original(real(collection), real(index))

    return apply


def _referring(descriptor: Any) -> Any:
    return with_implementation(descriptor, _recorded(cross_reference, descriptor._impl))


class _NumPyForCutflows:
    """NumPy would make a matrix of a cutflow's masks to count their events, with a pause for each mask."""

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    def sum(self, masks: Any, **options: Any) -> Any:
        if type(masks) is list and options == {"axis": 1} and has_stand_ins(masks):
            return [np.sum(mask) for mask in masks]
        return np.sum(masks, **options)


def _flat(ensure: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(ensure)
    def ensure_flat(array: Any, allow_missing: bool = False) -> Any:
        is_array = type(array) is DeferredFlat or isinstance(array, DeferredArray)
        if not is_array or current() is None or array._recording is not current():
            return ensure(real(array), allow_missing)
        ensure(_empty(array), allow_missing)
        return as_numpy(array)

    return ensure_flat


def _empty(array: StandIn) -> ak.Array:
    """One of the same type, for coffea's own checks."""
    meta = array._node.meta
    if meta.is_flat:
        return np.empty(0, ak.types.primitive_to_dtype(meta.item.primitive))
    return ak.typetracer.length_zero_if_typetracer(meta.example)


def _selecting(original: Callable[..., None]) -> Callable[..., None]:
    """coffea would set the bits in a real array."""

    def add(self: Any, name: str, selection: Any, fill_value: bool) -> None:
        data = self._data
        if current() is None or not has_stand_ins((selection, data)):
            self._data = real(data)
            original(self, name, real(selection), fill_value)
            return
        if isinstance(selection, np.ma.MaskedArray):
            selection = selection.filled(fill_value)
        self._data = np.empty(0, self._dtype)
        try:
            original(self, name, np.empty(0, selection.dtype), fill_value)
        finally:
            self._data = data
        bits = selection * self._dtype.type(1 << (len(self._names) - 1))
        if data is not None:
            bits = data | as_numpy(record(as_long_as, (as_awkward(bits), as_awkward(data)), {}))
        self._data = bits

    return add


def _requiring(cached: Any) -> Callable[..., Any]:
    """coffea's cache would keep each mask alive, and so have it computed."""

    @wraps(cached)
    def require(self: Any, /, **names: Any) -> Any:
        return (cached.__wrapped__ if isinstance(self._data, StandIn) else cached)(self, **names)

    return require


def _varying(original: Callable[..., None]) -> Callable[..., None]:
    """The same in-place steps as coffea's, without its assignment through a mask."""

    def add(self: Any, name: str, weight: Any, up: Any, down: Any, shift: bool) -> None:
        if not has_stand_ins((weight, up, down)):
            original(self, name, weight, up, down, shift)
            return
        for direction, varied in (("Up", up), ("Down", down)):
            if varied is not None:
                varied = sys.modules["coffea.util"]._ensure_flat(varied, allow_missing=True)
                self._modifiers[name + direction] = _ratio(varied, weight, direction if shift else None)

    return add


def _ratio(varied: Any, weight: Any, shift: str | None) -> Any:
    if isinstance(varied, np.ma.MaskedArray):
        varied = varied.filled(1.0)
    if shift == "Up":
        varied += weight
    elif shift == "Down":
        varied = weight - varied
    if not len(weight):  # NumPy takes an empty mask for an array of any length
        return varied
    if len(varied) != len(weight):
        raise IndexError(f"a variation has {len(varied)} weights, and the nominal one has {len(weight)}")
    return np.divide(varied, weight, out=varied, where=weight != 0.0)


@AFTER_FUSE.wraps("coffea's cross-references, selections and weights take stand-ins.")
def _patches() -> Iterator[Patch]:
    if methods := sys.modules.get("coffea.nanoevents.methods.base"):
        yield methods.NanoCollection, "_events", _finding_events
        yield methods.NanoCollection, "_apply_global_index", _referring
    if physlite := sys.modules.get(PHYSLITE):
        yield physlite, "_get_target_offsets", partial(_recorded, list_starts)
    if tools := sys.modules.get("coffea.analysis_tools"):
        yield tools, "numpy", lambda _: _NumPyForCutflows()
        yield sys.modules["coffea.util"], "_ensure_flat", _flat
        yield tools.PackedSelection, "_PackedSelection__add_eager", _selecting
        yield tools.PackedSelection, "_require", _requiring
        yield tools.Weights, "_Weights__add_variation_eager", _varying
