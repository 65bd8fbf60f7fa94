"""A function together with copies of all that it reads, so that it means the same later and on any worker."""

from __future__ import annotations

import dis
import enum
import hashlib
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from distrag.udfs import numba_adapter

_CONSTANTS = (type(None), bool, int, float, complex, str, bytes, enum.Enum)
# Numba has its own versions of these libraries' functions, so their names say all.
_KNOWN = frozenset({"numpy", "numba", *sys.stdlib_module_names})
_RANDOM = "draws random numbers, which a udf cannot do; pass it numbers from distrag.random"


class Compilable:
    """A callable that stands for a Python function, which other udfs may call."""

    __wrapped__: Any


class _Namespace(NamedTuple):
    """The used part of a user's module."""

    name: str
    members: dict[str, Any]


@dataclass(frozen=True)
class FrozenFunction:
    """`digest` is the same in every process, and changes with the code and with anything that it reads."""

    digest: str
    code: types.CodeType = field(compare=False)
    names: dict[str, Any] = field(compare=False)
    cells: tuple[Any, ...] = field(compare=False)
    defaults: tuple[Any, ...] = field(compare=False)

    def __str__(self) -> str:
        return _place(self.code, self.code.co_firstlineno)

    def thawed(self, jit: Callable[[Any], Any]) -> types.FunctionType:
        """A new Python function. The functions that it calls are passed through `jit`."""

        def thaw(value: Any) -> Any:
            if isinstance(value, FrozenFunction):
                return jit(value.thawed(jit))
            if isinstance(value, _Namespace):
                module = types.ModuleType(value.name)
                vars(module).update({name: thaw(member) for name, member in value.members.items()})
                return module
            return value

        names = {name: thaw(value) for name, value in self.names.items()}
        cells = tuple(types.CellType(thaw(value)) for value in self.cells)
        return types.FunctionType(self.code, names, self.code.co_name, self.defaults or None, cells)


def _place(code: types.CodeType, line: int) -> str:
    return f"the udf {code.co_name!r} ({code.co_filename}, line {line})"


def freeze(function: types.FunctionType, callers: tuple[Any, ...] = ()) -> FrozenFunction:
    code = function.__code__
    if function in callers:
        raise TypeError(f"{_place(code, code.co_firstlineno)} calls itself, which a kernel cannot do; use a loop")
    reading = _reading(code)
    copier = _Copier(code, reading, (*callers, function))
    scope = function.__globals__
    names = {name: copier.named(name, scope[name]) for name in reading.globals if name in scope}
    cells = []
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            value = cell.cell_contents
        except ValueError:
            raise NameError(f"{copier.place(name)} uses {name!r}, which has no value yet") from None
        cells.append(copier.named(name, value))
    defaults = copier.named("a default", function.__defaults__ or ())
    return FrozenFunction(hashlib.sha256(repr(copier.facts).encode()).hexdigest(), code, names, tuple(cells), defaults)


class _Reading(NamedTuple):
    """What a function's code says. `lines` gives the first line that mentions each name."""

    meaning: str
    globals: tuple[str, ...]
    lines: dict[str, int]


@lru_cache(maxsize=1024)
def _reading(code: types.CodeType) -> _Reading:
    inner = {x: _reading(x) for x in code.co_consts if isinstance(x, types.CodeType)}
    constants = [inner[x].meaning if isinstance(x, types.CodeType) else repr(x) for x in code.co_consts]
    variables = code.co_argcount, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    meaning = repr((sys.version_info[:2], code.co_code, code.co_exceptiontable, variables, constants))
    used = [name for each in inner.values() for name in each.globals]
    lines = {name: line for each in inner.values() for name, line in each.lines.items()}
    for step in dis.get_instructions(code):
        if step.opcode in dis.hasname or step.opname == "LOAD_DEREF":
            lines.setdefault(step.argval, (step.positions and step.positions.lineno) or code.co_firstlineno)
        if step.opname == "LOAD_GLOBAL":
            used.append(step.argval)
    return _Reading(meaning, tuple(dict.fromkeys(used)), lines)


class _Copier:
    def __init__(self, code: types.CodeType, reading: _Reading, callers: tuple[Any, ...]) -> None:
        self.code, self.lines, self.callers = code, reading.lines, callers
        self.facts: list[Any] = [reading.meaning]
        self.modules: list[types.ModuleType] = []

    def place(self, name: str) -> str:
        return _place(self.code, self.lines.get(name, self.code.co_firstlineno))

    def named(self, name: str, value: Any) -> Any:
        self.facts.append((name, type(value).__name__))
        if isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject:
            self.facts.append((value.dtype.descr, value.shape, hashlib.sha256(value.tobytes()).digest()))
            return value.copy()
        if isinstance(value, _CONSTANTS):
            self.facts.append(repr(value))
            return value
        if isinstance(value, tuple):
            self.facts.append((len(value), getattr(value, "_fields", ())))
            items = [self.named(name, item) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        if isinstance(value, types.ModuleType):
            return self._module(name, value)
        if isinstance(value, type):
            members = list(value) if issubclass(value, enum.Enum) else getattr(value, "_fields", ())
            self.facts.append((value.__module__, value.__qualname__, repr(members)))
            return value
        return self._callable(name, value)

    def _module(self, name: str, module: types.ModuleType) -> Any:
        self.facts.append(module.__name__)
        if module.__name__ in ("random", "numpy.random") or (module is np and "random" in self.lines):
            raise TypeError(f"{self.place('random' if module is np else name)} {_RANDOM}")
        if module.__name__.partition(".")[0] in _KNOWN:
            return module
        self.modules.append(module)
        used = {key: vars(module)[key] for key in self.lines if key in vars(module)}
        members = {key: self.named(key, x) for key, x in used.items() if not any(x is outer for outer in self.modules)}
        self.modules.pop()
        return _Namespace(module.__name__, members)

    def _callable(self, name: str, value: Any) -> Any:
        if numba_adapter.has_fixed_types(value):
            raise TypeError(f"{self.place(name)} calls {name!r}, whose Numba signature it cannot keep; make that a udf")
        function = value.__wrapped__ if isinstance(value, Compilable) else numba_adapter.python_function(value)
        owner = getattr(value, "__self__", None)
        package = getattr(function, "__module__", None) or type(function if owner is None else owner).__module__
        if package.startswith(("random", "_random", "numpy.random")):
            raise TypeError(f"{self.place(name)} {_RANDOM}")
        if callable(function) and package.partition(".")[0] in _KNOWN:
            self.facts.append((package, getattr(function, "__name__", None) or repr(function)))
            return function
        if isinstance(function, types.FunctionType):
            frozen = freeze(function, self.callers)
            self.facts.append(frozen.digest)
            return frozen
        raise TypeError(
            f"{self.place(name)} uses {name!r}, a {type(value).__name__}; "
            "a udf can read numbers, tuples, NumPy arrays, modules and functions"
        )
