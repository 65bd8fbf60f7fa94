"""The records of corrected jets. Each variation repeats all of a jet's fields, and differs in a few."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import awkward as ak

from distrag.columns.awkward_adapter import field_of
from distrag.compiler.ir import lists
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.values import Lst, Rec, Value, lazy_record
from distrag.trace.libraries.lookups.regrouping import end_to_end, item_for, rows_and_lists, shaped_like
from distrag.trace.standins.base import record
from distrag.trace.table import Operation, lowers_helper, lowers_itself
from distrag.trace.traversal import at_axis


@lowers_itself
@dataclass(frozen=True)
class JetRecord:
    """A function of jets and of new columns in the same lists, which makes lists of these records.

    A field holds the jets' field of that name, the column of that number, or further records.
    """

    fields: tuple[tuple[str, str | int | JetRecord], ...]
    parameters: str  # as JSON

    __name__ = "CorrectedJetsFactory.build"
    repeats_columns = True

    def __call__(self, jets: ak.Array, *columns: ak.Array) -> ak.Array:
        items, *flat = (end_to_end(x).content for x in (jets, *columns))
        contents = {name: field_of(items, name) for name in items.fields} | dict(enumerate(flat))
        return shaped_like(ak.Array(self._layout(contents)), jets)

    def _layout(self, contents: Mapping[str | int, ak.contents.Content]) -> ak.contents.RecordArray:
        parts = [x._layout(contents) if isinstance(x, JetRecord) else contents[x] for _, x in self.fields]
        return ak.contents.RecordArray(parts, [name for name, _ in self.fields], parameters=json.loads(self.parameters))

    def operands_for(self, selected: Collection[str]) -> set[int]:
        """The places of the arguments that can be reached through fields of these names."""
        places = {0}
        for name, source in self.fields:
            if name in selected and not isinstance(source, str):
                places |= source.operands_for(selected) if isinstance(source, JetRecord) else {1 + source}
        return places

    def lower(self, op: Operation, jets: Any, *columns: Any) -> Value:
        rows, row = rows_and_lists(op, jets)
        jet, steps = row.item, rows.steps + row.steps
        assert isinstance(jet, Rec)
        new = [
            item_for(op.scope, Lst(outer.steps + inner.steps, inner.item), steps)
            for outer, inner in (rows_and_lists(op, column) for column in columns)
        ]

        def value_of(source: str | int | JetRecord) -> Value:
            if not isinstance(source, JetRecord):
                return jet[source] if isinstance(source, str) else new[source]
            sources = dict(source.fields)
            return lazy_record(sources, lambda name: value_of(sources[name]))

        return replace(rows, item=replace(row, item=value_of(self)))


class JetColumns:
    """Passes for the records that coffea's factory zips and assigns to, so that only the last are an operation."""

    behavior = None

    def __init__(self, columns: Mapping[str, Any], parameters: Mapping[str, Any]) -> None:
        self.columns, self.layout = dict(columns), SimpleNamespace(parameters=dict(parameters))

    @property
    def fields(self) -> list[str]:
        return list(self.columns)

    def __getitem__(self, name: str) -> Any:
        return self.columns[name]

    def recorded(self, jets: ak.Array, given: JetColumns) -> Any:
        """The stand-in for these records. `given` has the fields of the `jets`."""
        new: list[Any] = []
        whole = self._described({id(column): name for name, column in given.columns.items()}, new)
        return record(whole, (jets, *new), {})

    def _described(self, sources: dict[int, str | int], new: list[Any]) -> JetRecord:
        """A column whose id is not among the `sources` yet joins the `new` ones."""
        fields: list[tuple[str, str | int | JetRecord]] = []
        for name, x in self.columns.items():
            if not isinstance(x, JetColumns) and id(x) not in sources:
                sources[id(x)] = len(new)
                new.append(x)
            fields.append((name, x._described(sources, new) if isinstance(x, JetColumns) else sources[id(x)]))
        return JetRecord(tuple(fields), json.dumps(self.layout.parameters))


def factor_at(factors: ak.Array, place: int) -> ak.Array:
    """One of each jet's two or three factors. Unlike a slice's index, the place is part of the kernel."""
    return factors[:, :, place]


@lowers_helper(factor_at)
def _lower_factor(op: Operation, factors: Any, place: int) -> Value:
    return at_axis(op.scope, op.value(factors), 2, lambda scope, lst: lists.indexed(scope, lst, s.const(place)))
