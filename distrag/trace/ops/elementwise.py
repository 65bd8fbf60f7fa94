"""Ufuncs, and the other operations that work number by number."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import awkward as ak
import numpy as np
from awkward.types import RecordType, Type, UnionType

from distrag.columns import awkward_adapter as adapter
from distrag.compiler.ir import lists, ufuncs
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Unsupported
from distrag.compiler.ir.values import Lst, Num, Opt, Rec, Scope, Union, Value, is_list
from distrag.trace.numbers import Number, as_expr
from distrag.trace.ops.overrides import behavior_of, call_override
from distrag.trace.table import FINDERS, Entry, Operation, is_number, lowers, text_constant
from distrag.trace.traversal import Broadcast, at_leaves, elementwise, number
from distrag.trace.types import Meta, field_names, leaf_type

GROUP = "Number by number"


def operands(op: Operation, args: Any) -> list[Any]:
    """Python's numbers stay as they are, because they adapt to the type of the arrays."""
    return [x if is_number(x) else op.value(x) for x in args]


def formula(op: Operation, function: Callable[..., Any], args: Any, output: int | None = None) -> Value:
    """Broadcast the arguments, and call a function of NumPy numbers on them."""

    def apply(scope: Scope, items: list[Any]) -> Value:
        result = function(*[Number(scope, number(x)) if isinstance(x, Value) else x for x in items])
        return Num(as_expr(result if output is None else result[output]))

    return elementwise(op.scope, operands(op, args), apply)


def lower_ufunc(ufunc: Any, op: Operation, *args: Any, **kwargs: Any) -> Any:
    if kwargs:
        raise Unsupported(f"the argument {next(iter(kwargs))}")
    values = operands(op, args)
    metas = [op.meta(x) if isinstance(x, (ak.Array, np.ndarray, list)) and not is_number(x) else None for x in args]
    if any(meta.has_list_behaviour for meta in metas if meta):
        raise Unsupported("lists with behaviours")

    def action(output: int, scope: Scope, items: list[Any], level: int) -> Value | None:
        if any(isinstance(x, (Opt, Union)) or is_list(x) for x in items):
            return None
        if any(isinstance(x, Rec) for x in items):
            return _overridden(op, scope, ufunc, items, metas)
        if any(isinstance(x, Lst) for x in items):
            if ufunc not in (np.equal, np.not_equal) or not all(isinstance(x, Lst) for x in items):
                raise Unsupported("strings are only compared with strings, by == and !=")
            same = lists.same_text(scope, *items)
            return Num(same if ufunc is np.equal else s.negate(same))
        return Num(ufuncs.apply_ufunc(scope, ufunc, [number(x) if isinstance(x, Value) else x for x in items])[output])

    results = tuple(Broadcast(partial(action, k))(op.scope, values) for k in range(ufunc.nout))
    return results if ufunc.nout > 1 else results[0]


def _alternative(item: Type, value: Value) -> Type:
    """In a union, as of electrons and muons, the type of this record, if its name and fields tell."""
    if not isinstance(item, UnionType) or not isinstance(value, Rec):
        return item
    records = [x for x in map(leaf_type, item.contents) if isinstance(x, RecordType)]
    found = [x for x in records if (x.parameter("__record__"), set(field_names(x))) == (value.name, set(value.fields))]
    return found[0] if len(found) == 1 else item


def _type_of(item: Any, meta: Meta | None) -> Type | None:
    """That of an item of the array that has this `meta`, or of a computed number. A plain number has none."""
    if meta is not None:
        return _alternative(leaf_type(meta.item), item)
    return ak.types.NumpyType(item.expr.dtype) if isinstance(item, Num) else None


def _overridden(op: Operation, scope: Scope, ufunc: Any, items: list[Any], metas: list[Any]) -> Value:
    types = [_type_of(x, meta) for x, meta in zip(items, metas, strict=True)]
    names = [
        x.name if isinstance(x, Rec) else np.dtype(number(x).dtype).type if isinstance(x, Value) else type(x)
        for x in items
    ]
    behavior = behavior_of([meta for meta in metas if meta])
    override = adapter.find_ufunc(behavior, (ufunc, *names))
    if override is None or ufunc.nout > 1 or any(isinstance(kind, UnionType) for kind in types):
        raise Unsupported("no behaviour defines it for exactly these records")
    return call_override(op, scope, override, items, types, behavior)


