"""Fused CPU and GPU kernels for unchanged Awkward Array and dask-awkward code."""

from distrag.errors import FallbackError, FallbackWarning
from distrag.randomness.function import random
from distrag.runtime.fused import fuse
from distrag.scheduler.clusters import cluster
from distrag.scheduler.plugin import compute, disable, enable, explain
from distrag.udfs.function import udf

__version__ = "0.1.0"
__all__ = [
    "FallbackError",
    "FallbackWarning",
    "cluster",
    "compute",
    "disable",
    "enable",
    "explain",
    "fuse",
    "random",
    "udf",
]
