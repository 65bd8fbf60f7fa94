"""Keeps column projection working where one array stands for several, as after `concatenate`."""

from __future__ import annotations

from typing import Any

import awkward as ak

from distrag.columns import awkward_adapter
from distrag.graphs.layers import Declared, is_typetracer
from distrag.trace.sinks.demand import Fields, with_keys


def _touch(layout: Any, fields: Fields) -> None:
    """Everything on the way to this field, and all of it but the fields of a further record."""
    if layout.is_union:
        ak.typetracer.touch_data(layout)
    elif layout.is_record:
        if fields:
            _touch(layout.content(fields[0]), fields[1:])
    else:
        awkward_adapter.touch(layout)
        if not (layout.is_numpy or layout.is_unknown):
            _touch(layout.content, fields)


def standing_for(declared: Declared, *examples: Any) -> Any:
    """A typetracer that passes each use of a field on to all these, which have its type."""
    if not all(map(is_typetracer, examples)) or not declared().fields:
        return declared(*examples)
    keyed, places = with_keys(declared.form)
    layout, report = ak.typetracer.typetracer_with_report(keyed)

    def forward(key: str) -> None:
        for example in examples:
            _touch(example.layout, places[key].fields)

    report.touch_data = forward
    for example in examples:
        awkward_adapter.touch_shape(example.layout)
    return ak.Array(layout, behavior=declared.behavior, attrs=declared.attrs)
