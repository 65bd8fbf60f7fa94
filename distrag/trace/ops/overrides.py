"""Calls a behaviour's override of a ufunc or reducer on the records that the operation has reached."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import awkward as ak
from awkward.types import Type

from distrag.compiler.ir.expr import Unsupported
from distrag.compiler.ir.values import Lst, Scope, Value
from distrag.trace.table import Operation
from distrag.trace.tracer import History, Tracer, symbol_of
from distrag.trace.types import Meta


def behavior_of(metas: Sequence[Meta]) -> Any:
    found = [meta.example.behavior for meta in metas if not meta.is_scalar and meta.example.behavior is not None]
    if all(behavior is found[0] for behavior in found):
        return found[0] if found else None
    return {key: value for behavior in found[::-1] for key, value in behavior.items()}


def call_override(
    op: Operation,
    scope: Scope,
    function: Callable[..., Any],
    items: Sequence[Any],
    types: Sequence[Type | None],
    behavior: Any,
) -> Value:
    """As in Awkward, the override sees flat arrays of the items. Items without a type are plain arguments."""
    history = History(list(op.history.parents))
    args = [
        item
        if kind is None
        else op.trace.tracer(Lst(scope.steps, item), op.trace.meta_of_type(kind, behavior), history)
        for item, kind in zip(items, types, strict=True)
    ]
    result = function(*args)
    value = symbol_of(result).value if isinstance(result, Tracer) else None
    if not isinstance(value, Lst) or value.steps != scope.steps:
        raise Unsupported("its behaviour does not work item by item, or could not be traced")
    op.history.parents.append(symbol_of(result).history)
    return value.item


def reducer_override(function: Any, name: str | None, behavior: Any) -> Callable[..., Any] | None:
    found: Callable[..., Any] | None = (behavior or {}).get((function, name)) or ak.behavior.get((function, name))
    return found
