"""Learns which fields of a fused result the code that follows will read, so that only those are written."""

from __future__ import annotations

import itertools
import operator
from functools import cached_property, reduce
from typing import Any

import awkward as ak

from distrag.columns import awkward_adapter as adapter
from distrag.trace.tracer import Symbol

Fields = tuple[str, ...]


class Demand:
    """A symbol that leaves the kernels. Run its consumers on `tracked`, then ask for `wanted`."""

    def __init__(self, symbol: Symbol, known: frozenset[Fields] | None = None) -> None:
        self.symbol, self._known = symbol, known
        self._all = False
        self._report: Any = None
        self._places: dict[str, tuple[Fields, Fields]] = {}

    @cached_property
    def tracked(self) -> Any:
        meta, origin = self.symbol.meta, self.symbol.origin
        if meta.is_scalar:
            return meta.example
        if origin is not None:
            source, fields = origin
            return reduce(operator.getitem, fields, source.tracked)
        keyed = self._keyed(meta.example.layout.form, (), (), itertools.count())
        if meta.has_unknown_size:
            return meta.example  # Awkward cannot report on such a type, so all of it is written
        layout, self._report = ak.typetracer.typetracer_with_report(keyed, highlevel=False)
        return ak.Array(layout, behavior=meta.example.behavior, attrs=adapter.attrs_of(meta.example))

    def _keyed(self, form: Any, fields: Fields, shaped_by: Fields, keys: Any) -> Any:
        key = str(next(keys))
        self._places[key] = fields, shaped_by
        if form.is_record:
            contents = [self._keyed(form.content(name), (*fields, name), shaped_by, keys) for name in form.fields]
            return form.copy(contents=contents, form_key=key)
        if form.is_union:
            return form.copy(contents=[self._keyed(c, fields, fields, keys) for c in form.contents], form_key=key)
        if form.is_numpy or form.is_unknown:
            return form.copy(form_key=key)
        return form.copy(content=self._keyed(form.content, fields, fields, keys), form_key=key)

    def want_all(self) -> None:
        self._all = True
        if self.symbol.origin is not None and not self.symbol.meta.is_scalar:
            ak.typetracer.touch_data(self.tracked)

    def wanted(self) -> frozenset[Fields] | None:
        """The field paths that are read, with all their prefixes; None for everything."""
        if self._all or self._report is None:
            return self._known
        paths = [self._places[key][0] for key in self._report.data_touched]
        paths += [self._places[key][1] for key in self._report.shape_touched]
        return frozenset(path[:k] for path in paths for k in range(len(path) + 1))
