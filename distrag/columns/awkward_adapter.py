"""Every use of Awkward's private names."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import awkward as ak
import numpy as np
from awkward._backends.dispatch import regularize_backend
from awkward._behavior import find_custom_cast, find_ufunc
from awkward._connect.numpy import implemented
from awkward._nplikes.placeholder import PlaceholderArray
from awkward._nplikes.virtual import VirtualNDArray
from awkward._util import maybe_length_of
from awkward.contents import Content
from awkward.typetracer import MaybeNone, TypeTracerArray, unknown_length

__all__ = ["MaybeNone", "TypeTracerArray", "find_custom_cast", "find_ufunc", "unknown_length"]

NAMED_AXES = "__named_axis__"


def numpy_function(function: Callable[..., Any]) -> Callable[..., Any] | None:
    """Awkward's own implementation of a NumPy function."""
    found: Callable[..., Any] | None = implemented.get(function)
    return found


def parameters_of(layout: Any) -> Mapping[str, Any] | None:
    """Unlike `.parameters`, this does not create an empty dict."""
    return layout._parameters or None


def attrs_of(array: ak.Array) -> dict[str, Any]:
    return dict(array._attrs or {})


def raw(holder: Any) -> Any:
    """The buffer of an index or a NumPy node, not loaded if it is virtual."""
    return holder._data


def placeholder(dtype: Any) -> Any:
    return PlaceholderArray(regularize_backend("cpu").nplike, (unknown_length,), dtype)


def is_placeholder(buffer: Any) -> bool:
    return isinstance(buffer, PlaceholderArray)


def loaded(buffer: Any) -> Any:
    if isinstance(buffer, PlaceholderArray):
        raise LookupError("this column was not read, because the plan did not expect to need it")
    return buffer.materialize() if isinstance(buffer, VirtualNDArray) else buffer


def if_loaded(buffer: Any) -> Any:
    """None for a buffer whose values are not in memory."""
    if isinstance(buffer, VirtualNDArray):
        return buffer.materialize() if buffer.is_materialized else None
    return None if isinstance(buffer, PlaceholderArray) else buffer


def twin(array: ak.Array) -> ak.Array:
    """As `copy.copy` gives it, but without looking for its class again."""
    copied = object.__new__(type(array))
    copied.__dict__.update(array.__dict__)
    if array._attrs is not None:
        copied.__dict__["_attrs"] = type(array._attrs)(array._attrs)
    return copied


def buffer_identity(buffer: Any) -> object:
    """Equal for two buffers only if they are the same memory."""
    if isinstance(buffer, np.ndarray):
        return buffer.ctypes.data, buffer.shape, buffer.dtype
    if isinstance(buffer, (VirtualNDArray, PlaceholderArray, TypeTracerArray)):
        return id(buffer)
    return buffer.data.ptr, buffer.shape, buffer.dtype


def known_length(layout: Content) -> int | None:
    """The length, if finding it loads nothing."""
    length = maybe_length_of(layout)
    return None if length is unknown_length else int(length)


def touch(layout: Content) -> None:
    """Tell a typetracer's report that this node's own buffers are needed."""
    layout._touch_data(recursive=False)


def touch_shape(layout: Content) -> None:
    layout._touch_shape(recursive=False)


def field_of(layout: Content, name: str) -> Content:
    return layout._getitem_field(name)


def backend_named(name: str) -> Any:
    return regularize_backend(name)


def blank(form: Any) -> Content:
    """A typetracer of this form. Awkward's own way refuses regular dimensions of unknown size, and is slow."""
    backend, options = regularize_backend("typetracer"), {"parameters": parameters_of(form)}

    def buffer(dtype: Any, *inner: Any) -> Any:
        return TypeTracerArray._new(np.dtype(dtype), (unknown_length, *inner))

    def index(role: str) -> Any:
        return ak.index.Index(buffer(ak.index._form_to_dtype[getattr(form, role)]), nplike=backend.nplike)

    if form.is_unknown:
        return ak.contents.EmptyArray(backend=backend)
    if form.is_numpy:
        return ak.contents.NumpyArray(
            buffer(ak.types.primitive_to_dtype(form.primitive), *form.inner_shape), backend=backend, **options
        )
    if form.is_record:
        fields = None if form.is_tuple else form.fields
        return ak.contents.RecordArray(
            [blank(x) for x in form.contents], fields, unknown_length, backend=backend, **options
        )
    if form.is_union:
        return ak.contents.UnionArray(index("tags"), index("index"), [blank(x) for x in form.contents], **options)
    indexes = [index(role) for role in ("offsets", "starts", "stops", "index", "mask") if hasattr(form, role)]
    options.update({name: getattr(form, name) for name in ("size", "valid_when", "lsb_order") if hasattr(form, name)})
    if form.is_regular:
        options["zeros_length"] = unknown_length
    elif "lsb_order" in options:
        options["length"] = unknown_length
    return getattr(ak.contents, type(form).__name__.replace("Form", "Array"))(*indexes, blank(form.content), **options)


def unread(form: ak.forms.Form, length: int) -> Content:
    """An array that has a type and a length, but fails if its values are used."""
    keyed = ak.to_buffers(form.length_zero_array(highlevel=False))[0]
    buffers = {key: placeholder(dtype) for key, dtype in keyed.expected_from_buffers().items()}
    return ak.from_buffers(keyed, length, buffers, highlevel=False, allow_noncanonical_form=True)
