"""Brings the rows that a call needs together: the same rows of each operand, or all rows in one place."""

from __future__ import annotations

import bisect
import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import awkward as ak
import dask
import dask_awkward as dak
from dask_awkward.utils import IncompatiblePartitions
from tlz import groupby, identity

from distrag.errors import Fallback
from distrag.graphs import dak_adapter
from distrag.graphs.building import graphs
from distrag.graphs.building.graphs import Divisions
from distrag.graphs.layers import Across, Declared, map_arguments
from distrag.trace.recorder import name_of
from distrag.trace.sinks.sink import Merge

GATHER_LIMIT = 2 * 2**30


def declared_of(array: dak.Array) -> Declared:
    return Declared.of(graphs.example_of(array))


def totals(function: Callable[..., Any], array: dak.Array, **options: Any) -> Any:
    """A lazy list of the number that the function gives for each partition."""
    return graphs.summarised("totals", _listed, (function, array, options), Merge(chained), Declared())


def _listed(function: Callable[..., Any], array: Any, options: dict[str, Any]) -> list[Any]:
    return [function(array, **options)]


def chained(parts: Sequence[list[Any]]) -> list[Any]:
    return list(itertools.chain(*parts))


def borders(counts: Sequence[Any]) -> tuple[int, ...]:
    return tuple(itertools.accumulate(map(int, counts), initial=0))


def measure(*arrays: dak.Array) -> list[tuple[int, ...]]:
    """The divisions. As in dask-awkward's own slicing, unknown ones are computed now, and the array keeps them."""
    missing = [array for array in arrays if not array.known_divisions]
    for group in groupby(operator.attrgetter("npartitions"), missing).values():  # only these can share a pass
        for array, counts in zip(group, dask.compute(*[totals(ak.num, x, axis=0) for x in group]), strict=True):
            dak_adapter.set_divisions(array, borders(counts))
    return [tuple(map(int, array.divisions)) for array in arrays]


def joined(*parts: ak.Array) -> ak.Array:
    return parts[0] if len(parts) == 1 else ak.concatenate(parts)


def _cut(ranges: Sequence[tuple[int, int]], *parts: ak.Array) -> ak.Array:
    return joined(*[part[start:stop] for part, (start, stop) in zip(parts, ranges, strict=True)])


def redivided(array: Any, divisions: Sequence[int]) -> dak.Array:
    """A lazy array or one in memory, cut at these rows."""
    spans = list(itertools.pairwise(divisions))
    if not isinstance(array, dak.Array):
        parts: list[Any] = [(functools.partial(identity, ak.to_packed(array[start:stop])), []) for start, stop in spans]
        return graphs.across("constant", parts, [], Declared.of(array), tuple(divisions), moves_rows=False)
    (old,) = measure(array)
    if old == tuple(divisions):
        return array
    tasks = []
    for start, stop in spans:
        first = min(bisect.bisect_right(old, start), len(old) - 1) - 1
        used = range(first, max(bisect.bisect_left(old, stop), first + 1))
        ranges = [(max(start - old[k], 0), stop - old[k]) for k in used]
        tasks.append((functools.partial(_cut, ranges), [(array.name, k) for k in used]))
    whole = all(len(keys) == 1 for _, keys in tasks)
    sketch = operator.itemgetter(slice(0, 1)) if whole else None
    return graphs.across("redivide", tasks, [array], declared_of(array), tuple(divisions), sketch)


def moves_of(array: dak.Array) -> set[str]:
    """The steps on the way to this array that took rows out of their partitions."""
    return {name for name, layer in array.dask.layers.items() if type(layer) is Across and layer.moves_rows}


def _in_step(arrays: Sequence[Any]) -> bool:
    """Whether partitions match. Like dask-awkward, this trusts unknown divisions, unless rows were moved."""
    if not all(isinstance(x, dak.Array) and x.npartitions == arrays[0].npartitions for x in arrays):
        return False
    if len({x.divisions for x in arrays if x.known_divisions}) > 1:
        return False
    if all(x.known_divisions or x.npartitions == 1 for x in arrays):
        return True
    return len({x.name for x in arrays}) == 1 or all(moves_of(x) == moves_of(arrays[0]) for x in arrays[1:])


