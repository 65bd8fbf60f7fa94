"""A row's sort, as kernels that write the keys of all rows for `segmented_sort`, and loads of what that gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from distrag.compiler.ir import loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, node, walk
from distrag.compiler.kernel import Kernel
from distrag.compiler.passes.body import Body
from distrag.gpu.codegen.kernel import build_kernel
from distrag.gpu.codegen.segmented.temporaries import Temporaries, is_needed, once_a_row

_ITEM = loops.FIRST_LEVEL + 1
_ROW = s.var(loops.FIRST_LEVEL)


class SegmentedSort(NamedTuple):
    """Two kernels and the temporaries that they write. Both add to a `tally`, which a `SortTally` names.

    `counting` writes the rows' `starts`, or else `counts`, whose scan those are. `writing` writes the `keys`, unless
    they lie in an input's `column` already. Where only the sorted values are used, they are the keys, and are sorted
    straight into the `output` that is to hold them, if there is one. Otherwise `positions` are sorted along.
    """

    counting: Kernel
    writing: Kernel | None
    tally: Expr
    counts: Expr | None
    starts: Expr
    keys: Expr
    positions: Expr | None = None
    is_ascending: bool = True
    column: Expr | None = None
    output: Expr | None = None


class SortTally(NamedTuple):
    """Values with `nans` among them cannot be sorted as they are, so their rows count as untidy."""

    items: int
    first_item: int  # in the column
    nans: int


def _value_and_direction(key: Expr) -> tuple[Expr, bool]:
    """What a sort's key stands for, and whether that ascends."""
    plain = key.args[2] if key.op == "select" else key
    is_ascending = plain.op != "invert"
    order_key = plain if is_ascending else plain.args[0]
    if order_key.op == "order_key" and key is s.select(s.is_nan(order_key.args[0]), 0, plain):
        return order_key.args[0], is_ascending
    return key, True


def _short_key(key: Expr) -> Expr:
    """One that sorts alike in half the passes, if the value has up to 32 bits."""
    x, is_ascending = _value_and_direction(key)
    if x.dtype.endswith("64"):
        return key
    sign = s.const(x.dtype.startswith(("int", "float")) << 31, "uint32")
    if s.is_float(x.dtype):
        bits = s.apply("reinterpret", x, dtype="uint32")
        ascending = s.select(s.lt(x, 0), s.apply("invert", bits), s.apply("bitwise_or", bits, sign))
    else:
        ascending = s.apply("bitwise_xor", s.cast(x, "uint32"), sign)
    return s.select(s.is_nan(x), 0, ascending if is_ascending else s.apply("invert", ascending))


def sortable(statements: Sequence[Expr]) -> list[Expr]:
    """The sorts of whole rows that wait for no other."""
    sorts = once_a_row(statements, "argsort")
    return [x for x in sorts if x.args[0].op == "table" and not once_a_row(x.args, "argsort")]


def without_sorts(body: Body, temporaries: Temporaries, assumes_tidy: bool) -> tuple[Body, list[SegmentedSort]]:
    steps = []
    while sorts := sortable(body.statements):
        sorter = _Sorter(sorts[0], body, temporaries)
        statements, step = sorter.by_values(assumes_tidy) or sorter.by_positions()
        # Where a sort is given up, its `starts` are left empty.
        is_tidy = s.both(body.is_tidy, s.lt(0, s.size(step.starts))) if assumes_tidy else body.is_tidy
        body = replace(body, statements=statements, is_tidy=is_tidy)
        steps.append(step)
    return body, steps


def _update(kind: str, target: Expr, index: Expr, value: Expr) -> Expr:
    return node("update", "void", (index, value), (kind, target))


