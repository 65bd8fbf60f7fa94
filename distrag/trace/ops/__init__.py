"""Awkward's operations, defined on the compiler's lists. Importing a module adds its entries to the table."""

from distrag.trace.ops import (
    combinatorics,
    elementwise,
    missing,
    records,
    reducers,
    slicing,
    sorting,
    statistics,
    structure,
)

__all__ = [
    "combinatorics",
    "elementwise",
    "missing",
    "records",
    "reducers",
    "slicing",
    "sorting",
    "statistics",
    "structure",
]
