"""Awkward, NumPy, vector and hist calls on symbolic arrays become programs. Knows no Dask and no device."""

from distrag.trace import coffea_adapter as coffea_adapter
from distrag.trace import ops as ops  # fills the table of operations
from distrag.trace import vector_adapter as vector_adapter
