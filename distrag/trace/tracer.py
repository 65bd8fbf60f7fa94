"""Symbolic arrays. A call on one is lowered to loops at once, or recorded to run in eager Awkward."""

from __future__ import annotations

import copy
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, wraps
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import awkward as ak
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from distrag.columns import awkward_adapter as adapter
from distrag.columns.field_names import require_field_path
from distrag.compiler.ir.expr import Unsupported
from distrag.compiler.ir.values import Check, Value
from distrag.trace.types import Meta

if TYPE_CHECKING:
    from distrag.trace.recorder import Trace
    from distrag.trace.source import Source

# Adapters for other libraries: each gives the attributes to override in a behaviour class, if it knows it.
CLASS_ADAPTERS: list[Callable[[type], dict[str, Any]]] = []
_FORBIDS_TRACERS = "forbids tracers"  # a key of the memo of `copy.deepcopy`


@dataclass(eq=False)
class History:
    """The checks and eager calls that a value comes from. They run even if the value's data do not need them.

    `chain` counts the operations that follow one another in it, back to an input or a stored value.
    """

    parents: list[History] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    call: Any = None
    chain: int = 0


class Derivation(NamedTuple):
    """The call that gave a symbol: its function, its first array, and the fields that its other arguments name.

    Values forget how eager Awkward would have laid them out. coffea's jet smearing depends on that, and asks this.
    """

    function: Callable[..., Any]
    array: Symbol
    fields: list[str]


@dataclass(eq=False)
class Symbol:
    """What a tracer stands for. It has an `origin` if it is just a source or a field of one, and needs no kernel."""

    trace: Trace
    meta: Meta
    value: Value
    history: History
    origin: tuple[Source, tuple[Any, ...]] | None = None
    made_by: Derivation | None = None


def symbol_of(tracer: Any) -> Symbol:
    symbol: Symbol = tracer.__dict__["_symbol"]
    return symbol


def trace_among(values: Iterable[Any]) -> Trace | None:
    """That of the first traced value, if there is one."""
    return next((symbol_of(x).trace for x in values if isinstance(x, Symbolic)), None)


def wrap(symbol: Symbol) -> Any:
    tracer: Any = object.__new__(
        ScalarTracer if symbol.meta.is_scalar else _traced_class(symbol.meta.example.__class__)
    )
    tracer.__dict__["_symbol"] = symbol
    return tracer


