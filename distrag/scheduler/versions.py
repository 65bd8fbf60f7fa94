"""The versions that a pickled plan depends on, and pickles that check them before they are opened."""

from __future__ import annotations

import io
import json
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import metadata
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from distrag.trace.libraries.corrections import excerpts_adapter
from distrag.version import __version__

_ALWAYS = ("Python", "distrag", "awkward", "dask", "distributed", "dask_awkward", "dask_histogram", "numpy")
_IF_USED = ("boost_histogram", "coffea", "correctionlib", "hist", "uproot", "vector")
# How many parts of the version count, where not all do. The gpu extra brings an older NumPy than a client may have.
_PARTS = {"Python": 2, "numpy": 1, **dict.fromkeys(_IF_USED, 2)}
ADVICE = "install the same versions on the client, the scheduler and every worker"


@cache
def _version(name: str) -> str | None:
    if name == "Python":
        return ".".join(map(str, sys.version_info[:3]))
    try:
        return __version__ if name == "distrag" else metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def installed(names: Iterable[str] = _ALWAYS) -> dict[str, str | None]:
    return {name: _version(name) for name in names}


def mismatch(who: str, found: Mapping[str, str | None], other: str, expected: Mapping[str, str | None]) -> str | None:
    """A sentence that names every difference, if there is one."""

    def counted(name: str, version: str | None) -> list[str]:
        return (version or "").split(".")[: _PARTS.get(name)]

    def listed(versions: Mapping[str, str | None]) -> str:
        return ", ".join(f"{name} {versions[name]}" if versions.get(name) else f"no {name}" for name in differing)

    differing = [name for name in expected if counted(name, found.get(name)) != counted(name, expected[name])]
    return f"{who} has {listed(found)}, but {other} has {listed(expected)}" if differing else None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.packages: set[str] = set()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, (type, FunctionType, ModuleType)):
            module = obj.__name__ if isinstance(obj, ModuleType) else obj.__module__
            self.packages.add(str(module).partition(".")[0])
        elif excerpts_adapter.is_correction(obj):
            self.packages.add("correctionlib")
            return excerpts_adapter.reduced(obj)
        return super().reducer_override(obj)


def pickled(value: Any) -> tuple[bytes, set[str]]:
    """Also the packages whose classes and functions the pickle holds."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    return file.getvalue(), pickler.packages


def pack(value: Any) -> bytes:
    """A pickle, after one line that gives the versions it needs."""
    content, packages = pickled(value)
    needed = installed([*_ALWAYS, *[name for name in _IF_USED if name in packages and _version(name)]])
    return json.dumps(needed).encode() + b"\n" + content


def unpack(packed: bytes) -> Any:
    line, _, content = packed.partition(b"\n")
    needed = json.loads(line)
    if problem := mismatch("this worker", installed(needed), "the client", needed):
        raise RuntimeError(f"{problem}; {ADVICE}")
    return cloudpickle.loads(content)
