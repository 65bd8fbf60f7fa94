"""Finds the type of a call's result by letting Awkward make the call."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import awkward as ak
import numpy as np
from awkward import contents, index
from awkward.types import ListType, NumpyType, OptionType, RecordType, RegularType, UnionType, UnknownType

from distrag.columns import awkward_adapter as adapter
from distrag.compiler.ir.expr import Unsupported
from distrag.trace.source import typetracer_of
from distrag.trace.tree import leaves, map_arguments, map_leaves
from distrag.trace.types import Meta, parts, scalar_meta

_DEPENDS_ON_DATA = "its type depends on the data"
# A behaviour may treat such a number specially, as vector does the exponent 2.
_SMALL_INTEGER = 16


class Inference:
    """The types that have been met. Equal types share one `Meta`, so that a call on them is typed once."""

    def __init__(self) -> None:
        self._metas: dict[object, Meta] = {}
        # Each with the objects whose ids its key holds, which no others may take.
        self._results: dict[object, tuple[Any, ...]] = {}

    def meta_of(self, example: Any) -> Meta:
        if isinstance(example, ak.Array):
            attrs = tuple((name, _type_key(x, False)) for name, x in adapter.attrs_of(example).items())
            key: object = (example.layout.form.to_json(), id(example.behavior), attrs)
            if key not in self._metas:
                clean = typetracer_of(example)
                self._metas[key] = Meta(clean, clean.layout.form.type)
            return self._metas[key]
        if isinstance(example, ak.Record):
            whole = self.meta_of(
                ak.Array(example.layout.array, behavior=example.behavior, attrs=adapter.attrs_of(example))
            )
            return self._metas.setdefault(whole, Meta(whole.example[0], whole.item))
        may_be_none = isinstance(example, adapter.MaybeNone)
        number = example.content if may_be_none else example
        if number is adapter.unknown_length or type(number) is int:
            number = np.int64(0)
        if getattr(number, "shape", None) != ():
            raise Unsupported("its result is neither an array nor a number")
        key = number.dtype, may_be_none
        return self._metas.get(key) or self._metas.setdefault(key, scalar_meta(number.dtype, may_be_none))

    def meta_of_type(self, item: ak.types.Type, behavior: Any) -> Meta:
        key = (id(item), id(behavior))
        if key not in self._results:
            example = ak.Array(adapter.blank(ak.forms.from_type(item)), behavior=behavior)
            self._results[key] = self.meta_of(example), item, behavior
        found: Meta = self._results[key][0]
        return found

    def result_of(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The `Meta` of each result, in the shape of the results. Each array is given as its `Meta`."""
        named = {name: id(x) if name == "behavior" else x for name, x in kwargs.items()}
        key = function, _type_key((args, named), is_elementwise(function))
        if key not in self._results:
            result = run_on_types(function, (args, kwargs), lambda meta: meta.example, Meta)
            self._results[key] = map_leaves(self.meta_of, result), args, kwargs
        return self._results[key][0]


def is_elementwise(function: Any) -> bool:
    return isinstance(function, np.ufunc) or getattr(function, "is_elementwise", False)


def _type_key(x: Any, numbers_by_type: bool) -> Any:
    if isinstance(x, (tuple, list)):
        return (type(x), *[_type_key(item, numbers_by_type) for item in x])
    if isinstance(x, dict):
        return (dict, *[(key, _type_key(item, numbers_by_type)) for key, item in x.items()])
    if isinstance(x, slice):
        return (slice, *[_type_key(bound, False) for bound in (x.start, x.stop, x.step)])
    if numbers_by_type and isinstance(x, (float, np.generic)):
        return type(x), getattr(x, "dtype", None)
    if numbers_by_type and type(x) is int and abs(x) > _SMALL_INTEGER:
        return int, x < 0, max(x, ~x).bit_length()  # these tell which dtypes it fits
    return (type(x), x) if x is None or isinstance(x, (str, bytes, int, float, np.generic)) else id(x)


def run_on_types(function: Any, arguments: Any, example_of: Callable[[Any], Any], kind: type) -> Any:
    """Call the function on typetracers, which `example_of` gives for the arguments of this `kind`.

    The typetracer has gaps. Where it raises, two small real arrays tell the type, or confirm the error.
    """
    args, kwargs = map_arguments(lambda x: example_of(x) if isinstance(x, kind) else _on_host(x), *arguments)
    if function is operator.getitem and isinstance(args[1], tuple) and _has_regular_lists(args[0]):
        args = args[0], (*args[1][:1], *map(_forwards, args[1][1:]))
    traced = _attempt(function, args, kwargs)
    if function is ak.round and isinstance(traced, ak.Array) and "bool" in str(traced.type):
        traced = AssertionError("the typetracer does not know that NumPy rounds Booleans to float16")
    if not isinstance(traced, Exception):
        return traced
    empty, full = (_attempt(function, *_specimens((args, kwargs), rows)) for rows in (0, 1))
    if not isinstance(full, Exception):
        return _common_type([full] if isinstance(empty, Exception) else [full, empty])
    if type(full) is type(traced) and not _is_accident(traced):
        raise traced
    if type(full) is type(empty) and not isinstance(full, IndexError) and not _is_accident(full):
        raise full
    if isinstance(empty, Exception):
        raise Unsupported(f"its type cannot be found: {traced}") from traced
    return _common_type([empty])


