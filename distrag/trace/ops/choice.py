"""`ak.where`, which treats missing values unlike any other broadcast."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import awkward as ak

from distrag.compiler.ir import lists
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Unsupported
from distrag.compiler.ir.ufuncs import truth
from distrag.compiler.ir.values import Lst, Num, Opt, Rec, Scope, Union, Value, is_list, optional, unwrap
from distrag.trace.ops.elementwise import GROUP
from distrag.trace.table import Operation, lowers
from distrag.trace.traversal import Broadcast, at_leaves, depth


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


def _action(scope: Scope, items: list[Any], level: int) -> Value | None:
    test, a, b = items
    if isinstance(test, Num):
        return lists.choose(truth(test.expr), a, b)
    if any(isinstance(x, Union) for x in items):
        return None
    if isinstance(test, Opt) and isinstance(test.value, Num):
        if any(isinstance(unwrap(x)[1], Rec) for x in (a, b)):
            # Whether Awkward masks a record or each of its fields depends on the layout.
            raise Unsupported("choosing records by a condition with missing values")

        def masked(x: Value) -> Value:
            valid, inner = unwrap(optional(test.valid, x))
            return at_leaves(scope, inner, lambda _, leaf: optional(valid, leaf)) if depth(x) else Opt(valid, inner)

        return lists.choose(truth(test.value.expr), masked(a), masked(b))
    if any(isinstance(x, Opt) and is_list(x.value) for x in items):
        return _BROADCAST(scope, _unmasked(scope, items), level)
    if isinstance(test, (Opt, Rec)):
        raise Unsupported("a condition that is not made of numbers")
    return None


_BROADCAST = Broadcast(_action, keep_options=True)


@lowers(
    ak.where,
    GROUP,
    "ak.where(e.x > 0, e.x, e.n)",
    "ak.where(e.n > 1, e.x, e.y)",
    "ak.where(ak.drop_none(e.some, axis=0) > 0, 1, 0.5)",
    "ak.where(e.x > 0, ak.mask(e.x, e.n > 1), 0)",
    "np.where(e.n > 1, e.n, e.x)",
    limit="one argument; records with a condition that has missing values",
)
def _where(op: Operation, condition: Any, *choices: Any, **options: Any) -> Value:
    if len(choices) != 2:
        raise Unsupported("ak.where with one argument")
    return _BROADCAST(op.scope, [op.value(x) for x in (condition, *choices)])
