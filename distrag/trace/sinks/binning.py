"""The bin that boost-histogram gives a value, as an expression, for each kind of axis."""

from __future__ import annotations

from typing import Any

import boost_histogram as bh
import numpy as np

from distrag.compiler.ir import lists, loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, Unsupported
from distrag.compiler.ir.ufuncs import truth
from distrag.compiler.ir.values import Lst, Scope, Value
from distrag.trace.ops.strings import place_among
from distrag.trace.sinks.boost_adapter import regular_range, variable_edges
from distrag.trace.sinks.thresholds import ranges, thresholds
from distrag.trace.table import Operation
from distrag.trace.traversal import number

REAL = "float64"
_MOST_THRESHOLDS = 1 << 16
# So many are filled in a loop, which thresholds hardly speed up. Finding them would double the time to plan it.
_MANY_HISTOGRAMS = 200


def _setting(value: Any, role: str, dtype: str = REAL) -> Expr:
    return s.param(value, dtype, f"axis {role}")


def is_integral(axis: Any) -> bool:
    return isinstance(axis, (bh.axis.Integer, bh.axis.IntCategory, bh.axis.Boolean))


def bin_of(op: Operation, scope: Scope, axis: Any, value: Value) -> Expr:
    """The place among all bins, flow bins included; -1 where the axis has no bin for the value."""
    size, traits = _setting(axis.size, "size", s.INDEX), axis.traits
    if isinstance(axis, bh.axis.Boolean):
        return s.cast(truth(number(value)), s.INDEX)
    if isinstance(axis, bh.axis.Regular) and axis.transform is not None:
        index = _transformed(axis, s.cast(number(value), REAL), size)
    elif isinstance(axis, bh.axis.Regular):
        x = number(value)
        is_one_of_many = len(op.trace.sinks) >= _MANY_HISTOGRAMS
        quick = None if is_one_of_many else _by_thresholds(axis, x if x.dtype == "float32" else s.cast(x, REAL))
        if quick and traits.underflow and traits.overflow:
            return quick
        index = s.sub(quick, 1) if quick else _regular(axis, s.cast(number(value), REAL), size)
    elif isinstance(axis, bh.axis.Variable):
        index = _variable(axis, s.cast(number(value), REAL), size)
    elif isinstance(axis, bh.axis.Integer):
        index = s.sub(s.cast(number(value), s.INDEX), _setting(axis.edges[0], "start", s.INDEX))
        index = s.mod(index, size) if traits.circular else s.greatest(s.least(index, size), -1)
    elif isinstance(axis, bh.axis.IntCategory):
        labels, x = np.array(list(axis), np.int64), s.cast(number(value), s.INDEX)
        order = np.argsort(labels)
        table = s.data(labels[order])
        place = s.sub(s.search(table, s.ZERO, size, x), 1)
        index = s.select(s.both(s.le(0, place), s.eq(s.lookup(table, place), x)), s.lookup(s.data(order), place), size)
    elif isinstance(axis, bh.axis.StrCategory) and isinstance(value, Lst):
        index = place_among(op, scope, list(axis), value, size)
    else:
        raise Unsupported(f"a {type(axis).__name__} axis filled with these values")
    place = s.add(index, int(traits.underflow))
    return place if traits.overflow or traits.circular else s.select(s.lt(index, size), place, -1)


def _transformed(axis: Any, x: Expr, size: Expr) -> Expr:
    if not isinstance(axis.transform, bh.axis.transform.Pow) and repr(axis.transform) not in ("log", "sqrt"):
        raise Unsupported("an axis whose transform is a user's function")
    starts, bins = map(s.data, ranges(axis))
    index = s.lookup(bins, s.sub(s.search(starts, s.ZERO, s.size(starts), x), 1))
    if axis.index(-0.0) != axis.index(0.0):  # an odd negative power
        is_minus_zero = s.both(s.eq(x, 0), s.lt(s.div(s.const(1, REAL), x), 0))
        index = s.select(is_minus_zero, _setting(axis.index(-0.0), "bin", s.INDEX), index)
    return s.select(s.eq(x, x), index, size)


def _by_thresholds(axis: Any, x: Expr) -> Expr | None:
    """Boost's bin, counted from underflow, without its division: an estimate, and one comparison to mend it."""
    if axis.traits.circular or axis.size > _MOST_THRESHOLDS:
        return None
    found = thresholds(*regular_range(axis), axis.size, axis.traits.overflow, x.dtype)
    if found is None:
        return None
    table, scale, shift, margin = found
    estimate = s.add(s.mul(x, _setting(scale, "scale", x.dtype)), _setting(shift, "shift", x.dtype))
    top = _setting(axis.size + 1, "top", x.dtype)
    estimate = s.select(s.lt(estimate, top), estimate, top)  # NaN overflows
    bottom = _setting(0, "bottom", x.dtype)  # the host's compiler would branch on a constant
    estimate = s.select(s.lt(bottom, estimate), estimate, bottom)
    low = s.apply("truncate", estimate, dtype="int32")
    threshold = s.load(s.data(table), s.cast(low, s.INDEX), s.UNLIMITED)
    excess = s.sub(s.sub(estimate, s.cast(low, x.dtype)), s.const(0.5, x.dtype))
    is_clear = s.lt(_setting(margin, "margin", x.dtype), s.apply("absolute", excess))
    is_beyond = s.shortcut(s.le(threshold, x), s.lt(0, excess), is_clear)
    return s.cast(s.add(low, s.cast(is_beyond, "int32")), s.INDEX)


def _regular(axis: Any, x: Expr, size: Expr) -> Expr:
    start, width = regular_range(axis)
    z = s.div(s.sub(x, _setting(start, "start")), _setting(width, "width"))
    if axis.traits.circular:
        z = s.sub(z, s.apply("floor", z))
    inside = s.apply("truncate", s.mul(z, _setting(axis.size, "size")), dtype=s.INDEX)
    # Without an overflow bin, the last bin includes its upper edge.
    beyond = size if axis.traits.overflow else s.select(s.eq(z, 1), s.sub(size, 1), size)
    return s.select(s.lt(z, 1), s.select(s.le(0, z), inside, -1), beyond)


def _variable(axis: Any, x: Expr, size: Expr) -> Expr:
    edges = variable_edges(axis)
    if axis.traits.circular:
        start, period = _setting(edges[0], "start"), _setting(edges[-1] - edges[0], "width")
        x = s.sub(x, s.mul(s.apply("floor", s.div(s.sub(x, start), period)), period))
    index = s.sub(s.search(s.data(edges), s.ZERO, s.add(size, 1), x), 1)
    return index if axis.traits.overflow else s.select(s.eq(x, _setting(edges[-1], "stop")), s.sub(size, 1), index)


def key_of(scope: Scope, value: Value) -> Expr:
    """A number that is equal for equal labels or integers, which a growing axis puts in one bin."""
    if isinstance(value, Lst):
        text = lists.dense(scope, value)
        word = s.cast(s.add(s.mul(s.add(scope.next, 1), 256), s.cast(number(text.item), s.INDEX)), "uint64")
        for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
            word = s.mul(word, factor)
            word = s.apply("bitwise_xor", word, s.apply("right_shift", word, s.const(31, "uint64")))
        return loops.fold("add", text.steps, word)
    return s.order_key(number(value))
