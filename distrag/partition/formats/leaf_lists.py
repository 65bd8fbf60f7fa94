"""Branches that hold several leaves, as "n/I:p[3]/F:x[n]/F" does. uproot reads few of those that have arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import awkward as ak
import numpy as np

from distrag.partition.formats.branches import Numbers, form_of
from distrag.partition.formats.host_baskets import Basket


class ListedLeaf(NamedTuple):
    """`lengths` gives those of its lists for a range of rows. Without it, an earlier leaf is their `counter`."""

    name: str
    numbers: Numbers
    counter: str | None
    lengths: Callable[[int, int], np.ndarray] | None


def leaf_list_form(leaves: Sequence[ListedLeaf]) -> ak.forms.RecordForm:
    return ak.forms.RecordForm([form_of(leaf.numbers) for leaf in leaves], [leaf.name for leaf in leaves])


def leaf_list_rows(leaves: Sequence[ListedLeaf], baskets: Sequence[Basket], start: int) -> ak.contents.RecordArray:
    """All entries of these baskets, the first of which is row `start`. An entry holds its leaves end to end."""
    data = ak.contents.NumpyArray(np.frombuffer(b"".join(basket.data for basket in baskets), np.uint8))
    at, rows = _starts(baskets), sum(basket.entries for basket in baskets)
    ends, contents, columns = np.append(at[1:], data.length), [], dict[str | None, np.ndarray]()
    for name, numbers, counter, lengths in leaves:
        counts = np.ones(rows, np.int64)
        if numbers.is_list:
            counts = (lengths(start, start + rows) if lengths else columns[counter]).astype(np.int64)
        if ((counts < 0) | (counts > (ends - at) // numbers.item)).any():
            raise ValueError(f"the leaf {name!r} does not fit in its entries")
        stops = at + counts * numbers.item
        packed = ak.contents.ListArray(ak.index.Index64(at), ak.index.Index64(stops), data).to_packed().content.data
        stored = np.dtype(numbers.primitive).newbyteorder(">")
        columns[name] = packed.view(stored).astype(numbers.primitive).reshape(-1, *numbers.shape)
        content = ak.contents.NumpyArray(columns[name]).to_RegularArray()
        offsets = ak.index.Index64(np.append(0, np.cumsum(counts)))
        contents.append(ak.contents.ListOffsetArray(offsets, content) if numbers.is_list else content)
        at = stops
    if (at != ends).any():
        raise ValueError("its entries are longer than their leaves")
    return ak.contents.RecordArray(contents, [leaf.name for leaf in leaves], rows)


def _starts(baskets: Sequence[Basket]) -> np.ndarray:
    parts, before = [], 0
    for basket in baskets:
        if basket.starts is not None:
            parts.append(before + basket.starts)
        elif basket.entries > len(basket.data):
            raise ValueError("a basket has more entries than bytes")
        else:
            parts.append(before + np.arange(basket.entries) * (len(basket.data) // basket.entries))
        before += len(basket.data)
    return np.concatenate(parts)
