"""Turns a value into statements that write it, and a template from which the array is put together."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import awkward as ak
import numpy as np
from awkward import contents, index
from awkward.types import NumpyType, OptionType, RecordType, Type, UnionType, UnknownType

from distrag.columns import awkward_adapter as adapter
from distrag.compiler.ir import lists, loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, Unsupported
from distrag.compiler.ir.loops import FIRST_LEVEL, Cursor, Steps
from distrag.compiler.ir.values import Lst, Num, Opt, Rec, Scope, Union, Value, Void
from distrag.trace.sinks.demand import Fields
from distrag.trace.sinks.gathers import Gather
from distrag.trace.tracer import Symbol
from distrag.trace.types import conform, field_names, parts


class Arrays(Protocol):
    """The buffers and lengths that layouts are made of, by number."""

    def number(self, output: int) -> Any: ...

    def array(self, output: int) -> Any:
        """On the back end of the results."""

    def own_array(self, output: int) -> Any:
        """The same, but shared with no other result, because the user may write to it."""


class Results(Arrays, Protocol):
    """A finished run, by output number."""

    backend: str

    def gathered(self, gather: Gather) -> Arrays:
        """By the numbers of its needs."""

    def on_host(self, output: int) -> np.ndarray: ...

    def source(self, number: int) -> ak.Array: ...

    def for_host(self) -> Results: ...


class Template:
    """Makes one result from a program's outputs."""

    def assemble(self, results: Results) -> Any:
        raise NotImplementedError

    def planned_bytes(self) -> int:
        """The result's size, where that does not depend on the data."""
        return 0


class Outputs(dict[Expr, int]):
    """Numbers the closed expressions that templates need."""

    def add(self, expr: Expr) -> int:
        return self.setdefault(expr, len(self))


@dataclass
class ScalarTemplate(Template):
    valid: int
    value: int

    def assemble(self, results: Results) -> Any:
        return results.number(self.value) if results.number(self.valid) else None


@dataclass
class Borrowed(Template):
    source: int
    fields: tuple[Any, ...]

    def assemble(self, results: Results) -> Any:
        array = results.source(self.source)
        for field in self.fields:
            array = array[field]
        stays = not isinstance(array, ak.Array) or ak.backend(array) == results.backend
        return array if stays else ak.to_backend(array, results.backend)


@dataclass
class LayoutNode:
    """One node of a layout. `outputs` are its buffers; for records and regular lists, its lengths."""

    kind: str
    parameters: Mapping[str, Any] | None
    outputs: tuple[int, ...] = ()
    children: tuple[LayoutNode, ...] = ()
    detail: Any = None

    def layout(self, results: Arrays, backend: Any) -> contents.Content:
        kind, options = self.kind, {"parameters": self.parameters}
        inner = [child.layout(results, backend) for child in self.children]
        if kind == "empty":
            return contents.EmptyArray(backend=backend)
        if kind in ("unread", "record", "regular"):
            lengths = [int(results.number(k)) for k in self.outputs]
            if kind == "unread":
                return adapter.unread(self.detail, *lengths)
            if kind == "record":
                return contents.RecordArray(inner, self.detail, *lengths, backend=backend, **options)
            return contents.RegularArray(*inner, *lengths, **options)
        if kind == "numpy":
            return contents.NumpyArray(results.own_array(*self.outputs), backend=backend, **options)
        if kind == "unmasked":
            return contents.UnmaskedArray(*inner, **options)
        buffers = [results.array(k) for k in self.outputs]
        if kind == "list" and len(buffers[0]) == 1:
            buffers[0][0] = 0  # without lists, no thread wrote it
        indexes = [index.Index(buffer, nplike=backend.nplike) for buffer in buffers]
        if kind == "union":
            return contents.UnionArray(*indexes, inner, **options)
        if kind == "masked":
            return contents.ByteMaskedArray(*indexes, *inner, self.detail, **options)
        return (contents.ListOffsetArray if kind == "list" else contents.IndexedOptionArray)(
            *indexes, *inner, **options
        )


