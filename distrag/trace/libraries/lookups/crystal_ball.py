"""The quantiles of the double-sided Crystal Ball distribution, with which Rochester corrections smear muons."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.values import Num, Scope, Value
from distrag.trace.libraries.lookups.formulas import erf
from distrag.trace.numbers import Number

# Wichura's algorithm AS 241, Applied Statistics 37 (1988) 477. For the centre, the near tails and the far tails, the
# eight coefficients of a numerator and then of a denominator, from the highest power down.
_NORMAL_QUANTILES = np.array(
    """
    2509.0809287301227 33430.57558358813 67265.7709270087 45921.95393154987
    13731.69376550946 1971.5909503065513 133.14166789178438 3.3871328727963665
    5226.495278852854 28729.085735721943 39307.89580009271 21213.794301586597
    5394.196021424751 687.1870074920579 42.31333070160091 1.0
    0.0007745450142783414 0.022723844989269184 0.2417807251774506 1.2704582524523684
    3.6478483247632045 5.769497221460691 4.630337846156546 1.4234371107496835
    1.0507500716444169e-09 0.0005475938084995345 0.015198666563616457 0.14810397642748008
    0.6897673349851 1.6763848301838038 2.053191626637759 1.0
    2.0103343992922881e-07 2.7115555687434876e-05 0.0012426609473880784 0.026532189526576124
    0.29656057182850487 1.7848265399172913 5.463784911164114 6.657904643501103
    2.0442631033899397e-15 1.421511758316446e-07 1.8463183175100548e-05 0.0007868691311456133
    0.014875361290850615 0.1369298809227358 0.599832206555888 1.0
    """.split(),
    np.float64,
)
_ROOT_OF_TWO_PI = math.sqrt(2 * math.pi)


def _normal_quantile(p: Any) -> Any:
    centred = p - 0.5
    is_central, depth = abs(centred) <= 0.425, np.sqrt(-np.log(np.minimum(p, 1 - p)))
    r = np.where(is_central, 0.180625 - centred * centred, depth - np.where(depth <= 5, 1.6, 5.0))
    first = s.select(is_central.expr, 0, s.select((depth <= 5).expr, 16, 32))

    def polynomial(start: int) -> Any:
        total, *rest = (Number(p.scope, s.lookup(s.data(_NORMAL_QUANTILES), s.add(first, start + k))) for k in range(8))
        for coefficient in rest:
            total = total * r + coefficient
        return total

    return np.where(is_central, centred, np.sign(centred)) * polynomial(0) / polynomial(8)


def _normal_cdf(x: Any) -> Any:
    return (1 + erf(x / math.sqrt(2))) / 2


def _tail_area(beta: Any, power: Any) -> Any:
    return power / beta / (power - 1) * np.exp(-0.5 * beta * beta)


def _tail_distance(share: Any, beta: Any, power: Any) -> Any:
    """How far from the peak this share of a tail's area is still left."""
    return beta + power / beta * (share ** (1 / (1 - power)) - 1)


@dataclass
class CrystalBall:
    """Its inputs are those of SciPy's `ppf`: the probability, where the tails begin, their powers, a shift, a scale."""

    def value(self, scope: Scope, inputs: Sequence[Any]) -> Value:
        p, low, high, low_power, high_power, shift, scale = (x.astype(np.float64) for x in inputs)
        below, above = _tail_area(low, low_power), _tail_area(high, high_power)
        area = below + above + _ROOT_OF_TWO_PI * (_normal_cdf(high) - _normal_cdf(-low))
        left, right = p * area, (1 - p) * area
        x = _normal_quantile(_normal_cdf(-low) + (left - below) / _ROOT_OF_TWO_PI)
        x = np.where(right < above, _tail_distance(right / above, high, high_power), x)
        x = np.where(left < below, -_tail_distance(left / below, low, low_power), x)
        x = np.where(p == 0, -np.inf, np.where(p == 1, np.inf, x))
        is_valid = (low > 0) & (high > 0) & (low_power > 1) & (high_power > 1) & (scale > 0) & (p >= 0) & (p <= 1)
        found: Any = np.where(is_valid, x * scale + shift, np.nan)
        return Num(found.expr)
