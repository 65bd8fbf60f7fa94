"""A row's sort, as kernels that write the keys of all rows for `segmented_sort`, and loads of what that gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from distrag.compiler.ir import loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, node, walk
from distrag.compiler.kernel import Kernel
from distrag.compiler.passes.body import Body
from distrag.gpu.codegen.kernel import build_kernel
from distrag.gpu.codegen.segmented.temporaries import Temporaries, is_needed, once_a_row

_ITEM = loops.FIRST_LEVEL + 1


class SegmentedSort(NamedTuple):
    """`counting` writes `counts` and their `total`. Given `starts`, their scan, `writing` writes the `keys`.

    It also writes the `positions`, which are sorted along, unless the items can be told from their keys. Then it
    counts as `lost` those that cannot after all, and with any, the rows are untidy.
    """

    counting: Kernel
    writing: Kernel
    counts: Expr
    total: Expr
    starts: Expr
    keys: Expr
    positions: Expr | None
    lost: Expr


@dataclass(frozen=True)
class _Ordering:
    """Keys that sort as `order_key`s of the `value` do, NaN first, but have only 32 bits where that is enough."""

    value: Expr
    is_ascending: bool

    @classmethod
    def of(cls, key: Expr) -> _Ordering:
        plain = key.args[2] if key.op == "select" else key
        is_ascending = plain.op != "invert"
        order_key = plain if is_ascending else plain.args[0]
        if order_key.op == "order_key" and key is s.select(s.is_nan(order_key.args[0]), 0, plain):
            return cls(order_key.args[0], is_ascending)
        return cls(key, True)

    @property
    def dtype(self) -> str:
        return "uint64" if self.value.dtype.endswith("64") else "uint32"

    @property
    def _sign(self) -> Expr:
        is_signed = self.value.dtype.startswith(("int", "float"))
        return s.const(is_signed << 8 * np.dtype(self.dtype).itemsize - 1, self.dtype)

    def _directed(self, key: Expr) -> Expr:
        return key if self.is_ascending else s.apply("invert", key)

    def bits(self, x: Expr) -> Expr:
        return s.apply("reinterpret", x, dtype=self.dtype) if s.is_float(x.dtype) else s.cast(x, self.dtype)

    def key(self) -> Expr:
        x, bits = self.value, self.bits(self.value)
        if not s.is_float(x.dtype):
            return self._directed(s.apply("bitwise_xor", bits, self._sign))
        ascending = s.select(s.lt(x, 0), s.apply("invert", bits), s.apply("bitwise_or", bits, self._sign))
        return s.select(s.is_nan(x), 0, self._directed(ascending))

    def value_of(self, key: Expr) -> Expr:
        """The inverse of `key`, but that all zeros and all NaNs are alike."""
        dtype, ascending = self.value.dtype, self._directed(key)
        bits = s.apply("bitwise_xor", ascending, self._sign)
        if not s.is_float(dtype):
            return s.cast(bits, dtype)
        bits = s.select(s.lt(ascending, self._sign), s.apply("invert", ascending), bits)
        not_a_number = np.array(np.nan, dtype).view(self.dtype).item()
        return s.apply("reinterpret", s.select(s.eq(key, 0), not_a_number, bits), dtype=dtype)


def sortable(statements: Sequence[Expr]) -> list[Expr]:
    """The sorts of whole rows that wait for no other."""
    sorts = once_a_row(statements, "argsort")
    return [x for x in sorts if x.args[0].op == "table" and not once_a_row(x.args, "argsort")]


def without_sorts(body: Body, temporaries: Temporaries, assumes_tidy: bool) -> tuple[Body, list[SegmentedSort]]:
    steps = []
    while sorts := sortable(body.statements):
        body, step = _without(sorts[0], body, temporaries, assumes_tidy)
        steps.append(step)
    return body, steps


def _update(kind: str, target: Expr, index: Expr, value: Expr) -> Expr:
    return node("update", "void", (index, value), (kind, target))


def _without(sort: Expr, body: Body, temporaries: Temporaries, assumes_tidy: bool) -> tuple[Body, SegmentedSort]:
    table, length = sort.args
    row, item, wanted = s.var(loops.FIRST_LEVEL), s.var(_ITEM), is_needed(body.statements, sort)
    count = s.select(wanted, length, 0)
    domain, last = loops.unnest(table.args[1], _ITEM)
    is_dense = domain == (loops.upto(_ITEM, length),)
    ordering = _Ordering.of(last.args[0] if is_dense else s.load(table, item, length))
    counts, total, starts, lost = (temporaries.new(s.INDEX) for _ in range(4))
    keys = temporaries.new(ordering.dtype)
    start = s.lookup(starts, row)
    if count in body.packed:  # then loops that need nothing else of the row can run over the content
        start = s.sub(count.args[0], loops.substitute(count.args[0].args[0], {loops.FIRST_LEVEL: s.ZERO}))

    def each_item(*steps: loops.Step, do: Expr) -> Expr:
        return loops.nest((*loops.guarded((), wanted), loops.upto(_ITEM, length), *steps), do)

    reads = {x: s.add(start, x.args[1]) for x in walk(body.statements) if x.op == "load" and x.args[0] is sort}
    value, key, place = ordering.value, ordering.key(), s.add(start, item)
    writes = [each_item(do=_update("set", keys, place, key))]
    # Keys alone sort faster than pairs, and spare the scattered reads afterwards.
    items = {loops.substitute(value, {_ITEM: x}): ordering.value_of(s.lookup(keys, at)) for x, at in reads.items()}
    may_decode = value.free >> _ITEM and (assumes_tidy or not s.is_float(value.dtype))
    statements, positions = _replaced(body, items if may_decode else {}), None
    if sort in walk(statements):
        positions = temporaries.new("uint32")
        writes.append(each_item(do=_update("set", positions, place, s.cast(item, positions.dtype))))
        statements = _replaced(body, {x: s.cast(s.lookup(positions, at), s.INDEX) for x, at in reads.items()})
    elif s.is_float(value.dtype):
        is_lost = s.ne(ordering.bits(ordering.value_of(key)), ordering.bits(value))
        writes.append(each_item(loops.Guard(is_lost), do=_update("add", lost, s.ZERO, s.ONE)))

    counting = [_update("set", counts, row, count), _update("add", total, s.ZERO, count)]
    kernels = [build_kernel(replace(body, statements=each)) for each in (counting, writes)]
    # Where the sort is given up, `starts` is left empty.
    is_tidy = s.both(body.is_tidy, s.lt(0, s.size(starts))) if assumes_tidy else body.is_tidy
    step = SegmentedSort(kernels[0], kernels[1], counts, total, starts, keys, positions, lost)
    return replace(body, statements=statements, is_tidy=is_tidy), step


def _replaced(body: Body, known: dict[Expr, Expr]) -> list[Expr]:
    """What replaces a node may itself hold one to replace, as where a sorted position indexes the sorted list."""
    replace_all = loops.replacer(known, loops.ROW)
    statements = list(body.statements)
    while (again := [*map(replace_all, statements)]) != statements:
        statements = again
    return statements
