"""A type's buffers, named by their places in it, so that a few can be read, cut and joined without the rest."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import awkward as ak
import numpy as np
from awkward import forms

from distrag.columns import awkward_adapter as adapter
from distrag.columns.buffers import CONTENT, Buffers, Column, Path

_INDEX_TYPES = {"i8": "int8", "u8": "uint8", "i32": "int32", "u32": "uint32", "i64": "int64"}


def children(form: Any) -> list[tuple[Any, Any]]:
    """Each step down from this node, and where it leads."""
    if form.is_record:
        return list(zip(form.fields, form.contents, strict=True))
    if form.is_union:
        return list(enumerate(form.contents))
    return [] if form.is_numpy or form.is_unknown else [(CONTENT, form.content)]


def _roles(form: Any) -> list[str]:
    return [role for role in ("offsets", "starts", "stops", "tags", "index", "mask") if hasattr(form, role)]


def own_columns(form: Any, path: Path) -> dict[Column, np.dtype[Any]]:
    """A node's own buffers. Kernels take each inner dimension of numbers for a list, so those lie that much deeper."""
    if form.is_numpy:
        return {Column(path + (CONTENT,) * len(form.inner_shape), "data"): ak.types.primitive_to_dtype(form.primitive)}
    roles = _roles(form)
    is_bits = isinstance(form, forms.BitMaskedForm)
    return {Column(path, "bits" if is_bits else role): np.dtype(_INDEX_TYPES[getattr(form, role)]) for role in roles}