class _Sorter:
    """The two ways to take one sort out of a body. Each gives the statements that are left, and the step."""

    def __init__(self, sort: Expr, body: Body, temporaries: Temporaries) -> None:
        self.sort, self.body, self.temporaries = sort, body, temporaries
        table, self.length = sort.args
        domain, last = loops.unnest(table.args[1], _ITEM)
        is_dense = domain == (loops.upto(_ITEM, self.length),)
        self.key = last.args[0] if is_dense else s.load(table, s.var(_ITEM), self.length)
        self.is_needed = is_needed(body.statements, sort)
        self.tally, self.starts = temporaries.new(s.INDEX), temporaries.new(s.INDEX)
        count = s.select(self.is_needed, self.length, 0)
        self.counts, self.counting = None, [self._add("items", count)]
        if count in body.packed:  # this spares a scan, and lets loops run over the content
            first = loops.substitute(count.args[0].args[0], {loops.FIRST_LEVEL: s.ZERO})
            self.start = s.sub(count.args[0], first)
            self.counting.append(_update("set", self.starts, s.add(_ROW, 1), s.add(self.start, count)))
            once = _update("set", self.starts, s.ZERO, s.ZERO), self._add("first_item", first)
            self.counting += [loops.nest((loops.Guard(s.eq(_ROW, 0)),), x) for x in once]
        else:
            self.counts, self.start = temporaries.new(s.INDEX), s.lookup(self.starts, _ROW)
            self.counting.append(_update("set", self.counts, _ROW, count))
        self.place = s.add(self.start, s.var(_ITEM))
        reads = [x for x in walk(body.statements) if x.op == "load" and x.args[0] is sort]
        self.places = {x: s.add(self.start, x.args[1]) for x in reads}

    def _add(self, name: str, value: Expr) -> Expr:
        return _update("add", self.tally, s.const(SortTally._fields.index(name)), value)

    def _each_item(self, statement: Expr, condition: Expr = s.TRUE) -> Expr:
        steps = *loops.guarded((), self.is_needed), loops.upto(_ITEM, self.length), loops.Guard(condition)
        return loops.nest(steps, statement)

    def _write(self, target: Expr, value: Expr) -> Expr:
        return self._each_item(_update("set", target, self.place, s.cast(value, target.dtype)))

    def _replaced(self, known: Mapping[Expr, Expr]) -> list[Expr]:
        """What replaces a node may itself hold one to replace, as where a sorted position indexes the sorted list."""
        replace_all, statements = loops.replacer(known, loops.ROW), list(self.body.statements)
        while (again := [*map(replace_all, statements)]) != statements:
            statements = again
        return statements

    def _step(self, keys: Expr, counting: Sequence[Expr], writing: Sequence[Expr]) -> SegmentedSort:
        first, second = (replace(self.body, statements=each) for each in ([*self.counting, *counting], writing))
        kernels = build_kernel(first), build_kernel(second) if writing else None
        return SegmentedSort(*kernels, self.tally, self.counts, self.starts, keys)

    def by_positions(self) -> tuple[list[Expr], SegmentedSort]:
        key = _short_key(self.key)
        keys, positions = self.temporaries.new(key.dtype), self.temporaries.new("uint32")
        step = self._step(keys, [], [self._write(keys, key), self._write(positions, s.var(_ITEM))])
        known = {x: s.cast(s.lookup(positions, place), s.INDEX) for x, place in self.places.items()}
        return self._replaced(known), step._replace(positions=positions)

    def by_values(self, assumes_tidy: bool) -> tuple[list[Expr], SegmentedSort] | None:
        """That is faster, and spares the scattered reads afterwards. None if the positions have any other use."""
        value, is_ascending = _value_and_direction(self.key)
        if not value.free >> _ITEM or (s.is_float(value.dtype) and not assumes_tidy):
            return None
        keys = self.temporaries.new(value.dtype if value.dtype.endswith(("32", "64")) else "int32")
        items = {loops.substitute(value, {_ITEM: x}): s.lookup(keys, place) for x, place in self.places.items()}
        statements = self._replaced({x: s.cast(item, value.dtype) for x, item in items.items()})
        if self.sort in walk(statements):
            return None
        nans = [self._each_item(self._add("nans", s.ONE), s.is_nan(value))] * s.is_float(value.dtype)
        if column := self._column_of(s.cast(value, keys.dtype)):
            step = self._step(keys, nans, [])._replace(column=column)
        else:
            step = self._step(keys, [], [self._write(keys, value), *nans])
        for statement in [x for x in statements if x.op == "for"]:
            last = statement.args[-1]
            is_update = last.op == "update" and last.attr[1].dtype == keys.dtype
            if is_update and statement is self._write(last.attr[1], s.lookup(keys, self.place)):
                statements.remove(statement)
                return statements, step._replace(is_ascending=is_ascending, output=last.attr[1])
        return statements, step._replace(is_ascending=is_ascending)

    def _column_of(self, value: Expr) -> Expr | None:
        """The input's buffer that holds all rows' values end to end."""
        if self.counts or value.op != "load" or value.args[0].op != "column" or value.attr:
            return None
        column, index, limit = value.args
        offset, _, *limits = self.length.args
        return column if index is s.add(offset, s.var(_ITEM)) and limit in limits else None
