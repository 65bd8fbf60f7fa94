"""The stand-in for an `ak.Array`. It takes the place of the array's private state, and so uses those names."""

from __future__ import annotations

import copy
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial, wraps
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import awkward as ak
import numpy as np
from awkward._attrs import Attrs

from distrag.columns import awkward_adapter as adapter
from distrag.columns.field_names import require_field_path
from distrag.columns.repeated_lists import table_and_index
from distrag.patches import AFTER_FUSE, Patch
from distrag.trace.deferred.baggage import has_marks
from distrag.trace.deferred.counting import count_if_summed
from distrag.trace.recorder import name_of
from distrag.trace.standins.base import StandIn, current, handed_over, has_stand_ins, on_real_values, real, record
from distrag.trace.standins.layouts import DeferredLayout
from distrag.trace.standins.operations import assigned
from distrag.trace.standins.stacking import column_stack, stacks_columns
from distrag.trace.standins.uniform import without_uniform_arrays
from distrag.trace.table import OPERATIONS, find_entry
from distrag.trace.tracer import with_behaviour

if TYPE_CHECKING:
    from distrag.trace.deferred.nodes import Node
    from distrag.trace.deferred.recording import Recording

_OF_THE_TYPE = frozenset({ak.fields, ak.is_tuple, ak.is_categorical})
_HANDING_OVER = frozenset({ak.to_numpy, ak.to_cupy})
_EXPOSING = frozenset({ak.to_layout, ak.to_buffers})
# With the `to_` functions that have no fused form, these only look at an array or convert it.
_LOOKING = frozenset({ak.type, ak.parameters, ak.validity_error, ak.is_valid, ak.materialize, np.shape, np.size})


