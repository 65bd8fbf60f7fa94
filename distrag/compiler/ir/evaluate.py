"""Evaluates on the host the few scalars that lie between launches: lengths, checks and scalar results."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np

from distrag.compiler.ir.expr import Expr, walk
from distrag.compiler.ir.ops import ARRAYS, Trait, having
from distrag.compiler.ir.scalar import given_number

_ON_HOST = having(Trait.ON_HOST | Trait.UFUNC)
# `evaluate` and pickle recurse, within Python's usual limit.
_MOST_PARTS = 150


class Memory(Protocol):
    """The values of a program's leaves. An array may be on any device."""

    def array(self, leaf: Expr) -> Any: ...

    def item(self, leaf: Expr, index: int) -> np.generic: ...

    def extent(self, leaf: Expr) -> int: ...

    def given(self, number: int, dtype: str) -> Any: ...


def runs_on_host(expr: Expr) -> bool:
    return all(part.op in _ON_HOST and k < _MOST_PARTS for k, part in enumerate(walk([expr])))


def evaluate(expr: Expr, memory: Memory, known: dict[Expr, Any]) -> Any:
    """A NumPy scalar, or for an array its buffer. `known` keeps the values found so far."""
    if expr.op in ARRAYS:
        return memory.array(expr)
    value = known.get(expr)
    if value is None:
        value = known[expr] = _scalar(expr, memory, known)
    return value


def _scalar(expr: Expr, memory: Memory, known: dict[Expr, Any]) -> Any:
    op, kind = expr.op, np.dtype(expr.dtype).type
    if op == "const":
        return kind(expr.attr)
    if op == "param":
        number = given_number(expr)
        return np.frombuffer(expr.attr[0], kind)[0] if number is None else memory.given(number, expr.dtype)
    if op == "extent":
        return kind(memory.extent(expr))
    if op == "size":
        return kind(len(memory.array(expr.args[0])))
    if op == "select":
        return evaluate(expr.args[1 if evaluate(expr.args[0], memory, known) else 2], memory, known)
    if op == "load":
        index, limit = (evaluate(arg, memory, known) for arg in expr.args[1:])
        return kind(memory.item(expr.args[0], int(index) + expr.attr) if 0 <= index < limit else 0)
    args = [evaluate(arg, memory, known) for arg in expr.args]
    if op == "span":
        return kind(args[1] - args[0] if 0 <= args[0] <= args[1] <= args[2] else 0)
    with np.errstate(all="ignore"):
        return args[0].astype(kind) if op == "cast" else kind(getattr(np, op)(*args))
