"""The stand-ins for NumPy's numbers, and for its arrays of one dimension."""

from __future__ import annotations

import copy
import math
import operator
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import awkward as ak
import numpy as np

from distrag.columns.awkward_adapter import attrs_of
from distrag.trace.deferred.counting import count_if_summed
from distrag.trace.deferred.nodes import is_view
from distrag.trace.recorder import name_of
from distrag.trace.standins.awkward_adapter import DeferredArray, array_for, awkward_function
from distrag.trace.standins.base import StandIn, current, handed_over, on_real_values, real
from distrag.trace.standins.operations import as_long_as, as_mask_for, as_numpy_broadcasts
from distrag.trace.standins.uniform import without_uniform_arrays
from distrag.trace.table import find_entry
from distrag.trace.tree import leaves

if TYPE_CHECKING:
    from distrag.trace.deferred.nodes import Node
    from distrag.trace.deferred.recording import Recording

_BINARY = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.true_divide, "mod": np.remainder},
    **{"floordiv": np.floor_divide, "pow": np.power, "lshift": np.left_shift, "rshift": np.right_shift},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
}
_COMPARISONS = {
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal},
}
_UNARY = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}
OPERATORS = {**_BINARY, **_COMPARISONS, **_UNARY}
# What Python needs the value for.
_CONVERSIONS: list[Callable[..., Any]] = [bool, int, float, complex, operator.index, hash, divmod, dir]
_CONVERSIONS += [round, math.trunc, math.floor, math.ceil, str, repr, format]
PLAIN_NUMBERS = (bool, int, float)
# What to call in place of NumPy's functions. `numpy_functions` and `matrices` fill it.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}


class _Numeric(StandIn):
    """What is not recorded is done on the real value."""

    __array_priority__ = 0.0

    def __init__(self, recording: Recording, node: Node) -> None:
        self._join(recording, node)

    @property
    def dtype(self) -> np.dtype[Any]:
        if self._recording is None:
            return self._real().dtype  # type: ignore[no-any-return]
        item = self._node.meta.item
        return np.dtype(ak.types.primitive_to_dtype(getattr(item, "content", item).primitive))

    def _is_recorded(self) -> bool:
        return self._recording is not None and self._recording is current()

    def __getattr__(self, name: str) -> Any:
        # NumPy must go by `__array__`, which tells when it lets go of the buffer.
        if name in ("__array_interface__", "__array_struct__") or not hasattr(self.__class__, name):
            raise AttributeError(f"'numpy.{self.__class__.__name__}' object has no attribute {name!r}")
        return getattr(self._real(f".{name}"), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if (taken := handed_over(self, np.asarray)) is not NotImplemented:
            return taken  # type: ignore[no-any-return]
        return np.asarray(self._real("np.asarray"), dtype=dtype, copy=copy or None)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._real("pickling").__reduce_ex__(protocol)

    def __awkward_function__(self, function: Any, array_likes: Any, args: Any, kwargs: Any) -> Any:
        if any(isinstance(x, ak.Array) or is_deferred_flat(x) for x in array_likes):
            return awkward_function(function, tuple(args), dict(kwargs))
        return on_real_values(function, tuple(args), dict(kwargs), name_of(function))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(issubclass(kind, DeferredArray) for kind in types):
            return NotImplemented
        result = FUNCTIONS[function](*args, **kwargs) if function in FUNCTIONS else NotImplemented
        if result is NotImplemented:
            compute_together(leaves((args, kwargs)), name_of(function))
            return on_real_values(function, tuple(args), dict(kwargs), name_of(function))
        return result

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, ak.Array) for x in inputs):
            return DeferredArray.__array_ufunc__(self, ufunc, method, *inputs, **kwargs)  # type: ignore[arg-type]
        result = NotImplemented
        if method == "__call__" and ufunc.nout == 1 and can_defer(inputs) and find_entry(ufunc):
            result = _written(ufunc, inputs, **kwargs) if kwargs else by_item(ufunc, *without_uniform_arrays(inputs))
        if result is NotImplemented:
            compute_together(leaves((inputs, kwargs)), name_of(ufunc))
            result = on_real_values(getattr(ufunc, method), inputs, kwargs, name_of(ufunc))
            return kwargs["out"][0] if len(kwargs.get("out", ())) == 1 else result
        return result


