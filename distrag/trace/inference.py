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
from distrag.trace.tree import leaves, map_leaves
from distrag.trace.types import parts

_DEPENDS_ON_DATA = "its type depends on the data"


def run_on_types(function: Any, arguments: Any, example_of: Callable[[Any], Any], kind: type) -> Any:
    """Call the function on typetracers, which `example_of` gives for the arguments of this `kind`.

    The typetracer has gaps. Where it raises, two small real arrays tell the type, or confirm the error.
    """
    args, kwargs = map_leaves(lambda x: example_of(x) if isinstance(x, kind) else _on_host(x), arguments)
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

    return map_leaves(real, arguments)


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
