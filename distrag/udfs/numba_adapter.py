"""Every use of the private names of Numba and numba-cuda."""

from __future__ import annotations

import copy
import sys
import threading
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from distrag.extras import how_to_add

_loading = threading.Lock()


def numba() -> ModuleType:
    try:
        import numba  # noqa: PLC0415 (it is optional, and slow to import)
    except ImportError as error:
        raise ImportError(f"distrag.udf needs Numba: {how_to_add('udf')} ({error})") from error
    found: ModuleType = numba
    return found


def _is_a(value: Any, module: str, name: str) -> bool:
    """Nobody holds one of Numba's objects unless its module is imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_vectorized(value: Any) -> bool:
    return _is_a(value, "numba.np.ufunc.dufunc", "DUFunc")


def _is_jitted(value: Any) -> bool:
    return _is_a(value, "numba.core.dispatcher", "Dispatcher")


def python_function(value: Any) -> Any:
    """The function under `numba.njit` or `numba.vectorize`; any other value as it is."""
    return value._dispatcher.py_func if is_vectorized(value) else value.py_func if _is_jitted(value) else value


def has_fixed_types(value: Any) -> bool:
    return bool(value._frozen if is_vectorized(value) else _is_jitted(value) and not value._can_compile)


@cache
def cuda() -> ModuleType:
    """numba-cuda, ready to compile. That needs no GPU."""
    numba()
    with _loading:
        # numba-cuda 0.30 names np.row_stack as it loads, which NumPy 2.5 removed.
        lent = not hasattr(np, "row_stack")
        if lent:
            vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
        try:
            from numba import cuda  # noqa: PLC0415 (it loads CUDA)

            if getattr(cuda, "implementation", None) != "NVIDIA":
                raise ImportError(f"a udf on a GPU needs numba-cuda: {how_to_add('gpu')}")
            from numba.cuda.descriptor import cuda_target  # noqa: PLC0415

            cuda_target.typing_context.refresh()
            cuda_target.target_context.refresh()
        finally:
            if lent:
                del vars(np)["row_stack"]
    found: ModuleType = cuda
    return found


def attempt_on_cpu(dispatcher: Any, signature: Any) -> Any:
    """For compiled code, a function from a tuple of arguments to (whether the call raised, its result)."""

    def callee(context: Any, builder: Any) -> Any:
        compiled = dispatcher.overloads[signature.args]
        context.add_linking_libs([compiled.library])
        return compiled

    return _attempt(numba().extending.intrinsic, callee, signature)


def attempt_on_gpu(function: Any, signature: Any, error_model: str) -> Any:
    """The same for the GPU. The C calling convention loses exceptions, and `cuda.jit` ignores division by zero."""
    cuda()
    from numba.cuda.core.targetconfig import ConfigStack  # noqa: PLC0415
    from numba.cuda.extending import intrinsic  # noqa: PLC0415

    def callee(context: Any, builder: Any) -> Any:
        flags = ConfigStack().top().copy()
        flags.error_model = error_model
        # The CUDA context turns bounds checks off for good, because its callers cannot see exceptions. This one can.
        checked = copy.copy(context)
        checked.__class__ = type("Checked", (type(context),), {"enable_boundscheck": True})
        return checked.compile_subroutine(builder, function, signature, flags=flags, caching=False)

    return _attempt(intrinsic, callee, signature)


def _attempt(intrinsic: Callable[..., Any], callee: Callable[[Any, Any], Any], signature: Any) -> Any:
    types = numba().types
    outcome = types.Tuple([types.boolean, signature.return_type])

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        described = callee(context, builder).fndesc
        arguments = [builder.extract_value(values[0], k) for k in range(len(signature.args))]
        # In numba-cuda each function has its own calling convention, and the caller's is C's.
        caller = getattr(described, "call_conv", None) or context
        status, result = caller.call_internal_no_propagate(builder, described, signature, arguments)
        return context.make_tuple(builder, outcome, [status.is_error, result])

    def attempt(typing_context: Any, arguments: Any) -> Any:
        return outcome(arguments), generate

    return intrinsic(attempt)
