"""The lookups whose bins form a grid, with a number or a formula in each cell."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType

import numpy as np

from distrag.compiler.ir import lists
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, Unsupported
from distrag.compiler.ir.values import Failure, Num, Scope, Value
from distrag.trace.libraries.lookups import formulas
from distrag.trace.libraries.lookups.bins import cell_of, stored
from distrag.trace.numbers import Number, as_expr, clip

_NO_FORMULA = Failure(ValueError, "No correction was available for some items")
_DIVISION_BY_ZERO = Failure(ZeroDivisionError, "division by zero")


@dataclass
class NumberGrid:
    """A `dense_lookup`. Further dimensions of its values become regular lists."""

    axes: list[np.ndarray]
    values: np.ndarray

    def value(self, scope: Scope, inputs: Sequence[Number]) -> Value:
        table, shape = stored(self.values), self.values.shape

        def item(inner: Scope, place: Expr, sizes: Sequence[int]) -> Value:
            if not sizes:
                return Num(s.lookup(table, place))
            size, first = sizes[0], s.mul(place, sizes[0])
            return lists.tabulated(inner, s.const(size), lambda at, k: item(at, s.add(first, k), sizes[1:]), size)

        return item(scope, cell_of(self.axes, inputs, shape[: len(self.axes)]), shape[len(self.axes) :])


@dataclass
class FunctionGrid:
    """A `dense_evaluated_lookup`. Each cell has the code of a function of the input numbered `variable`."""

    axes: list[np.ndarray]
    shape: tuple[int, ...]  # with the last axis first
    functions: tuple[CodeType, ...]
    variable: int

    def value(self, scope: Scope, inputs: Sequence[Number]) -> Value:
        cell = cell_of(self.axes[::-1], inputs[: len(self.axes)][::-1], self.shape)
        parsed = [formulas.of_function(code) for code in self.functions]
        return Num(formulas.chosen(parsed, cell, inputs[self.variable], _DIVISION_BY_ZERO))


@dataclass
class FormulaGrid:
    """A `dense_mapped_lookup`, as `BTagScaleFactor` makes. Each cell has the number of a formula, or -1."""

    axes: list[np.ndarray]
    mapping: np.ndarray
    formulas: tuple[str, ...]
    variable: int | None
    ignores_missing: bool

    def value(self, scope: Scope, inputs: Sequence[Number]) -> Value:
        if self.variable is None or self.mapping.shape != tuple(len(edges) - 1 for edges in self.axes):
            raise Unsupported("it has no variable, or its cells do not match its edges")
        cell, missing = cell_of(self.axes, inputs, self.mapping.shape), self.mapping < 0
        if missing.any() and not self.ignores_missing:
            scope.require(s.eq(s.lookup(stored(missing.astype(np.uint8)), cell), 0), _NO_FORMULA)
        # Told to ignore a cell without a formula, coffea takes the -1 for an index.
        used, places = np.unique(self.mapping, return_inverse=True)
        parsed = [formulas.of_text(self.formulas[k]) for k in used]
        edges = self.axes[self.variable]
        x = clip(inputs[self.variable], edges[0], edges[-1])
        return Num(formulas.chosen(parsed, s.lookup(stored(places), cell), x))


@dataclass
class CertifiedBlocks:
    """A `LumiMask`. Each run has its ranges' borders: the block before a range's first, and then its last."""

    runs: np.ndarray
    borders: tuple[bytes, ...]

    def value(self, scope: Scope, inputs: Sequence[Number]) -> Value:
        """It is a grid of one axis, along which the blocks of all runs follow each other."""
        # From each of these places on, whether the blocks are certified.
        steps = dict.fromkeys([0, *[(run + 1) << 32 for run in self.runs.tolist()]], False)
        for run, packed in sorted(zip(self.runs.tolist(), self.borders, strict=True)):
            borders = np.frombuffer(packed, np.uint32).tolist()
            for block in (0, *[border + 1 for border in borders if border + 1 < 2**32]):
                steps[(run << 32) + block] = bisect_left(borders, block) % 2 == 1
        edges = sorted(place for place in steps if place < 2**64)
        grid = NumberGrid([np.array(edges, np.uint64)], np.array([steps[place] for place in edges], np.uint8))
        run, block = (as_expr(x.astype(np.uint32), np.uint64) for x in inputs)
        return grid.value(scope, [Number(scope, s.add(s.mul(run, 2**32), block))])
