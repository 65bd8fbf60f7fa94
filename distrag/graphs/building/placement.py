"""Brings the rows that a call needs together: the same rows of each operand, or all rows in one place."""

from __future__ import annotations

import bisect
import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import awkward as ak
import dask
import dask_awkward as dak
from dask_awkward.utils import IncompatiblePartitions
from tlz import groupby, identity

from distrag.errors import Fallback
from distrag.graphs import dak_adapter
from distrag.graphs.building import graphs
from distrag.graphs.building.graphs import Divisions, Presumed, Together, is_counted
from distrag.graphs.building.operands import by_value
from distrag.graphs.building.recounting import ledgers_of, recounted
from distrag.graphs.checking.meetings import Pairing
from distrag.graphs.layers import Across, Declared, map_operands
from distrag.partition import skips
from distrag.trace.recorder import name_of
from distrag.trace.sinks.sink import Merge

GATHER_LIMIT = 2 * 2**30


class _Misfit(IndexError, IncompatiblePartitions):
    """Eager Awkward's error and dask-awkward's, for an index that has other rows than the array."""


def declared_of(array: dak.Array) -> Declared:
    return Declared.of(graphs.example_of(array))


def totals(function: Callable[..., Any], array: dak.Array, **options: Any) -> Any:
    """A lazy list of the number that the function gives for each partition."""
    return graphs.summarised(
        "totals", _listed, (function, array, options), Merge(chained, by_partition=True), Declared()
    )


def _listed(function: Callable[..., Any], array: Any, options: dict[str, Any]) -> list[Any]:
    return [function(array, **options)]


def chained(parts: Sequence[list[Any]]) -> list[Any]:
    return list(itertools.chain(*parts))


def borders(counts: Sequence[Any]) -> tuple[int, ...]:
    return tuple(itertools.accumulate(map(int, counts), initial=0))


def counted(lazy: Any) -> Any:
    """Computes counts that the user did not ask for."""
    with skips.counting():
        return dask.compute(lazy)[0]


def set_counted(array: dak.Array, divisions: tuple[int, ...]) -> None:
    if ledgers := ledgers_of(array):
        divisions = graphs.Provisional(divisions)
        divisions.tallies = [ledger.tally() for ledger in ledgers]
    dak_adapter.set_divisions(array, divisions)


def measure(*arrays: dak.Array) -> list[tuple[int, ...]]:
    """The divisions. As in dask-awkward's own slicing, unknown ones are computed now, and the array keeps them."""
    missing = [array for array in arrays if not is_counted(array)]
    for group in groupby(operator.attrgetter("npartitions"), missing).values():  # only these can share a pass
        for array, counts in zip(group, counted([totals(ak.num, x, axis=0) for x in group]), strict=True):
            set_counted(array, borders(counts))
    return [tuple(map(int, array.divisions)) for array in arrays]


def joined(*parts: ak.Array) -> ak.Array:
    return parts[0] if len(parts) == 1 else ak.concatenate(parts)


def _cut(ranges: Sequence[tuple[int, int]], *parts: ak.Array) -> ak.Array:
    return joined(*[part[start:stop] for part, (start, stop) in zip(parts, ranges, strict=True)])


def redivided(array: Any, divisions: Sequence[int], sketch: Callable[..., Any] | None = None) -> dak.Array:
    """A lazy array or one in memory, cut at these rows. A `sketch` tells the type of an array that declares none."""
    spans = list(itertools.pairwise(divisions))
    if not isinstance(array, dak.Array):
        pieces = by_value([ak.to_packed(array[start:stop]) for start, stop in spans])
        parts: list[Any] = [(functools.partial(identity, piece), []) for piece in pieces]
        return graphs.across("constant", parts, [], Declared.of(array), tuple(divisions), moves_rows=False)
    (old,) = measure(array)
    if old == tuple(divisions) and is_counted(array):
        return array
    tasks = []
    for start, stop in spans:
        first = min(bisect.bisect_right(old, start), len(old) - 1) - 1
        used = range(first, max(bisect.bisect_left(old, stop), first + 1))
        ranges = [(max(start - old[k], 0), stop - old[k]) for k in used]
        tasks.append((functools.partial(_cut, ranges), [(array.name, k) for k in used]))
    whole = all(len(keys) == 1 for _, keys in tasks)
    sketch = operator.itemgetter(slice(0, 1)) if whole else sketch
    return graphs.across("redivide", tasks, [array], declared_of(array), tuple(divisions), sketch)


