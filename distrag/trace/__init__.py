"""Awkward, NumPy, vector and hist calls on symbolic arrays become programs. Knows no Dask and no device."""

from distrag.trace import ops as ops  # fills the table of operations