@dataclass
class ArrayTemplate(Template):
    root: LayoutNode
    behavior: Any
    attrs: dict[str, Any]

    def assemble(self, results: Results) -> Any:
        layout = self.root.layout(results, adapter.backend_named(results.backend))
        return ak.Array(layout, behavior=self.behavior, attrs=self.attrs or None)


@dataclass
class RecordTemplate(Template):
    array: ArrayTemplate

    def assemble(self, results: Results) -> Any:
        return self.array.assemble(results)[0]


def symbol_template(symbol: Symbol, writer: LayoutWriter) -> Template:
    meta, value, outputs = symbol.meta, symbol.value, writer.outputs
    if symbol.origin is not None:
        return Borrowed(symbol.origin[0].number, symbol.origin[1])
    if isinstance(value, (Lst, Rec)):
        root = writer.whole(value if isinstance(value, Lst) else lists.single(Scope(), value), meta.item)
        array = ArrayTemplate(root, meta.example.behavior, adapter.attrs_of(meta.example))
        return array if isinstance(value, Lst) else RecordTemplate(array)
    valid, number = (value.valid, value.value) if isinstance(value, Opt) else (s.TRUE, value)
    assert isinstance(number, Num)
    return ScalarTemplate(outputs.add(valid), outputs.add(number.expr))


def write_list(lst: Lst, item: Type, outputs: Outputs) -> LayoutNode:
    return LayoutWriter(outputs, None).whole(lst, item)


@dataclass(frozen=True)
class Destination:
    """At each point of `steps`, one item goes to `position` of `length`. Beneath a missing value it is not `alive`."""

    steps: Steps
    level: int
    position: Expr
    length: Expr
    alive: Expr = s.TRUE

    @property
    def scope(self) -> Scope:
        return Scope(level=self.level)

    def store(self, value: Expr) -> Expr:
        return loops.scatter("set", value.dtype, self.length, [loops.yields(self.steps, self.position, value)])

    def only(self, condition: Expr) -> Destination:
        """A content that holds the items for which the condition holds."""
        steps = loops.guarded(self.steps, s.both(self.alive, condition))
        starts, total = loops.origins(steps, s.ONE)
        return Destination((*steps, Cursor(self.level, starts, s.ONE)), self.level + 1, s.var(self.level), total)


