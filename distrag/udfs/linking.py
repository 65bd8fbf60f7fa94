"""A frozen function for one list of types, compiled behind a C symbol for either device.

An expression has one value, and may be evaluated where its result is not wanted. So the symbol takes a request
before the function's own arguments, and answers `SUSPECT` if the function raised.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from distrag.compiler.emit.interface import CTYPES
from distrag.compiler.ir import scalar as s
from distrag.udfs import numba_adapter
from distrag.udfs.freezing import FrozenFunction
from distrag.udfs.numba_adapter import numba

SKIP, VALUE, RAISED = range(3)
# Exact in every wide type. A function may return it too, which asking for RAISED tells apart.
SUSPECT = 0x5A5A5A5A5A5A5800
# Numba compiles only functions with a fixed number of arguments to C's convention.
_ENTRY = f"""
def entry(request, {{names}}):
    if request == {SKIP}:
        return wide(0)
    raised, value = attempt(({{narrowed}},))
    if request == {RAISED}:
        return wide(raised)
    return wide({SUSPECT}) if raised else wide(value)
"""
# What Numba built, for as long as the process lives: loaded kernels hold its addresses.
_built: dict[object, Any] = {}


def _once(key: object, build: Callable[[], Any]) -> Any:
    return _built[key] if key in _built else _built.setdefault(key, build())


def wide(dtype: str) -> str:
    """Only whole words cross between the two compilers, which might pass narrower ones differently."""
    return "float64" if s.is_float(dtype) else "uint64" if dtype == "uint64" else s.INDEX


def _numba_type(dtype: str) -> Any:
    return numba().from_dtype(np.dtype(dtype))


@dataclass(frozen=True)
class Linked:
    """An `Extern`. Numba infers the result's type unless it is `declared`. The "numpy" model divides by zero."""

    function: FrozenFunction
    dtypes: tuple[str, ...]
    declared: str | None = None
    error_model: str = "python"

    @cached_property
    def symbol(self) -> str:
        facts = self.function.digest, self.dtypes, self.declared, self.error_model, _ENTRY, numba().__version__
        return f"udf_{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}"

    @property
    def declaration(self) -> str:
        """On the CPU it is a pointer that is set when the kernel is loaded, so the library holds no address."""
        result = CTYPES[wide(self.result)]
        arguments = ", ".join(CTYPES[wide(dtype)] for dtype in (s.INDEX, *self.dtypes))
        return (
            f'#ifdef __CUDACC__\nextern "C" __device__ {result} {self.symbol}({arguments});\n'
            f'#else\nextern "C" {{ {result} (*{self.symbol})({arguments}); }}\n#endif'
        )

    @cached_property
    def result(self) -> str:
        found = self.dispatcher().nopython_signatures[0].return_type
        if found.name not in s.DTYPES:
            raise TypeError(f"{self.function} must return one real number or Boolean on every path, not {found}")
        return str(found.name)

    def dispatcher(self) -> Any:
        """The function for plain numbers of these types."""

        def build() -> Any:
            jit = partial(numba().njit, error_model=self.error_model, boundscheck=True)
            arguments = tuple(map(_numba_type, self.dtypes))
            signature = arguments if self.declared is None else _numba_type(self.declared)(*arguments)
            return self._compiling("", lambda: jit([signature])(self.function.thawed(jit)))

        return _once((self.symbol, "dispatcher"), build)

    def ufunc(self) -> Any:
        """The symbol as a NumPy ufunc."""
        return _once((self.symbol, "ufunc"), lambda: numba().vectorize([self._signature()])(self._cpu_entry()).ufunc)

    def for_cpu(self) -> int:
        address: int = _once((self.symbol, "cpu"), lambda: numba().cfunc(self._signature())(self._cpu_entry())).address
        return address

    def for_gpu(self, architecture: str) -> bytes:
        cuda, number = numba_adapter.cuda(), int(architecture.removeprefix("sm_"))
        # Inlined callees share the caller's error model, which cuda.jit has no option for.
        function = self.function.thawed(cuda.jit(device=True, inline="always"))
        signature = _numba_type(self.result)(*map(_numba_type, self.dtypes))
        entry = self._entry(numba_adapter.attempt_on_gpu(function, signature, self.error_model))
        options = {"device": True, "abi": "c", "abi_info": {"abi_name": self.symbol}, "output": "ltoir"}
        build = partial(cuda.compile, entry, self._signature(), cc=divmod(number, 10), **options)
        return _once((self.symbol, architecture), lambda: bytes(self._compiling(" on a GPU", build)[0]))

    def _compiling(self, where: str, build: Callable[[], Any]) -> Any:
        try:
            return build()
        except Exception as error:  # Numba's errors share no base class; the text has the user's line
            given = ", ".join(self.dtypes)
            raise TypeError(f"{self.function} cannot be compiled for ({given}){where}:\n{error}") from error

    def _signature(self) -> Any:
        return _numba_type(wide(self.result))(*[_numba_type(wide(dtype)) for dtype in (s.INDEX, *self.dtypes)])

    def _cpu_entry(self) -> Any:
        dispatcher = self.dispatcher()
        return self._entry(numba_adapter.attempt_on_cpu(dispatcher, dispatcher.nopython_signatures[0]))

    def _entry(self, attempt: Any) -> Any:
        places = range(len(self.dtypes))
        scope = {f"narrow{k}": _numba_type(dtype) for k, dtype in enumerate(self.dtypes)}
        scope.update(attempt=attempt, wide=_numba_type(wide(self.result)))
        names, narrowed = (", ".join(form.format(k) for k in places) for form in ("x{0}", "narrow{0}(x{0})"))
        exec(_ENTRY.format(names=names, narrowed=narrowed), scope)
        return scope["entry"]
