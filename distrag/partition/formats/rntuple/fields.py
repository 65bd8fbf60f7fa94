"""An RNTuple's fields as an Awkward form, with uproot's names. A node's key lists the columns that can hold it."""

from __future__ import annotations

import re
import struct
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from awkward import forms

from distrag.columns.buffers import Path
from distrag.columns.schema import type_along, walk
from distrag.partition.formats.rntuple.column_types import CHAR, SWITCH, ColumnRecord
from distrag.partition.formats.rntuple.envelopes import Frame

_PLAIN, _COLLECTION, _RECORD, _VARIANT, _STREAMER = range(5)
_REPETITIVE, _PROJECTED = _DEFERRED, _HAS_RANGE = 1, 2
_FIELD, _COLUMN, _SIZE, _SOURCE, _RANGE = (struct.Struct(f"<{code}") for code in ("8xIHH", "HHIHH", "q", "I", "dd"))
_DECLARED = {"bool": "bool", "char": "int8", "std::byte": "uint8", "float": "float32", "double": "float64"} | {
    f"std::{sign}int{bits}_t": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_BASE_CLASS = re.compile(r":_\d+")


class _FieldRecord(NamedTuple):
    """A projected field has the columns of its `source`. `size` is None unless it is an array."""

    parent: int
    role: int
    name: str
    type_name: str
    type_alias: str
    size: int | None
    source: int | None


def _field_record(frame: Frame) -> _FieldRecord:
    parent, role, flags = frame.unpack(_FIELD)
    name, type_name, type_alias, _description = frame.text(), frame.text(), frame.text(), frame.text()
    size = frame.unpack(_SIZE)[0] if flags & _REPETITIVE else None
    source = frame.unpack(_SOURCE)[0] if flags & _PROJECTED else None
    return _FieldRecord(parent, role, name, type_name, type_alias, size, source)


def _column_record(frame: Frame) -> ColumnRecord:
    kind, bits, field, flags, representation = frame.unpack(_COLUMN)
    first = frame.unpack(_SIZE)[0] if flags & _DEFERRED else 0
    low, high = frame.unpack(_RANGE) if flags & _HAS_RANGE else (0.0, 0.0)
    return ColumnRecord(kind, bits, field, representation, first, low, high)


def columns_of(form: forms.Form) -> tuple[int, ...]:
    """The numbers of the columns that hold this node, one for each representation."""
    return tuple(map(int, (form.form_key or "").split()))


class FieldTree:
    """The fields and columns of a header and its extension. Files that have the same share one."""

    def __init__(self, *descriptions: bytes) -> None:
        self.packed = b"".join(descriptions)
        self.records: list[_FieldRecord] = []
        self.columns: list[ColumnRecord] = []
        for description in filter(None, descriptions):
            frame = Frame(description, 0, len(description))
            self.records += map(_field_record, frame.frames())
            self.columns += map(_column_record, frame.frames())
        self.bits = np.array([column.bits for column in self.columns])
        builder = _FormBuilder(self, as_stored=False)
        self.form, self.left_out = builder.top(), builder.left_out
        self.type_along = cache(self._type_along)

    @cached_property
    def stored_form(self) -> forms.RecordForm:
        """uproot gives a number the type of its first column. So does this, unless a later column is wider."""
        return _FormBuilder(self, as_stored=True).top()

    def _type_along(self, path: Path, as_stored: bool) -> str | None:
        return type_along(self.stored_form if as_stored else self.form, path)

    @cached_property
    def collections(self) -> dict[tuple[int, ...], forms.Form]:
        """What the lists of each index hold."""
        return {columns_of(x): x.content for _, x in walk(self.form) if isinstance(x, forms.ListOffsetForm)}


fields_of = lru_cache(maxsize=16)(FieldTree)


class _FormBuilder:
    """A record's member that cannot be read is left out, with the reason."""

    def __init__(self, fields: FieldTree, as_stored: bool) -> None:
        self.records, self.columns, self.as_stored = fields.records, fields.columns, as_stored
        self.left_out: dict[str, str] = {}
        self.children, self.owned = defaultdict[int | None, list[int]](list), defaultdict[int, list[int]](list)
        for number, record in enumerate(self.records):
            self.children[None if record.parent == number else record.parent].append(number)
        for number, column in enumerate(self.columns):
            self.owned[column.field].append(number)

    def top(self) -> forms.RecordForm:
        return self._record(None, "")

    def _form(self, field: int, path: str) -> forms.Form:
        record, children = self.records[field], self.children[field]
        if record.role == _STREAMER:
            raise NotImplementedError(f"it is a {record.type_name} that ROOT's streamer wrote as bytes")
        if record.role == _RECORD:
            return self._record(field, f"{path}.")
        inner, own = [self._form(child, path) for child in children], self._own_columns(field)
        if record.role == _VARIANT and len(own) == 1:
            return self._variant(own[0], inner)
        if record.role == _COLLECTION and len(own) == len(inner) == 1:
            if not (record.type_name.startswith("std::optional") or record.type_alias == "std::optional<>"):
                return forms.ListOffsetForm("i64", inner[0], form_key=self._index(own[0]))
            if inner[0].is_option or inner[0].is_union:
                raise NotImplementedError(f"Awkward has no type for a {record.type_name}")
            return forms.IndexedOptionForm("i64", inner[0], form_key=self._index(own[0]))
        if record.role == _PLAIN and len(own) == 2 and not inner:
            characters = self._number(own[1], "std::byte").copy(parameters={"__array__": "char"})
            key = self._index(own[0])
            return forms.ListOffsetForm("i64", characters, parameters={"__array__": "string"}, form_key=key)
        if record.role == _PLAIN and len(own) + len(inner) == 1:
            # Enums and atomics wrap another field, and so do arrays but for bitsets.
            form = inner[0] if inner else self._number(own[0], record.type_name)
            return form if record.size is None else forms.RegularForm(form, record.size)
        raise NotImplementedError(f"its structure is unknown (role {record.role}, {record.type_name})")

    def _own_columns(self, field: int) -> list[tuple[int, ...]]:
        """For each of the field's columns, its alternatives."""
        source, representations = self.records[field].source, defaultdict(list)
        for number in self.owned[field if source is None else source]:
            self.columns[number].check()
            representations[self.columns[number].representation].append(number)
        return list(zip(*representations.values(), strict=True))

    def _index(self, numbers: Sequence[int]) -> str:
        if not all(self.columns[number].is_index for number in numbers):
            raise ValueError("a collection has no index")
        return _key(numbers)

    def _number(self, numbers: Sequence[int], type_name: str) -> forms.NumpyForm:
        columns = [self.columns[number] for number in numbers]
        if any(column.type == SWITCH or column.is_index != columns[0].is_index for column in columns):
            raise ValueError(f"a field of the type {type_name} has a column that cannot hold it")
        widest = np.result_type(*[column.dtype for column in columns])
        # An index that stands for a number gives the lengths of a collection.
        declared = np.dtype("int64" if columns[0].is_index else _DECLARED.get(type_name, widest))
        is_character = declared.itemsize == 1 and all(column.type == CHAR for column in columns)
        dtype = declared if np.can_cast(widest, declared) or is_character else widest
        if self.as_stored and (columns[0].dtype == widest or columns[0].is_index):
            dtype = columns[0].dtype
        return forms.NumpyForm(dtype.name, form_key=_key(numbers))

    def _variant(self, numbers: Sequence[int], alternatives: Sequence[forms.Form]) -> forms.UnionForm:
        """The first alternative stands for a variant that holds nothing."""
        if not alternatives or any(self.columns[number].type != SWITCH for number in numbers):
            raise ValueError("a variant has no switch or no alternatives")
        if any(form.is_union for form in alternatives):
            raise NotImplementedError("Awkward has no type for a variant of variants")
        contents = [form if form.is_option else forms.UnmaskedForm(form) for form in alternatives]
        nothing = forms.IndexedOptionForm("i64", forms.EmptyForm())
        return forms.UnionForm("i8", "i64", [nothing, *contents], form_key=_key(numbers))

    def _record(self, field: int | None, prefix: str) -> forms.RecordForm:
        members, contents = list(self._members(field, ())), {}
        names = [self.records[member].name for member, _ in members]
        is_tuple = names == [f"_{k}" for k in range(len(names))] and (bool(names) or field is not None)
        names = [name[1:] for name in names] if is_tuple else _distinct(names, [bases for _, bases in members])
        for name, (member, _) in zip(names, members, strict=True):
            try:
                contents[name] = self._form(member, prefix + name)
            except NotImplementedError as reason:
                self.left_out[prefix + name] = str(reason)
        return forms.RecordForm(
            list(contents.values()), None if is_tuple and len(contents) == len(names) else [*contents]
        )

    def _members(self, field: int | None, bases: tuple[str, ...]) -> Iterator[tuple[int, tuple[str, ...]]]:
        """A class's own members, then those that it inherits, each with the base classes that lead to it."""
        children = self.children[field]
        inherited = [k for k in children if field is not None and _BASE_CLASS.fullmatch(self.records[k].name)]
        yield from ((child, bases) for child in children if child not in inherited)
        for base in reversed(inherited):
            yield from self._members(base, (*bases, self.records[base].type_name))


def _key(numbers: Sequence[int]) -> str:
    return " ".join(map(str, numbers))


def _distinct(names: list[str], bases: list[tuple[str, ...]]) -> list[str]:
    """Members that share a name get as many of their base classes before it as it takes to tell them apart."""
    result = list(names)
    for name in [name for name, count in Counter(names).items() if count > 1]:
        paths = {k: bases[k] for k, other in enumerate(names) if other == name}
        while all(paths.values()) and len({path[0] for path in paths.values()}) == 1:
            paths = {k: path[1:] for k, path in paths.items()}
        for depth in range(1, max(map(len, paths.values())) + 1):
            counts = Counter(result[k] for k in paths)
            for k in [k for k in paths if counts[result[k]] > 1]:
                result[k] = "::".join([*paths[k][:depth], name])
    if len(set(result)) < len(result):
        raise ValueError("two of its fields have the same name")
    return result
