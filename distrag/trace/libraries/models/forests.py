"""Decision trees, whatever library made them, as tables for the functions in `vectors.h`.

A kernel first finds each feature's rank among the thresholds that it is ever compared with. A test then takes four
bytes, whatever the dtype, so that a few hundred trees stay in the processor's cache.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distrag.compiler.ir import scalar as s
from distrag.compiler.ir import vectors
from distrag.compiler.ir.expr import Expr, Unsupported

_AT_ONCE = 8  # as in vectors.h
# Ranks have 16 bits, and the highest stands for NaN. A feature with more thresholds is ranked several times.
_MOST_THRESHOLDS = 0xFFFE
_NEVER = 0xFFFF << 16
# Up to this depth, trees are padded until all their leaves are equally deep. Then no node needs to name its children.
_DEEPEST_COMPLETE = 8


@dataclass(frozen=True)
class Splits:
    """The nodes of some trees. One goes right if its feature has reached its threshold; none reaches NaN.

    `children` has a left and a right one for each node, and a leaf has itself. Nodes may share children.
    """

    features: np.ndarray
    thresholds: np.ndarray
    missing_goes_right: np.ndarray
    children: np.ndarray

    def with_ranges(self, edges: Mapping[int, Sequence[float]]) -> Splits:
        """These nodes go right if their feature has reached an odd number of their ascending edges, as for categories.

        Each becomes a binary search. The other nodes keep their numbers.
        """
        if not edges:
            return self
        rows = list(zip(*[column.tolist() for column in vars(self).values()], strict=True))

        def search(split: tuple[int, float, bool, list[int]], own: Sequence[float], low: int, high: int) -> int:
            feature, _, missing_range, children = split
            if low == high:
                return children[low % 2]
            middle = (low + high) // 2
            below = [search(split, own, low, middle), search(split, own, middle + 1, high)]
            rows.append((feature, own[middle], missing_range > middle, below))
            return len(rows) - 1

        for node, given in edges.items():
            own = list(given) or [np.nan]
            rows[node] = rows[search(rows[node], own, 0, len(own))]
        columns = zip(zip(*rows, strict=True), vars(self).values(), strict=True)
        return Splits(*[np.array(column, old.dtype) for column, old in columns])


class Grove(NamedTuple):
    """Trees that add to the same outputs. `values` has a row for each of `leaves`, which are ascending nodes."""

    roots: np.ndarray
    outputs: tuple[int, ...]
    leaves: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, outputs: tuple[int, ...], trees: Sequence[tuple[int, np.ndarray, np.ndarray]]) -> Grove:
        """From each tree's root, leaves and values."""
        roots, leaves, values = zip(*trees, strict=True)
        return cls(np.array(roots), outputs, np.concatenate(leaves), np.concatenate(values))


class _Walk(NamedTuple):
    """A grove as the arguments of a function in `vectors.h`."""

    function: str
    options: tuple[int, ...]
    nodes: np.ndarray
    values: np.ndarray
    trees: int
    outputs: tuple[int, ...]


class Forest:
    """Sums of leaves, for each output. A sum starts at its `base`, and takes the trees in order."""

    def __init__(self, splits: Splits, groves: Sequence[Grove], base: np.ndarray) -> None:
        self._base = base
        self._features, self._thresholds, tests = _ranked(splits)
        started: set[int] = set()
        self._walks = []
        for grove in groves:
            start = [0 if output in started else base[output] for output in grove.outputs]
            self._walks.append(_walk(splits.children, tests, grove, np.array(start, base.dtype)))
            started.update(grove.outputs)

    def sums(self, features: Sequence[Expr]) -> list[Expr]:
        used = vectors.of([s.cast(features[k], self._thresholds.dtype.name) for k in self._features])
        levels = s.param(self._thresholds.shape[1].bit_length() - 1, role="levels")
        ranks = vectors.call("ranks", "uint16", 2 * len(self._features), (used, s.data(self._thresholds), levels))
        dtype, sums = self._base.dtype.name, dict[int, Expr]()
        for walk in self._walks:
            args = (ranks, s.data(walk.nodes), s.data(walk.values), s.param(walk.trees, role="trees"))
            found = vectors.call(walk.function, dtype, len(walk.outputs), args, *walk.options)
            for output, value in zip(walk.outputs, vectors.items(found), strict=True):
                sums[output] = s.add(sums[output], value) if output in sums else value
        return [sums.get(output) or s.param(base, dtype) for output, base in enumerate(self._base)]


