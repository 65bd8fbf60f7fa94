"""Random numbers in the shape of a traced array."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import awkward as ak
import numpy as np
from awkward.types import ListType, NumpyType, OptionType, RegularType, Type, UnionType

from distrag.columns import awkward_adapter as adapter
from distrag.compiler.ir import lists, loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, Unsupported, node
from distrag.compiler.ir.loops import Loop
from distrag.compiler.ir.values import Failure, Lst, Num, Opt, Scope, Value, is_list
from distrag.randomness.distributions import DISTRIBUTIONS
from distrag.trace.numbers import Number
from distrag.trace.source import typetracer_of
from distrag.trace.table import Operation, is_number, lowers_itself
from distrag.trace.traversal import elementwise, number, through
from distrag.trace.types import is_text

_ROWS_ARE_LOST = Failure(
    ValueError,
    "distrag.random cannot tell where these rows are in their source: work that is not fused, or that combines "
    "different selections, made {0} rows of {1}. Draw the numbers before that step, and keep them as a field",
)


class Sampling(NamedTuple):
    distribution: str
    seed: int


def _shape(item: Type) -> Type:
    """The lists and options above the first number, string or record."""
    if isinstance(item, UnionType):
        raise TypeError(f"distrag.random cannot take its shape from the union {item}")
    if isinstance(item, OptionType):
        return OptionType(_shape(item.content))
    if isinstance(item, (ListType, RegularType)) and not is_text(item):
        inner = _shape(item.content)
        return RegularType(inner, item.size) if isinstance(item, RegularType) else ListType(inner)
    return NumpyType("float64")


def result_type(distribution: str, like: ak.Array, *parameters: ak.Array) -> ak.Array:
    """A typetracer of the result. The parameters are the typetracers of those that are arrays."""
    shape = result = ak.Array(adapter.blank(ak.forms.from_type(_shape(like.layout.form.type))))
    for parameter in parameters:
        if parameter.fields or parameter.ndim > shape.ndim:
            raise ValueError(
                f"distrag.random: a parameter of type {parameter.type.content} does not broadcast to the shape of "
                f"`like`, whose type is {shape.type.content}"
            )
        result = result + parameter
    return ak.values_astype(result, DISTRIBUTIONS[distribution].dtype)


@lowers_itself
@dataclass(frozen=True)
class Drawing:
    """`distrag.random` as an operation on `like`, its span and the parameters."""

    sampling: Sampling
    __name__ = "distrag.random"
    needs_origin = True

    def __call__(self, like: ak.Array, span: ak.Array | None, *parameters: Any) -> ak.Array:
        """Only for the result's type: eager Awkward does not know where rows came from."""
        arrays = [ak.Array(x) for x in (like, *parameters) if not is_number(x)]
        result = result_type(self.sampling.distribution, *map(typetracer_of, arrays))
        if "typetracer" not in map(ak.backend, (*arrays, *([] if span is None else [span]))):
            raise RuntimeError("distrag.random runs only in a kernel, which needs a C++ compiler or a GPU")
        return result

    def lower(self, op: Operation, like: Any, span: Any, *parameters: Any) -> Value:
        try:
            return _lower(op, self.sampling, op.scope.open(op.array(like)), span, parameters)
        except Unsupported as reason:  # it cannot fall back
            raise TypeError(f"distrag.random cannot take these arrays: {reason}") from None


def _lower(op: Operation, sampling: Sampling, like: Lst, span: Any, parameters: Sequence[Any]) -> Value:
    distribution = DISTRIBUTIONS[sampling.distribution]
    first = next(k for k, step in enumerate(like.steps) if isinstance(step, Loop))
    rows, inside = like.steps[first], like.steps[first + 1 :]
    assert isinstance(rows, Loop)
    row, place = s.var(rows.level), s.const(0, "uint64")
    if span is not None:
        start, count = (number(lists.at(op.scope, op.array(span), s.const(k))) for k in range(2))
        op.scope.require(
            s.either(s.lt(count, 0), s.eq(loops.trips(rows), count)), _ROWS_ARE_LOST, loops.trips(rows), count
        )
        row = s.add(start, row)
    if loops.variables(inside):  # the rows were flattened
        place = _deeper(op.scope.inside(like.steps), place, Lst(inside, like.item))

    def keys(key: Callable[[Expr], Expr]) -> Value:
        return lists.mapped(op.scope, like, lambda scope, item: _at_places(scope, item, place, key))

    def sample(scope: Scope, items: list[Any]) -> Value:
        fixed = (s.const(distribution.stream), s.param(sampling.seed, "uint64", "seed"), *map(number, items[:2]))
        given = [Number(scope, s.cast(number(x), "float64")) for x in items[2:]]
        for rule in () if all(map(is_number, parameters)) else distribution.rules:  # numbers are checked already
            scope.require(s.negate(rule.is_broken(*given).expr), rule.failure)

        def draw(*arguments: Number) -> Number:
            return Number(scope, node("random", distribution.dtype, (*fixed, *[x.expr for x in arguments])))

        return Num(distribution.sample(draw, *given).expr)

    # With roles of their own, the parameters share no slot with other constants, whatever their values.
    values = [
        Num(s.param(np.float64(x), "float64", f"random {name}")) if is_number(x) else op.value(x)
        for name, x in zip(distribution.defaults, parameters, strict=True)
    ]
    return elementwise(op.scope, [keys(lambda _: row), keys(lambda found: found), *values], sample)


def _deeper(inner: Scope, place: Expr, lst: Lst) -> Expr:
    """The place of the item of `lst` that `inner` is at."""
    point, again = loops.variables(lst.steps), inner.open(lst)
    ranges = [step for step in again.steps if isinstance(step, Loop)]
    if len(ranges) == 1 and not lists.is_dense(lst.steps):
        # Counting the items before each one would be quadratic, and a masked list may have thousands.
        kept, total = loops.table(again.steps, inner.next, ranges[0].extent), lists.length(again)
        position = s.sub(node("search", s.INDEX, (kept, total, s.ZERO, total, point[0])), 1)
    else:
        position = lists.position_of(again, point)
    return node("random_place", "uint64", (place, position))


def _at_places(scope: Scope, value: Value, place: Expr, key: Callable[[Expr], Expr]) -> Value:
    """The value's shape, with `key` of each item's place in its row."""
    if isinstance(value, Opt):
        result = through(scope, value, lambda inner, item: _at_places(inner, item, place, key))
        assert result is not None
        return result
    if not isinstance(value, Lst) or not is_list(value):
        return Num(key(place))
    lst = scope.open(value)
    return lists.mapped(scope, lst, lambda inner, item: _at_places(inner, item, _deeper(inner, place, lst), key))
