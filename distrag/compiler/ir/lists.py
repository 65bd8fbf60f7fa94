"""The few things that can be done with a list. Every Awkward operation is defined on these."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from distrag.compiler.ir import loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, Unsupported, memo, node
from distrag.compiler.ir.loops import Guard, Loop, Steps
from distrag.compiler.ir.values import (
    Failure,
    Lst,
    Num,
    Opt,
    Rec,
    Scope,
    Union,
    Value,
    Void,
    lazy_record,
    optional,
    substitute,
    unwrap,
)

OUT_OF_RANGE = Failure(IndexError, "index out of range: attempted to get index {0} of a list of length {1}")
# From so many reads of one array on, an item is stored. Three steps that each read a list twice make so many.
_MANY_PLACES = 8


def tabulated(scope: Scope, length: Expr, item: Callable[[Scope, Expr], Value], size: int | None = None) -> Lst:
    """The list `item(0), ..., item(length - 1)`."""
    return Lst((loops.upto(scope.level, length),), item(scope.upto(length), scope.next), size)


def single(scope: Scope, value: Value) -> Lst:
    return tabulated(scope, s.ONE, lambda *_: value, size=1)


def mapped(scope: Scope, lst: Lst, function: Callable[[Scope, Value], Value]) -> Lst:
    lst = scope.open(lst)
    return replace(lst, item=function(scope.inside(lst.steps), lst.item))


def filtered(lst: Lst, keep: Expr, item: Value) -> Lst:
    return Lst(loops.guarded(lst.steps, keep), item, count=lst.count if keep is s.TRUE else None)


def is_dense(steps: Steps) -> bool:
    """Whether the one loop variable is the position in the list."""
    first = steps[0]
    return len(steps) == 1 and isinstance(first, Loop) and first.start is s.ZERO and first.stop is first.extent


def length(lst: Lst) -> Expr:
    if lst.size is not None and lst.size >= 0:
        return s.const(lst.size)
    return loops.count(lst.steps) if lst.count is None else lst.count


def _coordinates(lst: Lst, position: Expr) -> dict[int, Expr]:
    """The loop variables at a position."""
    ranges = [step for step in lst.steps if isinstance(step, Loop)]
    own = sum(1 << loop.level for loop in ranges)
    parts = [expr for step in lst.steps for expr in step if isinstance(expr, Expr)]
    if all(loop.start is s.ZERO for loop in ranges) and not any(expr.free & own for expr in parts):
        found = {}
        for loop in ranges[:0:-1]:
            found[loop.level], position = s.mod(position, loop.stop), s.floor_div(position, loop.stop)
        return {ranges[0].level: position, **found}
    total = length(lst)
    capacity = ranges[0].extent if len(ranges) == 1 and not ranges[0].extent.free & own else total
    return {loop.level: s.load(loops.table(lst.steps, s.var(loop.level), capacity), position, total) for loop in ranges}


def _most_places(expr: Expr, level: int) -> int:
    """At how many places that depend on a variable the expression reads one array."""
    known = memo("most places")
    if (expr, level) not in known:
        reads = {part.args[:2] for part in loops.dependents([expr], 1 << level) if part.op == "load"}
        known[expr, level] = max(Counter(array for array, _ in reads if array.op != "data").values(), default=0)
    found: int = known[expr, level]
    return found


def _stored(steps: Steps, item: Value) -> Value:
    """The item of a dense list, read from a table wherever it is itself made of many items of another list.

    Each position that a list is read at gets a copy of its item. Without tables, a chain of such steps would
    double the source at each.
    """
    (loop,) = steps
    assert isinstance(loop, Loop)

    def stored(expr: Expr) -> Expr:
        if expr.op == "rank" or _most_places(expr, loop.level) < _MANY_PLACES:
            return expr
        return s.load(loops.table(steps, expr, loop.stop), s.var(loop.level), loop.stop)

    if isinstance(item, Num):
        return Num(stored(item.expr))
    if isinstance(item, Opt):
        return Opt(stored(item.valid), _stored(steps, item.value))
    return item.map(lambda field: _stored(steps, field)) if isinstance(item, Rec) else item


def at(scope: Scope, lst: Lst, position: Expr) -> Value:
    """The item at a position. Outside the list it is some harmless value."""
    if is_position_in(position, lst):
        point = position.args[2:]
    elif position is s.ZERO and not is_dense(lst.steps) and lst.count is None:
        point = tuple(loops.pick("first", lst.steps)[1])
    else:
        # A table would spare nothing for one item, nor for the rows in their own order.
        is_copied = is_dense(lst.steps) and position.free and position is not s.var(loops.FIRST_LEVEL)
        item = _stored(lst.steps, lst.item) if is_copied else lst.item
        return substitute(item, _coordinates(lst, position), scope.level)
    return substitute(
        lst.item, {v.attr: p for v, p in zip(loops.variables(lst.steps), point, strict=True)}, scope.level
    )


def first(scope: Scope, lst: Lst) -> Opt:
    plain = is_dense(lst.steps) or lst.count is not None
    return optional(s.lt(0, length(lst)) if plain else loops.pick("first", lst.steps)[0], at(scope, lst, s.ZERO))


def dense(scope: Scope, lst: Lst) -> Lst:
    """The same list as one plain loop."""
    lst = scope.open(lst)
    if is_dense(lst.steps):
        return lst
    return replace(tabulated(scope, length(lst), lambda inner, k: at(inner, lst, k), lst.size), text=lst.text)


def _shape(lst: Lst) -> Expr:
    return loops.yields(lst.steps, *loops.variables(lst.steps))


def position_of(lst: Lst, point: Sequence[Expr]) -> Expr:
    """The position of a point of the domain. It remembers the point, so indexing with it costs nothing."""
    if is_dense(lst.steps):
        position = point[0]
    else:
        before = s.FALSE
        for variable, value in zip(loops.variables(lst.steps)[::-1], point[::-1], strict=True):
            before = s.either(s.lt(variable, value), s.both(s.eq(variable, value), before))
        position = loops.count(loops.guarded(lst.steps, before))
    return node("rank", s.INDEX, (position, _shape(lst), *point))


def is_position_in(position: Expr, lst: Lst) -> bool:
    return position.op == "rank" and position.args[1] is _shape(lst)


def indexed(scope: Scope, lst: Lst, index: Expr) -> Value:
    """`lst[index]` as Python means it: negative from the end, and an error outside."""
    index, total = s.cast(index, s.INDEX), length(lst)
    in_loop = index.op == "var" and any(
        isinstance(step, Loop) and step.level == index.attr and step.extent is total for step in scope.steps
    )
    # A check of a sorted position would have every row sorted, also those that the cuts drop.
    origin = loops.origin_of(index)
    if in_loop or is_position_in(index, lst) or (origin and origin.extent is total):
        return at(scope, lst, index)
    position = s.select(s.lt(index, 0), s.add(index, total), index)
    scope.require(s.both(s.le(0, position), s.lt(position, total)), OUT_OF_RANGE, index, total)
    return at(scope, lst, position)


def joined(scope: Scope, lst: Lst) -> Lst:
    """A list of lists as one list. Missing lists count as empty."""
    lst = scope.open(lst)
    steps, inner = lst.steps, lst.item
    if isinstance(inner, Union):
        inner = unified(scope.inside(steps), inner)
    if isinstance(inner, Opt):
        steps, inner = loops.guarded(steps, inner.valid), inner.value
    if isinstance(inner, Void):
        return Lst((*steps, Guard(s.FALSE)), inner)
    if not isinstance(inner, Lst):
        raise Unsupported("flattening items that are not all lists")
    inside = scope.inside(steps)
    inner = inside.open(inner)
    if inner.steps == (loops.upto(inside.level, s.ONE),):  # as after `keepdims`, so it stays on the outer domain
        return Lst(steps, at(inside, inner, s.ZERO))
    return Lst(steps + inner.steps, inner.item)


def unified(scope: Scope, union: Union) -> Lst:
    """A union of lists as one list of a union. Missing lists count as empty."""
    total, parts = s.ZERO, []
    for k, variant in enumerate(union.variants):
        valid, lst = unwrap(variant)
        lst = unified(scope, lst) if isinstance(lst, Union) else lst
        if not isinstance(lst, (Lst, Void)):
            raise Unsupported("flattening items that are not all lists")
        parts.append(lst)
        total = s.select(s.both(has_tag(union, k), valid), length(lst), total) if isinstance(lst, Lst) else total

    def item(inner: Scope, k: Expr) -> Value:
        return Union(union.tag, tuple(at(inner, part, k) if isinstance(part, Lst) else part for part in parts))

    return tabulated(scope, total, item)


def concatenated(scope: Scope, head: Lst, tail: Lst) -> Lst:
    border = length(head)

    def item(inner: Scope, k: Expr) -> Value:
        return choose(s.lt(k, border), at(inner, head, k), at(inner, tail, s.sub(k, border)))

    return tabulated(scope, s.add(border, length(tail)), item)


def all_concatenated(scope: Scope, parts: Sequence[Lst]) -> Lst:
    """By halves, so that an item is found in few steps, and the code is not nested as deeply as there are parts."""
    if len(parts) == 1:
        return parts[0]
    half = (len(parts) + 1) // 2
    return concatenated(scope, all_concatenated(scope, parts[:half]), all_concatenated(scope, parts[half:]))


def choose(condition: Expr, a: Value, b: Value) -> Value:
    """`a if condition else b`, as a union until the result's type says how the two are stored."""
    if condition.op == "const":
        return a if condition.attr else b
    return Union(s.select(condition, 0, 1), (a, b))


