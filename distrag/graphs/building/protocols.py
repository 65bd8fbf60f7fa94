"""What replaces the methods and functions of dask-awkward while distrag is enabled."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import awkward as ak
import dask_awkward as dak
import numpy as np
from dask.base import is_dask_collection
from dask_awkward.lib.core import AwkwardMask

from distrag.columns import awkward_adapter
from distrag.columns.field_names import require_field_path
from distrag.graphs import dak_adapter
from distrag.graphs.building import calls, dense, graphs, indexing, placement, results
from distrag.graphs.building.bodies import bodies_of
from distrag.graphs.building.functions import BUILDERS, GATHERING, ITEMWISE, QUERIES
from distrag.patches import ENABLED, Patch, Replacement
from distrag.trace.tree import leaves

_own_function, _own_ufunc = dak.Array.__awkward_function__, dak.Array.__array_ufunc__
_own_postcompute = dak.Array.__dask_postcompute__
_eager_ufunc, _eager_getitem = ak.Array.__array_ufunc__, ak.Array.__getitem__
_UNARY = "abs neg pos invert".split()
_COMPARISONS = "eq ne lt le gt ge".split()
_BINARY = "add sub mul truediv floordiv mod pow and or xor lshift rshift".split()


def _has_foreign(tree: Any) -> bool:
    """Dask arrays and delayed values are left to dask-awkward."""
    return any(not isinstance(x, (*graphs.LAZY, ak.Array)) and is_dask_collection(x) for x in leaves(tree))


def _awkward_function(self: Any, function: Any, array_likes: Any, args: Any, kwargs: Any) -> Any:
    if function in QUERIES:
        return graphs.infer(function, args, kwargs)
    if function not in BUILDERS or _has_foreign((args, kwargs)):
        return _own_function(self, function, array_likes, args, kwargs)
    if not kwargs.get("highlevel", True):
        raise ValueError("Only highlevel=True is supported")
    args = [dict(x) if isinstance(x, Mapping) and type(x) is not dict else x for x in args]
    # A collection shows its behaviour and attrs through views that cannot be pickled.
    kwargs = {key: dict(x) if isinstance(x, Mapping) and type(x) is not dict else x for key, x in kwargs.items()}
    call = calls.LazyCall(function, args, kwargs)
    if not any(isinstance(x, dak.Array) for x in graphs.lazy_among((args, kwargs))):
        return call.on_whole()
    return BUILDERS[function](call)


def _array_ufunc(self: Any, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
    if "out" in kwargs:
        return NotImplemented  # as in eager Awkward, nothing is changed in place
    if method != "__call__" or _has_foreign(inputs):
        return _own_ufunc(self, ufunc, method, *inputs, **kwargs) if isinstance(self, dak.Array) else NotImplemented
    return calls.by_rows(ufunc, inputs, kwargs, inputs, right=True)


def _eager_or_lazy_ufunc(self: ak.Array, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
    if any(isinstance(x, graphs.LAZY) for x in inputs):
        return NotImplemented
    return _eager_ufunc(self, ufunc, method, *inputs, **kwargs)


def _eager_or_lazy_getitem(self: ak.Array, where: Any) -> Any:
    if isinstance(where, graphs.LAZY) or (type(where) is tuple and any(isinstance(x, graphs.LAZY) for x in where)):
        return placement.redivided(self, (0, len(self)))[where]
    return _eager_getitem(self, where)


def _postcompute(self: dak.Array) -> tuple[Any, ...]:
    return results.finalize, (_own_postcompute(self)[0], self.form)


def _array_function(self: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if not any(isinstance(x, dak.Array) for x in graphs.lazy_among((args, kwargs))) and not _has_foreign(args):
        return placement.on_whole(function, tuple(args), kwargs)  # of numbers, NumPy's own function gives the answer
    if own := awkward_adapter.numpy_function(function):
        return own(*args, **kwargs)
    if function in ITEMWISE:
        call = calls.LazyCall(function, args, kwargs)
        return call.by_rows(*[name for name in ITEMWISE[function] if name in call.bound.arguments], right=True)
    if function in GATHERING:
        return placement.on_whole(function, tuple(args), kwargs)
    if not all(issubclass(kind, (*graphs.LAZY, np.ndarray)) for kind in types):
        return NotImplemented
    return function.__wrapped__(*args, **kwargs)  # what NumPy does for an object without this protocol


def _setitem(self: dak.Array, where: Any, what: Any) -> None:
    require_field_path(where, "assigned")
    dak_adapter.become(self, ak.with_field(self, what, where))


def _masked(self: AwkwardMask, where: Any) -> Any:
    return ak.mask(self.array, where)


def _operator(name: str, reflected: bool) -> Callable[..., Any]:
    function = getattr(operator, f"__{name}__")
    own = getattr(dak.Scalar, f"__r{name}__" if reflected else f"__{name}__")

    def apply(self: dak.Scalar, *others: Any) -> Any:
        operands = (*others, self) if reflected else (self, *others)
        if _has_foreign(others):
            return own(self, *others)
        if any(isinstance(x, dak.Array) for x in others):
            return NotImplemented  # the array's own operator makes it a ufunc
        return placement.on_whole(function, operands, {})

    return apply


def _astype(self: dak.Scalar, dtype: Any) -> Any:
    return placement.on_whole(operator.methodcaller("astype", dtype), (self,), {})


def _forwarded(name: str, own: Callable[..., Any]) -> Callable[..., Any]:
    """`dak.name` as `ak.name`. dask-awkward takes by position some arguments that Awkward takes only by name."""
    function = getattr(ak, name)
    parameters = inspect.signature(own, follow_wrapped=False).parameters.values()
    names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    by_position = len(names) if name == "where" else 1

    def forward(*args: Any, **kwargs: Any) -> Any:
        if not names or len(args) > len(names):
            return function(*args, **kwargs)
        if not graphs.lazy_among((args, kwargs)) or _has_foreign((args, kwargs)):
            return own(*args, **kwargs)
        given = dict(**dict(zip(names, args, strict=False)), **kwargs)
        leading = [given.pop(key) for key in names[: min(by_position, 3)] if key in given]
        return function(*leading, **given)

    return forward


@ENABLED.replaces("Calls on collections have eager Awkward's meaning, wherever the partitions end.")
def _replacements() -> Iterator[Replacement]:
    for owner in (dak.Array, dak.Scalar):
        yield owner, "__awkward_function__", _awkward_function
        yield owner, "__array_ufunc__", _array_ufunc
        yield owner, "__array_function__", _array_function
    yield ak.Array, "__array_ufunc__", _eager_or_lazy_ufunc
    yield ak.Array, "__getitem__", _eager_or_lazy_getitem
    yield dak.Array, "__dask_postcompute__", _postcompute
    yield dak.Array, "__getitem__", indexing.getitem
    yield dak.Array, "__setitem__", _setitem
    yield AwkwardMask, "__getitem__", _masked
    yield bodies_of(dak), "to_dask_array", dense.to_dask_array
    yield dak.Scalar, "astype", _astype
    for name in (*_UNARY, *_COMPARISONS, *_BINARY):
        yield dak.Scalar, f"__{name}__", _operator(name, reflected=False)
    for name in _BINARY:
        yield dak.Scalar, f"__r{name}__", _operator(name, reflected=True)


@ENABLED.wraps("dask-awkward's functions have that meaning too, under whatever name they were imported.")
def _functions() -> Iterator[Patch]:
    for name in dir(dak):
        if inspect.isfunction(getattr(ak, name, None)) and getattr(ak, name) in BUILDERS:
            yield bodies_of(dak), name, functools.partial(_forwarded, name)
