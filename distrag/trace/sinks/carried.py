"""Columns that are only carried along: kernels write once where the items come from, and one gather copies them all.

A column is carried if its value is no more than a load from an input, whatever selected, sorted or joined its items.
A list is carried whole if it is an input's list, and holds only what is carried.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import awkward as ak
from awkward.contents import Content
from awkward.types import ListType, NumpyType, OptionType, RecordType, Type

from distrag.columns import awkward_adapter as adapter
from distrag.compiler.ir import lists
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, walk
from distrag.compiler.ir.loops import Loop
from distrag.compiler.ir.values import Lst, Num, Opt, Rec, Value
from distrag.trace.sinks.arrays import Arrays, Destination, LayoutNode, LayoutWriter, Outputs, Results
from distrag.trace.sinks.demand import Fields
from distrag.trace.sinks.gathers import Gather, Hop, Need, Reading
from distrag.trace.source import Source, bit_at
from distrag.trace.types import field_names

# Each column that a kernel writes adds to its source. Up to so many, that costs little and spares the gather's launch.
MOST_WRITTEN_COLUMNS = 6


@dataclass
class CarriedNode(LayoutNode):
    """Its one child numbers the needs of the `gather`. Without a gather, the kernels write that child after all."""

    gather: Gather | None = None

    def layout(self, results: Arrays, backend: Any) -> Content:
        arrays = results if self.gather is None else cast(Results, results).gathered(self.gather)
        return self.children[0].layout(arrays, backend)


class _Candidate(NamedTuple):
    node: CarriedNode
    needs: dict[int, Need]
    write: Callable[[], LayoutNode]


class Carrier:
    """Collects, from all the results of a program, the columns whose items come from the same positions."""

    def __init__(self, sources: Sequence[Source], outputs: Outputs) -> None:
        self.sources, self.outputs = sources, outputs
        self.needs: list[Need] = []
        self.candidates: dict[tuple[Destination, Expr], list[_Candidate]] = {}

    def writer(self, wanted: frozenset[Fields] | None) -> LayoutWriter:
        return _CarryingWriter(self.outputs, wanted, self)

    def settle(self) -> Iterator[Expr]:
        """Decides what is gathered, and gives the inputs' columns and lengths that this reads."""
        for (place, position), candidates in self.candidates.items():
            needs = {k: need for candidate in candidates for k, need in candidate.needs.items()}
            if sum(need.reading is not Reading.LENGTH for need in needs.values()) <= MOST_WRITTEN_COLUMNS:
                for candidate in candidates:
                    candidate.node.children = (candidate.write(),)
                continue
            gather = Gather(self.outputs.add(place.store(s.select(place.alive, position, -1))), needs)
            for candidate in candidates:
                candidate.node.gather = gather
            for need in needs.values():
                yield from [need.column] if need.column else []
                yield from (leaf for hop in need.hops for leaf in (hop.starts, hop.stops, hop.limit))


@dataclass
class _CarryingWriter(LayoutWriter):
    carrier: Carrier

    def write(self, place: Destination, value: Value, item: Type, fields: Fields) -> LayoutNode:
        if isinstance(value, Rec) or self.is_unread(item, fields):
            return super().write(place, value, item, fields)
        match = _Match(self)
        carried = match.node(value, item, fields, ())
        if carried is None or () not in match.positions:
            return super().write(place, value, item, fields)
        node, plain = CarriedNode("carried", None, children=(carried,)), LayoutWriter(self.outputs, self.wanted)
        candidate = _Candidate(node, match.needs, lambda: plain.write(place, value, item, fields))
        self.carrier.candidates.setdefault((place, match.positions[()]), []).append(candidate)
        return node


def _column_load(expr: Expr, *roles: str) -> Expr | None:
    """The load from an input's buffer that this is, but for a cast of an offset."""
    load = expr.args[0] if expr.op == "cast" and "data" not in roles else expr
    is_load = load.op == "load" and load.args[0].op == "column" and load.args[0].attr[1].role in roles
    return load if is_load else None


