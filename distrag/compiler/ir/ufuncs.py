"""NumPy's ufuncs on expressions. NumPy itself chooses the types."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from distrag.compiler.ir import ops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, Unsupported
from distrag.compiler.ir.values import Failure, Scope

_NEGATIVE_POWER = Failure(ValueError, "Integers to negative integer powers are not allowed.")
_LARGEST_WRITTEN_POWER = 8


def truth(x: Expr) -> Expr:
    return s.cast(x, "bool")


def is_infinite(x: Expr) -> Expr:
    return s.eq(s.apply("absolute", x), s.const(math.inf, x.dtype)) if s.is_float(x.dtype) else s.FALSE


def _is_finite(x: Expr) -> Expr:
    return s.lt(s.apply("absolute", x), s.const(math.inf, x.dtype)) if s.is_float(x.dtype) else s.TRUE


def _on_bools(logical: Callable[..., Expr], op: str) -> Callable[..., Expr]:
    return lambda *args: logical(*args) if args[0].dtype == "bool" else s.apply(op, *args)


def _on_reals(op: str) -> Callable[[Expr], Expr]:
    return lambda x: s.apply(op, x) if s.is_float(x.dtype) else x


def _scaled(factor: float) -> Callable[[Expr], Expr]:
    return lambda x: s.mul(x, s.const(factor, x.dtype))


def _compare(test: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    def compare(a: Expr, b: Expr) -> Expr:
        if a.dtype == b.dtype:
            return test(a, b)
        # int64 against uint64: a negative number is simply the smaller one.
        negative, order = (s.lt(a, 0), (s.ZERO, s.ONE)) if a.dtype == "int64" else (s.lt(b, 0), (s.ONE, s.ZERO))
        return s.select(negative, test(*order), test(s.cast(a, "uint64"), s.cast(b, "uint64")))

    return compare


def _sign(x: Expr) -> Expr:
    return s.select(s.is_nan(x), x, s.sub(s.cast(s.lt(0, x), x.dtype), s.cast(s.lt(x, 0), x.dtype)))


def _log_of_sum(exp: str, scale: float) -> Callable[[Expr, Expr], Expr]:
    def log_of_sum(a: Expr, b: Expr) -> Expr:
        gap = s.select(s.eq(a, b), 0, s.apply("negative", s.apply("absolute", s.sub(a, b))))
        return s.add(s.greatest(a, b), _scaled(scale)(s.apply("log1p", s.apply(exp, gap))))

    return log_of_sum


def _spacing(x: Expr) -> Expr:
    away = s.select(s.lt(x, 0), s.const(-math.inf, x.dtype), s.const(math.inf, x.dtype))
    return s.sub(s.apply("nextafter", x, away), x)


def _modf(x: Expr) -> tuple[Expr, Expr]:
    whole = s.apply("trunc", x)
    return s.apply("copysign", s.select(is_infinite(x), 0, s.sub(x, whole)), x), whole


def _reciprocal(x: Expr) -> Expr:
    return s.div(1, x) if s.is_float(x.dtype) else s.cast(s.div(1, s.cast(x, "float64")), x.dtype)


UFUNCS: dict[str, Callable[..., Any]] = {
    # Most are operations of the same name. The entries below replace those that need more.
    **{name: partial(s.apply, name) for name in sorted({*ops.UFUNCS, "erf"})},
    **{name: _on_reals(name) for name in ("floor", "ceil", "trunc")},
    **dict.fromkeys(("positive", "conjugate"), lambda x: x),
    **dict.fromkeys(("degrees", "rad2deg"), _scaled(180 / math.pi)),
    **dict.fromkeys(("radians", "deg2rad"), _scaled(math.pi / 180)),
    **dict.fromkeys(("power", "float_power"), partial(s.apply, "power")),
    "add": _on_bools(s.either, "add"),
    "multiply": _on_bools(s.both, "multiply"),
    "bitwise_and": _on_bools(s.both, "bitwise_and"),
    "bitwise_or": _on_bools(s.either, "bitwise_or"),
    "bitwise_xor": _on_bools(s.ne, "bitwise_xor"),
    "invert": _on_bools(s.negate, "invert"),
    "bitwise_count": partial(s.apply, "bitwise_count", dtype="uint8"),
    "logical_and": lambda a, b: s.both(truth(a), truth(b)),
    "logical_or": lambda a, b: s.either(truth(a), truth(b)),
    "logical_xor": lambda a, b: s.ne(truth(a), truth(b)),
    "logical_not": lambda x: s.negate(truth(x)),
    "equal": _compare(s.eq),
    "not_equal": _compare(s.ne),
    "less": _compare(s.lt),
    "less_equal": _compare(s.le),
    "greater": _compare(lambda a, b: s.lt(b, a)),
    "greater_equal": _compare(lambda a, b: s.le(b, a)),
    "fabs": partial(s.apply, "absolute"),
    "fmin": lambda a, b: s.select(s.either(s.le(a, b), s.is_nan(b)), a, b),
    "fmax": lambda a, b: s.select(s.either(s.le(b, a), s.is_nan(b)), a, b),
    "clip": lambda x, low, high: s.least(s.greatest(x, low), high),
    "square": lambda x: s.mul(x, x),
    "reciprocal": _reciprocal,
    "sign": _sign,
    "signbit": partial(s.apply, "signbit", dtype="bool"),
    "heaviside": lambda x, at_zero: s.select(s.eq(x, 0), at_zero, s.greatest(_sign(x), 0)),
    "isnan": s.is_nan,
    "isinf": is_infinite,
    "isfinite": _is_finite,
    "logaddexp": _log_of_sum("exp", 1),
    "logaddexp2": _log_of_sum("exp2", math.log2(math.e)),
    "spacing": _spacing,
    "ldexp": lambda x, n: s.apply("ldexp", x, s.cast(n, "int64")),
    "frexp": lambda x: (s.apply("mantissa", x), s.apply("exponent", x, dtype="int32")),
    "modf": _modf,
    "divmod": lambda a, b: (s.floor_div(a, b), s.mod(a, b)),
}


def is_known(ufunc: object) -> bool:
    """The name alone does not tell: SciPy and users have ufuncs of the same names."""
    name = getattr(ufunc, "__name__", "")
    return name in UFUNCS and (ufunc is getattr(np, name, None) or (name == "clip" and isinstance(ufunc, np.ufunc)))


def _kind(operand: Expr | s.Numeric) -> np.dtype | type:
    """A dtype, or for a Python number its class: such a number adapts to the other operands."""
    if isinstance(operand, Expr):
        return np.dtype(operand.dtype)
    return type(operand) if type(operand) in (int, float, complex) else np.asarray(operand).dtype


@cache
def _loop_types(ufunc: np.ufunc, kinds: tuple[tuple[bool, np.dtype | type], ...]) -> tuple[str, ...]:
    return tuple(dtype.name for dtype in ufunc.resolve_dtypes((*[kind for _, kind in kinds], *[None] * ufunc.nout)))


def typed_operands(ufunc: np.ufunc, operands: Sequence[Expr | s.Numeric]) -> tuple[list[Expr], tuple[str, ...]]:
    """The operands as the ufunc's loop takes them, and the types that it gives."""
    # The flag keeps `float` and `dtype("float64")`, which compare equal, apart in the cache.
    types = _loop_types(ufunc, tuple((isinstance(kind, type), kind) for kind in map(_kind, operands)))
    for dtype in types:
        if dtype not in s.DTYPES:
            raise Unsupported(f"{dtype} values")
    with np.errstate(over="ignore"):
        args = [s.cast(x, t) if isinstance(x, Expr) else s.param(x, t) for x, t in zip(operands, types, strict=False)]
    return args, types[ufunc.nin :]


