"""Fused CPU and GPU kernels for unchanged Awkward Array and dask-awkward code."""

from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec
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
    from distrag.models import model
    from distrag.randomness.function import random
    from distrag.scheduler.jobs.runner_adapter import Runner
    from distrag.scheduler.jobs.running import run
    from distrag.udfs.function import udf

__all__ = [
    "FallbackError",
    "FallbackWarning",
    "Runner",
    "cluster",
    "compute",
    "disable",
    "enable",
    "explain",
    "fuse",
    "model",
    "persist",
    "random",
    "read",
    "report",
    "run",
    "udf",
]
_HOMES = {
    "Runner": "scheduler.jobs.runner_adapter",
    "model": "models",
    "persist": "graphs.files.persisting",
    "random": "randomness.function",
    "read": "graphs.files.reading",
    "report": "engine.reports",
    "run": "scheduler.jobs.running",
    "udf": "udfs.function",
}
_DASK_AWKWARD = (
    "dask-awkward and dask-histogram, which need a Dask before 2025.4: install distrag with its dependencies in a new "
    "environment. distrag.run, distrag.Runner and distrag.fuse work without them"
)


def __getattr__(name: str) -> object:
    """What needs Dask's collections is loaded on first use: they take a second, and import CuPy."""
    if name not in __all__:
        raise AttributeError(f"module 'distrag' has no attribute {name!r}")
    home = _HOMES.get(name, "graphs.plugin")
    if home.startswith("graphs.") and not all(map(_find_spec, ("dask_awkward", "dask_histogram"))):
        return _needing(name, _DASK_AWKWARD)
    if name == "Runner" and not _find_spec("coffea"):
        return _needing(name, "coffea: pip install coffea")
    return globals().setdefault(name, getattr(_import_module(f"distrag.{home}"), name))


def _needing(name: str, what: str) -> object:
    """It raises only when it is called, so that `help` and `from distrag import *` work."""

    def missing(*_: object, **__: object) -> None:
        raise ImportError(f"distrag.{name} needs {what}")

    return missing


def __dir__() -> list[str]:
    return __all__