class DeferredNumber(_Numeric):
    ndim, shape, size = 0, (), 1

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.dtype.type

    def _real(self, reason: str = "its value is handed to other code") -> Any:
        return self._value(reason)

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or not self._is_recorded() or np.dtype(dtype).kind not in "biuf":
            return self._real(".astype").astype(dtype, *args, **kwargs)
        return flat_call(np.generic.astype, self, np.dtype(dtype))

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: Any) -> Any:
        return self


class DeferredFlat(_Numeric):
    """Stands for the NumPy array, or if items may be missing the masked array, of an Awkward array's numbers."""

    ndim = 1
    # Once Python has had it. It is then the array's storage.
    _buffer: Any = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray if self._node.meta.is_flat else np.ma.MaskedArray

    def _real(self, reason: str = "its value is handed to other code") -> Any:
        if self._buffer is None and self._recording is not None:
            self._buffer = self._recording.exposed(self._node, reason, ak.to_numpy)
        return self._buffer

    def _end(self) -> None:
        if self._buffer is None:
            self._buffer = ak.to_numpy(self._node.value)
        super()._end()

    def __len__(self) -> int:
        return len(self._buffer) if self._recording is None else self._recording.length_of(self._node)

    @property
    def size(self) -> int:
        return len(self)

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)

    def filled(self, fill_value: Any = None) -> Any:
        if self._node.meta.is_flat or not self._is_recorded() or type(fill_value) not in PLAIN_NUMBERS:
            return self._real(".filled").filled(fill_value)
        return flat_call(ak.fill_none, self, self.dtype.type(fill_value))

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or not is_deferred_flat(self) or np.dtype(dtype).kind not in "biuf":
            return self._real(".astype").astype(dtype, *args, **kwargs)
        return flat_call(ak.values_astype, self, np.dtype(dtype))

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **options)

    def clip(self, min: Any = None, max: Any = None, *others: Any, **options: Any) -> Any:
        if not is_deferred_flat(self):
            return self._real(".clip").clip(min, max, *others, **options)
        return np.clip(self, min, max, *others, **options)

    def flatten(self, order: Any = "C") -> Any:
        return self.copy() if is_deferred_flat(self) else self._real(".flatten").flatten(order)

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy() if is_deferred_flat(self) else copy.deepcopy(self._real(), memo)

    def __buffer__(self, flags: int) -> memoryview:
        """From Python 3.12 on, NumPy too asks for this first."""
        return self.__array__().data

    def __arrow_array__(self, type: Any = None) -> Any:
        return sys.modules["pyarrow"].array(self._real("it is handed to Arrow"), type)

    def __iter__(self) -> Any:
        if self._buffer is None and self._node.meta.is_flat:  # numbers cannot be written to, so nothing is watched
            return count_if_summed(self, sys._getframe(1)) or iter(ak.to_numpy(self._value("iteration")))
        return iter(self._real("iteration"))

    def __index__(self) -> int:
        """NumPy asks this of every index, and the answer needs no value."""
        raise TypeError("only integer scalar arrays can be converted to a scalar index")

    def __contains__(self, item: Any) -> bool:
        return item in self._real("the operator in")

    def __matmul__(self, other: Any) -> Any:
        return np.matmul(self, other)

    def __getitem__(self, where: Any) -> Any:
        kind = index_kind(where) if is_deferred_flat(self) else None
        if _adds_last_axis(where) and is_deferred_flat(self):
            return np.reshape(self, (-1, 1))
        if kind == "b":
            return flat_call(operator.getitem, self, flat_call(as_mask_for, where, self))
        if kind in ("i", "u"):
            return flat_call(operator.getitem, self, where)
        return self._real("indexing")[real(where)]

    def __setitem__(self, where: Any, value: Any) -> None:
        if is_plain_number(value) and _is_replaceable(self) and index_kind(where) == "b":
            mask = flat_call(as_mask_for, where, self, padded=True)
            self._replace(flat_call(ak.where, mask, as_item(value, self.dtype), self))
        else:
            self._real("assignment")[real(where)] = real(value)

    def _replace(self, values: Any) -> None:
        """Write to the buffer, which does not exist yet: all that stand for it get the new values."""
        assert self._recording is not None
        old, example = self._node, self._node.meta.example
        # Awkward arrays among them keep their behaviour and attrs.
        kept = {"behavior": example.behavior, "attrs": self._recording.operands.baggage.unpacked(attrs_of(example))}
        new = flat_call(ak.copy, flat_call(ak.Array, values, **kept))._node
        for stand_in in self._recording.stand_ins():
            if stand_in._node is old:
                stand_in.__dict__["_node"] = new