def apply_ufunc(scope: Scope, ufunc: np.ufunc, operands: Sequence[Expr | s.Numeric]) -> tuple[Expr, ...]:
    """Operands are expressions or numbers. Gives one expression for each output."""
    args, _ = typed_operands(ufunc, operands)
    if ufunc in (np.power, np.float_power):
        return (_power(scope, ufunc, args[0], args[1], operands[1]),)
    result = UFUNCS[ufunc.__name__](*args)
    return result if isinstance(result, tuple) else (result,)


def _half_power(ufunc: np.ufunc, base: Expr) -> Expr:
    """`base ** 0.5`. It differs from the square root at -inf and -0.0, unless this NumPy takes that root itself."""
    root = s.apply("sqrt", base)
    with np.errstate(invalid="ignore"):
        if np.isnan(ufunc(np.full(2, -np.inf, base.dtype), 0.5)).all():
            return root
    return s.select(is_infinite(base), s.const(math.inf, base.dtype), s.apply("absolute", root))


def _power(scope: Scope, ufunc: np.ufunc, base: Expr, exponent: Expr, given: Expr | s.Numeric) -> Expr:
    """`given` is the exponent as the caller wrote it. Common constants need no call of `pow`."""
    real = s.is_float(base.dtype)
    if not isinstance(given, Expr):
        if real and given == 0.5:
            return _half_power(ufunc, base)
        if real and given == -1:
            return _reciprocal(base)
        if given in range(_LARGEST_WRITTEN_POWER + 1):
            result = base if given else s.const(1, base.dtype)
            for _ in range(int(given) - 1):
                result = s.mul(result, base)
            return result
    if base.dtype.startswith("int"):
        scope.require(s.le(0, exponent), _NEGATIVE_POWER)
    return s.apply("power", base, exponent)
