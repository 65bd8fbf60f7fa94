"""Columns that are only carried along. The kernels write the numbers of the rows that are kept, and no more."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import awkward as ak
from awkward.types import NumpyType, RecordType, Type

from distrag.trace.sinks.arrays import ArrayTemplate, Borrowed, Outputs, Results, write_list
from distrag.trace.sinks.demand import Fields
from distrag.trace.tracer import Symbol
from distrag.trace.types import children, field_names

# Each column that a kernel writes adds to its source. Up to so many, that costs little and spares the host a gather.
MOST_WRITTEN_COLUMNS = 32


@dataclass
class Carried(Borrowed):
    """These `rows` of a source. They are packed, so that the result does not keep the other rows alive."""

    rows: ArrayTemplate

    def assemble(self, results: Results) -> Any:
        return ak.to_packed(super().assemble(results)[self.rows.assemble(results)])


def carried_template(symbol: Symbol, outputs: Outputs, wanted: frozenset[Fields] | None) -> Carried | None:
    """None unless the symbol is a selection of many columns, all of which are wanted."""
    if symbol.selection is None:
        return None
    columns = list(_columns(symbol.meta.item, ()))
    if len(columns) <= MOST_WRITTEN_COLUMNS or not (wanted is None or wanted.issuperset(columns)):
        return None
    source, fields = symbol.selection.origin
    ak.typetracer.touch_data(reduce(operator.getitem, fields, source.tracked))
    rows = write_list(symbol.selection.positions(), NumpyType("int64"), outputs)
    return Carried(source.number, fields, ArrayTemplate(rows, None, {}))


def _columns(item: Type, fields: Fields) -> Iterator[Fields]:
    if isinstance(item, RecordType):
        for name, content in zip(field_names(item), item.contents, strict=True):
            yield from _columns(content, (*fields, name))
    elif isinstance(item, NumpyType):
        yield fields
    else:
        for child in children(item):
            yield from _columns(child, fields)
