"""Means, spreads and fits, in float64 and with the mean taken out before squaring."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import awkward as ak
import numpy as np

from distrag.compiler.ir import lists
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, Unsupported
from distrag.compiler.ir.values import Lst, Num, Opt, Rec, Scope, Value, record, unwrap
from distrag.trace.ops.missing import without_nan
from distrag.trace.ops.records import project
from distrag.trace.ops.reducers import Group, extremum, reduce_along
from distrag.trace.table import Operation, lowers
from distrag.trace.traversal import depth, number, zipped

GROUP = "Statistics"
REAL = "float64"
_PAIR_LIMIT = "x and y that differ in depth, or in which lists are missing"


class Sample:
    """One group's `x`, `y` and weight `w`. A sum leaves out the items for which one of its factors is missing."""

    def __init__(self, group: Group, item: Value) -> None:
        fields = {key: unwrap(item[key]) for key in item.fields} if isinstance(item, Rec) else {}
        self.valid = {key: valid for key, (valid, _) in fields.items()}
        self.values = {key: s.cast(number(value), REAL) for key, (_, value) in fields.items()}
        self.group = group.where(self.valid.get("w", s.TRUE))

    def having(self, keys: str) -> Group:
        return self.group.where(s.both(*[self.valid[key] for key in keys]))

    def total(self, keys: str, term: Expr) -> Expr:
        return self.having(keys).fold("add", s.mul(term, self.values["w"]) if "w" in self.values else term)

    def weight(self, key: str = "x") -> Expr:
        if "w" not in self.values:
            return s.cast(self.having(key).count(), REAL)
        return self.having(key).fold("add", s.add(s.mul(self.values[key], 0), self.values["w"]))

    def mean(self, key: str = "x") -> Expr:
        return s.div(self.total(key, self.values[key]), self.weight(key))

    def scatter(self, a: str, b: str) -> Expr:
        return self.total(a + b, s.mul(*[s.sub(self.values[key], self.mean(key)) for key in (a, b)]))

    def variance(self, ddof: Any) -> Expr:
        result, weight = s.div(self.scatter("x", "x"), self.weight()), self.weight()
        return s.mul(result, s.div(weight, s.sub(weight, s.param(ddof, REAL)))) if ddof else result

    def fit(self) -> dict[str, Expr]:
        x, y, w = self.values["x"], self.values["y"], self.weight()
        wx, wy, wxx, wxy = (
            self.total("x", x),
            self.total("y", y),
            self.total("x", s.mul(x, x)),
            self.total("xy", s.mul(x, y)),
        )
        delta = s.sub(s.mul(w, wxx), s.mul(wx, wx))
        return {
            "intercept": s.div(s.sub(s.mul(wxx, wy), s.mul(wx, wxy)), delta),
            "slope": s.div(s.sub(s.mul(w, wxy), s.mul(wx, wy)), delta),
            "intercept_error": s.apply("sqrt", s.div(wxx, delta)),
            "slope_error": s.apply("sqrt", s.div(w, delta)),
        }


def _missing_lists(scope: Scope, value: Value) -> list[Expr]:
    """For each level of lists, where they are present."""
    valid, lst = unwrap(value)
    if not isinstance(lst, Lst):
        return []
    lst = scope.open(lst)
    return [valid, *_missing_lists(scope.inside(lst.steps), lst.item)]


def _statistic(
    op: Operation,
    arrays: dict[str, Any],
    axis: Any,
    formula: Callable[[Sample], Any],
    *,
    skip_nan: bool = False,
    keepdims: bool = False,
    mask_identity: bool = False,
    **_: Any,
) -> Value:
    values = {key: op.value(array) for key, array in arrays.items() if array is not None}
    if "y" in values and _missing_lists(op.scope, values["x"]) != _missing_lists(op.scope, values["y"]):
        # Awkward takes the sums of each alone over that one's own lists.
        raise Unsupported(_PAIR_LIMIT)
    if skip_nan:
        values = {key: without_nan(op.scope, value) for key, value in values.items()}

    def reducer(group: Group, item: Value) -> Value:
        sample = Sample(group, item)
        there = sample.having("xy" if "y" in values else "x").any()

        def finish(result: Expr) -> Value:
            return Opt(there, Num(result)) if mask_identity else Num(result)

        result = formula(sample)
        return record({key: finish(x) for key, x in result.items()}) if isinstance(result, dict) else finish(result)

    deepest = arrays[max(values, key=lambda key: depth(values[key]))]
    return reduce_along(op, deepest, zipped(op.scope, values, right=True), axis, keepdims, reducer)


def _mean(op: Operation, x: Any, weight: Any = None, axis: Any = None, **options: Any) -> Value:
    return _statistic(op, {"x": x, "w": weight}, axis, Sample.mean, **options)


