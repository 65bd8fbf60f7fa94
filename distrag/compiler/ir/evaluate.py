"""Evaluates on the host the few scalars that lie between launches: lengths, checks and scalar results."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np

from distrag.compiler.ir.expr import Expr, walk

_ARRAYS = frozenset({"data", "column", "result"})
_OWN = _ARRAYS | {"const", "param", "extent", "size", "load", "span", "select", "cast"}


class Memory(Protocol):
    def array(self, leaf: Expr) -> Any: ...

    def item(self, leaf: Expr, index: int) -> Any: ...

    def extent(self, leaf: Expr) -> int: ...


def runs_on_host(expr: Expr) -> bool:
    return all(part.op in _OWN or isinstance(getattr(np, part.op, None), np.ufunc) for part in walk([expr]))


def evaluate(expr: Expr, memory: Memory, known: dict[Expr, Any]) -> Any:
    """A NumPy scalar, or for an array its buffer. `known` keeps the values found so far."""
    if expr.op in _ARRAYS:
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
        return np.frombuffer(expr.attr[0], kind)[0]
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