FINDERS.append(lambda f: Entry(partial(lower_ufunc, f)) if ufuncs.is_known(f) else None)


def _numbers(op: Operation, array: Any, function: Callable[[Any], Any]) -> Value:
    return at_leaves(
        op.scope,
        op.value(array),
        lambda scope, x: Num(as_expr(function(Number(scope, x.expr)))) if isinstance(x, Num) else x,
    )


@lowers(ak.nan_to_num, GROUP, "ak.nan_to_num(e.odd)", "ak.nan_to_num(e.odd, nan=e.n, posinf=9)")
def _nan_to_num(
    op: Operation, array: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None, **_: Any
) -> Value:
    given = {key: value for key, value in {"nan": nan, "posinf": posinf, "neginf": neginf}.items() if value is not None}
    if all(map(is_number, given.values())):
        return _numbers(op, array, partial(np.nan_to_num, **given))
    return formula(
        op, lambda x, *rest: np.nan_to_num(x, **dict(zip(given, rest, strict=True))), (array, *given.values())
    )


@lowers(ak.isclose, GROUP, "ak.isclose(e.odd, 3.0)", "ak.isclose(e.odd, e.odd * 1.5, rtol=0.4, equal_nan=True)")
def _isclose(
    op: Operation, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False, **_: Any
) -> Value:
    typed = [np.asarray(x)[()] if is_number(x) else x for x in (a, b)]
    return formula(op, partial(np.isclose, rtol=rtol, atol=atol, equal_nan=equal_nan), typed)


@lowers(ak.round, GROUP, "ak.round(e.x * 1.3)", "np.round(e.jets, 1)", "ak.round(e.y * 7, -1)", limit="Booleans")
def _round(op: Operation, array: Any, decimals: int = 0, out: None = None, **_: Any) -> Value:
    return _numbers(op, array, partial(np.round, decimals=decimals))


@lowers(ak.values_astype, GROUP, "ak.values_astype(e.x, 'int16')", "ak.values_astype(e.jets, bool)")
def _astype(op: Operation, array: Any, *_: Any, **__: Any) -> Value:
    return op.value(array)


lowers(np.generic.astype, GROUP, "ak.sum(e.y).astype('float32')")(_astype)


def _like(op: Operation, array: Any, fill_value: Any, *, text: str | None = None, dtype: Any = None, **_: Any) -> Value:
    if not is_number(fill_value):
        raise Unsupported("a fill value that is not a number")

    def filled(scope: Scope, x: Value) -> Value:
        if not isinstance(x, Lst):
            fill = number(op.value(fill_value))
            # In a union, the dtype tells which alternative this is.
            return Num(s.cast(fill, x.expr.dtype) if dtype is None and isinstance(x, Num) else fill)
        if dtype is not None:
            raise Unsupported("strings with a dtype")
        return text_constant(str(fill_value) if text is None else text)

    return at_leaves(op.scope, op.value(array), filled)


_LIKE_LIMIT = "strings with a dtype"
lowers(ak.full_like, GROUP, "ak.full_like(e.jets, 2.5)", "ak.full_like(e.words, 7)", limit=_LIKE_LIMIT)(_like)
lowers(ak.zeros_like, GROUP, "ak.zeros_like(e.some)", limit=_LIKE_LIMIT)(partial(_like, fill_value=0, text=""))
lowers(ak.ones_like, GROUP, "ak.ones_like(e.x, dtype='uint8')", limit=_LIKE_LIMIT)(partial(_like, fill_value=1))


@lowers(
    ak.broadcast_arrays,
    GROUP,
    "ak.broadcast_arrays(e.n, e.x, 2)",
    "ak.broadcast_arrays(e.jets, e.n)",
    limit="`left_broadcast=False`",
)
def _broadcast_arrays(
    op: Operation, *arrays: Any, depth_limit: int | None = None, right_broadcast: bool = True, **options: Any
) -> list[Value]:
    if not options.get("left_broadcast", True):
        raise Unsupported("left_broadcast=False")

    def action(k: int, scope: Scope, items: list[Any], level: int) -> Value | None:
        done = level == depth_limit or not any(isinstance(x, (Opt, Union)) or is_list(x) for x in items)
        return items[k] if done else None

    values = [op.value(x) for x in arrays]
    return [Broadcast(partial(action, k), right_broadcast)(op.scope, values) for k in range(len(values))]