@dataclass
class _Match:
    """An attempt to read one value as part of an input. `positions` tells where the items are, behind each list."""

    writer: _CarryingWriter
    needs: dict[int, Need] = field(default_factory=dict)
    positions: dict[tuple[Hop, ...], Expr] = field(default_factory=dict)

    def _need(self, hops: tuple[Hop, ...], reading: Reading, column: Expr | None = None, dtype: str = s.INDEX) -> int:
        numbered = self.writer.carrier.needs
        numbered.append(Need(hops, reading, column, dtype))
        self.needs[len(numbered) - 1] = numbered[-1]
        return len(numbered) - 1

    def _is_at(self, hops: tuple[Hop, ...], position: Expr) -> bool:
        return self.positions.setdefault(hops, position) is position

    def node(self, value: Value, item: Type, fields: Fields, hops: tuple[Hop, ...]) -> LayoutNode | None:
        """The layout in terms of needs; None unless all of the value is carried."""
        parameters = adapter.parameters_of(item)
        if self.writer.is_unread(item, fields):
            return LayoutNode("unread", None, (self._need(hops, Reading.LENGTH),), detail=ak.forms.from_type(item))
        if isinstance(value, Num) and isinstance(item, NumpyType):
            need = self._number(value.expr, hops)
            return None if need is None else LayoutNode("numpy", parameters, (need,))
        if isinstance(value, Rec) and isinstance(item, RecordType):
            children = []
            for name, content in zip(field_names(item), item.contents, strict=True):
                if not (child := self.node(value[name], content, (*fields, name), hops)):
                    return None
                children.append(child)
            return LayoutNode("record", parameters, (self._need(hops, Reading.LENGTH),), tuple(children), item.fields)
        if isinstance(value, Opt) and isinstance(item, OptionType):
            mask = LayoutNode("unmasked", None) if value.valid is s.TRUE else self._mask(value.valid, hops)
            child = mask and self.node(value.value, item.content, fields, hops)
            return replace(mask, parameters=parameters, children=(child,)) if mask and child else None
        if isinstance(value, Lst) and isinstance(item, ListType) and (hop := self._hop(value, hops)):
            child = self.node(value.item, item.content, fields, (*hops, hop))
            return child and LayoutNode("list", parameters, (self._need((*hops, hop), Reading.OFFSETS),), (child,))
        return None

    def _number(self, expr: Expr, hops: tuple[Hop, ...]) -> int | None:
        is_flag = expr.op == "not_equal" and expr.args[1] is s.const(0, "uint8")
        load = _column_load(expr.args[0] if is_flag else expr, "data")
        if load is None or not self._is_at(hops, load.args[1]):
            return None
        return self._need(hops, Reading.FLAG if is_flag else Reading.ITEM, load.args[0], expr.dtype)

    def _mask(self, valid: Expr, hops: tuple[Hop, ...]) -> LayoutNode | None:
        valid_when = valid.op != "logical_not"
        flag = valid if valid_when else valid.args[0]
        load = next((x for x in walk([flag]) if x.op == "load"), None)
        if load is None or load.args[0].op != "column":
            return None
        column, position, limit = load.args
        readings = {s.ne(load, 0): Reading.FLAG} if column.attr[1].role == "mask" else {}
        if column.attr[1].role == "bits":
            position = position.args[0]
            orders = (True, Reading.LOW_BIT_FIRST), (False, Reading.HIGH_BIT_FIRST)
            readings = {bit_at(column, position, limit, lsb_order): reading for lsb_order, reading in orders}
        if flag not in readings or not self._is_at(hops, position):
            return None
        return LayoutNode("masked", None, (self._need(hops, readings[flag], column, "int8"),), detail=valid_when)

    def _hop(self, lst: Lst, hops: tuple[Hop, ...]) -> Hop | None:
        """Also notes where the list's items must be."""
        loop = lst.steps[0]
        if not lists.is_dense(lst.steps) or not isinstance(loop, Loop) or loop.stop.op != "span":
            return None
        start, stop, limit = loop.stop.args
        first, last = _column_load(start, "offsets", "starts"), _column_load(stop, "offsets", "stops")
        if first is None or last is None or not self._is_at(hops, first.args[1]):
            return None
        source, column = first.args[0].attr
        hop = Hop(first.args[0], last.args[0], limit, self.writer.carrier.sources[source].checks_of(column)[0].failure)
        self.positions[*hops, hop] = s.add(start, s.var(loop.level))
        return hop
