"""Fused CPU and GPU kernels for unchanged Awkward Array and dask-awkward code."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from distrag.errors import FallbackError, FallbackWarning
from distrag.runtime.fused import fuse
from distrag.scheduler.clusters import cluster
from distrag.version import __version__ as __version__

if TYPE_CHECKING:
    from distrag.engine.reports import report
    from distrag.graphs.files.persisting import persist
    from distrag.graphs.files.reading import read
    from distrag.graphs.plugin import compute, disable, enable, explain
    from distrag.randomness.function import random
    from distrag.udfs.function import udf

__all__ = [
    "FallbackError",
    "FallbackWarning",
    "cluster",
    "compute",
    "disable",
    "enable",
    "explain",
    "fuse",
    "persist",
    "random",
    "read",
    "report",
    "udf",
]
_HOMES = {
    "persist": "graphs.files.persisting",
    "random": "randomness.function",
    "read": "graphs.files.reading",
    "report": "engine.reports",
    "udf": "udfs.function",
}


def __getattr__(name: str) -> object:
    """What needs Dask's collections is loaded on first use: they take a second, and import CuPy."""
    if name not in __all__:
        raise AttributeError(f"module 'distrag' has no attribute {name!r}")
    module = f"distrag.{_HOMES.get(name, 'graphs.plugin')}"
    return globals().setdefault(name, getattr(_import_module(module), name))


def __dir__() -> list[str]:
    return __all__
