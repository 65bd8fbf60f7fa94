"""Reads NanoEvents. coffea names each buffer by a small program over the branches, such as `Jet_pt,!load,!content`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any
from urllib.parse import unquote

import awkward as ak
import numpy as np

from distrag.columns import rows
from distrag.columns.buffers import CONTENT, Buffers, Column
from distrag.columns.schema import Schema, narrowed, own_columns, walk
from distrag.columns.spans import Span
from distrag.partition import table
from distrag.partition.catalogue import resolved, side_by_side
from distrag.partition.decoding.targets import Target
from distrag.partition.reader import Forecast, Reader
from distrag.partition.table import Request

_COUNTS = ["!counts2offsets", "!skip"]


def is_mapping(info: Any) -> bool:
    return type(info).__name__ == "_map_schema_uproot" and type(info).__module__.startswith("coffea.")


class _Tree:
    """What coffea asks of a tree, answered from branches that are already in memory."""

    object_path, file = "/", SimpleNamespace(uuid="loaded", file_path="loaded")

    def __init__(self, layout: Any, names: Sequence[str]) -> None:
        self.branches = {name: ak.Array(layout.content(name)) for name in names}

    def __contains__(self, name: str) -> bool:
        return name in self.branches

    def arrays(self, names: Sequence[str], **_: Any) -> dict[str, ak.Array]:
        return {name: self.branches[name] for name in names}


class NanoEventsReader(Reader):
    """Buffers that are a branch's own stay on the device. coffea computes the others, such as cross-references."""

    may_recut_all = False

    def __init__(self, form: Any, forecast: Forecast, branches: Any, info: Any) -> None:
        super().__init__(form, forecast, behavior=info.behavior)
        # A saved form marks with an option the branches that some files lack.
        self.optional = {name for name in branches.fields if branches.content(name).is_option}
        contents = [form.content if form.is_option else form for form in branches.contents]
        self.branches, self.info, self.aliases = Schema(branches.copy(contents=contents)), info, {}

    @cached_property
    def _keys(self) -> dict[Column, str]:
        return {
            column: self.info.buffer_key(node.form_key, node, column.role)
            for path, node in walk(self.schema.form)
            for column in own_columns(node, path)
        }

    def _own(self, column: Column) -> Column | None:
        """The branch's buffer that this is, or whose running total it is."""
        name, load, *steps = [*unquote(self.info.parse_buffer_key(self._keys[column])[0]).split(","), ""]
        if load != "!load" or not self.branches.form.has_field(name):
            return None
        form, steps = self.branches.form.content(name), steps[:-1]
        if (column.role, steps) in (("data", []), ("offsets", _COUNTS)) and form.is_numpy:
            return Column((name,), "data")
        if hasattr(form, "offsets") and (column.role, steps) == ("offsets", []):
            return Column((name,), "offsets")
        is_content = (
            (column.role, steps) == ("data", ["!content"]) and hasattr(form, "offsets") and form.content.is_numpy
        )
        return Column((name, CONTENT), "data") if is_content else None

    def _inputs(self, request: Request) -> list[str]:
        keys = frozenset(self._keys[column] for column in request.columns if self._own(column) is None)
        return sorted(name for name in self.info.keys_for_buffer_keys(keys) if self.branches.form.has_field(name))

    def _whole(self, names: Sequence[str]) -> list[Column]:
        nodes = [pair for name in names for pair in walk(self.branches.form.content(name), (name,))]
        return [column for path, node in nodes for column in own_columns(node, path)]

    def stored(self, request: Request) -> Request:
        return Request(
            self.branches, [*filter(None, map(self._own, request.columns)), *self._whole(self._inputs(request))]
        )

    def may_recut(self, request: Request) -> bool:
        return all(map(self._own, request.columns))

    def project_manually(self, columns: frozenset[str]) -> NanoEventsReader:
        needs = self.info.keys_for_buffer_keys
        return self.narrowed(column for column, key in self._keys.items() if needs(frozenset([key])) <= set(columns))

    def _load(self, given: Sequence[Span], request: Request, target: Target) -> Buffers:
        parts, stored = list(side_by_side(resolved, given)), self.stored(request)
        doubtful = self.optional.intersection(stored.fields)
        absent = {name for name in doubtful if not all(part[0].form_with([name]).has_field(name) for part in parts)}
        loaded = table.load(parts, stored.only(set(stored.fields) - absent), target)
        inputs = [name for name in self._inputs(request) if name not in absent]
        arrays, computed = {}, None
        for column, dtype in request.columns.items():
            if own := self._own(column):
                array = loaded.arrays[own]
                array = running_total(array) if own.role != column.role else array
            else:
                computed = computed or self._computed(loaded, inputs)
                array = np.ascontiguousarray(computed[self._keys[column]]).reshape(-1)
            arrays[column] = narrowed(array, dtype)
        return Buffers(loaded.length, arrays)

    def _computed(self, loaded: Buffers, names: Sequence[str]) -> Any:
        chosen = Buffers(loaded.length, {column: loaded.arrays[column] for column in self._whole(names)})
        schema = Schema(ak.forms.RecordForm([self.branches.form.content(name) for name in names], list(names)))
        tree = _Tree(schema.layout(rows.host_copy(chosen)), names)
        return self.info.load_buffers(tree, frozenset(names), 0, loaded.length, None, None, {"ak_add_doc": False})


def running_total(counts: Any) -> Any:
    """NumPy hands these calls to CuPy for an array of CuPy's."""
    offsets = np.zeros_like(counts, np.int64, shape=len(counts) + 1)
    offsets[1:] = counts.cumsum(dtype=np.int64)
    return offsets