def _ranked(splits: Splits) -> tuple[list[int], np.ndarray, np.ndarray]:
    """The features to rank, a search tree of thresholds for each, and each node's test."""
    tests = np.full(len(splits.features), _NEVER, np.uint32)
    is_split = splits.children[:, 0] != np.arange(len(tests))
    features, ladders = list[int](), list[np.ndarray]()
    for feature in np.unique(splits.features[is_split]):
        nodes = np.flatnonzero(is_split & (splits.features == feature))
        distinct, places = np.unique(splits.thresholds[nodes], return_inverse=True)
        part, rank = np.divmod(places, _MOST_THRESHOLDS)
        # A test is a rank, and where to find the feature's own: each is there twice, with NaN lowest and highest.
        tests[nodes] = (rank << 16) | (2 * (len(ladders) + part) + splits.missing_goes_right[nodes])
        ladders += np.split(distinct, range(_MOST_THRESHOLDS, len(distinct), _MOST_THRESHOLDS))
        features += [int(feature)] * (len(ladders) - len(features))
    if len(ladders) > 2**15:
        raise Unsupported(f"its trees test more than {2**15} features")
    levels = max(map(len, ladders), default=0).bit_length()
    ascending = np.full((max(len(ladders), 1), 2**levels), np.nan, splits.thresholds.dtype)
    for row, ladder in zip(ascending, ladders, strict=False):
        row[1 : len(ladder) + 1] = ladder
    # Level by level, so that node k of a search tree has 2k and 2k + 1 below it.
    order = [np.zeros(1, int), *[np.arange(1, 2 << level, 2) << (levels - level - 1) for level in range(levels)]]
    return features or [0], ascending[:, np.concatenate(order)], tests


def _walk(children: np.ndarray, tests: np.ndarray, grove: Grove, start: np.ndarray) -> _Walk:
    """A first tree of one leaf holds the start, and further ones that hold zeros fill the last group."""
    spare = len(tests) + np.arange(2)
    children, tests = np.vstack([children, np.c_[spare, spare]]), np.append(tests, np.full(2, _NEVER, np.uint32))
    leaves = np.append(grove.leaves, spare)
    values = np.vstack([grove.values, start, np.zeros_like(start)]).astype(start.dtype)
    roots = np.concatenate([spare[:1], grove.roots, np.repeat(spare[1], -(len(grove.roots) + 1) % _AT_ONCE)])

    def values_at(nodes: np.ndarray) -> np.ndarray:
        places = np.searchsorted(leaves, nodes.ravel())
        return np.where((leaves[places] == nodes.ravel())[:, None], values[places], 0)

    levels = _levels(children, roots)
    if len(levels) <= _DEEPEST_COMPLETE:
        reached, rows = roots[:, None], [np.zeros((len(roots), 1), np.uint32)]
        for _ in levels:
            rows.append(tests[reached])
            reached = children[reached].reshape(len(roots), -1)
        return _Walk("complete_trees", (len(levels),), np.hstack(rows), values_at(reached), len(roots), grove.outputs)
    parents = np.unique(np.concatenate(levels))
    laid_out = np.concatenate([roots, children[parents].ravel()])
    is_leaf = children[laid_out, 0] == laid_out
    below = np.where(is_leaf, np.arange(len(laid_out)), len(roots) + 2 * np.searchsorted(parents, laid_out))
    nodes = below.astype(np.uint64) << 32 | tests[laid_out]
    return _Walk("linked_trees", (), nodes, values_at(laid_out), len(roots), grove.outputs)


def _levels(children: np.ndarray, roots: np.ndarray) -> list[np.ndarray]:
    """The nodes at each depth that are no leaves."""
    levels, reached = list[np.ndarray](), roots
    while len(reached := reached[children[reached, 0] != reached]):
        if len(levels) > len(children):
            raise ValueError("a tree leads back to one of its own nodes")
        levels.append(reached)
        reached = np.unique(children[reached])
    return levels
