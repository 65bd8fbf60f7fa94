"""Building, taking apart and naming records."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import awkward as ak

from distrag.compiler.ir import lists
from distrag.compiler.ir.expr import Unsupported
from distrag.compiler.ir.values import Lst, Opt, Rec, Scope, Value, Void, lazy_record, record
from distrag.trace.table import Operation, lowers
from distrag.trace.traversal import Broadcast, depth, through

GROUP = "Records"


def project(scope: Scope, value: Value, fields: Sequence[Any]) -> Value:
    """Select fields, one level of records for each entry. An entry is a name or a list of names."""
    if not fields or isinstance(value, Void):
        return value
    if isinstance(value, Rec):
        head, rest = fields[0], fields[1:]
        if isinstance(head, str):
            return project(scope, value[head], rest)
        # A tuple's slots are numbered anew.
        names = [str(k) for k in range(len(head))] if value.is_tuple else head
        chosen = dict(zip(names, head, strict=True))
        return lazy_record(chosen, lambda key: project(scope, value[chosen[key]], rest))
    if isinstance(value, Lst):
        return lists.mapped(scope, value, lambda inner, item: project(inner, item, fields))
    result = through(scope, value, lambda inner, item: project(inner, item, fields))
    if result is None:
        raise Unsupported("only some of the array has this field")
    return result


def named(arrays: Any) -> dict[str, Any]:
    return dict(arrays) if isinstance(arrays, Mapping) else {str(k): array for k, array in enumerate(arrays)}


@lowers(
    ak.zip,
    GROUP,
    "ak.zip({'a': e.x, 'b': e.n, 'c': 1})",
    "ak.zip([e.x, e.y], depth_limit=1)",
    "ak.zip([e.some, e.n], optiontype_outside_record=True)",
)
def _zip(
    op: Operation,
    arrays: Any,
    depth_limit: int | None = None,
    *,
    right_broadcast: bool = False,
    optiontype_outside_record: bool = False,
    **_: Any,
) -> Value:
    fields = {key: op.value(array) for key, array in named(arrays).items()}

    def action(scope: Scope, items: list[Any], level: int) -> Value | None:
        if level != depth_limit and any(map(depth, items)):
            return None
        if optiontype_outside_record and any(isinstance(item, Opt) for item in items):
            return None
        return record(dict(zip(fields, items, strict=True)))

    return Broadcast(action, right_broadcast)(op.scope, list(fields.values()))


@lowers(ak.unzip, GROUP, "ak.unzip(e.jets)", "ak.unzip(e.x)")
def _unzip(op: Operation, array: Any, *, how: type = tuple, **_: Any) -> Any:
    value, keys = op.value(array), op.meta(array).example.fields
    fields = {key: project(op.scope, value, [key]) for key in keys} if keys else {"0": value}
    return fields if how is dict else tuple(fields.values())


def _with_field(scope: Scope, base: Value, what: Value, path: Sequence[str | None]) -> Value:
    if len(path) > 1:
        what = _with_field(scope, project(scope, base, path[:1]), what, path[1:])

    def action(_: Scope, items: list[Any], level: int) -> Value | None:
        old, new = items
        if not isinstance(old, Rec):
            return None
        return replace(old, fields={**old.fields, str(len(old.fields)) if path[0] is None else path[0]: lambda: new})

    return Broadcast(action, right=False)(scope, [base, what])


@lowers(
    ak.with_field,
    GROUP,
    "ak.with_field(e.jets, e.n, 'pt')",
    "ak.with_field(e, e.x * 2, ('jets', 'new'))",
    "ak.with_field(e.jets, 1)",
)
def lower_with_field(op: Operation, array: Any, what: Any, where: Any = None, **_: Any) -> Value:
    path = [where] if where is None or isinstance(where, str) else list(where)
    return _with_field(op.scope, op.value(array), op.value(what), path)


@lowers(
    ak.without_field, GROUP, "ak.without_field(e.jets, 'eta')", "ak.without_field(e, ('jets', 'pt'))", limit="tuples"
)
def _without_field(op: Operation, array: Any, where: Any, **_: Any) -> Value:
    def remove(scope: Scope, value: Value, path: Sequence[str]) -> Value:
        if isinstance(value, Lst):
            return lists.mapped(scope, value, lambda inner, item: remove(inner, item, path))
        if not isinstance(value, Rec):
            return through(scope, value, lambda inner, item: remove(inner, item, path)) or value
        if value.is_tuple:
            raise Unsupported("tuples")
        keys = [key for key in value.fields if key != path[0] or len(path) > 1]
        return lazy_record(keys, lambda key: remove(scope, value[key], path[1:]) if key == path[0] else value[key])

    return remove(op.scope, op.value(array), [where] if isinstance(where, str) else list(where))


def _same_values(op: Operation, array: Any, *_: Any, **__: Any) -> Value:
    """The result's type carries the whole change."""
    return op.value(array)


lowers(ak.with_name, GROUP, "ak.with_name(e.jets, 'Jet')")(_same_values)
lowers(ak.with_parameter, GROUP, "ak.with_parameter(e.x, 'unit', 'GeV')")(_same_values)
lowers(ak.without_parameters, GROUP, "ak.without_parameters(e.words)")(_same_values)
lowers(ak.to_packed, "Structure", "ak.to_packed(e.some[:, 1:])")(_same_values)
lowers(ak.copy, "Structure", "ak.copy(e.jets)")(_same_values)
lowers(ak.from_regular, "Structure", "ak.from_regular(e.grid) + e.n")(_same_values)
