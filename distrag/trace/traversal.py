"""Walks into values: to the lists at an axis, or into several at once by Awkward's broadcasting rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import awkward as ak
from packaging.version import Version

from distrag.compiler.ir import lists, loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, Unsupported
from distrag.compiler.ir.lining import lined_up
from distrag.compiler.ir.values import (
    RUNTIME_SIZE,
    Failure,
    Lst,
    Num,
    Opt,
    Rec,
    Scope,
    Union,
    Value,
    Void,
    is_list,
    optional,
    record,
    unwrap,
)

_UNEQUAL_LISTS = Failure(ValueError, "cannot broadcast nested list: lengths {0} and {1} differ")
UNEQUAL_ARRAYS = Failure(ValueError, "cannot broadcast arrays of lengths {0} and {1}")
_NOT_REPEATED = Failure(ValueError, "cannot broadcast a single item with a regular list of size {0}")
# Some of Awkward's answers changed with this release.
IS_2_16_OR_LATER = Version(ak.__version__).release >= (2, 16)
Step = Callable[[Scope, Value], Value]


def through(scope: Scope, value: Value, step: Step) -> Value | None:
    """Apply `step` beneath an option or in each alternative of a union; None for any other value."""
    if isinstance(value, Opt):
        return optional(value.valid, step(scope.when(value.valid), value.value))
    if isinstance(value, Union):
        return Union(
            value.tag, tuple(step(scope.when(lists.has_tag(value, k)), v) for k, v in enumerate(value.variants))
        )
    return None


def each_field(scope: Scope, value: Rec, step: Step) -> Rec:
    """At once, not lazily, because `step` may add checks."""
    return record({key: step(scope, value[key]) for key in value.fields})


def leaf_depths(value: Value) -> set[int]:
    """How many lists lie above each leaf."""
    if isinstance(value, Opt):
        return leaf_depths(value.value)
    if isinstance(value, (Rec, Union)):
        parts = value.variants if isinstance(value, Union) else [value[key] for key in value.fields]
        return {depth for part in parts for depth in leaf_depths(part)} or {0}
    return {depth + 1 for depth in leaf_depths(value.item)} if isinstance(value, Lst) and not value.text else {0}


def at_axis(scope: Scope, value: Value, axis: int, function: Callable[[Scope, Lst], Value]) -> Value:
    """Apply `function` to the lists that `axis` runs along. A negative axis counts from each leaf."""
    if isinstance(value, Lst):
        if axis == 0 or (axis < 0 and leaf_depths(value) == {-axis}):
            return function(scope, scope.open(value))
        below = axis - 1 if axis > 0 else axis
        return lists.mapped(scope, value, lambda inner, item: at_axis(inner, item, below, function))
    if isinstance(value, Rec):
        return each_field(scope, value, lambda inner, item: at_axis(inner, item, axis, function))
    result = (
        value if isinstance(value, Void) else through(scope, value, lambda inner, x: at_axis(inner, x, axis, function))
    )
    if result is None:
        raise Unsupported("the axis is deeper than some of the array")
    return result


def at_leaves(scope: Scope, value: Value, step: Step) -> Value:
    """Apply `step` to every number and string."""

    def descend(inner: Scope, item: Value) -> Value:
        return at_leaves(inner, item, step)

    if isinstance(value, Lst) and not value.text:
        return lists.mapped(scope, value, descend)
    if isinstance(value, Rec):
        return value.map(lambda item: descend(scope, item))
    return through(scope, value, descend) or step(scope, value)


def number(value: Value) -> Expr:
    """An item of unknown type counts as a real, as in Awkward."""
    if isinstance(value, Void):
        return s.const(0, "float64")
    if not isinstance(value, Num):
        raise Unsupported(f"it is applied to {'strings' if isinstance(value, Lst) else 'records or unions'}")
    return value.expr


def depth(value: Any) -> int:
    """How many lists lie above the first record or leaf; negative if alternatives differ."""
    if isinstance(value, Opt):
        return depth(value.value)
    if isinstance(value, Union):
        depths = {depth(variant) for variant in value.variants if not isinstance(variant, Void)} or {0}
        return depths.pop() if len(depths) == 1 else -1000
    return 1 + depth(value.item) if is_list(value) else 0


def _is_rectangular(value: Any) -> bool:
    if isinstance(value, Opt):
        return _is_rectangular(value.value)
    if isinstance(value, Union):
        return all(map(_is_rectangular, value.variants))
    return not isinstance(value, Lst) or (value.size is not None and _is_rectangular(value.item))


def align(scope: Scope, given: Sequence[Lst], failure: Failure) -> list[Lst]:
    """The lists on one domain. If theirs differ, their lengths must turn out equal."""
    opened = [scope.open(lst) for lst in given]
    if all(lst.steps == opened[0].steps for lst in opened):
        return opened
    return lined_up(scope, opened, partial(_by_position, failure=failure))


def _by_position(scope: Scope, given: Sequence[Lst], failure: Failure) -> list[Lst]:
    first, *rest = (lists.dense(scope, lst) for lst in given)
    for lst in rest:
        scope.require(s.eq(lists.length(first), lists.length(lst)), failure, lists.length(first), lists.length(lst))
    return [first, *(replace(lst, steps=first.steps) for lst in rest)]


def _stretch(scope: Scope, given: Sequence[Lst], empty_wins: bool) -> list[Lst]:
    """Regular lists whose sizes are known only at run time: one of size 1 repeats."""
    fits = s.le if empty_wins else s.eq
    total = lists.length(given[0])
    for lst in given[1:]:
        size = lists.length(lst)
        scope.require(s.either(s.eq(total, size), fits(total, 1), fits(size, 1)), UNEQUAL_ARRAYS, total, size)
        if total is not size and not (total.op == "select" and size in total.args[1:]):
            total = s.select(s.either(s.eq(total, 1), s.eq(size, 0)), size, total)

    def stretched(lst: Lst) -> Lst:
        size = lists.length(lst)
        return lists.tabulated(
            scope,
            total,
            lambda inner, k: lists.at(inner, lst, k if size is total else s.select(s.eq(size, 1), 0, k)),
            RUNTIME_SIZE,
        )

    return [stretched(lst) for lst in given]


def _repeated_if_single(scope: Scope, lst: Lst, leader: Lst) -> Lst:
    """A regular list whose size turns out to be 1 repeats for a list of any length."""
    if lst.size != RUNTIME_SIZE or lst.steps == leader.steps:
        return lst
    is_single = s.eq(lists.length(lst), 1)
    total = s.select(is_single, lists.length(leader), lists.length(lst))
    return lists.tabulated(scope, total, lambda inner, k: lists.at(inner, lst, s.select(is_single, 0, k)))


@dataclass(frozen=True)
class Broadcast:
    """`action(scope, values, depth)` gives the result, or None to go deeper. Python numbers pass as they are.

    `right` aligns rectangular arrays on their last axis, as NumPy does. With `keep_options`, a missing number
    is handed to the action instead of making the result missing. With `empty_wins`, a regular dimension of size 0
    broadcasts with one of any size, as it does in Awkward but not in NumPy.
    """

    action: Callable[[Scope, list[Any], int], Value | None]
    right: bool = True
    keep_options: bool = False
    empty_wins: bool = True
    _arrays: tuple[int, ...] | None = None

    def __call__(self, scope: Scope, values: list[Any], level: int = 0) -> Value:
        if self._arrays is None:
            return replace(self, _arrays=tuple(k for k, x in enumerate(values) if is_list(x)))(scope, values, level)
        arrays = [value for value in values if isinstance(value, Value)]
        if self.right and any(map(is_list, arrays)) and all(_is_rectangular(x) and depth(x) >= 0 for x in arrays):
            deepest = max(map(depth, arrays))
            values = [self._padded(scope, value, deepest, k in self._arrays) for k, value in enumerate(values)]
        result = self.action(scope, values, level)
        if result is not None:
            return result
        for k, value in enumerate(values):
            if isinstance(value, Union):
                return self._alternatives(scope, values, level, k)
        if any(isinstance(value, Opt) and (not self.keep_options or depth(value)) for value in values):
            pairs = [unwrap(value) for value in values]
            valid = s.both(*[flag for flag, _ in pairs])
            return optional(valid, self(scope.when(valid), [value for _, value in pairs], level))
        if any(map(is_list, values)):
            return self._lists(scope, values, level)
        records = [value for value in values if isinstance(value, Rec)]
        if not records or any(other.fields.keys() != records[0].fields.keys() for other in records):
            raise Unsupported("these arrays cannot be broadcast together")
        return record(
            {
                key: self(scope, [v[key] if isinstance(v, Rec) else v for v in values], level)
                for key in records[0].fields
            }
        )

    def _alternatives(self, scope: Scope, values: list[Any], level: int, k: int) -> Value:
        result = through(scope, values[k], lambda inner, x: self(inner, [*values[:k], x, *values[k + 1 :]], level))
        assert result is not None
        return result

    @staticmethod
    def _padded(scope: Scope, value: Any, deepest: int, is_array: bool) -> Any:
        for _ in range(deepest - depth(value) if is_array else 0):
            value = lists.single(scope, value)
        return value

    def _lists(self, scope: Scope, values: list[Any], level: int) -> Lst:
        places = [k for k, value in enumerate(values) if is_list(value)]
        leading = [k for k in places if values[k].size != 1] or places
        given = [scope.open(values[k]) for k in leading]
        sizes = [lst.size for lst in given]
        if None not in sizes and 0 in sizes and self.empty_wins:
            aligned = [
                replace(lists.dense(scope, lst), steps=(loops.upto(scope.level, s.ZERO),), size=0, count=None)
                for lst in given
            ]
        elif None not in sizes and RUNTIME_SIZE in sizes and any(lst.steps != given[0].steps for lst in given):
            aligned = lined_up(scope, given, partial(_stretch, empty_wins=self.empty_wins))
        elif None in sizes and RUNTIME_SIZE in sizes and not scope.is_top:
            leader = given[sizes.index(None)]
            aligned = align(scope, [_repeated_if_single(scope, lst, leader) for lst in given], _UNEQUAL_LISTS)
        else:
            aligned = align(scope, given, _UNEQUAL_LISTS)
        if not IS_2_16_OR_LATER and None not in sizes and not set(places).issuperset(self._arrays or ()):
            # There an item is repeated for a list of any length, but not for a regular one.
            scope.require(s.eq(lists.length(aligned[0]), 1), _NOT_REPEATED, lists.length(aligned[0]))
        inner = scope.inside(aligned[0].steps)
        items = list(values)
        for k in places:
            items[k] = aligned[leading.index(k)].item if k in leading else lists.at(scope, values[k], s.ZERO)
        # Beside a known size, Awkward's type has that one.
        size = None if None in sizes else 0 if 0 in sizes else max(sizes, key=lambda size: size or 0)
        return Lst(aligned[0].steps, self(inner, items, level + 1), size, count=aligned[0].count)


def _is_leaf(value: Any) -> bool:
    return not isinstance(value, (Opt, Union, Rec)) and not is_list(value)


def elementwise(scope: Scope, values: list[Any], function: Callable[[Scope, list[Any]], Value]) -> Value:
    """Apply `function` to the numbers or strings that broadcasting brings together."""
    return Broadcast(lambda inner, items, _: function(inner, items) if all(map(_is_leaf, items)) else None)(
        scope, values
    )


def zipped(scope: Scope, fields: dict[str, Value], right: bool = False, empty_wins: bool = True) -> Value:
    """Lists of records, as `ak.zip` makes them."""

    def action(_: Scope, items: list[Any], level: int) -> Value | None:
        return None if any(map(depth, items)) else record(dict(zip(fields, items, strict=True)))

    return Broadcast(action, right, empty_wins=empty_wins)(scope, list(fields.values()))