def is_deferred_flat(x: Any) -> bool:
    return type(x) is DeferredFlat and x._is_recorded() and x._node.meta.is_flat


def is_plain_number(x: Any) -> bool:
    """A real number or a Boolean, and no stand-in for one."""
    return type(x) in PLAIN_NUMBERS or issubclass(type(x), (np.integer, np.floating, np.bool_))


def as_item(number: Any, dtype: np.dtype[Any]) -> Any:
    """What assigning the number to an array of this dtype stores."""
    cell = np.empty(1, dtype)
    cell[0] = number
    return cell[0]


def _is_replaceable(x: Any) -> bool:
    return is_deferred_flat(x) and has_no_alias(x)


def has_no_alias(x: DeferredFlat) -> bool:
    """Whether nothing but stand-ins of its own node can see a write to this array."""
    node = x._node
    return x._buffer is None and not (node.has_value or node.is_aliased or is_view(node))


def _adds_last_axis(where: Any) -> bool:
    is_pair = type(where) is tuple and len(where) == 2 and where[1] is None
    return is_pair and (where[0] is Ellipsis or (type(where[0]) is slice and where[0] == slice(None)))


def index_kind(where: Any) -> str | None:
    """NumPy's letter for the numbers of an index, if it is an array of one dimension."""
    if isinstance(where, DeferredArray) or type(where) is DeferredFlat:
        meta = where._node.meta
        return ak.types.primitive_to_dtype(meta.item.primitive).kind if meta.is_flat else None
    return where.dtype.kind if type(where) is np.ndarray and where.ndim == 1 else None


def can_defer(inputs: tuple[Any, ...]) -> bool:
    """Whether NumPy and Awkward agree on these operands, and there is something to wait for."""
    has_flat, is_waiting, has_real_array = False, False, False
    for x in inputs:
        kind = type(x)
        if kind is DeferredFlat:
            if not is_deferred_flat(x):
                return False
            has_flat = True
        elif kind is DeferredNumber:
            is_waiting |= x._is_recorded() and not x._node.has_value
        elif kind is np.ndarray and x.ndim <= 1 and x.dtype.kind in "biuf":
            has_real_array |= x.ndim == 1
        elif kind not in PLAIN_NUMBERS and not (isinstance(x, np.generic) and x.dtype.kind in "biuf"):
            return False
    return has_flat or (is_waiting and not has_real_array)


def compute_together(values: list[Any], reason: str) -> None:
    recording = current()
    nodes = [x._node for x in values if isinstance(x, StandIn) and x._recording is recording]
    if recording is not None and len(nodes) > 1:
        recording.compute([node for node in nodes if not is_view(node)], reason)


def as_numpy(array: Any) -> Any:
    """What `ak.to_numpy` gives for an array of one dimension, without a pause."""
    if isinstance(array, DeferredArray):
        return DeferredFlat(array._recording, array._node)
    return ak.to_numpy(array) if isinstance(array, ak.Array) else array


