"""Awkward's operations, defined on the compiler's lists. Importing a module adds its entries to the table."""

from distrag.trace.ops import (
    choice,
    combinatorics,
    constants,
    elementwise,
    missing,
    records,
    rectangular,
    reducers,
    slicing,
    sorting,
    statistics,
    strings,
    structure,
)

__all__ = [
    "choice",
    "combinatorics",
    "constants",
    "elementwise",
    "missing",
    "records",
    "rectangular",
    "reducers",
    "slicing",
    "sorting",
    "statistics",
    "strings",
    "structure",
]