def _var(op: Operation, x: Any, weight: Any = None, ddof: Any = 0, axis: Any = None, **options: Any) -> Value:
    return _statistic(op, {"x": x, "w": weight}, axis, lambda sample: sample.variance(ddof), **options)


def _std(op: Operation, x: Any, weight: Any = None, ddof: Any = 0, axis: Any = None, **options: Any) -> Value:
    return _statistic(op, {"x": x, "w": weight}, axis, lambda sample: s.apply("sqrt", sample.variance(ddof)), **options)


_SPREADS: dict[str, Callable[..., Value]] = {"mean": _mean, "var": _var, "std": _std}
for _name, _lower in _SPREADS.items():
    _examples = [
        f"ak.{_name}({arguments})"
        for arguments in ("e.x[e.x > 0], axis=1", "e.x, weight=e.n, axis=1", "e.some, axis=0", "e.deep")
    ]
    lowers(getattr(ak, _name), GROUP, *_examples)(_lower)
    lowers(getattr(ak, f"nan{_name}"), GROUP, f"ak.nan{_name}(e.odd, axis=-1, mask_identity=True)")(
        partial(_lower, skip_nan=True, mask_identity=True)
    )


@lowers(ak.moment, GROUP, "ak.moment(e.x, 3, axis=1)", "ak.moment(e.x, 2, weight=abs(e.x))")
def _moment(op: Operation, x: Any, n: Any, weight: Any = None, axis: Any = None, **options: Any) -> Value:
    def moment(sample: Sample) -> Expr:
        return s.div(sample.total("x", s.apply("power", sample.values["x"], s.param(n, REAL))), sample.weight())

    return _statistic(op, {"x": x, "w": weight}, axis, moment, **options)


@lowers(ak.covar, GROUP, "ak.covar(e.jets.pt, e.jets.eta, axis=1)", limit=_PAIR_LIMIT)
def _covar(op: Operation, x: Any, y: Any, weight: Any = None, axis: Any = None, **options: Any) -> Value:
    return _statistic(
        op, {"x": x, "y": y, "w": weight}, axis, lambda t: s.div(t.scatter("x", "y"), t.weight()), **options
    )


@lowers(ak.corr, GROUP, "ak.corr(e.jets.pt, e.jets.eta, weight=e.n)", limit=_PAIR_LIMIT)
def _corr(op: Operation, x: Any, y: Any, weight: Any = None, axis: Any = None, **options: Any) -> Value:
    def correlation(t: Sample) -> Expr:
        return s.div(t.scatter("x", "y"), s.apply("sqrt", s.mul(t.scatter("x", "x"), t.scatter("y", "y"))))

    return _statistic(op, {"x": x, "y": y, "w": weight}, axis, correlation, **options)


@lowers(
    ak.linear_fit,
    GROUP,
    "ak.linear_fit(e.jets.pt, e.jets.eta, axis=1)",
    "ak.linear_fit(e.jets.pt, e.jets.eta)",
    limit=_PAIR_LIMIT,
)
def _linear_fit(op: Operation, x: Any, y: Any, weight: Any = None, axis: Any = None, **options: Any) -> Value:
    fits = _statistic(op, {"x": x, "y": y, "w": weight}, axis, Sample.fit, **options)
    if not isinstance(fits, Lst):
        return fits
    # The record lies outside the lists that remain.
    keys = op.result.item.fields
    return lists.mapped(op.scope, fits, lambda scope, row: record({key: project(scope, row, [key]) for key in keys}))


@lowers(ak.ptp, GROUP, "ak.ptp(e.y, axis=1)", "ak.ptp(e.x, axis=0, mask_identity=False)")
def _ptp(
    op: Operation, array: Any, axis: Any = None, *, keepdims: bool = False, mask_identity: bool = True, **_: Any
) -> Value:
    def reducer(group: Group, item: Value) -> Value:
        spread = s.sub(extremum("maximum", group, number(item)), extremum("minimum", group, number(item)))
        return Opt(group.any(), Num(spread)) if mask_identity else Num(s.select(group.any(), spread, 0))

    return reduce_along(op, array, op.value(array), axis, keepdims, reducer, squeezes=True)


@lowers(ak.softmax, GROUP, "ak.softmax(e.x, axis=1)", "ak.softmax(e.deep, axis=-1)")
def _softmax(
    op: Operation, x: Any, axis: Any = -1, *, keepdims: bool = False, mask_identity: bool = False, **_: Any
) -> Value:
    exponentials = np.exp(x)
    return op.value(exponentials / ak.sum(exponentials, axis=axis, keepdims=keepdims, mask_identity=mask_identity))
