"""An array that kernels read: its layout as loads, and the checks that the layout is valid."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import awkward as ak
import numpy as np
from awkward import forms

from distrag.columns import awkward_adapter as adapter
from distrag.columns.buffers import CONTENT, Column, Path
from distrag.compiler.ir import lists
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, Unsupported, node
from distrag.compiler.ir.values import (
    RUNTIME_SIZE,
    Check,
    Failure,
    Num,
    Opt,
    Rec,
    Scope,
    Union,
    Value,
    Void,
    lazy_record,
)
from distrag.trace.binding import Binding
from distrag.trace.types import is_text

_INDEX_TYPES = {"i8": "int8", "u8": "uint8", "i32": "int32", "u32": "uint32", "i64": "int64"}


@dataclass(eq=False)
class Source:
    """`tracked` is a typetracer of the array, through which its maker learns which parts are read.

    `aliases` maps a list to an earlier one with the very same offsets. A `flexible` source is known only by
    its type, and is brought to one standard layout as it is read.
    """

    number: int
    tracked: ak.Array
    aliases: Mapping[Path, Path] = field(default_factory=dict)
    flexible: bool = False
    rows: Expr | None = None
    constant: ak.Array | None = None
    _levels: dict[Column, Path] = field(default_factory=dict)
    _members: dict[Path, dict[Path, None]] = field(default_factory=dict)
    _checks: dict[Column, list[Check]] = field(default_factory=dict)

    def value(self) -> Value:
        if self.rows is None:
            self.rows = self._limit((), ())
        rows, form = self.rows, self.tracked.layout.form
        return lists.tabulated(
            Scope(), rows, lambda scope, row: self._read(scope, form, (), row, (), rows), RUNTIME_SIZE
        )

    def _limit(self, level: Path, member: Path) -> Expr:
        """How many positions there are in a content, or in the shortest of several that share offsets."""
        self._members.setdefault(level, {})[member] = None
        return node("extent", s.INDEX, (), (self.number, level))

    def _read(self, scope: Scope, form: Any, path: Path, at: Expr, level: Path, limit: Expr) -> Value:
        def load(role: str, dtype: str, shift: int = 0, index: Expr = at, bound: Expr = limit) -> Expr:
            column = Column(self.aliases.get(path, path) if role == "offsets" else path, role)
            self._levels[column] = level
            return s.load(node("column", dtype, (), (self.number, column)), index, bound, shift)

        def position(role: str, shift: int = 0) -> Expr:
            dtype = "int64" if self.flexible else _INDEX_TYPES[getattr(form, role)]
            return s.cast(load(role, "int8" if role == "tags" else dtype, shift), s.INDEX)

        def require(role: str, condition: Expr, problem: str, a: Expr, b: Expr) -> None:
            place = ".".join(str(step) for step in path if step is not CONTENT) or "the array"
            where = place.replace("{", "{{").replace("}", "}}")
            checker = Scope(-1, [], scope.steps, scope.level)
            checker.require(condition, Failure(ValueError, f"invalid layout in {where}: {problem}"), a, b)
            column = Column(self.aliases.get(path, path) if role == "offsets" else path, role)
            self._checks.setdefault(column, checker.checks)

        def below(inner: Scope, content: Any, index: Expr, step: Any = CONTENT) -> Value:
            return self._read(inner, content, (*path, step), index, *content_level(step))

        def content_level(step: Any = CONTENT) -> tuple[Path, Expr]:
            shared = (*self.aliases.get(path, path), step)
            return shared, self._limit(shared, (*path, step))

        def beside(content: Any, step: Any = CONTENT) -> Value:
            return self._read(scope, content, (*path, step), at, level, limit)

        if self.flexible and isinstance(form, forms.IndexedForm):
            return self._read(scope, form.content, path, at, level, limit)
        if isinstance(form, forms.EmptyForm):
            return Void()
        if isinstance(form, forms.NumpyForm) and form.inner_shape:
            form = form.to_RegularForm()
        if isinstance(form, forms.NumpyForm):
            if form.primitive not in s.DTYPES:
                raise Unsupported(f"{form.primitive} values are not fused")
            if form.primitive == "bool":  # any byte but zero is true
                return Num(s.ne(load("data", "uint8"), 0))
            return Num(load("data", form.primitive))
        if isinstance(form, forms.RecordForm):
            fields = lazy_record(form.fields, lambda key: beside(form.content(key), key)).fields
            return Rec(fields, form.parameter("__record__"), form.is_tuple)
        if form.is_list:
            size = None
            if isinstance(form, forms.RegularForm):
                if form.size is adapter.unknown_length:
                    size, length = RUNTIME_SIZE, s.span(s.ZERO, load("size", "int64", 0, s.ZERO, s.ONE), s.const(2**62))
                else:
                    size, length = form.size, s.const(form.size)
                start = s.mul(at, length)
            else:
                by_offsets = isinstance(form, forms.ListOffsetForm) and not self.flexible
                role = "offsets" if by_offsets else "starts"
                start, stop = position(role), position("offsets", 1) if by_offsets else position("stops")
                length = s.span(start, stop, content_level()[1])
                problem = "a list runs from {0} to {1}, which is backwards or outside its content"
                require(role, s.either(s.ne(length, 0), s.eq(start, stop)), problem, start, stop)
            lst = lists.tabulated(scope, length, lambda inner, k: below(inner, form.content, s.add(start, k)), size)
            return type(lst)(lst.steps, lst.item, size, is_text(form))
        if isinstance(form, forms.UnionForm):
            tag, index = position("tags"), position("index")
            room = s.ZERO
            for k in range(len(form.contents)):
                room = s.select(s.eq(tag, k), content_level(k)[1], room)
            problem = "tag {0} and index {1} point outside the union's contents"
            require("tags", s.both(s.le(0, index), s.lt(index, room)), problem, tag, index)
            return Union(tag, tuple(below(scope.when(s.eq(tag, k)), c, index, k) for k, c in enumerate(form.contents)))
        if form.is_indexed or self.flexible:
            index, room = position("index"), content_level()[1]
            inside = s.both(s.lt(index, room), s.TRUE if form.is_option else s.le(0, index))
            require("index", inside, "index {0} is outside a content of length {1}", index, room)
            if not form.is_option:
                return below(scope, form.content, index)
            return Opt(s.le(0, index), below(scope.when(s.le(0, index)), form.content, index))
        if isinstance(form, forms.UnmaskedForm):
            return Opt(s.TRUE, beside(form.content))
        if isinstance(form, forms.ByteMaskedForm):
            flag = s.ne(load("mask", "int8"), 0)
        else:
            flag = bit_at(load("bits", "uint8").args[0], at, s.floor_div(s.add(limit, 7), 8), form.lsb_order)
        return Opt(flag if form.valid_when else s.negate(flag), beside(form.content))

    def checks_of(self, column: Column) -> list[Check]:
        return self._checks.get(column, [])

    def binding(self, columns: Iterable[Column], levels: Iterable[Path]) -> Binding:
        """How to find these buffers and lengths in the real array."""
        used = {column: self._levels[column] for column in columns}
        members = {level: tuple(self._members.get(level, ())) for level in levels}
        return Binding(used, members, self.flexible, self._sharers(used))

    def _sharers(self, columns: Collection[Column]) -> dict[Column, tuple[Path, ...]]:
        """Of the lists that were asked for, one whose items are read comes first: its offsets cost nothing more."""
        read = {column.path[:k] for column in columns for k in range(len(column.path) + 1)} if self.aliases else set()
        found = {}
        for column in columns:
            asked = sorted(self._members.get((*column.path, CONTENT), ()), key=lambda member: member not in read)
            if column.role == "offsets" and (paths := tuple(member[:-1] for member in asked)) != (column.path,):
                found[column] = paths
        return found

    def touch(self, columns: Collection[Column]) -> None:
        adapter.touch_shape(self.tracked.layout)
        sharers = self._sharers(columns)
        for column in columns:
            layout = self.tracked.layout
            for step in sharers[column][0] if column in sharers else column.path:
                while self.flexible and isinstance(layout, ak.contents.IndexedArray):
                    adapter.touch(layout)
                    layout = layout.content
                if isinstance(layout, ak.contents.NumpyArray):
                    break
                adapter.touch(layout)
                layout = layout.content if step is CONTENT else layout.content(step)
            adapter.touch(layout)
            if self.flexible and isinstance(layout, ak.contents.IndexedArray):
                adapter.touch(layout.content)


def bit_at(bits: Expr, at: Expr, size: Expr, lsb_order: bool) -> Expr:
    """Whether a bit is set, in an array of so many bytes."""
    byte, bit = s.load(bits, s.apply("right_shift", at, s.const(3)), size), s.apply("bitwise_and", at, s.const(7))
    shifted = s.apply("right_shift", s.cast(byte, s.INDEX), bit if lsb_order else s.sub(7, bit))
    return s.ne(s.apply("bitwise_and", shifted, s.ONE), 0)


def typetracer_of(array: ak.Array) -> ak.Array:
    """The array's type alone. Nothing virtual is loaded."""
    return ak.Array(adapter.blank(array.layout.form), behavior=array.behavior, attrs=adapter.attrs_of(array))


def as_array(value: Any) -> ak.Array:
    """A user's constant table as an array on the host."""
    if isinstance(value, ak.Array):
        return value
    if hasattr(value, "__cuda_array_interface__"):
        return ak.from_cupy(value, regulararray=True)
    return ak.from_numpy(value, regulararray=True) if isinstance(value, np.ndarray) else ak.Array(value)