def as_awkward(x: Any) -> Any:
    return array_for(x._recording, x._node) if type(x) is DeferredFlat and x._recording is not None else x


def flat_call(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Record one of Awkward's calls, with NumPy's kind of stand-in for its operands and its result."""
    recording = current()
    assert recording is not None
    return as_numpy(recording.call(function, tuple(map(as_awkward, args)), kwargs))


def by_item(function: Any, *operands: Any) -> Any:
    """A call that broadcasts its operands, by NumPy's rules."""
    arrays = [x for x in operands if getattr(x, "ndim", 0)]
    if len(arrays) > 1:
        first = next((x for x in arrays if isinstance(x, StandIn)), arrays[0])
        checked = flat_call(as_numpy_broadcasts, first, *[x for x in arrays if x is not first])
        operands = tuple([checked if x is first else x for x in operands])
    return flat_call(function, *operands)


def _written(ufunc: Any, inputs: tuple[Any, ...], out: Any = (None,), where: Any = True, **others: Any) -> Any:
    """A ufunc that writes to a deferred array."""
    (target,) = out
    if others or not _is_replaceable(target) or not (where is True or index_kind(where) == "b"):
        return NotImplemented
    # NumPy itself refuses a result that the target cannot hold.
    examples = [np.empty(0, x.dtype) if isinstance(x, (_Numeric, np.ndarray)) else x for x in inputs]
    ufunc(*examples, out=np.empty(0, target.dtype))
    values = by_item(ufunc, *inputs)
    if type(values) is not DeferredFlat:
        return NotImplemented
    if values.dtype != target.dtype:
        values = values.astype(target.dtype)
    if where is not True:
        values = flat_call(ak.where, where, values, target)
    target._replace(flat_call(as_long_as, values, target))
    return target


def _method(name: str) -> Callable[..., Any]:
    def method(self: DeferredFlat, *args: Any, **kwargs: Any) -> Any:
        result = FUNCTIONS[getattr(np, name)](self, *args, **kwargs)
        return getattr(self._real(f".{name}"), name)(*args, **kwargs) if result is NotImplemented else result

    return method


def _operator(name: str, ufunc: Any, is_reflected: bool = False) -> Callable[..., Any]:
    plain = getattr(operator, f"__{name}__")

    def apply(self: _Numeric, *other: Any) -> Any:
        operands = (*other, self) if is_reflected else (self, *other)
        is_masked = self.__class__ is np.ma.MaskedArray
        if can_defer(operands) or (not is_masked and any(isinstance(x, ak.Array) for x in other)):
            return ufunc(*operands)
        return on_real_values(plain, operands, {}, f"the operator __{name}__")

    return apply


def _in_place(name: str, ufunc: Any) -> Callable[..., Any]:
    def apply(self: DeferredFlat, other: Any) -> Any:
        if self._node.meta.is_flat:
            return ufunc(self, other, out=(self,))
        getattr(operator, f"__i{name}__")(self._real("a write"), real(other))
        return self

    return apply


def _conversion(convert: Callable[..., Any]) -> Callable[..., Any]:
    reason = "formatting" if convert in (str, repr, format) else f"{convert.__name__}()"
    return lambda self, *args: convert(self._real(reason), *args)


def _define_methods() -> None:
    for name, ufunc in OPERATORS.items():
        setattr(_Numeric, f"__{name}__", _operator(name, ufunc))
    for name, ufunc in _BINARY.items():
        setattr(_Numeric, f"__r{name}__", _operator(name, ufunc, is_reflected=True))
        setattr(DeferredFlat, f"__i{name}__", _in_place(name, ufunc))
    for convert in _CONVERSIONS:
        setattr(_Numeric, f"__{convert.__name__}__", _conversion(convert))
    _Numeric.__rdivmod__ = lambda self, other: divmod(other, self._real("divmod()"))  # type: ignore[attr-defined]
    for name in ("sum", "any", "all", "min", "max", "mean", "copy", "ravel", "round", "repeat"):
        setattr(DeferredFlat, name, _method(name))


_define_methods()
