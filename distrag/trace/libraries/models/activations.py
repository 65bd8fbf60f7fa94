"""The functions between a network's layers and after a forest. Those of one number take a vector too."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr
from distrag.compiler.ir.vectors import apply, less


def relu(x: Expr) -> Expr:
    return apply("maximum", x, 0)


def leaky_relu(x: Expr, slope: Expr | float) -> Expr:
    return apply("select", less(x, 0), apply("multiply", slope, x), x)


def elu(x: Expr, alpha: Expr | float) -> Expr:
    return apply("select", less(x, 0), apply("multiply", alpha, apply("expm1", x)), x)


def sigmoid(x: Expr) -> Expr:
    return apply("divide", 1, apply("add", apply("exp", apply("negative", x)), 1))


def hard_sigmoid(x: Expr, slope: float, middle: float) -> Expr:
    return apply("minimum", relu(apply("add", apply("multiply", slope, x), middle)), 1)


def softplus(x: Expr) -> Expr:
    return apply("add", relu(x), apply("log1p", apply("exp", apply("negative", apply("absolute", x)))))


def gelu(x: Expr, is_approximate: bool) -> Expr:
    if is_approximate:
        cubic = apply("multiply", x, apply("add", apply("multiply", 0.044715, apply("multiply", x, x)), 1))
        step = apply("tanh", apply("multiply", math.sqrt(2 / math.pi), cubic))
    else:
        step = apply("erf", apply("multiply", math.sqrt(0.5), x))
    return apply("multiply", apply("multiply", 0.5, x), apply("add", step, 1))


def softmax(numbers: Sequence[Expr]) -> list[Expr]:
    top = reduce(s.greatest, numbers)
    powers = [s.apply("exp", s.sub(x, top)) for x in numbers]
    total = reduce(s.add, powers)
    return [s.div(power, total) for power in powers]


def argmax(numbers: Sequence[Expr]) -> Expr:
    """The place of the first greatest."""
    best, place = numbers[0], s.ZERO
    for k, x in enumerate(numbers[1:], 1):
        place, best = s.select(s.lt(best, x), k, place), s.select(s.lt(best, x), x, best)
    return place
