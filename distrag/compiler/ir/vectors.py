"""Vectors: a few numbers of one item, whose count is known while compiling, such as a model's features or a layer.

Each operation on a whole vector is one node, so the source does not grow with its length. `emit/vectors.h` has the C++.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, node

# So many outputs of a dense layer are summed at once. More would not fit in the registers.
_TILE = 32


class VectorKind(NamedTuple):
    """The attribute of a `vector` node. `function` is "of", a scalar operation, or a template in `vectors.h`."""

    function: str
    length: int
    options: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"{self.function}[{self.length}]"


def call(function: str, dtype: str, length: int, args: Sequence[Expr], *options: int) -> Expr:
    return node("vector", dtype, tuple(args), VectorKind(function, length, options))


def of(numbers: Sequence[Expr]) -> Expr:
    """The vector of these numbers, which have one dtype."""
    return call("of", numbers[0].dtype, len(numbers), numbers)


def items(vector: Expr) -> list[Expr]:
    if vector.attr.function == "of":
        return list(vector.args)
    return [s.load(vector, s.const(k), s.UNLIMITED) for k in range(vector.attr.length)]


def at(vector: Expr, index: Expr) -> Expr:
    """One item. Outside the vector it is the nearest."""
    return s.load(vector, s.least(s.greatest(index, 0), vector.attr.length - 1), s.UNLIMITED)


def apply(op: str, *args: Expr | float, dtype: str | None = None) -> Expr:
    """A scalar operation, item by item if any operand is a vector. A table gives one number for each item.

    Python's numbers, and unless it is given the result, have the dtype of the last other operand.
    """
    like = [x for x in args if isinstance(x, Expr)][-1].dtype
    operands = tuple(x if isinstance(x, Expr) else s.const(x, like) for x in args)
    if op == "cast" and dtype == like:
        return operands[0]
    for operand in operands:
        if operand.op == "vector":
            return call(op, dtype or like, operand.attr.length, operands)
    return s.build(op, dtype or like, operands)


def less(a: Expr | float, b: Expr | float) -> Expr:
    return apply("less", a, b, dtype="bool")


def dense(vector: Expr, weights: np.ndarray) -> Expr:
    """`vector @ weights`. The table holds a tile of columns at a time, row by row."""
    rows, columns = weights.shape
    assert rows == vector.attr.length
    tile = min(_TILE, -(-columns // 4) * 4)
    padded = np.pad(weights.astype(vector.dtype), ((0, 0), (0, -columns % tile)))
    table = s.data(padded.reshape(rows, -1, tile).transpose(1, 0, 2).ravel())
    return call("dense", vector.dtype, columns, (vector, table), tile)
