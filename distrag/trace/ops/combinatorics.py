"""Combinations and products. They are loop nests: no pair is ever stored."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import awkward as ak

from distrag.compiler.ir import lists, loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Unsupported
from distrag.compiler.ir.loops import Loop
from distrag.compiler.ir.values import RUNTIME_SIZE, Lst, Num, Opt, Rec, Scope, Value, is_list, optional, record, unwrap
from distrag.trace.ops.records import named
from distrag.trace.table import Operation, lowers
from distrag.trace.traversal import Broadcast, at_axis

GROUP = "Combinations"
_RECORDS = "records above the axis"
_UNEVEN = "at axis 0, `nested` that leaves out a later array"
_LIMIT = f"{_RECORDS}; {_UNEVEN}"


def _combinations(
    positions: bool,
    op: Operation,
    array: Any,
    n: int,
    *,
    replacement: bool = False,
    axis: Any = 1,
    fields: Any = None,
    **_: Any,
) -> Value:
    def combine(scope: Scope, lst: Lst) -> Value:
        if lst.size == RUNTIME_SIZE and not scope.is_top:  # Awkward's typetracer takes it for size 0
            raise Unsupported("a regular dimension whose size is not known")
        lst = lists.dense(scope, lst)
        total, gap = lists.length(lst), 0 if replacement else 1
        steps: loops.Steps = ()
        count = s.ONE
        for k in range(n):
            start = s.add(s.var(scope.level + k - 1), gap) if k else s.ZERO
            steps += (Loop(scope.level + k, start, s.sub(total, gap * (n - 1 - k)), total),)
            factor = s.add(total, k) if replacement else s.greatest(s.sub(total, k), 0)
            count = s.floor_div(s.mul(count, factor), k + 1)
        items = [Num(v) if positions else lists.at(scope.inside(steps), lst, v) for v in loops.variables(steps)]
        return Lst(steps, record(dict(zip(fields or map(str, range(n)), items, strict=True))), count=count)

    return at_axis(op.scope, op.value(array), op.any_axis(array, axis), combine)


lowers(
    ak.combinations,
    GROUP,
    "ak.combinations(e.jets[e.jets.pt > 10], 2, fields=['a', 'b'])",
    "ak.combinations(e.x, 3, replacement=True)",
    "ak.combinations(e.deep, 2, axis=2)",
    "ak.combinations(e.n, 2, axis=0)",
)(partial(_combinations, False))
lowers(ak.argcombinations, GROUP, "ak.argcombinations(e.some, 2)")(partial(_combinations, True))


def _cartesian(positions: bool, op: Operation, arrays: Any, axis: Any = 1, *, nested: Any = None, **_: Any) -> Value:
    given = named(arrays)
    keys = list(given)
    axis = op.axis(given[keys[0]], axis)
    splits = keys[:-1] if nested is True else [key if isinstance(arrays, Mapping) else str(key) for key in nested or ()]
    if axis == 0 and set(splits) != set(keys[len(keys) - 1 - len(splits) : -1]):
        # Awkward then makes groups as long as the next array, not as the product of all that follow.
        raise Unsupported(_UNEVEN)

    def product(scope: Scope, rest: list[Any], chosen: list[Value]) -> Value:
        if not rest:
            return record(dict(zip(keys, chosen, strict=True)))
        # A group is missing if its first list is. Any later one that is missing counts as empty.
        if isinstance(first := rest[0], Opt):
            return optional(first.valid, product(scope, [first.value, *rest[1:]], chosen))
        steps: loops.Steps = ()
        factors = []
        while rest:
            inner = scope.inside(steps)
            valid, factor = unwrap(rest[0])
            assert isinstance(factor, Lst)
            lst = replace(lists.dense(inner, factor), item=Num(inner.next)) if positions else inner.open(factor)
            lst = lst if valid is s.TRUE else lists.filtered(lst, valid, lst.item)
            steps, chosen, rest = steps + lst.steps, [*chosen, lst.item], rest[1:]
            factors.append(lists.length(lst))
            if keys[len(chosen) - 1] in splits:
                break
        return Lst(steps, product(scope.inside(steps), rest, chosen), count=reduce(s.mul, factors))

    def action(scope: Scope, items: list[Any], level: int) -> Value | None:
        if level != axis:
            return None
        there = [unwrap(item)[1] for item in items]
        if any(isinstance(item, Rec) for item in there):
            raise Unsupported(_RECORDS)
        return product(scope, items, []) if all(map(is_list, there)) else None

    return Broadcast(action, right=False)(op.scope, [op.value(array) for array in given.values()])


lowers(
    ak.cartesian,
    GROUP,
    "ak.cartesian({'a': e.jets, 'b': e.y[e.y > 0]}, nested=True)",
    "ak.cartesian([e.x, e.jets, e.y], nested=[1])",
    "ak.cartesian([e.some, e.y])",
    "ak.cartesian([e.deep, e.deep], axis=2)",
    limit=_LIMIT,
)(partial(_cartesian, False))
lowers(ak.argcartesian, GROUP, "ak.argcartesian([e.x[e.x > 0], e.y])", limit=_LIMIT)(partial(_cartesian, True))
