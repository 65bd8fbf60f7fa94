"""Histograms whose bins depend on the order of their values. boost-histogram itself fills them, on the host.

A growing `Variable` axis takes its new edges from the values. A growing `Regular` axis rounds its start and width
anew each time that it grows, so the bin of a value on an edge depends on all the values before it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import awkward as ak
import boost_histogram as bh

from distrag.compiler.ir.expr import Expr
from distrag.compiler.ir.loops import Steps
from distrag.compiler.ir.values import Lst, Num, Value
from distrag.trace.sinks.arrays import ArrayTemplate, Outputs, Results, Template, write_list
from distrag.trace.sinks.bins import Blank
from distrag.trace.traversal import number


def depends_on_order(histogram: bh.Histogram[Any]) -> bool:
    return any(axis.traits.growth and axis.traits.continuous for axis in histogram.axes)


@dataclass
class OrderedFills(Template):
    """For each fill: the coordinates, the weight and the sample, each a column that the kernels write or a constant."""

    blank: Blank
    fills: list[list[Any]]

    def assemble(self, results: Results) -> Any:
        histogram = self.blank.make({}) if self.blank.is_empty else self.blank.start.copy()
        for fill in self.fills:
            *args, weight, sample = (x.assemble(results.for_host()) if isinstance(x, Template) else x for x in fill)
            histogram.fill(*args, weight=weight, sample=sample)
        return histogram


def columns_of(steps: Steps, items: Sequence[Any], outputs: Outputs) -> list[Any]:
    """One fill's arguments, with a template in the place of each that has a value at every point of the steps."""

    def column(value: Value) -> ArrayTemplate:
        item = ak.from_iter([""]).type.content if isinstance(value, Lst) else ak.types.NumpyType(number(value).dtype)
        return ArrayTemplate(write_list(Lst(steps, value), item, outputs), None, {})

    values = [Num(x) if isinstance(x, Expr) else x for x in items]
    return [column(x) if isinstance(x, Value) else x for x in values]