def has_tag(union: Union, k: int) -> Expr:
    tag = union.tag
    if tag.op == "select" and tag.args[1:] == (s.ZERO, s.ONE):
        return (tag.args[0], s.negate(tag.args[0]))[k] if k < 2 else s.FALSE
    return s.eq(tag, k)


def blend(scope: Scope, condition: Expr, a: Value, b: Value) -> Value:
    """`a if condition else b`, for two values of one type."""
    if isinstance(a, Void) or isinstance(b, Void):
        return b if isinstance(a, Void) else a
    if isinstance(a, Num) and isinstance(b, Num):
        return Num(s.select(condition, a.expr, b.expr))
    if isinstance(a, Opt) and isinstance(b, Opt):
        if s.FALSE in (a.valid, b.valid):
            return Opt(s.select(condition, a.valid, b.valid), b.value if a.valid is s.FALSE else a.value)
        return Opt(s.select(condition, a.valid, b.valid), blend(scope, condition, a.value, b.value))
    if isinstance(a, Rec) and isinstance(b, Rec):
        left, right = a, b
        return replace(
            a, fields=lazy_record(a.fields, lambda key: blend(scope, condition, left[key], right[key])).fields
        )
    if isinstance(a, Union) and isinstance(b, Union):
        variants = tuple(blend(scope, condition, x, y) for x, y in zip(a.variants, b.variants, strict=True))
        return Union(s.select(condition, a.tag, b.tag), variants)
    assert isinstance(a, Lst) and isinstance(b, Lst)
    a, b = scope.open(a), scope.open(b)
    if a.steps != b.steps:
        a, b = dense(scope, a), dense(scope, b)
        a = replace(a, steps=(loops.upto(scope.level, s.select(condition, length(a), length(b))),), count=None)
    return replace(a, item=blend(scope.inside(a.steps), condition, a.item, b.item))


def same_text(scope: Scope, a: Lst, b: Lst) -> Expr:
    x, y = _bytes(scope, a, b)
    every = loops.fold("logical_and", (loops.upto(scope.level, length(a)),), s.eq(x, y))
    return s.both(s.eq(length(a), length(b)), every)


def text_precedes(scope: Scope, a: Lst, b: Lst) -> Expr:
    x, y = _bytes(scope, a, b)
    differ, (k,) = loops.pick("first", (loops.upto(scope.level, s.least(length(a), length(b))), Guard(s.ne(x, y))))
    return s.select(differ, loops.substitute(s.lt(x, y), {scope.level: k}), s.lt(length(a), length(b)))


def _bytes(scope: Scope, *texts: Lst) -> list[Expr]:
    items = [dense(scope, text).item for text in texts]
    return [item.expr if isinstance(item, Num) else s.const(0, "uint8") for item in items]
