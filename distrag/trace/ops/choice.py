"""`ak.where`, which treats missing values unlike any other broadcast."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import awkward as ak
from awkward.types import NumpyType, OptionType, RecordType, Type

from distrag.compiler.ir import lists
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Unsupported
from distrag.compiler.ir.ufuncs import truth
from distrag.compiler.ir.values import Lst, Num, Opt, Rec, Scope, Union, Value, is_list, optional, unwrap
from distrag.trace.ops.elementwise import GROUP
from distrag.trace.table import Operation, lowers
from distrag.trace.traversal import Broadcast, at_leaves
from distrag.trace.types import parts


def _unmasked(scope: Scope, items: list[Value]) -> list[Value]:
    """Awkward keeps no missing list here, but masks its items. Such a list takes the length of those beside it."""
    pairs = [(valid, scope.open(x)) for valid, x in map(unwrap, items) if isinstance(x, Lst) and not x.text]
    leading = [(valid, lst) for valid, lst in pairs if lst.size != 1] or pairs
    shared = all(lst.steps == leading[0][1].steps for _, lst in leading)
    total = lists.length(leading[0][1])
    for valid, lst in leading:
        total = s.select(valid, lists.length(lst), total)

    def unmasked(item: Value) -> Value:
        if not isinstance(item, Opt) or not isinstance(item.value, Lst) or item.value.text:
            return item
        lst = scope.open(item.value)
        if not shared and lst.size is None:
            own = lst
            length = s.select(item.valid, lists.length(own), total)
            lst = lists.tabulated(scope, length, lambda inner, k: lists.at(inner, own, k))
        return replace(lst, item=optional(item.valid, lst.item))

    return [unmasked(item) for item in items]


def _action(masks_fields: bool, scope: Scope, items: list[Any], level: int) -> Value | None:
    test, a, b = items
    if isinstance(test, Num):
        return lists.choose(truth(test.expr), a, b)
    if any(isinstance(x, Union) for x in items):
        return None
    if isinstance(test, Opt) and isinstance(test.value, Num):
        records = [x for x in (a, b) if isinstance(unwrap(x)[1], Rec)]
        if records and not (masks_fields and len(records) == 2):
            raise Unsupported("choosing such records by a condition with missing values")

        def masked(x: Value) -> Value:
            valid, inner = unwrap(optional(test.valid, x))
            return at_leaves(scope, inner, lambda _, leaf: optional(valid, leaf))

        return lists.choose(truth(test.value.expr), masked(a), masked(b))
    if any(isinstance(x, Opt) and is_list(x.value) for x in items):
        return _broadcast(masks_fields)(scope, _unmasked(scope, items), level)
    if isinstance(test, (Opt, Rec)):
        raise Unsupported("a condition that is not made of numbers")
    return None


def _broadcast(masks_fields: bool) -> Broadcast:
    return Broadcast(partial(_action, masks_fields), keep_options=True)


def _masks_fields(result: Type) -> bool:
    """Whether Awkward masks each field of these records, as it does for most layouts, and all fields are numbers.

    A list in a missing record would get the length of whatever lies beneath the mask.
    """
    masked = [x.content for x in parts(result) if isinstance(x, OptionType)]
    fields = [field for x in parts(result) if isinstance(x, RecordType) for field in x.contents]
    return all(isinstance(x, NumpyType) for x in masked) and all(isinstance(x, OptionType) for x in fields)


@lowers(
    ak.where,
    GROUP,
    "ak.where(e.x > 0, e.x, e.n)",
    "ak.where(e.n > 1, e.x, e.y)",
    "ak.where(ak.drop_none(e.some, axis=0) > 0, 1, 0.5)",
    "ak.where(e.x > 0, ak.mask(e.x, e.n > 1), 0)",
    "np.where(e.n > 1, e.n, e.x)",
    "ak.where(ak.firsts(e.x) > 0, ak.firsts(e.jets), ak.firsts(e.jets[:, 1:]))",
    limit="one argument; with a condition that has missing values, records that hold lists or records",
)
def _where(op: Operation, condition: Any, *choices: Any, **_: Any) -> Value:
    if len(choices) != 2:
        raise Unsupported("ak.where with one argument")
    return _broadcast(_masks_fields(op.result.item))(op.scope, [op.value(x) for x in (condition, *choices)])
