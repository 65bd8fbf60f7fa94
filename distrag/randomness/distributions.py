"""The distributions, with NumPy's names, defaults and errors. The generator is in `compiler/emit/random.h`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from distrag.compiler.ir.values import Failure

# NumPy's limit: ten standard deviations below the largest int64.
_LARGEST_MEAN = 2.0**63 - 10 * 2.0**31.5


class Rule(NamedTuple):
    """`is_broken` takes the parameters, as plain or as symbolic numbers."""

    is_broken: Callable[..., Any]
    failure: Failure


class Distribution(NamedTuple):
    """`sample` takes a function that draws from the generator's `stream`, and then the parameters."""

    stream: int
    dtype: str
    defaults: dict[str, float]
    sample: Callable[..., Any]
    rules: tuple[Rule, ...]


def _rule(is_broken: Callable[..., Any], problem: str, error: type[Exception] = ValueError) -> Rule:
    return Rule(is_broken, Failure(error, f"distrag.random: {problem}"))


_SCALE = _rule(lambda *parameters: parameters[-1] < 0, "scale must not be negative")
DISTRIBUTIONS = {
    "uniform": Distribution(
        0,
        "float64",
        {"low": 0.0, "high": 1.0},
        lambda draw, low, high: low + (high - low) * draw(),
        (
            _rule(lambda low, high: ~np.isfinite(high - low), "high - low must be finite", OverflowError),
            _rule(lambda low, high: high < low, "high must not be less than low"),
        ),
    ),
    "normal": Distribution(
        1, "float64", {"loc": 0.0, "scale": 1.0}, lambda draw, loc, scale: loc + scale * draw(), (_SCALE,)
    ),
    "exponential": Distribution(2, "float64", {"scale": 1.0}, lambda draw, scale: scale * draw(), (_SCALE,)),
    "poisson": Distribution(
        3,
        "int64",
        {"lam": 1.0},
        lambda draw, lam: draw(lam),
        (
            _rule(lambda lam: ~(lam >= 0), "lam must not be negative or NaN"),
            _rule(lambda lam: lam > _LARGEST_MEAN, "lam is too large for an int64 result"),
        ),
    ),
}