@dataclass
class LayoutWriter:
    """Has the kernels write every column of a value, or those of the fields that are `wanted`."""

    outputs: Outputs
    wanted: frozenset[Fields] | None

    def whole(self, lst: Lst, item: Type) -> LayoutNode:
        lst = Scope().open(lst)
        level = FIRST_LEVEL + len(loops.variables(lst.steps))
        steps, position, length = loops.numbered(loops.rows_first(lst.steps), level)
        return self.write(Destination(steps, level + 1, position, length), lst.item, item, ())

    def is_unread(self, item: Type, fields: Fields) -> bool:
        if self.wanted is None or not fields or fields in self.wanted:
            return False
        # Awkward reads a union's tags as soon as it builds one.
        return not any(isinstance(part, UnionType) for part in parts(item))

    def write(self, place: Destination, value: Value, item: Type, fields: Fields) -> LayoutNode:
        parameters, add = adapter.parameters_of(item), self.outputs.add
        if self.is_unread(item, fields):
            return LayoutNode("unread", None, (add(place.length),), detail=ak.forms.from_type(item))
        if isinstance(item, UnknownType):
            return LayoutNode("empty", None)
        if isinstance(value, Void):
            value = conform(place.scope, value, item)
        if isinstance(value, Num) and isinstance(item, NumpyType):
            return LayoutNode("numpy", parameters, (add(place.store(s.select(place.alive, value.expr, 0))),))
        if isinstance(value, Rec) and isinstance(item, RecordType):
            pairs = zip(field_names(item), item.contents, strict=True)
            inner = tuple(self.write(place, value[name], content, (*fields, name)) for name, content in pairs)
            return LayoutNode("record", parameters, (add(place.length),), inner, item.fields)
        if isinstance(value, Opt) and isinstance(item, OptionType):
            return self._option(place, value, item, fields)
        if isinstance(value, Union) and isinstance(item, UnionType):
            places = [place.only(lists.has_tag(value, k)) for k in range(len(item.contents))]
            positions = [loops.yields(p.steps, place.position, p.position) for p in places]
            buffers = place.store(s.cast(value.tag, "int8")), loops.scatter("set", s.INDEX, place.length, positions)
            inner = tuple(self.write(*each, fields) for each in zip(places, value.variants, item.contents, strict=True))
            return LayoutNode("union", parameters, tuple(map(add, buffers)), inner)
        assert isinstance(value, Lst)
        return (
            self._list(place, value, item, fields) if value.size is None else self._regular(place, value, item, fields)
        )

    def _option(self, place: Destination, value: Opt, item: OptionType, fields: Fields) -> LayoutNode:
        parameters, valid = adapter.parameters_of(item), s.both(place.alive, value.valid)
        if not any(isinstance(part, (UnknownType, UnionType)) for part in parts(item)):
            inner = self.write(replace(place, alive=valid), value.value, item.content, fields)
            mask = self.outputs.add(place.store(s.cast(valid, "int8")))
            return LayoutNode("masked", parameters, (mask,), (inner,), detail=True)
        # Beneath a mask there would have to be some item, and these types have no harmless one.
        content = place.only(value.valid)
        missing = loops.yields(loops.guarded(place.steps, s.negate(valid)), place.position, s.const(-1))
        positions = loops.scatter(
            "set", s.INDEX, place.length, [missing, loops.yields(content.steps, place.position, content.position)]
        )
        return LayoutNode(
            "indexed",
            parameters,
            (self.outputs.add(positions),),
            (self.write(content, value.value, item.content, fields),),
        )

    def _regular(self, place: Destination, lst: Lst, item: Any, fields: Fields) -> LayoutNode:
        size = lists.length(lst)
        if size.free:
            raise Unsupported("a regular dimension whose size is not known")
        rows = lists.tabulated(place.scope, size, lambda inner, k: lists.at(inner, lst, k))
        position = s.add(s.mul(place.position, size), place.scope.next)
        content = Destination(
            place.steps + rows.steps, place.level + 1, position, s.mul(place.length, size), place.alive
        )
        inner = self.write(content, rows.item, item.content, fields)
        return LayoutNode(
            "regular", adapter.parameters_of(item), (self.outputs.add(size), self.outputs.add(place.length)), (inner,)
        )

    def _list(self, place: Destination, lst: Lst, item: Any, fields: Fields) -> LayoutNode:
        amount = s.select(place.alive, lists.length(lst), 0)
        starts, total = loops.origins(place.steps, amount)
        steps: Steps
        if len(place.steps) == 1:
            steps, start, offsets = place.steps, s.lookup(starts, place.position), starts
        else:
            steps, start = (*place.steps, Cursor(place.level, starts, amount)), s.var(place.level)
            ends = [(place.position, start), (s.add(place.position, 1), s.add(start, amount))]
            offsets = loops.scatter("set", s.INDEX, s.add(place.length, 1), [loops.yields(steps, *end) for end in ends])
        lst = Scope(level=place.level + 1).open(lst)
        steps = loops.guarded(steps, place.alive) + lst.steps
        level = place.level + 1 + len(loops.variables(lst.steps))
        if lists.is_dense(lst.steps):
            content = Destination(steps, level, s.add(start, s.var(level - 1)), total)
        else:
            content = Destination((*steps, Cursor(level, starts, s.ONE)), level + 1, s.var(level), total)
        inner = self.write(content, lst.item, item.content, fields)
        return LayoutNode("list", adapter.parameters_of(item), (self.outputs.add(offsets),), (inner,))
