"""coffea's formulas, which are Python functions of NumPy arrays. Running one on symbols tells what it computes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, Unsupported
from distrag.compiler.ir.values import Failure
from distrag.trace.libraries.corrections.formulas import REAL, Parsed, Shape, evaluate
from distrag.trace.libraries.corrections.tables import by_kind
from distrag.trace.numbers import Number, as_expr

_OPERATOR_NAMES: dict[np.ufunc, str] = {
    **{np.add: "PLUS", np.subtract: "MINUS", np.multiply: "TIMES", np.true_divide: "DIV", np.power: "POW"},
    **{np.negative: "NEGATIVE", np.absolute: "ABS", np.log: "LOG", np.sqrt: "SQRT"},
}


def erf(x: Any) -> Number:
    return Number(x.scope, s.apply("erf", as_expr(x, np.promote_types(x.dtype, np.float32))))


# What coffea gives the formulas of b-tagging files, and those of jet corrections.
_OF_CELLS = {"log": np.log, "sqrt": np.sqrt}
_OF_JETS = {
    **_OF_CELLS,
    **{"abs": np.absolute, "exp": np.exp, "log10": np.log10, "erf": erf},
    **{"max": np.maximum, "min": np.minimum, "pow": np.power},
    "numpy": SimpleNamespace(full_like=lambda x, value: Number(x.scope, as_expr(value, x.dtype))),
}


def _called(code: CodeType, names: dict[str, Any], *args: Any) -> Any:
    try:
        return FunctionType(code, dict(names))(*args)
    except (ArithmeticError, AttributeError, NameError, TypeError, ValueError) as error:
        raise Unsupported(f"one of its formulas is not fused: {error}") from error


def jet_formula(code: CodeType, args: Sequence[Number]) -> Any:
    """A jet correction's one formula. It keeps NumPy's types, so that its steps and thresholds stay where they are."""
    return _called(code, _OF_JETS, *args)


class _Term(NDArrayOperatorsMixin):
    """A part of a formula in one variable, as correctionlib's syntax tree."""

    def __init__(self, tree: Shape) -> None:
        self.tree = tree

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any) -> _Term:
        if ufunc is np.positive:
            return self
        if ufunc not in _OPERATOR_NAMES:
            raise TypeError(f"it uses np.{ufunc.__name__}")
        return _Term((_OPERATOR_NAMES[ufunc], *map(_tree_of, inputs)))

    def __bool__(self) -> bool:
        raise TypeError("it branches on its variable")


def _tree_of(x: Any) -> Shape:
    return x.tree if isinstance(x, _Term) else ("LITERAL", float(x))


@lru_cache(maxsize=1 << 16)
def of_function(code: CodeType) -> Parsed:
    literals: list[float] = []

    def shape(tree: Shape) -> Shape:
        if tree[0] == "LITERAL":
            literals.append(tree[1])
            return "NUMBER", len(literals) - 1
        return tree if tree[0] == "VARIABLE" else (tree[0], *map(shape, tree[1:]))

    return Parsed(shape(_tree_of(_called(code, _OF_CELLS, _Term(("VARIABLE", 0))))), tuple(literals))


@lru_cache(maxsize=1 << 16)
def of_text(formula: str) -> Parsed:
    """coffea runs the same text as Python."""
    try:
        return of_function(eval("lambda x: " + formula, {}).__code__)
    except (AttributeError, SyntaxError, TypeError) as error:
        raise Unsupported(f"its formula {formula!r} is not Python") from error


def _uses(shape: Shape, name: str) -> Iterator[Shape]:
    if shape[0] == name:
        yield shape
    for operand in shape[1:]:
        if isinstance(operand, tuple):
            yield from _uses(operand, name)


def chosen(formulas: Sequence[Parsed], which: Expr, x: Number, zero_division: Failure | None = None) -> Expr:
    """The value of `formulas[which]`. Those that differ only in their numbers share their code."""
    variables = [as_expr(x, REAL)]

    def alike(members: list[int], place: Expr, is_chosen: Expr) -> Expr:
        shape, numbers = formulas[members[0]].shape, np.array([formulas[k].literals for k in members], REAL)
        if x.dtype.kind != "f" and any(_uses(shape, "POW")):
            raise Unsupported("one of its formulas takes a power of an integer")
        if zero_division is not None:
            for *_, divisor in _uses(shape, "DIV"):
                x.scope.when(is_chosen).require(s.ne(evaluate(divisor, variables, numbers, place), 0), zero_division)
        return evaluate(shape, variables, numbers, place)

    return by_kind([formula.shape for formula in formulas], which, alike)
