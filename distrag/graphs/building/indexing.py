"""Square brackets. Positions along the first axis count in the whole array, not in each partition."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import Any

import awkward as ak
import dask_awkward as dak
import numpy as np

from distrag.columns.field_names import is_fields
from distrag.graphs.building import calls, graphs, placement
from distrag.graphs.building.recounting import recounted
from distrag.graphs.checking.meetings import Pairing
from distrag.graphs.layers import Declared
from distrag.trace.types import is_text, leaf_type, parts

_ALL = slice(None)


def _is_all(item: Any) -> bool:
    return isinstance(item, slice) and item.start is None and item.stop is None and item.step is None


def _is_index(item: Any) -> bool:
    return calls.is_array(item) or isinstance(item, (tuple, range))


def _each(array: dak.Array, *items: Any, keeps_rows: bool = True) -> Any:
    """Index every partition alike."""
    where = items[0] if len(items) == 1 else items
    inner = [placement.gathered("slicing", x) for x in items]
    declared = Declared.of(graphs.infer(operator.getitem, (array, where), {}))
    divisions = array.divisions if keeps_rows else graphs.unknown(array.npartitions)
    return graphs.mapped(
        operator.getitem, (array, inner[0] if len(items) == 1 else tuple(inner)), {}, declared, divisions
    )


def _on_whole(array: dak.Array, items: list[Any]) -> Any:
    return placement.on_whole(operator.getitem, (array, items[0] if len(items) == 1 else tuple(items)), {})


def getitem(array: dak.Array, where: Any) -> Any:
    items = list(where) if isinstance(where, tuple) else [where]
    fields, items = [x for x in items if is_fields(x)], [x for x in items if not is_fields(x)]
    array = _each(array, *fields) if fields else array
    if items and items[0] is Ellipsis:
        used = sum(calls.as_awkward(x).ndim if calls.is_array(x) else x is not None for x in items[1:])
        if used < graphs.example_of(array).layout.minmax_depth[0]:
            return _each(array, *items) if items[1:] else array
        items = items[1:]
    if not items:
        return array
    head, rest = items[0], items[1:]
    if _is_all(head):
        return _each(array, *items) if rest else array
    if isinstance(head, slice) and not graphs.lazy_among(head):
        return getitem(recounted(sliced, array, head), (_ALL, *rest))
    if isinstance(head, (int, np.integer)) or (isinstance(head, np.ndarray) and not head.ndim):
        return recounted(row, array, operator.index(head), rest)
    if not _is_index(head):
        return _on_whole(array, items)
    return _by_array(array, head, rest)


def _by_array(array: dak.Array, head: Any, rest: list[Any]) -> Any:
    index = calls.as_awkward(list(head) if isinstance(head, (tuple, range)) else head)
    layout = graphs.example_of(index).layout
    is_mask, advanced = _is_mask(layout), any(map(_is_index, rest))
    if _is_ragged(layout):
        return _with_rows(array, index, rest, Pairing.INDEX)
    if is_mask and not advanced:
        return _with_rows(array, index, rest, Pairing.MASK)
    if isinstance(index, dak.Array):
        if is_mask or advanced:
            return _on_whole(array, [index, *rest])
        declared = Declared.of(graphs.infer(operator.getitem, (array, (index, *rest)), {}))
        where = (index, *rest) if rest else index
        return graphs.mapped(
            operator.getitem, (placement.gathered("slicing", array), where), {}, declared, index.divisions
        )
    if is_mask and index.ndim == 1 and layout.is_numpy:
        return recounted(_by_positions, array, ak.Array(np.flatnonzero(index.to_numpy())), rest)
    return _on_whole(array, [head, *rest]) if is_mask else recounted(_by_positions, array, index, rest)


def _is_mask(index: ak.contents.Content) -> bool:
    return getattr(leaf_type(index.form.type), "primitive", None) == "bool"


def _is_ragged(index: ak.contents.Content) -> bool:
    """A nested index with lists or missing values follows the array's own lists. Others follow NumPy's rules."""
    kinds = (ak.types.ListType, ak.types.OptionType)
    return index.purelist_depth > 1 and any(isinstance(part, kinds) for part in parts(index.form.type))


def lists_positions(index: ak.Array) -> bool:
    """Whether its numbers count along the first axis."""
    return not _is_mask(index.layout) and not _is_ragged(index.layout)


def _with_rows(array: dak.Array, index: Any, rest: list[Any], rule: Pairing) -> Any:
    """An index that has a list or a flag for each row."""
    (array, index), divisions, together = placement.aligned("getitem", [array, index], rule)
    where = (index, *[placement.gathered("slicing", x) for x in rest]) if rest else index
    declared = Declared.of(graphs.infer(operator.getitem, (array, where), {}))
    divisions = divisions if rule is Pairing.INDEX else graphs.unknown(array.npartitions)
    return graphs.mapped(operator.getitem, (array, where), {}, declared, divisions, together=[together])


def sliced(array: dak.Array, bounds: slice) -> dak.Array:
    """Each partition gives its own share, so no row leaves its task."""
    (divisions,) = placement.measure(array)
    wanted = range(divisions[-1])[bounds]
    rising, backwards = (wanted, False) if wanted.step > 0 else (wanted[::-1], True)
    shares = []
    for k, (start, stop) in enumerate(itertools.pairwise(divisions)):
        before, through = (len(range(rising.start, min(end, rising.stop), rising.step)) for end in (start, stop))
        if share := rising[before:through]:
            low, high = share[0] - start, share[-1] - start
            local = (
                slice(high, low - 1 if low else None, wanted.step) if backwards else slice(low, high + 1, wanted.step)
            )
            shares.append((k, local, len(share)))
    shares = (shares[::-1] if backwards else shares) or [(0, slice(0, 0), 0)]
    tasks = [(operator.itemgetter(local), [(array.name, k)]) for k, local, _ in shares]
    sketch = operator.itemgetter(slice(0, 1, wanted.step))
    declared = Declared.of(sketch(graphs.example_of(array)))
    return graphs.across("rows", tasks, [array], declared, placement.borders([n for *_, n in shares]), sketch)


def _partition(array: dak.Array, k: int) -> dak.Array:
    task = (placement.joined, [(array.name, k)])
    return graphs.across(
        "partition", [task], [array], placement.declared_of(array), graphs.unknown(1), placement.joined
    )


def _out_of_range(position: int, length: int) -> IndexError:
    return IndexError(f"index {position} is out of range for an array of length {length}")


def row(array: dak.Array, position: int, rest: list[Any]) -> Any:
    example = graphs.example_of(array)
    items = (0, *[placement.gathered("slicing", x) for x in rest])
    # The typetracer cannot give one string.
    one_text = is_text(leaf_type(example.layout.form.type)) and all(isinstance(x, int) for x in rest)
    scalar = one_text and len(items) >= example.ndim
    declared = Declared() if scalar else Declared.of(graphs.infer(operator.getitem, (example, items), {}))
    if not graphs.is_counted(array) and position >= 0:
        first = _partition(array, 0)  # a look at the first rows should not count the rows of every file
        array = first if position < placement.measure(first)[0][-1] else array
    (divisions,) = placement.measure(array)
    if not -divisions[-1] <= position < divisions[-1]:
        raise _out_of_range(position, divisions[-1])
    position %= divisions[-1]
    k = int(np.searchsorted(divisions, position, side="right")) - 1
    where = (position - divisions[k], *items[1:])
    return graphs.once(operator.getitem, (_partition(array, k), where), {}, declared)


def _take(positions: np.ndarray, part: ak.Array) -> ak.Array:
    return ak.to_packed(part[positions])


def _by_positions(array: dak.Array, index: ak.Array, rest: list[Any]) -> Any:
    """Each partition gives the rows that are listed, so only those are brought together."""
    empty = index.layout.is_unknown
    index = ak.values_astype(index, np.int64, including_unknown=True) if empty else index
    declared = Declared.of(graphs.infer(operator.getitem, (array, (index, *rest)), {}))
    (divisions,) = placement.measure(array)
    length, listed = divisions[-1], ak.to_numpy(ak.flatten(index, axis=None)).astype(np.int64)
    if len(beyond := listed[(listed < -length) | (listed >= length)]):
        return graphs.failing(_out_of_range(beyond[0], length), declared)
    rows = np.unique(listed % max(length, 1))
    cuts = np.searchsorted(rows, divisions)
    used = np.flatnonzero(np.diff(cuts)).tolist() or [0]
    tasks = [(functools.partial(_take, rows[cuts[k] : cuts[k + 1]] - divisions[k]), [(array.name, k)]) for k in used]
    taken = graphs.across("take", tasks, [array], placement.declared_of(array), graphs.unknown(len(used)))
    join = (placement.joined, taken.keys)
    together = graphs.across("join", [join], [taken], placement.declared_of(array), (0, len(rows)))

    def renumbered(layout: Any, **_: Any) -> Any:
        places = layout.is_numpy and np.searchsorted(rows, layout.data.astype(np.int64) % max(length, 1))
        return ak.contents.NumpyArray(places) if layout.is_numpy else None

    where = (ak.transform(renumbered, ak.to_packed(index)), *[placement.gathered("slicing", x) for x in rest])
    known = not any(map(_is_index, rest))
    return graphs.once(operator.getitem, (together, where), {}, declared, (0, len(index)) if known else (None, None))
