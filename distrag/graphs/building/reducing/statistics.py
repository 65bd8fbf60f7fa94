"""Reducers and statistics along the first axis or over everything: one pass, merged in a tree."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import awkward as ak
import dask_awkward as dak
import numpy as np
from awkward.typetracer import unknown_length

from distrag.graphs import dak_adapter
from distrag.graphs.building import calls, graphs
from distrag.graphs.building.bodies import bodies_of
from distrag.graphs.building.calls import LazyCall
from distrag.graphs.building.operands import by_value
from distrag.graphs.building.reducing import summaries
from distrag.graphs.building.reducing.cells import Overlay
from distrag.graphs.building.reducing.summaries import Table
from distrag.graphs.layers import Declared
from distrag.trace.sinks.sink import Merge
from distrag.trace.types import leaf_type

FOLDS = "sum prod count count_nonzero any all min max".split()


class Statistic(NamedTuple):
    """`summarise` takes the axis, the arrays named by `operands`, and `options`. `formula` takes the merged summary."""

    summarise: Callable[..., Any]
    operands: str
    options: tuple[Any, ...]
    merge: Callable[[Table], Table]
    formula: Callable[[Table], Any]


def _ratio(key: Any, total: Table) -> Any:
    return total[key] / total["weight"]


def _variance(ddof: Any, root: bool, total: Table) -> Any:
    weight, _, _, spread = summaries.both_signs(total, "xx")
    spread = spread * (weight / (weight - ddof)) if ddof else spread
    return np.sqrt(spread) if root else spread


def _covariance(normalised: bool, total: Table) -> Any:
    """As in eager Awkward, each mean takes in the items that the other array lacks."""
    (wx, x, _, xx), (wy, y, _, yy), (w, a, b, xy) = (summaries.both_signs(total, pair) for pair in ("xx", "yy", "xy"))
    scatter = np.where(w != 0, w * (xy + (a - x) * (b - y)), 0)
    return scatter / (np.sqrt(wx * xx * wy * yy) if normalised else wx)


def _fit(total: Table) -> dict[str, Any]:
    w, x, y, xx, xy = (total[key] for key in ("weight", (1, 0), (0, 1), (2, 0), (1, 1)))
    delta = w * xx - x * x
    return {
        "intercept": (xx * y - x * xy) / delta,
        "slope": (w * xy - x * y) / delta,
        "intercept_error": np.sqrt(xx / delta),
        "slope_error": np.sqrt(w / delta),
    }


def _range(total: Table) -> Any:
    spread = total["high"] - total["low"]
    return np.where(total["count"] > 0, spread, np.zeros_like(spread))


def _position(total: Table) -> Any:
    return total["own"] - 1


def _statistic(name: str, call: LazyCall) -> Statistic:
    part = functools.partial
    if name in ("mean", "moment"):
        power = (by_value(call["n"]) if name == "moment" else 1, 0)
        return Statistic(summaries.sums, "xyw", ((power,),), summaries.add, part(_ratio, power))
    if name == "linear_fit":
        return Statistic(summaries.sums, "xyw", (((1, 0), (0, 1), (2, 0), (1, 1)),), summaries.add, _fit)
    if name in ("var", "std"):
        formula = part(_variance, by_value(call["ddof"]), name == "std")
        return Statistic(summaries.scatters, "xyw", (("xx",),), summaries.merge_scatters, formula)
    if name in ("covar", "corr"):
        formula = part(_covariance, name == "corr")
        return Statistic(summaries.scatters, "xyw", (("xx", "yy", "xy"),), summaries.merge_scatters, formula)
    if name == "ptp":
        return Statistic(summaries.extremes, "x", (), summaries.merge_extremes, _range)
    largest = name == "argmax"
    return Statistic(summaries.positions, "x", (largest,), part(summaries.merge_positions, largest), _position)


def _in_type(array: ak.Array, item: ak.types.Type) -> ak.Array:
    """`enforce_type`, where a typetracer may have left the size of a regular dimension unknown."""
    unknown: list[int] = []

    def loosened(part: Any, axis: int) -> Any:
        if not isinstance(part, (ak.types.ListType, ak.types.RegularType, ak.types.OptionType)):
            return part
        content = loosened(part.content, axis + (not isinstance(part, ak.types.OptionType)))
        if getattr(part, "size", 0) is not unknown_length:
            return part.copy(content=content)
        unknown.append(axis)
        return ak.types.ListType(content, parameters=part.parameters or None)

    return functools.reduce(ak.to_regular, unknown, ak.enforce_type(array, loosened(item, 1)))


@dataclass(frozen=True)
class _Merger:
    """`kept` counts the dimensions of size one that `keepdims` adds."""

    merge: Callable[[Table], Table]
    formula: Callable[[Table], Any]
    masked: bool
    kept: int
    declared: Declared

    def combine(self, parts: Sequence[dict[Any, Any]]) -> dict[Any, Any]:
        if len(parts) == 1:
            return parts[0]
        per_cell = [key for key in parts[0] if key != "length"]
        cells = Overlay([part[key] for part in parts for key in per_cell])
        table = {key: np.stack([cells.spread(part[key]) for part in parts]) for key in per_cell}
        table.update({key: np.array([[part[key]] for part in parts]) for key in parts[0].keys() - per_cell})
        with np.errstate(all="ignore"):
            total = self.merge(table)
        return {key: cells.shaped(total[key]) if key in per_cell else total[key][0] for key in parts[0]}

    def finish(self, summary: dict[Any, Any]) -> Any:
        summary = {key: value for key, value in summary.items() if key != "length"}
        cells = Overlay(list(summary.values()))
        total = {key: cells.spread(value) for key, value in summary.items()}
        with np.errstate(all="ignore"):
            result = self.formula(total)
            valid = total["count"] > 0 if self.masked else None
            if self.declared.form is None:
                return cells.shaped(result.astype(self.declared.number.dtype), valid)
            if isinstance(result, dict):
                fields = {key: self._array(cells, numbers, valid) for key, numbers in result.items()}
                array = ak.zip(fields, depth_limit=1, with_name="LinearFit")
            else:
                array = self._array(cells, result, valid)
            form = self.declared.form
            if not (self.declared.record and self.masked):
                array = _in_type(array, form.type)
        array = ak.Array(array, behavior=self.declared.behavior, attrs=self.declared.attrs)
        return array[0] if self.declared.record else array

    def _array(self, cells: Overlay, numbers: np.ndarray, valid: np.ndarray | None) -> ak.Array:
        single = cells.numbering is None
        array = (
            (ak.Array(numbers) if valid is None else ak.mask(numbers, valid))
            if single
            else cells.shaped(numbers, valid)
        )
        return array[(np.newaxis,) * (self.kept - single)] if self.kept > single else array


def _holds_real_numbers(array: Any) -> bool:
    primitive = getattr(leaf_type(graphs.example_of(array).layout.form.type), "primitive", "")
    return primitive.startswith(("bool", "int", "uint", "float"))


@functools.cache
def _lists_skip_nan() -> bool:
    """From Awkward 2.16 on, an extreme of everything ignores NaN if it keeps the dimensions of lists."""
    return bool(ak.max(ak.Array([[np.nan, 1.0]]), keepdims=True)[0, 0] == 1)


def reduce(call: LazyCall) -> Any:
    """Any reducer or statistic, along any axis."""
    names = [call.first, *[name for name in ("y", "weight") if name in call and call[name] is not None]]
    operands = [call[name] for name in names]
    arrays = [calls.as_awkward(x) for x in operands if calls.is_array(x)]
    deepest = max(arrays, key=lambda x: x.ndim)
    axis = calls.depth_of_axis(call.array, call["axis"])
    if axis is not None and axis > 0:
        return call.by_rows(*names, right=True)
    declared, name = call.declared, call.function.__name__
    others = [value for key, value in call.bound.arguments.items() if key not in names]
    x, y, weight = call.array, *(call.bound.arguments.get(key) for key in ("y", "weight"))
    if not isinstance(x, dak.Array) or graphs.lazy_among(others):
        return call.on_whole()
    if name.startswith("nan"):
        name, x, weight = name[3:], ak.nan_to_none(x), ak.nan_to_none(weight) if calls.is_array(weight) else weight
    keeps_lists = axis is None and x.ndim > 1 and (name == "ptp" or (name in ("min", "max") and call["keepdims"]))
    if keeps_lists and _lists_skip_nan() and _holds_real_numbers(x):
        x = ak.nan_to_none(x)
    divisions = (0, 1) if call["keepdims"] else graphs.unknown(1)
    if name in FOLDS:
        options = {key: by_value(call[key]) for key in ("keepdims", "mask_identity", "initial") if key in call}
        result = bodies_of(dak).originals[name](x, axis=axis, **options)
        if isinstance(result, dak.Array):
            dak_adapter.set_divisions(result, divisions)
        return result
    # Eager Awkward's counts go by `x` alone, so a deeper operand has no meaning that partitions could share.
    if not all(map(_holds_real_numbers, arrays)) or any(
        v is not None and calls.as_awkward(v).ndim != deepest.ndim for v in (x, y)
    ):
        return call.on_whole()
    (x, y, weight), aligned = calls.placed(call.name, (x, y, weight), calls.along_rows([x, y, weight], right=True))
    statistic = _statistic(name, call)
    kept = call["keepdims"] * (x.ndim if axis is None else 1)
    merger = _Merger(statistic.merge, statistic.formula, call["mask_identity"], kept, declared)
    arguments = (axis, *(x, y, weight)[: len(statistic.operands)], *statistic.options)
    return graphs.summarised(
        name,
        statistic.summarise,
        arguments,
        Merge(merger.combine, merger.finish),
        declared,
        divisions,
        [aligned.together],
    )


def softmax(call: LazyCall) -> Any:
    _ = call.example  # eager Awkward refuses every axis but the last
    if call.array.ndim > 1:
        return call.by_rows()
    exponentials = np.exp(call.array)
    return exponentials / ak.sum(exponentials, axis=0, keepdims=True, mask_identity=call["mask_identity"])
