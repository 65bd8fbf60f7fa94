"""Calls of udfs and of `numba.vectorize` ufuncs, as expressions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, Unsupported, node
from distrag.compiler.ir.loops import Guard, Loop
from distrag.compiler.ir.values import Failure, Num, Scope, Value
from distrag.trace.ops.elementwise import operands
from distrag.trace.table import FINDERS, Entry, Operation
from distrag.trace.traversal import elementwise, number
from distrag.udfs import numba_adapter
from distrag.udfs.freezing import FrozenFunction, freeze
from distrag.udfs.linking import RAISED, SKIP, SUSPECT, VALUE, Linked, wide


def _is_reached(scope: Scope) -> Expr:
    """Other expressions are also evaluated for missing and masked items, on which a user's loop may never end."""
    conditions = [step.condition for step in scope.steps if isinstance(step, Guard)]
    for loop in [step for step in scope.steps if isinstance(step, Loop)]:
        conditions += [s.le(loop.start, s.var(loop.level)), s.lt(s.var(loop.level), loop.stop)]
    return s.both(*conditions)


def _called(scope: Scope, linked: Linked, args: Sequence[Expr]) -> Expr:
    words = [s.cast(s.cast(x, dtype), wide(dtype)) for x, dtype in zip(args, linked.dtypes, strict=True)]

    def ask(condition: Expr, request: int) -> Expr:
        return node("extern", wide(linked.result), (s.select(condition, request, SKIP), *words), linked)

    value = ask(_is_reached(scope), VALUE)
    suspect = s.eq(value, SUSPECT)
    text = f"{linked.function} raised an exception".replace("{", "{{").replace("}", "}}")
    raised = s.select(suspect, ask(suspect, RAISED), 0)
    scope.require(s.eq(raised, 0), Failure(RuntimeError, f"{text}; call it on eager arrays to see which"))
    return s.cast(value, linked.result)


def lower_call(choose: Callable[[list[Any]], Linked], op: Operation, *args: Any, **kwargs: Any) -> Value:
    """`choose` takes the arguments' dtypes, with Python's numbers as they are."""
    if kwargs:
        raise Unsupported(f"the argument {next(iter(kwargs))}")
    if any(op.meta(x).has_list_behaviour for x in args if hasattr(x, "layout")):
        raise Unsupported("lists with behaviours")

    def apply(scope: Scope, items: list[Any]) -> Value:
        linked = choose([np.dtype(number(x).dtype) if isinstance(x, Value) else x for x in items])
        pairs = zip(items, linked.dtypes, strict=True)
        return Num(_called(scope, linked, [number(x) if isinstance(x, Value) else s.param(x, t) for x, t in pairs]))

    return elementwise(op.scope, operands(op, args), apply)


def _loop_of(ufunc: Any, function: FrozenFunction, given: list[Any]) -> Linked:
    """The loop that NumPy picks. Finding the result's type has made Numba add it, if it was missing."""
    kinds = [
        x if isinstance(x, np.dtype) else type(x) if type(x) in (int, float) else np.asarray(x).dtype for x in given
    ]
    *dtypes, result = (dtype.name for dtype in ufunc.ufunc.resolve_dtypes((*kinds, None)))
    if others := {*dtypes, result} - s.DTYPES:
        raise Unsupported(f"{min(others)} values are not fused")
    return Linked(function, tuple(dtypes), result, "numpy")


def _lower_vectorized(ufunc: Any, op: Operation, *args: Any, **kwargs: Any) -> Value:
    try:
        function = freeze(numba_adapter.python_function(ufunc))
    except TypeError as reason:  # Numba has compiled it, so it can still run eagerly
        raise Unsupported(str(reason)) from reason
    return lower_call(partial(_loop_of, ufunc, function), op, *args, **kwargs)


FINDERS.append(lambda f: Entry(partial(_lower_vectorized, f)) if numba_adapter.is_vectorized(f) else None)
