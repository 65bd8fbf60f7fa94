"""Checks expressions against the table of operations, and against the rules that the passes rely on."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, walk
from distrag.compiler.ir.loops import VARIATION
from distrag.compiler.ir.ops import BINDERS, NESTS, OPS

_SAME_DTYPE = frozenset({"T", "real", "whole", "T[]"})


class Malformed(AssertionError):
    """Part of a program breaks the compiler's own rules. That is a fault in distrag, never in the user's code."""


def require(holds: object, expr: Expr, problem: str) -> None:
    if not holds:
        raise Malformed(f"{expr} of {list(expr.args)} {problem}")


def verify(roots: Iterable[Expr]) -> None:
    """Raises `Malformed` for a node that is wrong."""
    parts = list(walk(roots))
    for expr in parts:
        require(expr.op in OPS, expr, "is not in the table of operations")
    for expr in parts:
        _verify_signature(expr)
    for expr in parts:
        _verify_meaning(expr)


def innermost(statement: Expr) -> Iterator[Expr]:
    """The statements inside all of its loops and guards."""
    if statement.op == "seq" or statement.op in NESTS:
        for inner in statement.args if statement.op == "seq" else statement.args[-1:]:
            yield from innermost(inner)
    else:
        yield statement


def _is_of_kind(expr: Expr, kind: str) -> bool:
    given = OPS[expr.op].result
    if kind == "statement":
        return given == kind and expr.dtype == "void"
    if expr.dtype not in s.DTYPES:
        return False
    if kind == "operand":
        return given != "choice"
    if kind in ("array", "T[]", "choice") or given in ("array", "choice"):
        return given == kind.replace("T[]", "array")
    if kind in ("real", "whole"):
        return s.is_float(expr.dtype) == (kind == "real")
    return kind in ("T", "number", "index" if expr.dtype == s.INDEX else expr.dtype)


def _verify_signature(expr: Expr) -> None:
    kinds, result, *_ = OPS[expr.op]
    signature = f"{' '.join(kinds)} -> {result}"
    if kinds[-1:] == ("...",):
        kinds = (*kinds[:-2], *kinds[-2:-1] * (len(expr.args) - len(kinds) + 2))
    parts = list(zip([expr, *expr.args], [result, *kinds], strict=False))
    fits = len(kinds) == len(expr.args) and all(_is_of_kind(part, kind) for part, kind in parts)
    require(fits and len({part.dtype for part, kind in parts if kind in _SAME_DTYPE}) < 2, expr, f"is not {signature}")


def _yielded_dtypes(expr: Expr) -> list[str] | None:
    """What the nests of an expression must yield."""
    if expr.op == "pick":
        return [expr.attr[1], *[s.INDEX] * expr.attr[2]]
    return {"fold": [expr.dtype], "table": [expr.dtype], "scatter": [s.INDEX, expr.dtype]}.get(expr.op)


def _verify_meaning(expr: Expr) -> None:
    if expr.op in BINDERS and expr.attr != VARIATION:
        require(not expr.free >> expr.attr, expr, "must bind a variable above all that are free in it")
    elif expr.op in ("update", "append"):
        kind, target = expr.attr
        require(target.op == "result" and target.dtype == expr.args[1].dtype, expr, "must write its target's dtype")
        require(kind == "set" or target.dtype.endswith("64"), expr, "must accumulate into whole words")
    elif (dtypes := _yielded_dtypes(expr)) is not None:
        for last in [last for arg in expr.args if arg.dtype == "void" for last in innermost(arg)]:
            require(last.op == "yield" and [x.dtype for x in last.args] == dtypes, expr, f"must be yielded {dtypes}")
