"""Reducers. Each says what to do with one group of items; `reduce_along` finds the groups for any axis."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import awkward as ak
import numpy as np

from distrag.compiler.ir import lists, loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, Unsupported
from distrag.compiler.ir.ufuncs import truth
from distrag.compiler.ir.values import Lst, Num, Opt, Rec, Scope, Union, Value, is_list, optional, unwrap
from distrag.compiler.passes.lift import accumulated
from distrag.trace.ops.missing import without_nan
from distrag.trace.ops.overrides import call_override, reducer_override
from distrag.trace.table import Operation, lowers
from distrag.trace.traversal import IS_2_16_OR_LATER, at_axis, number
from distrag.trace.types import leaf_type

GROUP = "Reducers"


@dataclass(frozen=True)
class Group:
    """The items of `lst` that are `valid`, which reduce to one value.

    Along the first axis of lists there is one group for each position in them. `columns` then holds the
    number of groups, and the length of this row's list, so that one pass over the rows can fill all.
    """

    scope: Scope
    lst: Lst
    valid: Expr = s.TRUE
    columns: tuple[Expr, Expr] | None = None
    by_numpy: bool = False  # whether eager Awkward hands it to NumPy, and not to a kernel of its own

    def where(self, condition: Expr) -> Group:
        return replace(self, valid=s.both(self.valid, condition))

    @property
    def steps(self) -> loops.Steps:
        return loops.guarded(self.lst.steps, self.valid)

    def fold(self, kind: str, value: Expr) -> Expr:
        if self.columns is None:
            return loops.fold(kind, self.steps, value)
        (total, length), column = self.columns, loops.FIRST_LEVEL
        steps, names, _ = loops.move(
            loops.guarded((*self.lst.steps, loops.upto(column, length)), self.valid), {}, column
        )
        cells = loops.yields(steps, names[column], loops.substitute(value, names))
        return accumulated(kind, total, [cells], value.dtype, s.var(column))

    def count(self) -> Expr:
        return self.fold("add", s.ONE)

    def any(self) -> Expr:
        return self.fold("logical_or", s.TRUE)


Reducer = Callable[[Group, Value], Value]


def _reduce(
    scope: Scope, lst: Lst, reducer: Reducer, columns: tuple[Expr, Expr] | None = None, by_numpy: bool = False
) -> Value:
    lst = scope.open(lst)
    valid, item = unwrap(lst.item)
    if isinstance(item, Union):
        raise Unsupported("unions")
    if not isinstance(item, Lst) or item.text:
        return reducer(Group(scope, lst, valid, columns, by_numpy), item)
    # Lists reduce position by position, to the length of the longest.
    regular = item.size is not None
    total = (
        lists.length(item)
        if regular
        else s.greatest(loops.fold("maximum", loops.guarded(lst.steps, valid), lists.length(item)), 0)
    )

    def column(inner: Scope, k: Expr) -> Value:
        rows = inner.open(lst)
        there, row = unwrap(rows.item)
        assert isinstance(row, Lst)
        length = s.select(there, lists.length(row), 0)
        cell = optional(s.lt(k, length), lists.at(inner.inside(rows.steps), row, k))
        return _reduce(inner, replace(rows, item=cell), reducer, (total, length) if scope.is_top else None)

    return lists.tabulated(scope, total, column)


def reduce_along(
    op: Operation, like: Any, value: Value, axis: Any, keepdims: bool, reducer: Reducer, squeezes: bool = False
) -> Value:
    """`like` is the array whose type gives a negative axis its meaning.

    If it `squeezes`, eager Awkward always reduces with `keepdims`, and drops the dimensions afterwards.
    """
    if axis is not None:

        def along(scope: Scope, lst: Lst) -> Value:
            result = _reduce(scope, lst, reducer, by_numpy=scope.is_top)
            return lists.single(scope, result) if keepdims else result

        return at_axis(op.scope, value, op.any_axis(like, axis), along)
    if not isinstance(value, Lst):
        raise Unsupported("its argument is not an array")
    dimensions = 1
    while is_list(unwrap(value.item)[1]):
        value, dimensions = lists.joined(op.scope, value), dimensions + 1
    stays_in_lists = IS_2_16_OR_LATER and dimensions > 1 and (keepdims or squeezes)
    result = _reduce(op.scope, value, reducer, by_numpy=not stays_in_lists)
    for _ in range(dimensions if keepdims else 0):
        result = lists.single(op.scope, result)
    return result


def _widened(x: Expr) -> Expr:
    return x if s.is_float(x.dtype) else s.cast(x, "uint64" if x.dtype.startswith("uint") else "int64")


def extremum(kind: str, group: Group, x: Expr) -> Expr:
    if x.dtype == "bool":
        return group.fold("logical_and" if kind == "minimum" else "logical_or", x)
    found = group.fold(kind, x)
    # In NumPy NaN wins; Awkward's own kernels pass over it.
    return (
        s.select(group.fold("logical_or", s.is_nan(x)), s.const(np.nan, x.dtype), found)
        if group.by_numpy and s.is_float(x.dtype)
        else found
    )


def _position(kind: str, group: Group, x: Expr, mask_identity: bool) -> Value:
    found, point = loops.pick(kind, group.steps, x)
    position = lists.position_of(group.lst, point)
    return Opt(found, Num(position)) if mask_identity else Num(s.select(found, position, -1))


_FOLDS: dict[str, Callable[[Group, Expr], Expr]] = {
    "sum": lambda group, x: group.fold("add", _widened(x)),
    "prod": lambda group, x: group.fold("multiply", _widened(x)),
    "count": lambda group, x: group.count(),
    "count_nonzero": lambda group, x: group.fold("add", s.cast(truth(x), s.INDEX)),
    "any": lambda group, x: group.fold("logical_or", truth(x)),
    "all": lambda group, x: group.fold("logical_and", truth(x)),
    "min": partial(extremum, "minimum"),
    "max": partial(extremum, "maximum"),
}
_POSITIONS = {"argmin": "minimum", "argmax": "maximum"}


def _lower(
    name: str,
    skip_nan: bool,
    op: Operation,
    array: Any,
    axis: Any = None,
    *,
    keepdims: bool = False,
    mask_identity: bool | None = None,
    initial: Any = None,
    **_: Any,
) -> Value:
    masked = name in ("min", "max", *_POSITIONS) if mask_identity is None else mask_identity

    def reducer(group: Group, item: Value) -> Value:
        if isinstance(item, Rec):
            return _reduce_records(op, array, getattr(ak, name), group, item, masked)
        x = number(item)
        if name in _POSITIONS:
            return _position(_POSITIONS[name], group, x, masked)
        result = _FOLDS[name](group, x)
        # Awkward's own kernels ignore `initial` for Booleans, and let it wrap.
        if initial is not None and (x.dtype != "bool" or group.by_numpy):
            start = s.param(initial if group.by_numpy else np.asarray(initial).astype(x.dtype), x.dtype)
            result = (s.least if name == "min" else s.greatest)(result, start)
        return Opt(group.any(), Num(result)) if masked else Num(result)

    value = op.value(array)
    return reduce_along(op, array, without_nan(op.scope, value) if skip_nan else value, axis, keepdims, reducer)


def _reduce_records(op: Operation, array: Any, function: Any, group: Group, item: Rec, masked: bool) -> Value:
    meta = op.meta(array)
    override = reducer_override(function, item.name, meta.example.behavior)
    if override is None or group.scope.is_top or function in (ak.argmin, ak.argmax):
        raise Unsupported("reducing these records along this axis")
    types = [ak.types.ListType(leaf_type(meta.item)), None]
    result = call_override(op, group.scope, override, [Lst(group.steps, item), masked], types, meta.example.behavior)
    return optional(group.any(), result) if masked else result


for _name in (*_FOLDS, *_POSITIONS):
    _examples = [
        f"ak.{_name}({arguments})"
        for arguments in ("e.odd, axis=1", "e.some, axis=0", "e.deep, axis=1, keepdims=True", "e.y")
    ]
    lowers(getattr(ak, _name), GROUP, *_examples, limit="strings; records without a behaviour for it")(
        partial(_lower, _name, False)
    )
    if hasattr(ak, f"nan{_name}"):
        lowers(getattr(ak, f"nan{_name}"), GROUP, f"ak.nan{_name}(e.odd, axis=1)")(partial(_lower, _name, True))
