"""Awkward, NumPy, vector and hist calls on symbolic arrays become programs. Knows no Dask and no device."""

# Importing these fills the table of operations, and registers what other libraries need while tracing.
from distrag.trace import ops
from distrag.trace.libraries import coffea_adapter, coffea_standins_adapter, corrections, lookups, vector_adapter
from distrag.trace.libraries.models import wrapper_adapter, xgboost_adapter
from distrag.trace.sinks import histogram
from distrag.trace.standins import callers, compiled_adapter, features, histograms, imports, numpy_functions

__all__ = [
    "callers",
    "coffea_adapter",
    "coffea_standins_adapter",
    "compiled_adapter",
    "corrections",
    "features",
    "histogram",
    "histograms",
    "imports",
    "lookups",
    "numpy_functions",
    "ops",
    "vector_adapter",
    "wrapper_adapter",
    "xgboost_adapter",
]
