"""What ONNX's operators work on while they are lowered: constants, and tensors that are computed for one row."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from distrag.compiler.ir import scalar as s
from distrag.compiler.ir import vectors
from distrag.compiler.ir.expr import Expr, Unsupported


class Computed(NamedTuple):
    """A tensor of one row, whose first axis has the length 1. `places` tells where its numbers lie in the vector."""

    vector: Expr
    places: np.ndarray

    @classmethod
    def of(cls, vector: Expr, shape: Sequence[int]) -> Computed:
        return cls(vector, np.arange(vector.attr.length).reshape(shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.places.shape

    @property
    def ndim(self) -> int:
        return self.places.ndim

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.vector.dtype)

    def numbers(self) -> list[Expr]:
        items = vectors.items(self.vector)
        return [items[place] for place in self.places.ravel()]

    def flat(self) -> Expr:
        """A vector of its numbers, in order."""
        is_whole = np.array_equal(self.places.ravel(), np.arange(self.vector.attr.length))
        return self.vector if is_whole else vectors.of(self.numbers())


Tensor = np.ndarray | Computed


@dataclass(frozen=True, eq=False)
class OnnxNode:
    """One use of an operator. The graph takes `batch` rows at once; if it takes any number, that one is made up."""

    operator: str
    version: int
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, Any]
    batch: int
    # For an operator whose attributes take long to turn into tables.
    kept: dict[str, Any] = field(default_factory=dict)

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def refusal(self, how: str = "") -> Unsupported:
        return Unsupported(f"its operator {self.operator} is not fused {how}".rstrip())

    def constant(self, x: Tensor) -> np.ndarray:
        if isinstance(x, Computed):
            raise self.refusal("with a computed value in the place of a constant")
        return x

    def computed(self, x: Tensor) -> Computed:
        if not isinstance(x, Computed):
            raise self.refusal("on a constant")
        return x

    def axis(self, x: Tensor, axis: int, ndim: int | None = None) -> int:
        """Counted from the front. It must not run over the rows, which a kernel takes one by one."""
        axis = int(axis) + (axis < 0) * (x.ndim if ndim is None else ndim)
        if axis == 0 and self.batch != 1 and isinstance(x, Computed):
            raise self.refusal("across rows")
        return axis

    def require_rows_apart(self, x: Tensor) -> None:
        """For an operator that works along the last axis, which so must not be that of the rows."""
        self.axis(x, -1)

    def shape_of(self, x: Tensor) -> tuple[int, ...]:
        """As the graph sees it."""
        return (self.batch, *x.shape[1:]) if isinstance(x, Computed) and self.batch != 1 else x.shape

    def for_one_row(self, x: Tensor, ndim: int) -> Tensor:
        """An operand of a computed result that has so many axes."""
        if self.batch == 1 or (x.ndim == ndim if isinstance(x, Computed) else x.ndim < ndim):
            return x
        if isinstance(x, Computed) or not len(x) or not (len(x) == 1 or (x == x[:1]).all()):
            raise self.refusal("across rows")
        return x[:1]

    def elementwise(self, function: Callable[..., Expr], *operands: Tensor) -> Computed:
        """`function` takes vectors, tables and numbers, as `vectors.apply` does."""
        if not any(isinstance(x, Computed) for x in operands):
            raise self.refusal("on a constant")
        given = [self.for_one_row(x, max(x.ndim for x in operands)) for x in operands]
        shape = np.broadcast_shapes(*[x.shape for x in given])
        widest = max([x.places.size for x in given if isinstance(x, Computed)])

        def spread(x: Tensor) -> Expr:
            if isinstance(x, Computed) and x.places.size == 1 < widest:
                return x.numbers()[0]
            if isinstance(x, Computed):
                return Computed(x.vector, np.broadcast_to(x.places, shape)).flat()
            if x.dtype.name not in s.DTYPES:
                raise self.refusal(f"for {x.dtype} values")
            return s.param(x.ravel()[0], x.dtype.name) if x.size == 1 else s.data(np.broadcast_to(x, shape).ravel())

        return Computed.of(function(*map(spread, given)), shape)

    def along(self, x: Tensor, axes: Sequence[int], function: Callable[[list[Expr]], Sequence[Expr]]) -> Computed:
        """Applies the function to the numbers along these axes. They keep their lengths, or for one result have 1."""
        x = self.computed(x)
        axes = sorted(self.axis(x, axis) for axis in axes)
        last = range(-len(axes), 0)
        moved, items = np.moveaxis(x.places, axes, last), vectors.items(x.vector)
        outer, inner = moved.shape[: x.ndim - len(axes)], moved.shape[x.ndim - len(axes) :]
        found = [function([items[k] for k in group]) for group in moved.reshape(int(np.prod(outer)), -1)]
        whole = Computed.of(
            vectors.of([y for group in found for y in group]),
            outer + (inner if len(found[0]) > 1 else (1,) * len(axes)),
        )
        return Computed(whole.vector, np.moveaxis(whole.places, last, axes))


Rule = TypeVar("Rule", bound=Callable[..., Any])
# Each takes the node and its inputs, and gives its output or a list of them.
RULES: dict[str, Callable[..., Any]] = {}


def rule(operators: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators.split(), function))
        return function

    return register


def rearranged(x: Tensor, function: Callable[[np.ndarray], np.ndarray]) -> Tensor:
    """`function` must only move or pick items."""
    return Computed(x.vector, np.asarray(function(x.places))) if isinstance(x, Computed) else np.asarray(function(x))
