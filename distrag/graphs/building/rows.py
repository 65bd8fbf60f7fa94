"""Awkward's functions along the first axis that need only the counts or the borders of the other partitions."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import awkward as ak
import dask
import dask_awkward as dak
import numpy as np
from dask_awkward.lib.core import new_known_scalar

from distrag.graphs.building import calls, graphs, indexing, placement
from distrag.graphs.building.calls import LazyCall
from distrag.graphs.building.tracking import standing_for
from distrag.graphs.checking.meetings import Pairing
from distrag.graphs.layers import Declared
from distrag.graphs.reductions import total_length
from distrag.trace.sinks.sink import Merge
from distrag.trace.types import children, is_text, leaf_type, parts


def _has(array: Any, kind: type) -> bool:
    return any(isinstance(part, kind) for part in parts(graphs.example_of(array).layout.form.type))


def _length(array: Any) -> Any:
    return ak.num(array, axis=0)


def num(call: LazyCall) -> Any:
    if graphs.is_counted(call.array):
        return new_known_scalar(np.int64(len(call.array)), label="num")
    return graphs.summarised("num", _length, (call.array,), Merge(total_length), Declared.of(np.int64(0)))


def _numbers(declared: Declared, start: int, stop: int) -> ak.Array:
    return ak.Array(np.arange(start, stop, dtype=np.int64), behavior=declared.behavior, attrs=declared.attrs)


def _numbers_after(declared: Declared, k: int, divisions: Sequence[int]) -> ak.Array:
    return _numbers(declared, divisions[k], divisions[k + 1])


def local_index(call: LazyCall) -> Any:
    array, declared = call.array, call.declared
    tasks: list[Any]
    if graphs.is_counted(array):
        inputs = []
        tasks = [(functools.partial(_numbers, declared, *span), []) for span in itertools.pairwise(array.divisions)]
    else:
        counts = placement.totals(ak.num, array, axis=0)
        inputs = [graphs.once(placement.borders, (counts,), {}, Declared(), moves_rows=False)]
        tasks = [(functools.partial(_numbers_after, declared, k), [inputs[0].key]) for k in range(array.npartitions)]
    return graphs.across("local-index", tasks, inputs, declared, array.divisions, moves_rows=False)


def firsts(call: LazyCall) -> Any:
    head = indexing.sliced(call.array, slice(1))
    declared = Declared() if is_text(head.type.content) else call.declared
    return graphs.once(ak.firsts, (head,), {"axis": 0}, declared)


def pad_none(call: LazyCall) -> Any:
    if isinstance(call["target"], dak.Scalar):
        return call.on_whole()
    array, target = call.array, operator.index(call["target"])
    length = placement.measure(array)[0][-1]
    if target < length and not call["clip"]:
        return array  # as in eager Awkward, not even the type changes
    array = indexing.sliced(array, slice(target))
    divisions = (*array.divisions[:-1], target)
    options = {name: call[name] for name in ("behavior", "attrs")}
    pads = [
        functools.partial(ak.pad_none, target=stop - start, axis=0, clip=True, **options)
        for start, stop in itertools.pairwise(divisions)
    ]
    declared = Declared.of(pads[-1](graphs.example_of(array)))
    tasks = [(pad, [key]) for pad, key in zip(pads, array.keys, strict=True)]
    return graphs.across("pad-none", tasks, [array], declared, divisions, pads[-1])


def _edges(array: Any) -> list[Any]:
    runs = ak.run_lengths(array)
    return [(array[:1], array[-1:], ak.sum(runs[:1]), ak.num(runs, axis=0))]


def _seams(edges: Sequence[tuple[ak.Array, ak.Array, int, int]]) -> list[list[int]]:
    """For each partition: whether its first run belongs to an earlier one, and what later ones add to its last."""
    seams = [[0, 0] for _ in edges]
    owner, last = 0, None
    for k, (first, final, leading, runs) in enumerate(edges):
        if not runs:
            continue
        if last is not None and len(ak.run_lengths(ak.concatenate([last, first]))) == 1:
            seams[k][0] = 1
            seams[owner][1] += int(leading)
        owner, last = k if runs > seams[k][0] else owner, final
    return seams


def _mended(k: int, runs: ak.Array, seams: Sequence[Sequence[int]]) -> ak.Array:
    lengths = runs.to_numpy()[seams[k][0] :].copy()
    lengths[-1:] += seams[k][1]
    return ak.Array(lengths, behavior=runs.behavior, attrs=runs.attrs)


def run_lengths(call: LazyCall) -> Any:
    array = call.array
    if array.ndim > 1:
        return call.by_rows(keeps_rows=not array.layout.is_option)
    if array.npartitions == 1 or _has(array, ak.types.OptionType) or _has(array, ak.types.UnionType):
        return call.on_whole()
    runs = call.by_rows(keeps_rows=False)
    merge = Merge(placement.chained, _seams, by_partition=True)
    seams = graphs.summarised("seams", _edges, (array,), merge, Declared())
    tasks = [(functools.partial(_mended, k), [key, seams.key]) for k, key in enumerate(runs.keys)]
    return graphs.across("run-lengths", tasks, [runs, seams], call.declared, runs.divisions)


def concatenate(call: LazyCall) -> Any:
    """The partitions of one array follow those of the other, each in the type of the whole."""
    given = [calls.as_awkward(x) for x in call.array]
    arrays = [x if isinstance(x, dak.Array) else placement.redivided(x, (0, len(x))) for x in given]
    options = {name: call[name] for name in ("mergebool", "behavior", "attrs")}
    declared = Declared.of(graphs.infer(ak.concatenate, (arrays,), options))
    blanks = [ak.typetracer.length_zero_if_typetracer(graphs.example_of(x)) for x in arrays]
    wanted = declared()
    for k, array in enumerate(arrays):
        own = graphs.example_of(array)
        if own.type.content != wanted.type.content or (own.behavior, own.attrs) != (wanted.behavior, wanted.attrs):
            beside = [*blanks[:k], array, *blanks[k + 1 :]]
            arrays[k] = graphs.mapped(ak.concatenate, (beside,), options, declared, array.divisions)
    tasks = [(placement.joined, [key]) for array in arrays for key in array.keys]
    known = all(array.known_divisions for array in arrays)
    lengths = [n for array in arrays for n in np.diff(array.divisions)] if known else []
    divisions = placement.borders(lengths) if known else graphs.unknown(len(tasks))
    divisions = graphs.Presumed(divisions) if known and not all(map(graphs.is_counted, arrays)) else divisions
    return graphs.across("concatenate", tasks, arrays, declared, divisions, functools.partial(standing_for, declared))


def _leaves(array: dak.Array) -> Iterator[dak.Array]:
    if isinstance(leaf_type(array.type.content), ak.types.RecordType):
        for field in array.fields:
            yield from _leaves(array[field])
    else:
        yield array


def ravel(call: LazyCall) -> Any:
    """Eager Awkward gives all of one field before the next."""
    array = call.array
    if not _has(array, ak.types.RecordType) and not _has(array, ak.types.UnionType):
        return call.by_rows(keeps_rows=False)
    optional_records = call.function is ak.ravel and any(
        isinstance(part, ak.types.OptionType) and isinstance(children(part)[0], ak.types.RecordType)
        for part in parts(array.type.content)
    )
    fields = list(_leaves(array))
    if array.npartitions == 1 or optional_records or not fields or _has(array, ak.types.UnionType):
        return call.on_whole()
    return ak.concatenate([call.function(field, *call.bound.args[1:], **call.bound.kwargs) for field in fields])


def _sources(array: dak.Array) -> set[str]:
    return {name for name, inputs in array.dask.dependencies.items() if not inputs}


def unflatten(call: LazyCall) -> Any:
    array, counts = call.array, call["counts"]
    if not isinstance(array, dak.Array) or isinstance(counts, dak.Scalar):
        return call.on_whole()
    inner, regular = calls.depth_of_axis(array, call["axis"]) != 0, not calls.is_array(counts)
    if inner and regular:
        return call.by_rows()
    declared, options = call.declared, {name: call[name] for name in ("axis", "behavior", "attrs")}
    # Counts that came down the same partitions as the array, as after `flatten`, are likely to fit.
    may_fit = (
        isinstance(counts, dak.Array)
        and counts.npartitions == array.npartitions
        and (inner or array.npartitions == 1 or not array.known_divisions)
        and placement.moves_of(counts) == placement.moves_of(array)
        and (inner or array.npartitions == 1 or _sources(counts) <= _sources(array))
    )
    if may_fit:
        divisions = (array if inner else counts).divisions
        divisions = graphs.Presumed(divisions) if divisions[0] is not None else divisions
        together = [] if inner else [graphs.Together(Pairing.COUNTS, [array, counts])]
        return graphs.mapped(ak.unflatten, (array, counts), options, declared, divisions, together=together)
    if inner:
        return call.on_whole(keeps_rows=True)
    (divisions,) = placement.measure(array)
    if regular:
        if not 0 < counts <= divisions[-1]:
            return placement.on_whole(ak.unflatten, (array[: max(counts, 0)], counts), options)
        cuts = sorted({row // counts * counts for row in divisions})
        rows = tuple(cut // counts for cut in cuts)
    else:
        if not isinstance(counts, dak.Array):
            counts = _counts_cut_near(calls.as_awkward(counts), divisions)
        cuts, rows = list(placement.borders(dask.compute(placement.totals(ak.sum, counts))[0])), counts.divisions
        if cuts[-1] != divisions[-1] or cuts != sorted(cuts):
            message = f"structure imposed by 'counts' does not fit in the array of length {divisions[-1]}"
            return graphs.failing(ValueError(message), declared)
    return graphs.mapped(ak.unflatten, (placement.redivided(array, cuts), counts), options, declared, rows)


def _counts_cut_near(counts: ak.Array, divisions: Sequence[int]) -> dak.Array:
    """Counts in memory, cut where their sums come nearest to the array's divisions."""
    ends = np.cumsum(ak.to_numpy(ak.fill_none(counts, 0)))
    inner = np.searchsorted(ends, divisions[1:-1], side="right").tolist()
    return placement.redivided(counts, (0, *sorted(inner), len(counts)))