def walk(form: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    yield path, form
    for step, child in children(form):
        yield from walk(child, (*path, step))


def along(form: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """The nodes from the top to this place. It ends early where the form has no such place."""
    for k in range(len(path) + 1):
        yield path[:k], form
        if k == len(path) or form.is_numpy or form.is_unknown or form.is_record != isinstance(path[k], str):
            return
        if (form.is_record and not form.has_field(path[k])) or (
            form.is_union and path[k] not in range(len(form.contents))
        ):
            return
        form = form.content(path[k]) if form.is_record or form.is_union else form.content


def prefixes(columns: Iterable[Column]) -> set[Path]:
    return {column.path[:k] for column in columns for k in range(len(column.path) + 1)}


def name_of(path: Path) -> str:
    return ".".join(step for step in path if isinstance(step, str))


def type_along(form: Any, path: Path) -> str | None:
    """The type of one column, in Awkward's notation; None if there is no such column."""
    words: list[str] = []
    for place, node in along(form, path):
        if node.is_numpy or node.is_unknown or node.is_union or node.parameter("__array__") in ("string", "bytestring"):
            sizes = "".join(f"{size} * " for size in getattr(node, "inner_shape", ()))
            is_whole = not any(isinstance(step, str) for step in path[len(place) :]) or node.is_union
            return "".join(words) + (sizes + node.primitive if node.is_numpy else str(node.type)) if is_whole else None
        if not node.is_record:
            words.append("?" if node.is_option else f"{node.size} * " if node.is_regular else "var * " * node.is_list)
        elif len(place) < len(path) and not (isinstance(path[len(place)], str) and node.has_field(path[len(place)])):
            return None if isinstance(path[len(place)], str) else "".join(words) + "{...}"
    return "".join(words) + "..." if place == path else None


class Schema:
    """An array's form, and the ways between its layouts, its typetracers and its `Buffers`."""

    def __init__(self, form: Any) -> None:
        self.form = form

    def __reduce__(self) -> tuple[Any, ...]:
        return Schema, (self.form,)

    @cached_property
    def keyed(self) -> tuple[Any, dict[str, tuple[Column, np.dtype[Any]]]]:
        """The form with keys for `ak.from_buffers`, and the column and dtype for each key."""
        keyed = ak.forms.form_with_unique_keys(self.form, ("",))
        columns = {}
        for k, (path, node) in enumerate(walk(keyed)):
            node.form_key = str(k)
            for column, dtype in own_columns(node, path).items():
                columns[f"{k}-{'mask' if column.role == 'bits' else column.role}"] = column, dtype
        return keyed, columns

    @cached_property
    def _nodes(self) -> list[tuple[Path, Any]]:
        return list(walk(self.form))

    def columns(self) -> frozenset[Column]:
        return frozenset(column for path, node in self._nodes for column in own_columns(node, path))

    def blank(self, behavior: Any, attrs: Any) -> ak.Array:
        """A typetracer. A wide tree's fields have few distinct forms, and numbers of one form share their node."""
        form = self.form
        if form.is_record and form.contents:
            shared = {key: adapter.blank(x) for key, x in {id(x): x for x in form.contents if x.is_numpy}.items()}
            contents = [shared[id(x)] if x.is_numpy else adapter.blank(x) for x in form.contents]
            fields = None if form.is_tuple else form.fields
            layout = ak.contents.RecordArray(
                contents, fields, adapter.unknown_length, parameters=form.parameters or None
            )
        else:
            layout = adapter.blank(form)
        return ak.Array(layout, behavior=behavior, attrs=attrs or None)

    def tracked(self, behavior: Any, attrs: Any) -> tuple[ak.Array, Any]:
        """A typetracer, and the report of what is used of it. Awkward's own way takes three times as long."""
        array = ak.Array(adapter.blank(self.form), behavior=behavior, attrs=attrs or None)
        report = ak.typetracer.TypeTracerReport()
        report.set_labels(list(map(str, range(len(self._nodes)))))
        for k, ((_, form), (_, node)) in enumerate(zip(self._nodes, walk(array.layout), strict=True)):
            for holder in [node] if form.is_numpy else [getattr(node, role) for role in _roles(form)]:
                holder.data.form_key, holder.data.report = str(k), report
        return array, report

    def touched(self, report: Any) -> frozenset[Column]:
        """The columns that the report calls for. A node's length needs the buffers above it, and none of its own."""
        used = [self._nodes[int(key)] for key in report.data_touched]
        for key in report.shape_touched:
            used += list(along(self.form, self._nodes[int(key)][0]))[:-1]
        return frozenset(column for path, node in used for column in own_columns(node, path))

    def completed(self, columns: Iterable[Column]) -> dict[Column, np.dtype[Any]]:
        """These with the buffers that lead to them. A union comes whole."""
        found: dict[Column, np.dtype[Any]] = {}
        for column in sorted(columns, key=repr):
            for path, node in along(self.form, column.path):
                for place, part in walk(node, path) if node.is_union else [(path, node)]:
                    found.update(own_columns(part, place))
        return found

    def layout(self, buffers: Buffers) -> Any:
        """The array that these buffers make. A column that is not among them fails if it is used."""
        keyed, columns = self.keyed
        container = {
            key: buffers.arrays[column] if column in buffers.arrays else adapter.placeholder(dtype)
            for key, (column, dtype) in columns.items()
        }
        return ak.from_buffers(keyed, buffers.length, container, highlevel=False)

    def buffers(self, layout: Any, columns: Iterable[Column] | None = None) -> Buffers:
        """The buffers of a layout of this type. It may be laid out otherwise, and lack what is not among `columns`."""
        arrays: dict[Column, Any] = {}
        _take(self.form, (), layout, None if columns is None else prefixes(columns), arrays)
        return Buffers(int(layout.length), arrays)


def _conformed(form: Any, layout: Any) -> Any:
    """The same items, with a top node of the form's kind."""
    if type(layout).__name__.replace("Array", "Form") == type(form).__name__:
        is_packed_alike = all(
            getattr(form, name) == getattr(layout, name) for name in ("valid_when", "lsb_order") if hasattr(form, name)
        )
        if is_packed_alike and not (form.is_numpy and form.inner_shape != layout.inner_shape):
            return layout
    if layout.is_unknown:
        return form.length_zero_array(highlevel=False)
    if form.is_option:
        layout = layout if layout.is_option else ak.contents.UnmaskedArray.simplified(layout)
        if isinstance(form, forms.BitMaskedForm):
            return layout.to_BitMaskedArray(form.valid_when, form.lsb_order)
        if isinstance(form, forms.ByteMaskedForm):
            return layout.to_ByteMaskedArray(form.valid_when)
        if form.is_indexed:
            return layout.to_IndexedOptionArray64()
    if layout.is_option or layout.is_indexed:
        present = layout.project()
        if present.length != layout.length:
            raise TypeError(f"it has missing values, where the type is {form.type}")
        return _conformed(form, ak.contents.UnmaskedArray(present) if form.is_option else present)
    if form.is_indexed:
        return ak.contents.IndexedArray(ak.index.Index64(np.arange(layout.length)), layout)
    if form.is_numpy and (layout.is_numpy or layout.is_regular):
        return ak.contents.NumpyArray(ak.to_numpy(layout))
    if form.is_list and (layout.is_list or (layout.is_numpy and layout.inner_shape)):
        layout = layout.to_RegularArray() if form.is_regular or layout.is_numpy else layout
        return layout if form.is_regular else layout.to_ListOffsetArray64(False)
    raise TypeError(f"it has the type {layout.form.type}, not {form.type}")


def _take(form: Any, path: Path, layout: Any, wanted: set[Path] | None, arrays: dict[Column, Any]) -> None:
    layout = _conformed(form, layout)
    for column, dtype in own_columns(form, path).items():
        holder = layout if form.is_numpy else getattr(layout, "mask" if column.role == "bits" else column.role)
        if not adapter.is_placeholder(adapter.raw(holder)):
            array = adapter.loaded(adapter.raw(holder))
            if form.is_numpy and array.dtype.newbyteorder("=") != dtype:
                raise TypeError(f"{name_of(path) or 'it'} has the type {array.dtype}, not {dtype}")
            arrays[column] = narrowed(array if array.ndim == 1 else array.reshape(math.prod(array.shape)), dtype)
    for step, child in children(form):
        if wanted is None or (*path, step) in wanted:
            if form.is_record:
                inner = layout.contents[layout.field_to_index(step)]
            else:
                inner = layout.contents[step] if form.is_union else layout.content
            _take(child, (*path, step), inner, wanted, arrays)


def narrowed(array: Any, dtype: np.dtype[Any]) -> Any:
    """The array with this dtype. It raises if offsets do not fit."""
    if array.dtype == dtype:
        return array
    if (
        dtype.kind in "iu"
        and dtype.itemsize < array.dtype.itemsize
        and len(array)
        and array.max() > np.iinfo(dtype).max
    ):
        raise OverflowError(f"a partition has more items than its {dtype} offsets can count; use a smaller step_size")
    return array.astype(dtype)


def first_fields(columns: Iterable[Column]) -> Sequence[str]:
    """The top-level fields that these lie in."""
    return list(dict.fromkeys(step for column in columns for step in column.path[:1] if isinstance(step, str)))