def _is_one_row(array: Any) -> bool:
    return array.divisions == (0, 1) if isinstance(array, dak.Array) else len(array) == 1


def aligned(
    operation: str, arrays: Sequence[Any], misfit: type[IncompatiblePartitions] = IncompatiblePartitions
) -> tuple[list[Any], Divisions]:
    """Arrays that broadcast row by row, lazy or in memory, with the same rows in each partition."""
    long = [x for x in arrays if not _is_one_row(x)]
    if _in_step(long or [x for x in arrays if isinstance(x, dak.Array)]):
        lazy = [x for x in long or arrays if isinstance(x, dak.Array)]
        return list(arrays), next((x for x in lazy if x.known_divisions), lazy[0]).divisions
    lazy = [x for x in arrays if isinstance(x, dak.Array)]
    measure(*lazy)
    lengths = {len(x) for x in arrays} - {1}
    if len(lengths) > 1:
        error = misfit(operation.removeprefix("ak."), *lazy)
        error.add_note(f"cannot broadcast arrays of the lengths {sorted(lengths)}")
        raise error
    length = lengths.pop() if lengths else 1
    choices = [x.divisions for x in lazy if len(x) == length] or [(0, length)]
    divisions = (0, 1) if length == 1 else max(choices, key=len)
    placed = [
        redivided(x, divisions if len(x) == length else (0, 1)) if isinstance(x, dak.Array) or len(x) != 1 else x
        for x in arrays
    ]
    return placed, divisions


def _limit() -> str:
    return f"{GATHER_LIMIT / 2**30:g} GiB"


def _pile(operation: str, parts: Sequence[Any]) -> list[ak.Array]:
    """Each level of the tree checks the size, so that too large an array is never in one place."""
    pieces = chained([part if isinstance(part, list) else [ak.to_packed(part)] for part in parts])
    if sum(piece.nbytes for piece in pieces) > GATHER_LIMIT:
        raise MemoryError(
            f"{operation} needs the whole array in one place, and distrag gathers at most {_limit()}; "
            "select fewer rows or fields first, or use map_partitions to treat each partition alone"
        )
    return pieces


def _join(pieces: list[ak.Array]) -> ak.Array:
    return joined(*pieces)


def gathered(operation: str, array: Any) -> Any:
    """The array as one partition. Anything else is returned as it is."""
    if not isinstance(array, dak.Array) or array.npartitions == 1:
        return array
    declared, divisions = declared_of(array), (0, len(array)) if array.known_divisions else graphs.unknown(1)
    whole = graphs.merged("gather", array, Merge(functools.partial(_pile, operation), _join), declared, divisions)
    fallback = Fallback(operation, f"it needs the whole array in one place, which is gathered up to {_limit()}")
    return graphs.once(identity, (whole,), {}, declared, divisions, fallback=fallback)


def on_whole(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], keeps_rows: bool = False
) -> Any:
    """The call on whole arrays. If there was nothing to gather, it can still be fused."""
    example = graphs.infer(function, args, kwargs)
    given = graphs.lazy_among((args, kwargs))
    fusable = all(x.npartitions == 1 for x in given) and any(isinstance(x, dak.Array) for x in given)
    args, kwargs = map_arguments(functools.partial(gathered, name_of(function)), (args, dict(kwargs)))
    divisions = graphs.lazy_among((args, kwargs))[0].divisions if keeps_rows else graphs.unknown(1)

    def result(example: Any, pick: Any) -> Any:
        declared = Declared.of(example)
        build = graphs.mapped if fusable and isinstance(example, ak.Array) else graphs.once
        return build(function, args, kwargs, declared, divisions, pick)

    return each_result(result, example)


def each_result(build: Callable[[Any, Any], Any], example: Any) -> Any:
    if isinstance(example, (list, tuple)):
        return type(example)(build(item, k) for k, item in enumerate(example))
    return build(example, None)
