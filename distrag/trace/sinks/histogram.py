"""Histograms: records their fills while tracing, and turns the fills into statements."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, NamedTuple

import awkward as ak
import boost_histogram as bh
import numpy as np

from distrag.compiler.ir import lists, loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, Unsupported
from distrag.compiler.ir.values import Failure, Lst, Num, Scope, Value, is_list, unwrap
from distrag.patches import TRACING, Patch
from distrag.trace.sinks import binning, boost_adapter, ordered, sums
from distrag.trace.sinks.arrays import ArrayTemplate, Outputs, Template, write_list
from distrag.trace.sinks.binning import REAL
from distrag.trace.sinks.bins import Blank, Discovered, HistogramTemplate, Labelled
from distrag.trace.sinks.sink import Merge, Sink
from distrag.trace.table import Operation, is_number
from distrag.trace.tracer import History, Symbolic, trace_among
from distrag.trace.traversal import align, number
from distrag.trace.types import conform

_UNEQUAL = Failure(ValueError, "spans must have compatible lengths, but a histogram is filled with {0} and {1} values")
_MISSING = Failure(ValueError, "cannot fill a histogram with None; use ak.drop_none or ak.fill_none first")
_TOO_WIDE = Failure(ValueError, "Integer axis values must fit in a 32-bit signed integer, but one is {0}")
_COLLISION = Failure(RuntimeError, "two labels of a growing axis have the same 64-bit hash")
_STORAGES = {
    bh.storage.Double: "Double",
    bh.storage.Int64: "Int64",
    bh.storage.AtomicInt64: "Int64",
    bh.storage.Weight: "Weight",
    bh.storage.Mean: "Mean",
    bh.storage.WeightedMean: "WeightedMean",
}
_rehearsed: set[tuple[Any, ...]] = set()


class Fill(NamedTuple):
    """One call of `fill`. A coordinate is a value at each point of the scope, or a label for all of them."""

    scope: Scope
    coordinates: list[Any]
    weight: Expr | None
    sample: Expr | None


class HistogramSink(Sink):
    holds, merge, size_of = bh.Histogram, Merge(sums.add, sums.unpacked, sums.packed), staticmethod(sums.bytes_of)

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        self.fills: list[Fill] = []

    def lower(self, trace: Any, outputs: Outputs) -> tuple[Template, History]:
        return _template(trace, self, outputs)


def _intercept(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def fill(self: Any, *args: Any, weight: Any = None, sample: Any = None, threads: Any = None) -> Any:
        trace = trace_among((*args, weight, sample))
        if trace is None:
            return original(self, *args, weight=weight, sample=sample, threads=threads)
        _record_fill(Operation(trace), self, original, args, weight, sample)
        return self

    return fill


@TRACING.wraps("Fills with traced values are recorded.")
def _patches() -> Iterator[Patch]:
    yield bh.Histogram, "fill", _intercept


def _record_fill(
    op: Operation, histogram: Any, fill: Callable[..., Any], args: tuple[Any, ...], weight: Any, sample: Any
) -> None:
    storage = _STORAGES.get(histogram.storage_type)
    if storage is None or (storage == "Int64" and weight is not None):
        raise Unsupported(
            f"filling {histogram.storage_type.__name__} storage{'' if storage is None else ' with weights'}"
        )
    given = [*args, weight, sample]
    columns = [
        k
        for k, x in enumerate(given)
        if not (x is None or isinstance(x, str) or getattr(x, "ndim", 1) == 0 or is_number(x))
    ]
    if not columns or columns[0] >= len(args):
        raise Unsupported("filling a histogram at single numbers or labels")
    aligned = align(op.scope, [op.array(given[k]) for k in columns], _UNEQUAL)
    scope = op.scope.inside(aligned[0].steps)
    items = [op.value(x) if isinstance(x, Symbolic) and k not in columns else x for k, x in enumerate(given)]
    for k, lst in zip(columns, aligned, strict=True):
        valid, items[k] = unwrap(lst.item)
        scope.require(valid, _MISSING)
        if is_list(items[k]):
            raise Unsupported("filling a histogram with lists; flatten them first")
    _rehearse(histogram, fill, items)
    for axis, x in zip(histogram.axes, items, strict=False):
        if binning.is_integral(axis) and isinstance(x, Num) and x.expr.dtype in ("int64", "uint32", "uint64"):
            scope.require(
                s.eq(s.cast(s.cast(x.expr, "int32"), s.INDEX), s.cast(x.expr, s.INDEX)),
                _TOO_WIDE,
                s.cast(x.expr, s.INDEX),
            )
    factors = [
        x if x is None else s.cast(number(x), REAL) if isinstance(x, Value) else s.param(x, REAL, "weight")
        for x in items[-2:]
    ]

    if id(histogram) not in op.trace.sinks:
        op.trace.sinks[id(histogram)] = HistogramSink(histogram)
        boost_adapter.hide_contents(histogram)
        op.trace.cleanup.callback(boost_adapter.show_contents, histogram)
    filled = op.trace.sinks[id(histogram)]
    assert isinstance(filled, HistogramSink)
    filled.fills.append(Fill(scope, items[:-2], *factors))
    filled.history.parents.append(op.history)


def _rehearse(histogram: Any, fill: Callable[..., Any], items: list[Any]) -> None:
    """Let boost-histogram itself refuse arguments of the wrong number or type, on the smallest axes of each kind."""

    def example(x: Any) -> Any:
        if isinstance(x, Lst):
            return np.array(["a"])
        return np.ones(1, number(x).dtype) if isinstance(x, Value) else x

    def smallest(axis: Any) -> Any:
        if isinstance(axis, bh.axis.StrCategory):
            return bh.axis.StrCategory([])
        return (
            bh.axis.IntCategory([], overflow=False)
            if binning.is_integral(axis)
            else bh.axis.Regular(1, 0, 1, underflow=False, overflow=False)
        )

    # Whether boost takes any other argument, such as a number, may depend on its value.
    is_plain = all(x is None or isinstance(x, (Num, str)) for x in items)
    kinds = [x.expr.dtype if isinstance(x, Num) else type(x) for x in items]
    key = (histogram.storage_type, *map(type, histogram.axes), *kinds)
    if is_plain and key in _rehearsed:
        return
    *args, weight, sample = map(example, items)
    fill(
        bh.Histogram(*map(smallest, histogram.axes), storage=histogram.storage_type()),
        *args,
        weight=weight,
        sample=sample,
    )
    if is_plain:
        _rehearsed.add(key)


def _template(trace: Any, filled: HistogramSink, outputs: Outputs) -> tuple[Template, History]:
    boost_adapter.show_contents(filled.target)
    op, fills, histogram = Operation(trace), filled.fills, filled.target
    op.history.parents.append(filled.history)
    if ordered.depends_on_order(histogram):
        columns = [ordered.columns_of(x.scope.steps, [*x.coordinates, x.weight, x.sample], outputs) for x in fills]
        return ordered.OrderedFills(Blank.like(histogram), columns), op.history
    cells, inside = [s.ZERO] * len(fills), [s.TRUE] * len(fills)
    total = s.ONE
    grown: dict[int, Labelled | Discovered] = {}
    # The first axis varies fastest, as in boost.
    for k, axis in enumerate(histogram.axes):
        coordinates = [fill.coordinates[k] for fill in fills]
        if not axis.traits.growth:
            extent = s.param(axis.extent, role="axis extent")
            bins = [_fixed_bin(op, fill.scope, axis, x) for fill, x in zip(fills, coordinates, strict=True)]
            complete = axis.traits.overflow and (axis.traits.underflow or not axis.traits.ordered)
            inside = (
                inside if complete else [s.both(before, s.le(0, x)) for before, x in zip(inside, bins, strict=True)]
            )
        elif any(isinstance(x, Value) for x in coordinates):
            extent, bins, grown[k] = _discover(op, axis, fills, coordinates, outputs)
        else:
            extent, bins, grown[k] = _label(fills, coordinates, outputs)
        cells = [s.add(cell, s.mul(x, total)) for cell, x in zip(cells, bins, strict=True)]
        total = s.mul(total, extent)

    def summed(term: Callable[[Fill, Expr], Expr], dtype: str = REAL) -> Expr:
        each = zip(fills, cells, inside, strict=True)
        nests = [
            loops.yields(loops.guarded(fill.scope.steps, there), cell, term(fill, cell)) for fill, cell, there in each
        ]
        return loops.scatter("add", dtype, total, nests)

    def weight(fill: Fill, cell: Expr) -> Expr:
        return s.const(1, REAL) if fill.weight is None else fill.weight

    storage, weighted = _STORAGES[histogram.storage_type], any(fill.weight is not None for fill in fills)
    totals = {"weight": summed(weight) if weighted else summed(lambda *_: s.ONE, s.INDEX)}
    if storage.startswith("Weight"):
        totals["square"] = summed(lambda *at: s.mul(weight(*at), weight(*at))) if weighted else totals["weight"]
    if storage.endswith("Mean"):
        totals["sample"] = summed(lambda fill, cell: s.mul(weight(fill, cell), fill.sample or s.ZERO))

        def spread(fill: Fill, cell: Expr) -> Expr:
            mean = s.div(s.lookup(totals["sample"], cell), s.cast(s.lookup(totals["weight"], cell), REAL))
            gap = s.sub(fill.sample or s.ZERO, mean)
            return s.mul(weight(fill, cell), s.mul(gap, gap))

        totals["spread"] = summed(spread)
    numbers = {key: outputs.add(expr) for key, expr in totals.items()}
    return HistogramTemplate(Blank.like(histogram), storage, weighted, numbers, grown), op.history


def _fixed_bin(op: Operation, scope: Scope, axis: Any, x: Any) -> Expr:
    if isinstance(x, Value):
        return binning.bin_of(op, scope, axis, x)
    places = np.flatnonzero(bh.Histogram(copy.copy(axis)).fill(x).view(flow=True))
    return s.param(places[0] if len(places) else -1, role="bin")


def _label(fills: list[Fill], labels: list[Any], outputs: Outputs) -> tuple[Expr, list[Expr], Labelled]:
    """Each fill has one label. It joins the axis only if the fill has entries."""
    codes = {label: k for k, label in enumerate(dict.fromkeys(labels))}
    marks = [loops.yields(fill.scope.steps, s.param(k, role="fill"), s.ONE) for k, fill in enumerate(fills)]
    used = outputs.add(loops.scatter("maximum", s.INDEX, s.param(len(fills), role="fills"), marks))
    bins = [s.param(codes[label], role="bin") for label in labels]
    return s.param(len(codes), role="axis extent"), bins, Labelled(labels, used)


def _discover(
    op: Operation, axis: Any, fills: list[Fill], coordinates: list[Any], outputs: Outputs
) -> tuple[Expr, list[Expr], Discovered]:
    """The data decide the bins: one launch lists the keys, and the fill looks each up among the distinct ones."""
    top, is_text = op.scope, isinstance(axis, bh.axis.StrCategory)
    item = ak.from_iter([""]).type.content if is_text else ak.types.NumpyType("int64")
    values = [
        conform(fill.scope, x if isinstance(x, Value) else op.value(x), item)
        for fill, x in zip(fills, coordinates, strict=True)
    ]
    pieces = [Lst(fill.scope.steps, value) for fill, value in zip(fills, values, strict=True)]
    every = lists.mapped(top, lists.all_concatenated(top, pieces), lambda scope, x: conform(scope, x, item))
    keys, firsts = loops.distinct(loops.table(every.steps, binning.key_of(top.inside(every.steps), every.item), s.ZERO))
    examples = lists.tabulated(top, s.size(keys), lambda scope, k: lists.at(scope, every, s.lookup(firsts, k)))
    bins = []
    for fill, value in zip(fills, values, strict=True):
        bins.append(s.sub(s.search(keys, s.ZERO, s.size(keys), binning.key_of(fill.scope, value)), 1))
        example = lists.at(fill.scope, examples, bins[-1])
        if isinstance(value, Lst) and isinstance(example, Lst):
            Scope(top.order, top.checks, fill.scope.steps).require(
                lists.same_text(fill.scope, value, example), _COLLISION
            )
    return (
        s.size(keys),
        bins,
        Discovered(ArrayTemplate(write_list(examples, item, outputs), None, {}), outputs.add(firsts)),
    )
