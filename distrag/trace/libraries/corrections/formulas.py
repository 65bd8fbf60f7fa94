"""TFormula expressions. Those that differ only in their numbers become one expression over a table."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, Unsupported
from distrag.compiler.ir.ufuncs import truth
from distrag.trace.libraries.corrections import correctionlib_adapter as adapter

REAL = "float64"
Shape = tuple[Any, ...]


def _as_real(test: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    return lambda a, b: s.cast(test(a, b), REAL)


_OPERATORS: dict[str, Callable[..., Expr]] = {
    **{
        name.upper(): partial(s.apply, name)
        for name in "negative log log10 exp erf sqrt cos sin tan cosh sinh tanh".split()
    },
    **{f"A{name.upper()}": partial(s.apply, f"arc{name}") for name in "cos sin tan cosh sinh tanh tan2".split()},
    "ABS": partial(s.apply, "absolute"),
    "POW": partial(s.apply, "power"),
    "SQUARE": lambda x: s.mul(x, x),
    "PLUS": s.add,
    "MINUS": s.sub,
    "TIMES": s.mul,
    "DIV": s.div,
    # As in C++, and unlike in NumPy, NaN wins only if it comes first.
    "MAX": lambda a, b: s.select(s.lt(a, b), b, a),
    "MIN": lambda a, b: s.select(s.lt(b, a), b, a),
    "EQUAL": _as_real(s.eq),
    "NOTEQUAL": _as_real(s.ne),
    "LESS": _as_real(s.lt),
    "LESSEQ": _as_real(s.le),
    "GREATER": _as_real(lambda a, b: s.lt(b, a)),
    "GREATEREQ": _as_real(lambda a, b: s.le(b, a)),
    "LOGICALAND": _as_real(lambda a, b: s.both(truth(a), truth(b))),
    "LOGICALOR": _as_real(lambda a, b: s.either(truth(a), truth(b))),
}


class Parsed(NamedTuple):
    """A formula without its numbers. The shape's ("NUMBER", k) counts through the parameters, then the literals."""

    shape: Shape
    literals: tuple[float, ...]


@lru_cache(maxsize=1 << 16)
def parse(expression: str, variables: int, parameters: int) -> Parsed:
    literals: list[float] = []

    def shape(tree: Shape, other: Shape) -> Shape:
        name = tree[0]
        if name == "VARIABLE":
            return tree
        if name == "LITERAL":
            if tree != other:
                return "NUMBER", int(tree[1])
            literals.append(tree[1])
            return "NUMBER", parameters + len(literals) - 1
        if name == "POW" and tree[2] == other[2] == ("LITERAL", 2):
            return "SQUARE", shape(tree[1], other[1])
        if name not in _OPERATORS:
            raise Unsupported(f"its formula operator {name} is not fused")
        return name, *map(shape, tree[1:], other[1:])

    # correctionlib puts the parameters' values into the tree, so they are the leaves that differ in a second parse.
    tree = adapter.syntax_tree(expression, variables, [float(k) for k in range(parameters)])
    other = adapter.syntax_tree(expression, variables, [-1.0] * parameters) if parameters else tree
    return Parsed(shape(tree, other), tuple(literals))


def evaluate(shape: Shape, variables: Sequence[Expr], numbers: np.ndarray, which: Expr) -> Expr:
    """The formula with the row `numbers[which]`."""
    bits = numbers.view(np.uint64)
    varying = np.flatnonzero((bits != bits[0]).any(axis=0)).tolist()
    table = s.data(numbers[:, varying].ravel())
    row = s.mul(which, len(varying))

    def lower(tree: Shape) -> Expr:
        name, *operands = tree
        if name == "VARIABLE":
            return variables[operands[0]]
        if name != "NUMBER":
            return _OPERATORS[name](*map(lower, operands))
        if operands[0] in varying:
            return s.lookup(table, s.add(row, varying.index(operands[0])))
        return s.param(numbers[0, operands[0]], REAL, "correction number")

    return lower(shape)