def _has_regular_lists(array: Any) -> bool:
    return isinstance(array, (ak.Array, ak.Record)) and any(
        isinstance(x, RegularType) for x in parts(array.type.content)
    )


def _forwards(item: Any) -> Any:
    """The mirror image of a backward range. It is as long, and the typetracer miscounts the original."""
    if not isinstance(item, slice) or not isinstance(item.step, (int, np.integer)) or item.step >= 0:
        return item
    start, stop = (~int(x) if isinstance(x, (int, np.integer)) else x for x in (item.start, item.stop))
    return item if start is None and stop is None else slice(start, stop, -item.step)


def _is_accident(error: Exception) -> bool:
    """Whether Awkward tripped over the stand-in, instead of refusing the call."""
    return isinstance(error, AssertionError) or str(error).startswith(
        ("tuple index out", "list index out", "pop from empty")
    )


def _attempt(function: Any, args: Any, kwargs: Any) -> Any:
    with np.errstate(all="ignore"):
        try:
            return function(*args, **kwargs)
        except Unsupported:
            raise
        except Exception as error:
            return error


def _on_host(x: Any) -> Any:
    """A constant on the GPU cannot meet a typetracer."""
    if isinstance(x, ak.Array):
        return ak.to_backend(x, "cpu") if ak.backend(x) == "cuda" else x
    return x.get() if hasattr(x, "__cuda_array_interface__") else x


def _common_type(results: list[Any]) -> Any:
    found = [x for result in results for x in leaves(result)]
    if any(x is None for x in leaves(results[0])):
        raise Unsupported(_DEPENDS_ON_DATA)
    if any(isinstance(x, np.ndarray) and x.ndim for x in found):
        raise Unsupported("its result is a NumPy array")
    types = [[x.layout.form.type for x in leaves(result) if isinstance(x, ak.Array)] for result in results]
    if types[0] != types[-1]:
        raise Unsupported(_DEPENDS_ON_DATA)

    def example(x: Any) -> Any:
        if isinstance(x, np.generic):
            return adapter.MaybeNone(x)  # other data may have no answer
        return typetracer_of(x) if isinstance(x, ak.Array) else x

    return map_leaves(example, results[0])


def _specimens(arguments: Any, rows: int) -> Any:
    def real(x: Any) -> Any:
        if not isinstance(x, (ak.Array, ak.Record)) or ak.backend(x) != "typetracer":
            return x
        # The report cannot see what is read of the stand-in.
        ak.typetracer.touch_data(x)
        form = (x.layout if isinstance(x, ak.Array) else x.layout.array).form
        layout = _specimen(form.type, rows if isinstance(x, ak.Array) else 1, rows + 1)
        array = ak.Array(layout, behavior=x.behavior, attrs=adapter.attrs_of(x))
        return array if isinstance(x, ak.Array) else array[0]

    return map_arguments(real, *arguments)


def _specimen(item: Any, length: int, unknown_size: int) -> contents.Content:
    """Zeros in lists of one item, with nothing missing that could be there."""
    options = {"parameters": adapter.parameters_of(item)}
    if isinstance(item, NumpyType):
        return contents.NumpyArray(np.zeros(length, ak.types.primitive_to_dtype(item.primitive)), **options)
    if isinstance(item, (RecordType, UnionType)):
        parts = [_specimen(content, length, unknown_size) for content in item.contents]
        if isinstance(item, RecordType):
            return contents.RecordArray(parts, item.fields, length, **options)
        return contents.UnionArray(
            index.Index8(np.zeros(length, np.int8)), index.Index64(np.arange(length)), parts, **options
        )
    if isinstance(item, RegularType):
        size = unknown_size if item.size is adapter.unknown_length else item.size
        return contents.RegularArray(_specimen(item.content, length * size, unknown_size), size, length, **options)
    if isinstance(item, UnknownType):
        return contents.EmptyArray()
    assert isinstance(item, (ListType, OptionType))
    content = _specimen(item.content, length, unknown_size)
    if isinstance(item, ListType):
        offsets = np.minimum(np.arange(length + 1), len(content))
        return contents.ListOffsetArray(index.Index64(offsets), content, **options)
    places = np.minimum(np.arange(length), len(content) - 1)
    return contents.IndexedOptionArray(index.Index64(places), content, **options)