class Symbolic:
    """What symbolic arrays and scalars share."""

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if "out" in kwargs or method != "__call__":
            if isinstance(self, ScalarTracer) and kwargs.keys() == {"out"}:
                return ufunc(*inputs)  # `total += x` rebinds a number
            if any(isinstance(x, np.ndarray) for x in kwargs.get("out", ())):
                raise Unsupported("it writes into a NumPy array")
            return NotImplemented
        return symbol_of(self).trace.call(ufunc, inputs, kwargs)

    def __awkward_function__(self, function: Any, array_likes: Any, args: Any, kwargs: Any) -> Any:
        if function is ak.to_layout and isinstance(self, Tracer):
            return self.layout
        return symbol_of(self).trace.call(function, tuple(args), dict(kwargs))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        own = adapter.numpy_function(function)
        return own(*args, **kwargs) if own else symbol_of(self).trace.call(function, tuple(args), dict(kwargs))

    def _no_value_yet(self) -> NoReturn:
        raise TypeError(
            "a traced value is not known until the kernel runs, so Python's if, while, and, or and not "
            "cannot test it; use ak.where, & and |, or a distrag.udf"
        )

    def _needs_data(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Unsupported("it needs the array's values in Python")

    __bool__ = _no_value_yet
    __array__ = __int__ = __float__ = __index__ = __iter__ = __reduce_ex__ = _needs_data

    def __copy__(self) -> Any:
        return wrap(symbol_of(self))

    def __deepcopy__(self, memo: Any) -> Any:
        if memo.get(_FORBIDS_TRACERS):
            raise Unsupported("it returns arrays inside an object that is not a dict, list or tuple")
        return self.__copy__()

    def __repr__(self) -> str:
        meta = symbol_of(self).meta
        return f"<traced {'' if meta.is_scalar else '## * '}{meta.item}>"

    __str__ = __repr__

    def _repr(self, width: int) -> str:
        return repr(self)


def copy_without_tracers(value: Any) -> Any:
    """A deep copy. It raises `Unsupported` if the value holds a tracer."""
    memo: dict[Any, Any] = {_FORBIDS_TRACERS: True}
    return copy.deepcopy(value, memo)


class ScalarTracer(Symbolic, NDArrayOperatorsMixin):
    ndim, shape = 0, ()

    @property
    def dtype(self) -> Any:
        return symbol_of(self).meta.example.dtype

    def astype(self, dtype: Any) -> Any:
        return symbol_of(self).trace.call(np.generic.astype, (self, dtype), {})

    def __round__(self, digits: int | None = None) -> NoReturn:
        self._needs_data()


class _LayoutView:
    """The facts of a layout that its type alone decides."""

    _KNOWN = frozenset(
        """purelist_depth purelist_parameter purelist_parameters purelist_isregular minmax_depth branch_depth fields
        is_tuple parameter parameters form is_record is_list is_option is_numpy is_union is_regular dtype""".split()
    )

    def __init__(self, layout: Any) -> None:
        self._example = layout

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`isinstance` comes here, and must not quietly say no."""
        raise Unsupported("it looks at the class of the array's layout")

    def __getattr__(self, name: str) -> Any:
        if name in self._KNOWN:
            return getattr(self._example, name)
        raise Unsupported(f"it uses the array's layout (.{name})")


def _from_example(name: str) -> property:
    return property(lambda self: getattr(symbol_of(self).meta.example, name))


class Tracer(Symbolic, ak.Array):
    """Stands for an `ak.Array`, and inherits from the array's behaviour class too."""

    fields, ndim, type, typestr, is_tuple = map(_from_example, ("fields", "ndim", "type", "typestr", "is_tuple"))
    behavior, attrs, _behavior, _attrs = map(_from_example, ("behavior", "attrs", "_behavior", "_attrs"))
    named_axis, positional_axis = map(_from_example, ("named_axis", "positional_axis"))

    @property
    def layout(self) -> Any:
        return _LayoutView(symbol_of(self).meta.example.layout)

    @property
    def _layout(self) -> NoReturn:
        raise Unsupported("it uses the array's layout")

    def __len__(self) -> int:
        raise Unsupported("it takes len() of an array; ak.num(array, axis=0) fuses")

    def __getitem__(self, where: Any) -> Any:
        return symbol_of(self).trace.call(operator.getitem, (self, where), {})

    def __getattr__(self, name: str) -> Any:
        if hasattr(type(self), name):
            return object.__getattribute__(self, name)
        if name in self.fields:
            return self[name]
        raise AttributeError(f"no field named {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") or hasattr(type(self), name):
            raise Unsupported(f"it sets the array's attribute {name}")
        self.__dict__[name] = value

    def _become(self, other: Any) -> None:
        self.__dict__["_symbol"] = symbol_of(other)
        object.__setattr__(self, "__class__", type(other))

    def __setitem__(self, where: Any, what: Any) -> None:
        require_field_path(where, "assigned")
        self._become(ak.with_field(self, what, where))

    def __delitem__(self, where: Any) -> None:
        self._become(ak.without_field(self, where))

    def __dir__(self) -> list[str]:
        return dir(symbol_of(self).meta.example)


class Member:
    """A behaviour's property or method, as a function that can run on a real array."""

    def __init__(self, name: str, is_method: bool) -> None:
        self.__name__, self.is_method = name, is_method

    def __call__(self, array: Any, *args: Any, **kwargs: Any) -> Any:
        found = getattr(array, self.__name__)
        return found(*args, **kwargs) if self.is_method else found


def _or_eagerly(function: Callable[..., Any], member: Member) -> Callable[..., Any]:
    @wraps(function)
    def attempt(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Unsupported as reason:
            return symbol_of(args[0]).trace.eagerly(member, args, kwargs, str(reason))

    return attempt


def _members(cls: type) -> Iterator[tuple[str, Any]]:
    """A behaviour that cannot be traced falls back alone, not with the function that called it."""
    for name in dir(cls):
        if name.startswith("_") or hasattr(ak.Array, name):
            continue
        member = inspect.getattr_static(cls, name)
        if isinstance(member, property) and member.fget is not None:
            yield name, property(_or_eagerly(member.fget, Member(name, False)))
        elif inspect.isfunction(member):
            yield name, _or_eagerly(member, Member(name, True))


def with_behaviour(base: type, behaviour: type, members: dict[str, Any]) -> type:
    """A subclass of both, for tracers or stand-ins of arrays that have this behaviour class."""
    # Libraries tell classes apart by module and name, so these stay.
    namespace = {**members, "__module__": behaviour.__module__, "__qualname__": behaviour.__qualname__}
    for adapt in CLASS_ADAPTERS:
        namespace.update(adapt(behaviour))
    both: Any = type(behaviour.__name__, (base,) if behaviour is ak.Array else (behaviour, base), namespace)
    both.__abstractmethods__ = frozenset()  # Awkward, too, gives arrays classes that have abstract methods
    return both


@cache
def _traced_class(cls: type) -> type:
    return with_behaviour(Tracer, cls, dict(_members(cls)))
