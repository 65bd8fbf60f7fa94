"""Learns which fields of a fused result the code that follows will read, so that only those are written."""

from __future__ import annotations

import operator
from functools import cached_property, reduce
from typing import Any, NamedTuple

import awkward as ak

from distrag.columns import awkward_adapter as adapter
from distrag.trace.tracer import Symbol

Fields = tuple[str, ...]


class FormPlace(NamedTuple):
    """The `fields` that lead to a node of a form, and those that lead to the list or option that gives its length."""

    fields: Fields
    shaped_by: Fields


def with_keys(form: ak.forms.Form) -> tuple[ak.forms.Form, dict[str, FormPlace]]:
    """The form with a key on each node, as a typetracer's report needs, and each key's place."""
    places: dict[str, FormPlace] = {}

    def keyed(part: Any, fields: Fields, shaped_by: Fields) -> Any:
        key = str(len(places))
        places[key] = FormPlace(fields, shaped_by)
        if part.is_record:
            contents = [keyed(part.content(name), (*fields, name), shaped_by) for name in part.fields]
            return part.copy(contents=contents, form_key=key)
        if part.is_union:
            return part.copy(contents=[keyed(x, fields, fields) for x in part.contents], form_key=key)
        if part.is_numpy or part.is_unknown:
            return part.copy(form_key=key)
        return part.copy(content=keyed(part.content, fields, fields), form_key=key)

    return keyed(form, (), ()), places


class Demand:
    """A symbol that leaves the kernels. Run its consumers on `tracked`, then ask for `wanted`."""

    def __init__(self, symbol: Symbol, known: frozenset[Fields] | None = None) -> None:
        self.symbol, self._known = symbol, known
        self._all = False
        self._report: Any = None
        self._places: dict[str, FormPlace] = {}

    @cached_property
    def tracked(self) -> Any:
        meta, origin = self.symbol.meta, self.symbol.origin
        if meta.is_scalar:
            return meta.example
        if origin is not None:
            source, fields = origin
            return reduce(operator.getitem, fields, source.tracked)
        if meta.has_unknown_size:
            return meta.example  # Awkward cannot report on such a type, so all of it is written
        keyed, self._places = with_keys(meta.example.layout.form)
        layout, self._report = ak.typetracer.typetracer_with_report(keyed, highlevel=False)
        return ak.Array(layout, behavior=meta.example.behavior, attrs=adapter.attrs_of(meta.example))

    def want_all(self) -> None:
        self._all = True
        if self.symbol.origin is not None and not self.symbol.meta.is_scalar:
            ak.typetracer.touch_data(self.tracked)

    def wanted(self) -> frozenset[Fields] | None:
        """The field paths that are read, with all their prefixes; None for everything."""
        if self._all or self._report is None:
            return self._known
        paths = [self._places[key].fields for key in self._report.data_touched]
        paths += [self._places[key].shaped_by for key in self._report.shape_touched]
        return frozenset(path[:k] for path in paths for k in range(len(path) + 1))