def _divided_like(array: dak.Array, divisions: Sequence[int]) -> dak.Array:
    """All its rows, cut at those of the divisions that it reaches."""
    length = measure(array)[0][-1]
    return redivided(array, [*(min(row, length) for row in divisions[:-1]), length])


def moves_of(array: dak.Array) -> set[str]:
    """The steps on the way to this array that took rows out of their partitions."""
    return {layer.name for layer in list(Across.moving.values()) if layer.name in array.dask.layers}


def _may_match(arrays: Sequence[Any]) -> bool:
    """Whether partitions are likely to match. Unknown divisions are, unless the rows of only some were moved."""
    if not all(isinstance(x, dak.Array) and x.npartitions == arrays[0].npartitions for x in arrays):
        return False
    if len({x.divisions for x in arrays if x.known_divisions}) > 1:
        return False
    if all(x.known_divisions or x.npartitions == 1 for x in arrays):
        return True
    return len({x.name for x in arrays}) == 1 or all(moves_of(x) == moves_of(arrays[0]) for x in arrays[1:])


def _is_one_row(array: Any) -> bool:
    return array.divisions == (0, 1) and is_counted(array) if isinstance(array, dak.Array) else len(array) == 1


class Aligned(NamedTuple):
    """Arrays with the same rows in each partition, and the divisions of these rows."""

    arrays: list[Any]
    divisions: Divisions
    together: Together


def aligned(
    operation: str, arrays: Sequence[Any], rule: Pairing = Pairing.BROADCAST, keeps_first: bool = False
) -> Aligned:
    """For arrays that go row by row, lazy or in memory. If partitions are likely to match, nothing is counted."""
    lazy = [x for x in arrays if isinstance(x, dak.Array)]
    long = [x for x in arrays if not (rule is Pairing.BROADCAST and _is_one_row(x))] or lazy
    if not _may_match(long):
        counts = measure(*lazy)
        if len(lazy) == len(arrays) and len({own[-1] for own in counts}) == 1 and not all(map(is_counted, lazy)):
            # They skip rows, so their lengths may yet change.
            divisions = counts[0] if keeps_first else max(counts, key=len)
            lazy = [recounted(_divided_like, x, divisions) for x in lazy]
            return Aligned(lazy, Presumed(divisions), Together(rule, lazy))
        return Aligned(*recut(operation, arrays, rule, keeps_first), Together(rule))
    leader = next((x for x in long if x.known_divisions), long[0])
    is_presumed = leader.known_divisions and not all(map(is_counted, long))
    return Aligned(list(arrays), Presumed(leader.divisions) if is_presumed else leader.divisions, Together(rule, long))


def recut(
    operation: str,
    arrays: Sequence[Any],
    rule: Pairing,
    keeps_first: bool = False,
    sketch: Callable[..., Any] | None = None,
) -> tuple[list[Any], Divisions]:
    """Arrays whose lengths are known, cut to match the one with the most partitions, or else the first."""
    lazy, lengths = [x for x in arrays if isinstance(x, dak.Array)], {len(x) for x in arrays}
    if rule is Pairing.MASK and len(lengths) > 1:
        array, mask = arrays  # each partition then meets a mask that ends early or late, just as the whole does
        ends = [*(min(row, len(mask)) for row in array.divisions[:-1]), len(mask)]
        return [array, redivided(mask, ends, sketch)], array.divisions
    if rule is Pairing.BROADCAST and 0 in lengths:
        divisions = (0,) * max(len(x.divisions) for x in lazy)
        return [redivided(x, divisions, sketch) for x in arrays], divisions
    if len(lengths - {1} if rule is Pairing.BROADCAST else lengths) > 1:
        error = (_Misfit if rule is Pairing.INDEX else IncompatiblePartitions)(operation.removeprefix("ak."), *lazy)
        error.add_note(f"cannot broadcast arrays of the lengths {sorted(lengths)}: they must have compatible lengths")
        raise error
    length = max(lengths)
    choices = [x.divisions for x in lazy if len(x) == length] or [(0, length)]
    divisions = choices[0] if keeps_first else max(choices, key=len)

    def cut(x: Any) -> Any:
        if len(x) == length:
            return redivided(x, divisions, sketch)
        return redivided(x, (0, 1), sketch) if isinstance(x, dak.Array) else x

    return [cut(x) for x in arrays], divisions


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
    args, kwargs = map_operands(functools.partial(gathered, name_of(function)), (args, dict(kwargs)))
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
