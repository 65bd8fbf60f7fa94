"""`udf`: a Python function of numbers that broadcasts like a ufunc, on every kind of array."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import awkward as ak
import cloudpickle
import numpy as np

from distrag.columns.lazy import is_lazy, is_lazy_array
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.values import Value
from distrag.runtime.fused import fuse
from distrag.trace.standins.base import has_stand_ins, real, record
from distrag.trace.table import Operation, is_number, lowers_itself
from distrag.trace.tracer import ScalarTracer, trace_among
from distrag.udfs import numba_adapter
from distrag.udfs.freezing import Compilable, FrozenFunction, freeze
from distrag.udfs.linking import RAISED, SUSPECT, VALUE, Linked
from distrag.udfs.lowering import lower_call

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@lowers_itself
@dataclass(frozen=True)
class Ufunc:
    """A udf with its globals as they were when it was called. This is what graphs and traces hold.

    With `types_only`, plain numbers are the stand-ins of traced ones, and the function must not run on them.
    """

    function: FrozenFunction
    types_only: bool = False
    is_elementwise: ClassVar[bool] = True
    nout: ClassVar[int] = 1

    @property
    def __name__(self) -> str:
        return self.function.code.co_name

    def __dask_tokenize__(self) -> str:
        return self.function.digest

    def linked(self, given: Sequence[Any]) -> Linked:
        """For these dtypes or numbers."""
        dtypes = tuple((x if isinstance(x, np.dtype) else np.asarray(x).dtype).name for x in given)
        for name, dtype in zip(self.function.code.co_varnames, dtypes, strict=False):
            if dtype not in s.DTYPES:
                raise TypeError(f"{self.function} takes real numbers and Booleans, but {name!r} is of type {dtype}")
        return Linked(self.function, dtypes)

    def __call__(self, *args: Any) -> Any:
        if trace := trace_among(args):
            on_numbers = all(is_number(x) or isinstance(x, ScalarTracer) for x in args)
            return trace.call(replace(self, types_only=on_numbers), args, {})
        if has_stand_ins(args):
            # Eager NumPy arrays give a NumPy array, so only Awkward's are deferred.
            return record(self, args, {}) if any(isinstance(x, ak.Array) for x in args) else self(*map(real, args))
        if lazy := [x for x in args if is_lazy_array(x)]:
            # dask-awkward would turn an error in finding the type into a warning.
            self(*map(_example, args))
            return lazy[0].__array_ufunc__(self, "__call__", *args)
        if arrays := [x for x in args if isinstance(x, ak.Array)]:
            if ak.backend(*arrays) == "cuda":
                return fuse(self)(*args)
            return arrays[0].__array_ufunc__(self, "__call__", *args)
        if masked := [np.ma.getmaskarray(x) for x in args if isinstance(x, np.ma.MaskedArray)]:
            mask, *columns = np.broadcast_arrays(functools.reduce(np.logical_or, masked), *args)
            present = self._on_numpy([column[~mask] for column in columns])
            result = np.ma.masked_all(mask.shape, present.dtype)
            result[~mask] = present
            return result
        return self._on_numpy([np.asarray(x) for x in args])

    def lower(self, op: Operation, *args: Any) -> Value:
        return lower_call(self.linked, op, *args)

    def _on_numpy(self, arrays: list[np.ndarray]) -> Any:
        linked, columns = self.linked([x.dtype for x in arrays]), np.broadcast_arrays(*arrays)
        result = linked.result
        if self.types_only or not columns[0].size:
            return np.zeros(columns[0].shape, result)[()]
        with np.errstate(all="ignore"):
            values = np.asarray(linked.ufunc()(VALUE, *arrays))
            suspects = [column[values == SUSPECT] for column in columns]
            raised = np.flatnonzero(linked.ufunc()(RAISED, *suspects))
        if len(raised):
            first = [column[raised[0]].item() for column in suspects]
            try:
                linked.dispatcher()(*first)
            except Exception as error:  # a kernel cannot tell which exception, and the type must not depend on fusing
                shown = ", ".join(map(repr, first))
                raise RuntimeError(f"{self.function} raised {error!r} for the arguments ({shown})") from error
        return values.astype(result, copy=False)[()]


def _example(x: Any) -> Any:
    if is_lazy_array(x):
        return ak.Array(x.layout, behavior=x.behavior)
    return np.zeros((), x.dtype)[()] if is_lazy(x) else x


class Udf(Compilable):
    def __init__(self, function: types.FunctionType) -> None:
        functools.update_wrapper(self, function, updated=())
        self._signature = inspect.signature(function, follow_wrapped=False)
        parameters = self._signature.parameters.values()
        if not parameters or any(parameter.kind not in _POSITIONAL for parameter in parameters):
            raise TypeError(f"a udf takes one or more positional arguments, not {function.__name__}{self._signature}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return Ufunc(freeze(self.__wrapped__))(*bound.args)

    def __reduce__(self) -> tuple[Any, ...]:
        """By value: under the function's name, pickle would find this object instead."""
        return _unpickled, (cloudpickle.dumps(self.__wrapped__),)

    def __repr__(self) -> str:
        return f"<udf {self.__wrapped__.__name__}{self._signature}>"


def _unpickled(function: bytes) -> Udf:
    return Udf(cloudpickle.loads(function))


def udf(function: Callable[..., Any]) -> Udf:
    """Make a Python function of numbers broadcast like a ufunc, and run inside the kernel. Also a decorator.

    It may use branches, loops, `math` and other udfs; Numba compiles it. Globals and closures are read each time
    that it is called. If it raises or divides by zero for any item, the computation raises a RuntimeError.
    """
    plain = function.__wrapped__ if isinstance(function, Udf) else numba_adapter.python_function(function)
    if not isinstance(plain, types.FunctionType):
        raise TypeError(f"udf takes a function that is written in Python, not {type(function).__name__}")
    return Udf(plain)
