"""Scalar expressions, and the algebra that simplifies them as they are built."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable

import numpy as np

from distrag.compiler.ir.expr import Expr, node
from distrag.compiler.ir.ops import Trait, having

INDEX = "int64"
DTYPES = frozenset("bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64".split())
Operand = Expr | int
Numeric = float | np.number | np.bool_ | np.ndarray  # an array has no dimensions


def is_float(dtype: str) -> bool:
    return dtype[0] == "f"


_GIVEN = "given "


def const(value: Numeric, dtype: str = INDEX) -> Expr:
    """A number that is part of the program."""
    # Floats are keyed by text, because NaN differs from itself and -0.0 equals 0.0.
    return node("const", dtype, (), repr(float(value)) if is_float(dtype) else int(value))


def param(value: Numeric, dtype: str = INDEX, role: str = "") -> Expr:
    """A number that is passed at run time, so that changing it compiles nothing.

    Equal numbers share a slot only if their roles are equal too.
    """
    return node("param", dtype, (), (np.array(value, dtype).tobytes(), role))


def given(number: int, dtype: str) -> Expr:
    """A parameter whose value comes with each run, at this place among its numbers."""
    return param(0, dtype, f"{_GIVEN}{number}")


def given_number(expr: Expr) -> int | None:
    """The place of a `given` parameter."""
    is_given = expr.op == "param" and expr.attr[1].startswith(_GIVEN)
    return int(expr.attr[1].removeprefix(_GIVEN)) if is_given else None


def data(array: np.ndarray) -> Expr:
    """A flat table that is passed at run time."""
    return node("data", array.dtype.name, (), np.ascontiguousarray(array).tobytes())


def var(level: int) -> Expr:
    return node("var", INDEX, (), level)


TRUE, FALSE, ZERO, ONE = const(1, "bool"), const(0, "bool"), const(0), const(1)
# The limit of a load whose index cannot be out of range.
UNLIMITED = const(2**62)

_FOLDED: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "minimum": min,
    "maximum": max,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "not_equal": operator.ne,
}
_NATURAL = having(Trait.NATURAL)
_ON_ITSELF = {"less": FALSE, "not_equal": FALSE, "less_equal": TRUE, "equal": TRUE}


def build(op: str, dtype: str, args: tuple[Expr, ...], attr: Hashable = None) -> Expr:
    """The simplest node that means `op(args)`."""
    if op == "select":
        return _select(*args)
    if op in ("logical_and", "logical_or"):
        return _logical(op, *args)
    first = args[0]
    if op == "logical_not":
        if first.op == "const":
            return const(not first.attr, "bool")
        if first.op == "logical_not":
            return first.args[0]
    elif op == "cast":
        if first.dtype == dtype:
            return first
        if first.op == "const" and first.attr in (0, 1):
            return const(first.attr, dtype)
    elif op in _FOLDED and first.dtype == INDEX == args[1].dtype:
        simpler = _index_arithmetic(op, dtype, first, args[1])
        if simpler is not None:
            return simpler
    return node(op, dtype, args, attr)


def _index_arithmetic(op: str, dtype: str, a: Expr, b: Expr) -> Expr | None:
    if a.op == "const" == b.op:
        exact = _FOLDED[op](a.attr, b.attr)
        return const(exact, dtype) if abs(exact) < 2**63 else None
    if a is b:
        return a if op in ("minimum", "maximum") else _ON_ITSELF.get(op)
    neutral = {"add": ZERO, "subtract": ZERO, "multiply": ONE}.get(op)
    if b is neutral:
        return a
    if a is neutral and op != "subtract":
        return b
    if op == "add" and a.op == "subtract" and a.args[0].op == "offset":  # keeps an item's place in one piece
        return sub(add(a.args[0], b), a.args[1])
    if op == "multiply" and ZERO in (a, b):
        return ZERO
    if b is ZERO and is_natural(a):
        return {"less": FALSE, "maximum": a}.get(op)
    return TRUE if op == "less_equal" and a is ZERO and is_natural(b) else None


def is_natural(expr: Expr) -> bool:
    """Whether the expression is known not to be negative."""
    return expr.op in _NATURAL or (expr.op == "const" and expr.attr >= 0)


def _select(condition: Expr, a: Expr, b: Expr) -> Expr:
    if condition.op == "const":
        return a if condition.attr else b
    if a.op == "select" and a.args[0] is condition:
        a = a.args[1]
    if b.op == "select" and b.args[0] is condition:
        b = b.args[2]
    if a is b:
        return a
    if b is FALSE:
        return both(condition, a)
    return node("select", a.dtype, (condition, a, b))


def _logical(op: str, a: Expr, b: Expr) -> Expr:
    neutral, absorbing = (TRUE, FALSE) if op == "logical_and" else (FALSE, TRUE)
    if a is neutral or a is b or (b.op == op and a in b.args):
        return b
    if b is neutral or (a.op == op and b in a.args):
        return a
    if absorbing in (a, b):
        return absorbing
    # The cheap side goes first, because the renderer skips a costly second side where it can.
    return node(op, "bool", (b, a) if a.costly.bit_length() > b.costly.bit_length() else (a, b))


def apply(op: str, *args: Expr, dtype: str | None = None) -> Expr:
    return build(op, dtype or args[0].dtype, args)


def _pair(op: str, a: Operand, b: Operand, dtype: str | None = None) -> Expr:
    like = a.dtype if isinstance(a, Expr) else b.dtype if isinstance(b, Expr) else INDEX
    args = (a if isinstance(a, Expr) else const(a, like), b if isinstance(b, Expr) else const(b, like))
    return build(op, dtype or like, args)


def add(a: Operand, b: Operand) -> Expr:
    return _pair("add", a, b)


def sub(a: Operand, b: Operand) -> Expr:
    return _pair("subtract", a, b)


def mul(a: Operand, b: Operand) -> Expr:
    return _pair("multiply", a, b)


def div(a: Operand, b: Operand) -> Expr:
    return _pair("divide", a, b)


def floor_div(a: Operand, b: Operand) -> Expr:
    return a if isinstance(a, Expr) and b in (1, ONE) else _pair("floor_divide", a, b)


def mod(a: Operand, b: Operand) -> Expr:
    return _pair("remainder", a, b)


def least(a: Operand, b: Operand) -> Expr:
    return _pair("minimum", a, b)


def greatest(a: Operand, b: Operand) -> Expr:
    return _pair("maximum", a, b)


def lt(a: Operand, b: Operand) -> Expr:
    return _pair("less", a, b, "bool")


def le(a: Operand, b: Operand) -> Expr:
    return _pair("less_equal", a, b, "bool")


def eq(a: Operand, b: Operand) -> Expr:
    return _pair("equal", a, b, "bool")


def ne(a: Operand, b: Operand) -> Expr:
    return _pair("not_equal", a, b, "bool")


def both(*conditions: Expr) -> Expr:
    result = TRUE
    for condition in conditions:
        result = _logical("logical_and", result, condition)
    return result


def either(*conditions: Expr) -> Expr:
    result = FALSE
    for condition in conditions:
        result = _logical("logical_or", result, condition)
    return result


def negate(condition: Expr) -> Expr:
    return build("logical_not", "bool", (condition,))


def is_nan(x: Expr) -> Expr:
    return ne(x, x) if is_float(x.dtype) else FALSE


def select(condition: Expr, a: Operand, b: Operand) -> Expr:
    like = a.dtype if isinstance(a, Expr) else b.dtype if isinstance(b, Expr) else INDEX
    return _select(
        condition, a if isinstance(a, Expr) else const(a, like), b if isinstance(b, Expr) else const(b, like)
    )


def cast(x: Expr, dtype: str) -> Expr:
    return build("cast", dtype, (x,))


def load(array: Expr, index: Expr, limit: Expr, shift: int = 0) -> Expr:
    """`array[index + shift]` if `0 <= index < limit`, else zero. The caller vouches for `limit`."""
    return node("load", array.dtype, (array, index, limit), shift)


def size(array: Expr) -> Expr:
    """The length of an array that exists before the kernel starts."""
    return node("size", INDEX, (array,))


def lookup(array: Expr, index: Expr) -> Expr:
    return load(array, index, size(array))


def search(array: Expr, start: Expr, stop: Expr, x: Expr) -> Expr:
    """How many of the ascending `array[start:stop]` are not greater than `x`; all, for NaN."""
    return node("search", INDEX, (array, size(array), start, stop, x))


def span(start: Expr, stop: Expr, limit: Expr) -> Expr:
    """`stop - start` if that range lies within `0..limit`, else zero."""
    return node("span", INDEX, (start, stop, limit))


def shortcut(exact: Expr, guess: Expr, is_sure: Expr) -> Expr:
    """`exact`, which equals `guess` where `is_sure`. Vector code tries the guess first."""
    return node("shortcut", exact.dtype, (exact, guess, is_sure))


def order_key(x: Expr) -> Expr:
    """An unsigned number that sorts as `x` does, with both zeros equal."""
    return node("order_key", "uint64", (x,))


def identity(kind: str, dtype: str) -> float:
    """The result of folding nothing."""
    if kind in ("add", "logical_or"):
        return 0
    if kind in ("multiply", "logical_and"):
        return 1
    if dtype == "bool":
        return kind == "minimum"
    low, high = (-np.inf, np.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return high if kind == "minimum" else low
