"""The types of symbolic arrays. Awkward's typetracer decides them, so its rules are never restated here."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import awkward as ak
import numpy as np
from awkward.types import ListType, NumpyType, OptionType, RecordType, RegularType, Type, UnionType, UnknownType

from distrag.columns.awkward_adapter import NAMED_AXES, attrs_of, unknown_length
from distrag.compiler.ir import lists
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Unsupported
from distrag.compiler.ir.values import (
    RUNTIME_SIZE,
    Lst,
    Num,
    Opt,
    Rec,
    Scope,
    Union,
    Value,
    Void,
    lazy_record,
    optional,
)

LISTS = (ListType, RegularType)


class Meta:
    """The type of a symbolic array or scalar, with an `example` that Awkward's functions accept."""

    def __init__(self, example: Any, item: Type) -> None:
        self.example, self.item = example, item
        self.is_scalar = not isinstance(example, ak.Array)
        self.is_record = isinstance(example, ak.Record)

    @cached_property
    def obstacle(self) -> str | None:
        """Why no kernel can hold a value of this type."""
        for part in parts(self.item):
            if isinstance(part, NumpyType) and part.primitive not in s.DTYPES:
                return f"{part.primitive} values are not fused"
            if part.parameter("__categorical__") or part.parameter("__array__") == "categorical":
                return "categorical values are not fused"
        if not self.is_scalar and attrs_of(self.example).get(NAMED_AXES):
            return "named axes are not fused"
        return None

    @cached_property
    def has_options(self) -> bool:
        return any(isinstance(part, OptionType) for part in parts(self.item))

    @cached_property
    def has_records(self) -> bool:
        return any(isinstance(part, RecordType) for part in parts(self.item))

    @cached_property
    def has_unknown_size(self) -> bool:
        """Whether it has a regular dimension whose size only the data tell, as after `ak.to_regular`."""
        return any(isinstance(part, RegularType) and part.size is unknown_length for part in parts(self.item))

    @cached_property
    def names(self) -> frozenset[str]:
        """Those under which its records and lists find their behaviours."""
        found = (part.parameter(key) for part in parts(self.item) for key in ("__record__", "__list__"))
        return frozenset(filter(None, found))

    @cached_property
    def fields(self) -> frozenset[str]:
        return frozenset(self.example.fields)

    @cached_property
    def is_flat(self) -> bool:
        """Whether it is an array of numbers, none of them missing, as NumPy's of one dimension."""
        return not self.is_scalar and isinstance(self.item, NumpyType)

    @cached_property
    def has_list_behaviour(self) -> bool:
        return any(part.parameter("__list__") for part in parts(self.item))


def scalar_meta(dtype: Any, may_be_none: bool) -> Meta:
    number = NumpyType(ak.types.dtype_to_primitive(np.dtype(dtype)))
    return Meta(np.ones((), dtype)[()], OptionType(number) if may_be_none else number)


def children(item: Type) -> list[Type]:
    if isinstance(item, (RecordType, UnionType)):
        return list(item.contents)
    return [item.content] if isinstance(item, (*LISTS, OptionType)) else []


def parts(item: Type) -> Iterator[Type]:
    yield item
    for child in children(item):
        yield from parts(child)


def is_text(item: Type) -> bool:
    return item.parameter("__array__") in ("string", "bytestring")


def leaf_type(item: Type) -> Type:
    """What lies beneath all lists and options."""
    while isinstance(item, (*LISTS, OptionType)) and not is_text(item):
        item = item.content
    return item


def list_depths(item: Type) -> set[int]:
    """How many lists lie above each leaf."""
    if is_text(item):
        return {0}
    below = {depth for child in children(item) for depth in list_depths(child)} or {0}
    return {depth + 1 for depth in below} if isinstance(item, LISTS) else below


def field_names(item: RecordType) -> list[str]:
    return [str(k) for k in range(len(item.contents))] if item.fields is None else list(item.fields)


def conform_array(value: Value, meta: Meta) -> Value:
    """The value as its type says it is stored. Raises `Unsupported` if the two disagree in structure."""
    if meta.is_scalar:
        return conform(Scope(), value, meta.item)
    if not isinstance(value, Lst):
        raise Unsupported("its result may not be an array")
    top = lists.mapped(Scope(), value, lambda scope, item: conform(scope, item, meta.item))
    one = lists.is_dense(top.steps) and top.steps[0][2] is s.ONE  # type: ignore[misc]
    return replace(top, size=1 if one else RUNTIME_SIZE)


