"""Traces vector's formulas, and holds every use of its private names.

vector hands each formula to `_wrap_dispatched_function`, whose Awkward version walks layouts. Here the formula
runs on symbolic numbers instead, so every coordinate system and method comes from vector itself.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import awkward as ak
import numpy as np

from distrag.compiler.ir.values import Num, Scope, Value, record
from distrag.patches import TRACING, Patch
from distrag.trace.numbers import Number, as_expr
from distrag.trace.ops.elementwise import operands
from distrag.trace.ops.records import project
from distrag.trace.standins.base import applied
from distrag.trace.table import Operation, lowers_itself
from distrag.trace.tracer import CLASS_ADAPTERS, Symbolic
from distrag.trace.traversal import elementwise, number

_BACKEND = "vector.backends.awkward"


@lowers_itself
@dataclass(frozen=True)
class Formula:
    """One of vector's functions of coordinates, as a function of arrays."""

    function: Callable[..., Any]
    is_elementwise = True

    @property
    def __name__(self) -> str:
        return self.function.__module__.replace("._compute", "")

    def __call__(self, *args: Any) -> Any:
        vector = sys.modules[_BACKEND]
        array = next(x for x in args if isinstance(x, ak.Array))
        return vector.awkward_transform(self.function)(vector.VectorAwkward.lib.fget(array), *args)

    def lower(self, op: Operation, *args: Any) -> Any:
        count = None

        def apply(scope: Scope, items: list[Any]) -> Value:
            nonlocal count
            result = self.function(np, *[Number(scope, number(x)) if isinstance(x, Value) else x for x in items])
            if not isinstance(result, tuple):
                return Num(as_expr(result))
            count = len(result)
            return record({str(k): Num(as_expr(x)) for k, x in enumerate(result)})

        value = elementwise(op.scope, operands(op, args), apply)
        results = [value] if count is None else [project(op.scope, value, [str(k)]) for k in range(count)]
        return results[0] if len(results) == 1 else results


def _dispatch(self: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    if not getattr(function, "__awkward_transform_allowed__", True):
        return function
    return lambda lib, *args: applied(Formula(function), *args)


def _adapt(cls: type) -> dict[str, Any]:
    if _BACKEND not in sys.modules or not issubclass(cls, sys.modules[_BACKEND].VectorAwkward):
        return {}
    return {"lib": np, "_wrap_dispatched_function": _dispatch}


@TRACING.wraps("vector's formulas take traced values.")
def _patches() -> Iterator[Patch]:
    if _BACKEND in sys.modules:
        yield sys.modules[_BACKEND], "_touch", lambda touch: lambda x: x if isinstance(x, Symbolic) else touch(x)


CLASS_ADAPTERS.append(_adapt)