def awkward_function(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A call of one of Awkward's functions that has a stand-in among its arrays."""
    if function in OPERATIONS and "highlevel" not in kwargs:
        return record(function, args, kwargs)
    if function in _OF_THE_TYPE and args and isinstance(args[0], DeferredArray):
        return function(args[0]._node.meta.example)
    if function is ak.backend and all(isinstance(x, DeferredArray) for x in args):
        return args[0]._recording.backend
    if function in _HANDING_OVER and args and isinstance(args[0], DeferredArray):
        is_plain = len(args) == 1 and kwargs.get("allow_missing", True) is True
        if is_plain and (waiting := handed_over(args[0], function)) is not NotImplemented:
            return waiting
        return args[0]._exposed(name_of(function), lambda array: function(array, *args[1:], **kwargs))
    if function in _EXPOSING or kwargs.get("highlevel") is False:
        for x in args:
            if isinstance(x, DeferredArray):
                x._exposed(name_of(function))
    elif function not in _LOOKING and not (function.__name__.startswith("to_") and find_entry(function) is None):
        return record(function, args, kwargs)
    return on_real_values(function, args, kwargs, name_of(function))


def _of_the_type(name: str) -> property:
    return property(lambda self: getattr(self._node.meta.example, name))


def _flattened(args: Sequence[Any]) -> Any:
    try:
        arrays = [ak.Array(x) for x in args]
    except TypeError:
        return NotImplemented
    if any(x.fields for x in arrays):
        raise ValueError("cannot broadcast-and-flatten array with structure (fields)")
    return tuple(ak.flatten(x, axis=None) for x in ak.broadcast_arrays(*arrays))


class DeferredArray(StandIn, ak.Array):
    """Each also inherits from its array's behaviour class. When the call ends, it turns into that array."""

    _recording: Recording
    _own_attrs: Attrs | None
    _histogram_module_ = SimpleNamespace(unpack=ak.Array._histogram_module_.unpack, broadcast_and_flatten=_flattened)

    fields, ndim, is_tuple = map(_of_the_type, ("fields", "ndim", "is_tuple"))
    behavior, _behavior, named_axis, positional_axis = map(
        _of_the_type, ("behavior", "_behavior", "named_axis", "positional_axis")
    )

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """For code that calls `type(array)`."""
        return ak.Array(*args, **kwargs)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @property
    def _attrs(self) -> Attrs | None:
        return self._own_attrs or Attrs(self._recorded_attrs()) or None

    def _recorded_attrs(self) -> dict[str, Any]:
        return self._recording.operands.baggage.unpacked(adapter.attrs_of(self._node.meta.example))

    @property
    def attrs(self) -> Attrs:
        self._recording.used_baggage = True
        if self._own_attrs is None:
            self._own_attrs = Attrs(self._recorded_attrs())
        return self._own_attrs

    def _has_new_attrs(self) -> bool:
        if self._own_attrs is None:
            return False
        recorded = self._recorded_attrs()
        return recorded.keys() != self._own_attrs.keys() or any(
            x is not self._own_attrs[k] for k, x in recorded.items()
        )

    def _operand(self) -> Node:
        if self._own_attrs is not None and self._has_new_attrs():
            attrs, self._own_attrs = self._own_attrs, None
            self._become(self._recording.call(ak.Array, (self,), {"attrs": attrs}))
            self._own_attrs = attrs
        return self._node

    def _real(self, reason: str = "its value is handed to other code") -> ak.Array:
        return self._with_own_attrs(self._value(reason))

    def _with_own_attrs(self, value: ak.Array) -> ak.Array:
        array = adapter.twin(value)
        if self._own_attrs is not None:
            array._attrs = self._own_attrs
        return array

    def _exposed(self, reason: str, convert: Callable[[ak.Array], Any] | None = None) -> Any:
        return self._recording.exposed(self._node, reason, convert)

    def _become(self, other: ak.Array) -> None:
        if not isinstance(other, DeferredArray):
            other = array_for(self._recording, self._recording.operands.leaf(other))
        self.__dict__["_node"] = other._node
        object.__setattr__(self, "__class__", type(other))

    def _write_back(self, array: ak.Array, given: Node) -> None:
        """Give the caller's array what was assigned to this stand-in, whose node was `given` at first."""
        if self._node is not given and self._node.has_value:
            value = self._real()
            array._behavior, array._attrs = value._behavior, value._attrs
            array.layout = value._layout

    def _end(self) -> None:
        array = self._with_own_attrs(self._node.value)
        self.__dict__.update(array.__dict__)
        object.__setattr__(self, "__class__", type(array))
        for name in ("_node", "_recording", "_own_attrs"):
            self.__dict__.pop(name, None)

    @property
    def _layout(self) -> Any:
        return self._value("its values are used in Python").layout

    @property
    def layout(self) -> Any:
        node, recording = self._node, self._recording
        return DeferredLayout(node.meta, recording, lambda: recording.exposed(node, "its layout is used").layout)

    @property
    def type(self) -> ak.types.ArrayType:
        """vector's constructors ask for it. It needs at most the length, unless the data decide a size."""
        meta = self._node.meta
        if has_marks(meta) or meta.has_unknown_size:
            return self._real("its type is used").type
        return ak.types.ArrayType(meta.item, len(self), behavior=self.behavior)

    def __len__(self) -> int:
        return self._recording.length_of(self._node)

    def __iter__(self) -> Iterator[Any]:
        value_for = self._value if self._node.meta.is_flat else self._exposed  # numbers cannot be written to
        return count_if_summed(self, sys._getframe(1)) or iter(self._with_own_attrs(value_for("iteration")))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if (taken := handed_over(self, np.asarray)) is not NotImplemented:
            return taken
        return self._exposed("np.asarray", partial(ak.Array.__array__, dtype=dtype, copy=copy))

    def __getitem__(self, where: Any) -> Any:
        return record(operator.getitem, (self, where), {})

    def __getattr__(self, name: str) -> Any:
        if hasattr(type(self), name):
            return object.__getattribute__(self, name)
        if name in self._node.meta.fields:
            return self[name]
        raise AttributeError(f"no field named {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "attrs" and isinstance(value, Mapping):
            self._own_attrs = Attrs(value)
        elif name == "behavior" and isinstance(value, Mapping):
            self._become(record(ak.Array, (self,), {"behavior": value}))
        elif name in ("attrs", "behavior", "layout", "_attrs", "_behavior", "_layout"):
            array = self._real(f"its {name} is set")
            setattr(array, name, value)
            self._become(array)
        else:
            ak.Array.__setattr__(self, name, value)

    def __setitem__(self, where: Any, what: Any) -> None:
        self._become(record(assigned, (self, what, where), {}))

    def __delitem__(self, where: Any) -> None:
        require_field_path(where, "removed")
        self._become(ak.without_field(self, where))

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method != "__call__" or "out" in kwargs:
            return NotImplemented  # as in Awkward
        return record(ufunc, without_uniform_arrays(inputs) if np.ndarray in map(type, inputs) else inputs, kwargs)

    def __awkward_function__(self, function: Any, array_likes: Any, args: Any, kwargs: Any) -> Any:
        return awkward_function(function, tuple(args), dict(kwargs))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if stacks_columns(function, args, kwargs):
            return record(column_stack, tuple(args[0]), {})
        own = adapter.numpy_function(function)
        return own(*args, **kwargs) if own else awkward_function(function, tuple(args), dict(kwargs))

    def __copy__(self) -> ak.Array:
        return array_for(self._recording, self._operand()) if current() is self._recording else self._real()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        meta = self._node.meta
        if meta.has_records or adapter.attrs_of(meta.example):
            return copy.deepcopy(self._real("copy.deepcopy"), memo)
        return ak.copy(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._real("pickling").__reduce_ex__(protocol)

    def __dir__(self) -> list[str]:
        return dir(self._node.meta.example)

    def __repr__(self) -> str:
        return repr(self._real("formatting"))

    def __str__(self) -> str:
        return str(self._real("formatting"))

    def _repr(self, limit_cols: int) -> str:
        """Awkward shows the arguments of a call that failed, and that is no time to compute."""
        return f"<deferred ## * {str(self._node.meta.item)[:limit_cols]}>"


@lru_cache(maxsize=1024)
def _deferred_class(cls: type) -> type:
    return with_behaviour(DeferredArray, cls, {})


def array_for(recording: Recording, node: Node) -> DeferredArray:
    array: DeferredArray = object.__new__(_deferred_class(node.meta.example.__class__))
    array._join(recording, node)
    return array


def _from_repeats(rows: Any) -> Any:
    """A stand-in if the rows are a few lists again and again, so that neither Python nor Awkward spells them out."""
    recording = current()
    found = table_and_index(rows) if recording is not None and recording.backend == "cpu" else None
    return rows if found is None else record(ak.to_packed, (record(operator.getitem, found, {}),), {})


def _constructing(original: Callable[..., None]) -> Callable[..., None]:
    @wraps(original)
    def construct(self: Any, data: Any, **options: Any) -> None:
        if type(data) is list:
            data = _from_repeats(data)
        if not (has_stand_ins(data.values()) if type(data) is dict else issubclass(type(data), StandIn)):
            original(self, data, **options)
            return
        if type(self) is ak.Array and options.get("backend") is None and getattr(data, "ndim", None) != 0:
            made = record(ak.Array, (data,), options)
            if isinstance(made, DeferredArray):
                object.__setattr__(self, "__class__", type(made))
                self._join(made._recording, made._node)
                return
        original(self, {name: real(x) for name, x in data.items()} if type(data) is dict else real(data), **options)

    return construct


def _indexing(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def index(self: Any, where: Any) -> Any:
        if has_stand_ins(where) if type(where) is tuple else issubclass(type(where), StandIn):
            return record(operator.getitem, (self, where), {})
        return original(self, where)

    return index


def _applying(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def apply(self: Any, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        chosen = DeferredArray.__array_ufunc__ if has_stand_ins(inputs) else original
        return chosen(self, ufunc, method, *inputs, **kwargs)

    return apply


def _passing_stand_ins(original: Callable[..., Any]) -> Callable[..., Any]:
    """The first half of `ak.from_numpy`, which has no hook."""

    @wraps(original)
    def convert(array: Any, *args: Any, **kwargs: Any) -> Any:
        is_waiting = isinstance(array, StandIn) and not isinstance(array, DeferredArray) and array.ndim
        return array if is_waiting else original(real(array), *args, **kwargs)

    return convert


def _wrapping_stand_ins(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def wrap(layout: Any, *, highlevel: bool, **options: Any) -> Any:
        if not isinstance(layout, StandIn):
            return original(layout, highlevel=highlevel, **options)
        return ak.Array(layout, **options) if highlevel else ak.to_layout(layout._real("ak.from_numpy"))

    return wrap


@AFTER_FUSE.wraps("Real arrays are made from stand-ins, indexed by them and combined with them without a pause.")
def _patches() -> Iterator[Patch]:
    yield ak.Array, "__init__", _constructing
    yield ak.Array, "__getitem__", _indexing
    yield ak.Array, "__array_ufunc__", _applying
    yield ak.operations.ak_from_numpy, "from_arraylib", _passing_stand_ins
    yield ak.operations.ak_from_numpy, "wrap_layout", _wrapping_stand_ins
