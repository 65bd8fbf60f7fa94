"""Finds the table behind Python lists that repeat, as in `ak.Array([table[n] for n in counts])`."""

from __future__ import annotations

from typing import Any

import awkward as ak
import numpy as np

# Finding the repeats takes 0.3 ms, in which Awkward converts some thousand numbers.
_FEWEST_ROWS, _FEWEST_REPEATS = 256, 4


def table_and_index(rows: Any) -> tuple[ak.Array, np.ndarray] | None:
    """The distinct rows, and each row's place among them. None unless they are a few lists of numbers."""
    if type(rows) is not list or len(rows) < _FEWEST_ROWS or type(rows[0]) is not list:
        return None
    identities = np.fromiter(map(id, rows), np.uint64, len(rows))
    _, firsts, index = np.unique(identities, return_index=True, return_inverse=True)
    if len(firsts) * _FEWEST_REPEATS > len(rows):
        return None
    distinct = [rows[k] for k in firsts]
    if not _holds_only_numbers(distinct):
        return None
    return ak.from_iter(distinct), index


def _holds_only_numbers(items: list[Any]) -> bool:
    """Of one type and at one depth, so that the layout does not depend on the order in which they come."""
    while (kinds := set(map(type, items))) == {list}:
        items = [each for inner in items for each in inner]
    return kinds in ({int}, {float}, {bool})
