"""A fingerprint of everything besides its arrays that a function's trace can depend on.

`fuse` reuses a trace only while the fingerprint stays the same, so a changed global or closure is noticed.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import sys
import sysconfig
import types
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

import awkward as ak
import boost_histogram as bh
import numpy as np

_PLAIN = {type(None), bool, int, str, bytes, range, type(Ellipsis)}
_COMMONEST = {types.FunctionType, functools.partial, tuple, list, dict}
_NUMERIC = (float, complex, np.generic, np.ndarray, ak.Array)
_UNCHANGING = (types.BuiltinFunctionType, np.ufunc, np.dtype, enum.Enum, PurePath, bh.axis.Axis, bh.storage.Storage)
_UNCHANGING_PACKAGES = {"correctionlib", "numba", "logging"}
# `distrag.random` is pure, but it checks where it is called from.
_IMPURE_MODULES = {"random", "time", "datetime", "secrets", "uuid", "os", "numpy.random", "distrag.randomness.function"}
_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_LIBRARIES = {
    "distrag",
    "awkward",
    "numpy",
    "vector",
    "hist",
    "boost_histogram",
    "coffea",
    "dask",
    "dask_awkward",
    "builtins",
}


class Unrepeatable(Exception):
    """The function can see something that may change unnoticed, so it is traced at every call."""


class _Alive(list[Any]):
    """The objects that a fingerprint names by their ids, which no others may take. It has no part in equality."""

    def __hash__(self) -> int:  # type: ignore[override]
        return 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Alive)


@functools.cache
def _has_no_settings(module: str | None) -> bool:
    """Any other installed package may be the user's own analysis, with cuts in its globals."""
    return (module or "").partition(".")[0] in _LIBRARIES | sys.stdlib_module_names


@functools.cache
def is_library(module: str | None) -> bool:
    if module is None or module == "__main__":
        return False
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return _has_no_settings(module) or file.startswith(_LIBRARY_FOLDERS)


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType) -> tuple[str, ...]:
    inner = [name for constant in code.co_consts if isinstance(constant, types.CodeType) for name in _names(constant)]
    return tuple(dict.fromkeys([*code.co_names, *inner]))


def snapshot(*roots: Any) -> tuple[Any, ...]:
    walker = _Walker()
    walker.all(roots, ())
    return (*walker.facts, walker.alive)


class _Walker:
    def __init__(self) -> None:
        self.facts: list[Any] = []
        self.seen: dict[Any, int] = {}
        self.alive = _Alive()

    def same(self, value: Any) -> None:
        self.facts.append((id, id(value)))
        self.alive.append(value)

    def all(self, values: Iterable[Any], names: tuple[str, ...]) -> None:
        """`names` are those that the code using the values mentions."""
        facts, seen = self.facts, self.seen
        for value in values:
            kind = type(value)
            if kind in _PLAIN:
                facts.append((kind, value))
            elif kind is types.ModuleType:
                self._module(value, names)
            elif kind not in _COMMONEST and isinstance(value, _NUMERIC) and self._numbers(value):
                continue
            elif id(value) in seen:
                facts.append(seen[id(value)])
            else:
                seen[id(value)] = len(seen)
                if kind is types.FunctionType:
                    self._function(value)
                else:
                    self._container(value, names)

    def _numbers(self, value: Any) -> bool:
        """Whether the value holds nothing but its numbers, which are then noted."""
        if isinstance(value, ak.Array):
            self.same(value.layout)
            self.same(value.behavior)
        elif type(value) in (float, complex) or isinstance(value, np.generic):
            self.facts.append((type(value), repr(value)))
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            digest = hashlib.sha1(value.tobytes(), usedforsecurity=False).digest()
            self.facts.append((value.dtype, value.shape, digest))
        else:
            return False
        return True

    def _module(self, module: types.ModuleType, names: tuple[str, ...]) -> None:
        name = module.__name__
        if name in _IMPURE_MODULES or (name in ("numpy", "distrag") and "random" in names):
            raise Unrepeatable
        self.facts.append(name)
        if not _has_no_settings(name) and (name, names) not in self.seen:
            self.seen[name, names] = len(self.seen)
            self.all([vars(module)[key] for key in names if key in vars(module)], names)

    def _container(self, value: Any, names: tuple[str, ...]) -> None:
        kind, facts = type(value), self.facts
        if kind is functools.partial:
            facts.append((kind, len(value.args), *value.keywords))
            self.all((value.func, *value.args, *value.keywords.values()), names)
        elif isinstance(value, (tuple, list, set, frozenset, dict)):
            facts.append((kind, len(value)))
            self.all([*value, *value.values()] if isinstance(value, dict) else value, names)
        elif kind in (types.MethodType, slice, property, staticmethod, classmethod):
            facts.append(kind)
            parts = ("__func__", "__self__", "start", "stop", "step", "fget")
            self.all([getattr(value, part) for part in parts if hasattr(value, part)], names)
        elif isinstance(value, type):
            self.same(value)
            if not _has_no_settings(value.__module__):
                own = [
                    x
                    for key, x in vars(value).items()
                    if not key.startswith(("__", "_abc")) or (kind is type and isinstance(x, types.FunctionType))
                ]
                self.all([*value.__bases__, *own], names)
        elif hasattr(value, "__wrapped__"):
            self.same(value)
            self.all([value.__wrapped__], names)
        elif isinstance(value, _UNCHANGING) or kind.__module__.partition(".")[0] in _UNCHANGING_PACKAGES:
            if getattr(value, "__module__", None) in _IMPURE_MODULES or isinstance(
                getattr(value, "__self__", None), (list, dict, set)
            ):
                raise Unrepeatable
            self.same(value)
        elif kind is types.SimpleNamespace or (
            not is_library(kind.__module__) and hasattr(value, "__dict__") and not isinstance(value, bh.Histogram)
        ):
            self.all([kind, vars(value)], names)
        else:
            raise Unrepeatable

    def _function(self, function: types.FunctionType) -> None:
        if _has_no_settings(function.__module__) and "<locals>" not in function.__qualname__:
            if function.__module__ in _IMPURE_MODULES:
                raise Unrepeatable
            self.same(function)
            return
        self.same(function.__code__)
        if _has_no_settings(function.__globals__.get("__name__")) and hasattr(function, "__wrapped__"):
            self.all([function.__wrapped__], ())
            return
        names, scope = _names(function.__code__), function.__globals__
        if "open" in names or "input" in names:
            raise Unrepeatable
        reached = [*(function.__defaults__ or ()), *map(scope.get, filter(scope.__contains__, names))]
        if function.__kwdefaults__:
            reached += function.__kwdefaults__.values()
        if function.__closure__:
            try:
                reached += [cell.cell_contents for cell in function.__closure__]
            except ValueError:  # a variable that is not assigned yet
                raise Unrepeatable from None
        self.all(reached, names)
