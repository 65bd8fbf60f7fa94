"""Reads NanoEvents. coffea names each buffer by a small program over the branches, such as `Jet_pt,!load,!content`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple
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

_COUNTS = ("!counts2offsets", "!skip", "!offsets")


class OwnBuffer(NamedTuple):
    """A buffer of a branch. If it `holds_counts`, coffea's buffer is its running total."""

    column: Column
    holds_counts: bool = False

    def taken_from(self, arrays: Mapping[Column, Any]) -> Any:
        return running_total(arrays[self.column]) if self.holds_counts else arrays[self.column]


def own_buffer(program: Sequence[str], form_of: Callable[[str], Any]) -> OwnBuffer | None:
    """None if the program's buffer must be computed. `form_of` gives a branch's form, or None if there is none."""
    name, steps = program[0], tuple(program[2:])
    if tuple(program[1:2]) != ("!load",) or (form := form_of(name)) is None:
        return None
    if form.is_numpy and steps in ((), _COUNTS):
        return OwnBuffer(Column((name,), "data"), holds_counts=bool(steps))
    if hasattr(form, "offsets") and steps == ("!offsets",):
        return OwnBuffer(Column((name,), "offsets"))
    if hasattr(form, "offsets") and form.content.is_numpy and steps == ("!content",):
        return OwnBuffer(Column((name, CONTENT), "data"))
    return None


def columns_of_branch(name: str, form: Any) -> list[Column]:
    return [column for path, node in walk(form, (name,)) for column in own_columns(node, path)]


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

    def _own(self, column: Column) -> OwnBuffer | None:
        program, branches = unquote(self.info.parse_buffer_key(self._keys[column])[0]).split(","), self.branches.form
        if column.role != "data":
            program.append(f"!{column.role}")
        return own_buffer(program, lambda name: branches.content(name) if branches.has_field(name) else None)

    def _inputs(self, request: Request) -> list[str]:
        keys = frozenset(self._keys[column] for column in request.columns if self._own(column) is None)
        return sorted(name for name in self.info.keys_for_buffer_keys(keys) if self.branches.form.has_field(name))

    def _whole(self, names: Sequence[str]) -> list[Column]:
        return [column for name in names for column in columns_of_branch(name, self.branches.form.content(name))]

    def stored(self, request: Request) -> Request:
        return Request(
            self.branches,
            [*[own.column for own in map(self._own, request.columns) if own], *self._whole(self._inputs(request))],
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
                array = own.taken_from(loaded.arrays)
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
