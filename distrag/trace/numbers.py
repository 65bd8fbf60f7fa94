"""A symbolic number that NumPy accepts, so that formulas can be written, or borrowed, in NumPy's words."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from distrag.compiler.ir import scalar as s
from distrag.compiler.ir import ufuncs
from distrag.compiler.ir.expr import Expr, Unsupported
from distrag.compiler.ir.values import Scope


class Number(NDArrayOperatorsMixin):
    __slots__ = ("expr", "scope")

    def __init__(self, scope: Scope, expr: Expr) -> None:
        self.scope, self.expr = scope, expr

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.expr.dtype)

    def astype(self, dtype: Any) -> Number:
        return Number(self.scope, s.cast(self.expr, np.dtype(dtype).name))

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method != "__call__" or not ufuncs.is_known(ufunc) or kwargs.keys() - {"out"}:
            raise Unsupported(f"np.{ufunc.__name__} in this form")
        exprs = ufuncs.apply_ufunc(self.scope, ufunc, [x.expr if isinstance(x, Number) else x for x in inputs])
        results = tuple(Number(self.scope, expr) for expr in exprs)
        return results if len(results) > 1 else results[0]

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in _FUNCTIONS:
            raise Unsupported(f"np.{function.__name__} has no fused form")
        return _FUNCTIONS[function](*args, **kwargs)

    def __bool__(self) -> bool:
        raise Unsupported("it branches in Python on a value")


def as_expr(x: Any, dtype: Any = None) -> Expr:
    name = np.dtype(dtype or (x.dtype if isinstance(x, Number) else np.asarray(x).dtype)).name
    return s.cast(x.expr, name) if isinstance(x, Number) else s.param(x, name)


def _where(condition: Number, a: Any, b: Any) -> Number:
    dtype = np.result_type(*[x.dtype if isinstance(x, Number) else x for x in (a, b)])
    return Number(condition.scope, s.select(ufuncs.truth(condition.expr), as_expr(a, dtype), as_expr(b, dtype)))


def _nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if x.dtype.kind != "f":
        return x
    limits = np.finfo(x.dtype)
    high, low = limits.max if posinf is None else posinf, limits.min if neginf is None else neginf
    result = x
    for test, value in ((np.isnan(x), nan), (x == np.inf, high), (x == -np.inf, low)):
        result = _where(test, Number(x.scope, as_expr(value, x.dtype)), result)
    return result


def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    if isinstance(b, (Number, np.generic)) and b.dtype.kind != "f":
        b = b.astype(np.float64)
    close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return close | np.isnan(a) & np.isnan(b) if equal_nan else close


def _round(x: Any, decimals: int = 0, out: None = None) -> Any:
    if x.dtype.kind != "f" and decimals >= 0:
        return x
    if decimals == 0:
        return np.rint(x)
    factor = 10.0 ** abs(decimals)
    return (np.rint(x * factor) / factor if decimals > 0 else np.rint(x / factor) * factor).astype(x.dtype)


def clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    for bound, limit in ((a_min, np.maximum), (min, np.maximum), (a_max, np.minimum), (max, np.minimum)):
        if type(bound) is int and x.dtype.kind in "iu":  # as in NumPy, a bound that no item can reach need not fit
            held = np.iinfo(x.dtype)
            bound = None if (bound < held.min if limit is np.maximum else bound > held.max) else bound
        x = x if bound is None else limit(x, bound)
    return x


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.where: _where,
    np.nan_to_num: _nan_to_num,
    np.isclose: _isclose,
    np.round: _round,
    np.clip: clip,
    np.zeros_like: lambda x: Number(x.scope, s.const(0, x.expr.dtype)),
    np.ones_like: lambda x: Number(x.scope, s.const(1, x.expr.dtype)),
}
