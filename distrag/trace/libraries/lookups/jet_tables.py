"""The lookups of text files for jets: corrections and resolutions, their scale factors, and uncertainties."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType

import numpy as np

from distrag.compiler.ir import lists
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, Unsupported
from distrag.compiler.ir.values import Lst, Num, Scope, Value
from distrag.trace.libraries.corrections.axes import nearest_bin
from distrag.trace.libraries.corrections.tables import entry, runs
from distrag.trace.libraries.lookups.bins import bin_among, require_edges, stored
from distrag.trace.libraries.lookups.formulas import jet_formula
from distrag.trace.numbers import Number, as_expr, clip


@dataclass
class JetBins:
    """The lines of a file. They are binned by the first input, and maybe within each of those bins by further ones.

    `inner` has, for each further input, the edges within each outer bin.
    """

    outer: np.ndarray
    inner: list[list[np.ndarray]]

    def line_of(self, inputs: Sequence[Number]) -> tuple[Expr, Number]:
        """The nearest line, and whether the inputs lie outside all. The last edge and NaN do not."""
        x = inputs[0]
        outer = bin_among(self.outer, x, len(self.outer) - 1)
        outside = (x < self.outer[0]) | (x > self.outer[-1])
        if not self.inner:
            return outer, outside
        if len(self.inner) > 1 or min(map(len, self.inner[0])) < 2:
            raise Unsupported("it has more than two binned inputs, or a gap between its bins")
        (axes,), y = self.inner, inputs[1]
        for axis in axes:
            require_edges(axis)
        listed, start, length = runs([axis.tolist() for axis in axes], outer)
        edges, count, y = stored(np.array(listed, np.float64)), s.sub(length, 1), y.astype(np.float64)
        low, high = (Number(y.scope, s.lookup(edges, place)) for place in (start, s.add(start, count)))
        line = s.add(entry(self._first_lines()[:-1], outer, "first"), nearest_bin(edges, start, length, count, y.expr))
        return line, outside | (y < low) | (y > high)

    def _first_lines(self) -> np.ndarray:
        counts = [len(axis) - 1 for axis in self.inner[0]] if self.inner else [1] * (len(self.outer) - 1)
        return np.cumsum([0, *counts])

    def at(self, column: FileColumn, line: Expr, scope: Scope) -> Number:
        if not np.array_equal(column.offsets, self._first_lines()):
            raise Unsupported("its numbers do not match its bins")
        return Number(scope, entry(column.numbers, line, "number"))


@dataclass
class FileColumn:
    """A number for each line, with the first line of each outer bin."""

    offsets: np.ndarray
    numbers: np.ndarray


@dataclass
class JetFunction:
    """A `jme_standard_function`: a formula of its line's parameters and of some inputs, or 1 outside the bins.

    `variables` has the number of each such input, and the limits that it is clipped to.
    """

    bins: JetBins
    formula: CodeType
    parameters: list[FileColumn]
    variables: list[tuple[int, FileColumn, FileColumn]]

    def value(self, scope: Scope, inputs: Sequence[Number]) -> Value:
        line, outside = self.bins.line_of(inputs)
        args = [self.bins.at(column, line, scope) for column in self.parameters]
        for number, *limits in self.variables:
            args.append(clip(inputs[number], *[self.bins.at(column, line, scope) for column in limits]))
        return Num(s.select(outside.expr, 1, as_expr(jet_formula(self.formula, args))))


@dataclass
class JetScaleFactors:
    """A `jersf_lookup`: the central, upper and lower factor of the nearest line."""

    bins: JetBins
    factors: list[FileColumn]

    def value(self, scope: Scope, inputs: Sequence[Number]) -> Value:
        line, _ = self.bins.line_of(inputs)
        return _listed(scope, [self.bins.at(column, line, scope) for column in self.factors])


@dataclass
class JetUncertainty:
    """A `jec_uncertainty_lookup`: 1 plus and minus two curves of the nearest bin, which are straight between knots."""

    edges: np.ndarray
    variable: int
    knots: np.ndarray
    ups: np.ndarray
    downs: np.ndarray

    def value(self, scope: Scope, inputs: Sequence[Number]) -> Value:
        knots = self.knots
        if knots.dtype.kind != "f" or not self.ups.shape == self.downs.shape == (len(self.edges) - 1, len(knots)):
            raise Unsupported("its knots are not real numbers, or its curves do not match them")
        x = clip(inputs[self.variable], knots[0], knots[-1])
        # As in SciPy, a knot belongs to the piece on its left.
        piece = bin_among(np.nextafter(knots.astype(x.dtype), np.inf), x, len(knots) - 1)
        row = bin_among(self.edges, inputs[0], len(self.edges) - 1)
        distance = x - Number(scope, s.lookup(stored(knots), piece))
        with np.errstate(all="ignore"):
            parts = [part for y in (self.ups, self.downs) for part in (np.diff(y) / np.diff(knots), y[:, :-1])]
        # A piece's slopes and heights lie side by side: the tables of fifty sources outgrow a core's cache.
        table = stored(np.stack(parts, axis=-1))
        place = s.mul(s.add(s.mul(row, s.param(len(knots) - 1, role="bins")), piece), len(parts))
        rise, up, fall, down = (Number(scope, s.load(table, place, s.UNLIMITED, k)) for k in range(len(parts)))
        return _listed(scope, [1 + (rise * distance + up), 1 - (fall * distance + down)])


def _listed(scope: Scope, numbers: Sequence[Number]) -> Lst:
    dtype = np.result_type(*[x.dtype for x in numbers])

    def item(_: Scope, k: Expr) -> Value:
        result = as_expr(numbers[0], dtype)
        for place, x in enumerate(numbers[1:], 1):
            result = s.select(s.eq(k, place), as_expr(x, dtype), result)
        return Num(result)

    return lists.tabulated(scope, s.const(len(numbers)), item, len(numbers))