def conform(scope: Scope, value: Value, item: Type) -> Value:
    if isinstance(item, UnionType):
        return _as_union(scope, value, item)
    if isinstance(value, Union):
        result = conform(scope, value.variants[-1], item)
        for k in reversed(range(len(value.variants) - 1)):
            result = lists.blend(scope, lists.has_tag(value, k), conform(scope, value.variants[k], item), result)
        return result
    if isinstance(item, OptionType):
        if not isinstance(value, Opt):
            return Opt(s.TRUE, conform(scope, value, item.content))
        if isinstance(value.value, Union):
            return optional(value.valid, conform(scope, value.value, item))
        return Opt(value.valid, conform(scope, value.value, item.content))
    if isinstance(value, Opt) and value.valid is s.TRUE:
        return conform(scope, value.value, item)
    if isinstance(item, UnknownType):
        return Void()
    if isinstance(value, Void):
        return _placeholder(scope, item)
    if isinstance(item, NumpyType) and isinstance(value, Num):
        return Num(s.cast(value.expr, item.primitive))
    if isinstance(item, LISTS) and isinstance(value, Lst):
        size = None if isinstance(item, ListType) else RUNTIME_SIZE if item.size is unknown_length else item.size
        if value.size == RUNTIME_SIZE and size not in (None, RUNTIME_SIZE):
            raise Unsupported("a regular dimension whose size is not known")
        inner = lists.mapped(scope, value, lambda inside, x: conform(inside, x, item.content))
        return replace(inner, size=size, text=is_text(item))
    if isinstance(item, RecordType) and isinstance(value, Rec) and set(field_names(item)) == set(value.fields):
        types = dict(zip(field_names(item), item.contents, strict=True))
        fields = lazy_record(types, lambda key: conform(scope, value[key], types[key])).fields
        return Rec(fields, item.parameter("__record__"), item.fields is None)
    raise Unsupported(f"Awkward gives it the type {item}, which the fused form does not have")


def _placeholder(scope: Scope, item: Type) -> Value:
    """Some value of this type, for a place that is never read."""
    if isinstance(item, NumpyType):
        return Num(s.const(0, item.primitive))
    if isinstance(item, RecordType):
        return conform(scope, lazy_record(field_names(item), lambda _: Void()), item)
    return conform(scope, lists.tabulated(scope, s.ZERO, lambda *_: Void()), item)


def _as_union(scope: Scope, value: Value, item: UnionType) -> Union:
    if isinstance(value, Opt) and isinstance(value.value, Union):
        value = Union(value.value.tag, tuple(optional(value.valid, v) for v in value.value.variants))
    if isinstance(value, Union):
        result: Value = _as_union(scope, value.variants[-1], item)
        for k in reversed(range(len(value.variants) - 1)):
            result = lists.blend(scope, lists.has_tag(value, k), _as_union(scope, value.variants[k], item), result)
        assert isinstance(result, Union)
        return result
    fits = [_fit(value, content) for content in item.contents]
    if not any(fits):
        raise Unsupported(f"Awkward gives it the type {item}, which the fused form does not have")
    tag = fits.index(max(fits))
    variants = [conform(scope, value, content) if k == tag else Void() for k, content in enumerate(item.contents)]
    return Union(s.const(tag), tuple(variants))


def _fit(value: Value, item: Type) -> float:
    """How well a value suits one alternative of a union; zero if not at all."""
    if isinstance(value, Opt):
        return _fit(value.value, item)
    if isinstance(item, OptionType):
        return _fit(value, item.content)
    if isinstance(value, (Void, Union)) or isinstance(item, UnionType):
        return 0.5
    if isinstance(value, Num) and isinstance(item, NumpyType):
        dtype = value.expr.dtype
        return 3 if dtype == item.primitive else 2 if "bool" not in (dtype, item.primitive) else 1
    if isinstance(value, Lst) and isinstance(item, LISTS) and value.text == is_text(item):
        return _fit(value.item, item.content)
    if isinstance(value, Rec) and isinstance(item, RecordType) and set(value.fields) == set(field_names(item)):
        fields = [_fit(value[key], content) for key, content in zip(field_names(item), item.contents, strict=True)]
        return min(fields, default=1) * (2 if value.name == item.parameter("__record__") else 1)
    return 0
