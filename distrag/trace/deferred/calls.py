"""Types a call that is recorded for the first time, and notes what deferring it must mind."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any

import awkward as ak
import numpy as np

from distrag.compiler.ir.expr import Unsupported
from distrag.trace.advice import without_fused_form
from distrag.trace.deferred.nodes import Real, TypedCall
from distrag.trace.inference import Inference, is_elementwise
from distrag.trace.standins.operations import assigned
from distrag.trace.standins.stacking import column_view, matrix_view
from distrag.trace.table import find_entry
from distrag.trace.tree import leaves
from distrag.trace.types import Meta

_VIEWS = frozenset(
    {assigned, ak.with_field, ak.without_field, ak.zip, ak.unzip, ak.Array, ak.broadcast_arrays, ak.to_packed}
    | {ak.with_name, ak.with_parameter, ak.without_parameters}
    | {ak.flatten, ak.ravel, ak.unflatten, ak.to_regular, ak.from_regular, column_view, matrix_view}
)
_MAY_ALIAS = _VIEWS | {ak.mask, ak.firsts, ak.singletons, ak.pad_none, ak.drop_none, ak.fill_none}
_LAZY = frozenset({operator.getitem, assigned, ak.with_field, ak.without_field, ak.with_name, ak.Array})
# The number that each gives is never None, unless its type says so.
_TOTAL = frozenset({ak.sum, ak.prod, ak.any, ak.all, ak.count, ak.count_nonzero, ak.num, np.generic.astype})
_PURE_BEHAVIOURS = frozenset({"awkward", "vector", "coffea", "numpy"})


def typed_call(inference: Inference, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TypedCall:
    """Raises the errors that the types decide."""
    call = TypedCall(function, args, kwargs)
    try:
        if find_entry(function) is None:
            raise Unsupported(without_fused_form(function))
        call.results = inference.result_of(function, tuple(x.kind(1) if type(x) is Real else x for x in args), kwargs)
    except Unsupported as reason:
        call.obstacle = str(reason)
        return call
    given = leaves((args, {name: x for name, x in kwargs.items() if name != "behavior"}))
    operands, results = [x for x in given if isinstance(x, Meta)], leaves(call.results)
    if names := frozenset().union(*[meta.names for meta in (*operands, *results)]):
        own = [meta.example.behavior for meta in (*operands, *results) if meta.names]
        call.tables = tuple({id(table): table for table in (ak.behavior, *own) if table is not None}.values())
        call.runs_users_code = not all(map(_is_pure, _overrides(function, names, call.tables)))
    call.fields = frozenset(x for x in given if isinstance(x, str))
    call.is_awaited = any(_is_awaited(function, operands, meta) for meta in results)
    call.needs_origin = getattr(function, "needs_origin", False)
    call.assigns_field = function in (assigned, ak.with_field)
    call.is_lazy = function in _LAZY and all(meta.has_records for meta in results)
    call.is_view, call.may_alias = function in _VIEWS, function in _MAY_ALIAS
    if function is operator.getitem:
        where = args[1] if isinstance(args[1], tuple) else (args[1],)
        others = [x for x in where if not _names_fields(x)]
        call.selects_fields, call.takes_a_row = not others, type(args[1]) is int
        takes_rows = len(others) == 1 and isinstance(others[0], (slice, int)) and not results[0].is_scalar
        call.is_view = not others or takes_rows
        call.may_alias = call.is_view or not operands[0].is_flat
    return call


def _names_fields(index: Any) -> bool:
    return isinstance(index, str) or (isinstance(index, list) and bool(index) and isinstance(index[0], str))


def _is_awaited(function: Any, operands: list[Meta], result: Meta) -> bool:
    if not result.is_scalar:
        return False
    if result.is_record or result.has_options or function is operator.getitem:
        return True
    # The typetracer overlooks some of the ways in which missing values make a missing result.
    return function not in _TOTAL and any(meta.has_options for meta in operands)


def _overrides(function: Any, names: frozenset[str], tables: tuple[Any, ...]) -> Iterator[Any]:
    heads = (function, np.ufunc) if is_elementwise(function) else (function,)
    for table in tables:
        for key, override in list(table.items()):
            if isinstance(key, tuple) and key[0] in heads and not names.isdisjoint(key[1:]):
                yield override


def _is_pure(override: Any) -> bool:
    if isinstance(override, functools.partial):
        return all(map(_is_pure, filter(callable, (override.func, *override.args))))
    module = getattr(override, "__module__", None) or type(override).__module__
    return module.partition(".")[0] in _PURE_BEHAVIOURS
