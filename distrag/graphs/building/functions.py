"""The table of Awkward's and NumPy's functions: how each one's graph is built."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import awkward as ak
import dask_awkward as dak
import numpy as np

from distrag.graphs.building import calls, rows
from distrag.graphs.building.calls import LazyCall
from distrag.graphs.building.reducing import statistics
from distrag.graphs.checking.meetings import Pairing

Builder = Callable[[LazyCall], Any]


def _rowwise(*names: str, right: bool = False) -> Builder:
    return lambda call: call.by_rows(*names, right=right)


def _arrays(call: LazyCall) -> list[Any]:
    given = call.array
    if call.first != "arrays" or not isinstance(given, (dict, list, tuple)):
        return [given]
    return [x for x in (given.values() if isinstance(given, dict) else given) if calls.is_array(x)]


def _by_axis(first_axis: Builder) -> Builder:
    """Only along the first axis does a partition need the others."""

    def build(call: LazyCall) -> Any:
        depths = [calls.depth_of_axis(x, call["axis"]) for x in _arrays(call)]
        if all(depth is not None and depth > 0 for depth in depths):
            return call.by_rows()
        if call.first == "arrays":
            return first_axis(call) if isinstance(call.array, (dict, list, tuple)) else call.on_whole()
        shallowest, deepest = call.array.layout.minmax_depth if isinstance(call.array, dak.Array) else (0, 1)
        plain = isinstance(call.array, dak.Array) and (call["axis"] == 0 or (shallowest == deepest and depths == [0]))
        return first_axis(call) if plain else call.on_whole()

    return build


def _flatten(call: LazyCall) -> Any:
    depth = calls.depth_of_axis(call.array, call["axis"])
    return rows.ravel(call) if depth is None else call.by_rows(keeps_rows=depth > 1)


def _drop_none(call: LazyCall) -> Any:
    return call.by_rows(keeps_rows=bool(calls.depth_of_axis(call.array, call["axis"])))


def _concatenate(call: LazyCall) -> Any:
    if not all(map(calls.is_array, call.array)):
        return call.on_whole()
    return rows.concatenate(call)


def _where(call: LazyCall) -> Any:
    return call.by_rows("condition", "args", right=True) if call.bound.args[1:] else call.on_whole()


def _broadcasting(call: LazyCall) -> Any:
    return call.by_rows(right=call["right_broadcast"])


def _text(call: LazyCall) -> Any:
    return call.by_rows(*[name for name in (call.first, "separator", "num_repeats") if name in call])


def _reordered(call: LazyCall) -> Any:
    return call.on_whole(keeps_rows=True)


_ALONE = """angle enforce_type fill_none from_regular full_like imag is_none merge_option_of_records
    merge_union_of_records nan_to_none ones_like real round singletons strings_astype to_packed to_regular values_astype
    with_name with_named_axis with_parameter without_field without_named_axis without_parameters zeros_like""".split()
_REDUCERS = [*statistics.FOLDS, *"argmin argmax mean var std moment ptp covar corr linear_fit".split()]

BUILDERS: dict[Any, Builder] = {
    **{getattr(ak, name): _rowwise() for name in _ALONE},
    **{getattr(ak, name): statistics.reduce for name in _REDUCERS},
    **{getattr(ak, f"nan{name}"): statistics.reduce for name in _REDUCERS if hasattr(ak, f"nan{name}")},
    **{getattr(ak.str, name): _text for name in dir(ak.str) if name[0] != "_" and callable(getattr(ak.str, name))},
    **dict.fromkeys([ak.combinations, ak.argcombinations, ak.cartesian, ak.argcartesian], _by_axis(LazyCall.on_whole)),
    **dict.fromkeys([ak.sort, ak.argsort], _by_axis(_reordered)),
    ak.str.join_element_wise: _rowwise(),
    ak.broadcast_arrays: _broadcasting,
    ak.concatenate: _by_axis(_concatenate),
    ak.drop_none: _drop_none,
    ak.firsts: _by_axis(rows.firsts),
    ak.flatten: _flatten,
    ak.isclose: _rowwise("a", "b", right=True),
    ak.local_index: _by_axis(rows.local_index),
    ak.mask: _rowwise("array", "mask"),
    ak.nan_to_num: _rowwise("array", "nan", "posinf", "neginf", right=True),
    ak.num: _by_axis(rows.num),
    ak.pad_none: _by_axis(rows.pad_none),
    ak.ravel: rows.ravel,
    ak.run_lengths: rows.run_lengths,
    ak.softmax: statistics.softmax,
    ak.unflatten: rows.unflatten,
    ak.where: _where,
    ak.with_field: _rowwise("array", "what"),
    ak.zip: _broadcasting,
    ak.zip_no_broadcast: lambda call: call.by_rows(rule=Pairing.EQUAL),
}
# Answered by the type alone.
QUERIES = {ak.parameters, ak.is_tuple, ak.is_categorical}
# NumPy's functions that work item by item, each with the arguments that broadcast.
ITEMWISE: dict[Any, tuple[str, ...]] = {
    np.clip: ("a", "a_min", "a_max", "min", "max"),
    np.digitize: ("x",),
    np.interp: ("x",),
    np.isin: ("element",),
    np.polyval: ("x",),
    np.searchsorted: ("v",),
    np.select: ("condlist", "choicelist", "default"),
}
# NumPy's functions that fuse, but whose rows depend on those of other partitions.
GATHERING = {np.repeat}
