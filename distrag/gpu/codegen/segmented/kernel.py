"""A launch over long lists: steps for cuda.compute, and then a kernel for what is left."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from distrag.compiler.kernel import Argument, Kernel
from distrag.compiler.launch import Builder
from distrag.compiler.passes.body import Body
from distrag.gpu.codegen import tuning
from distrag.gpu.codegen.kernel import build_kernel
from distrag.gpu.codegen.segmented.folds import FoldKind, SegmentedFolds, kind_of, without_folds
from distrag.gpu.codegen.segmented.sorts import SegmentedSort, without_sorts
from distrag.gpu.codegen.segmented.temporaries import Temporaries, temporary_in


class LongLists(NamedTuple):
    """From this mean length on, and so many items in all, an algorithm is about as fast as a team, or faster."""

    mean: int
    items: int

    def are(self, rows: int, items: int) -> bool:
        return items >= max(self.items, self.mean * rows)

    def __str__(self) -> str:
        return f"lists from {self.mean:,} items, if a chunk has {self.items:,} in all"


# A sort's steps take the host half a millisecond, and a fold's start 35 microseconds later than a team's.
FOR_SORTS = (LongLists(mean=12, items=1 << 21), LongLists(mean=2048, items=1 << 19))
FOR_FOLDS = {
    FoldKind.REGULAR: LongLists(mean=128, items=1 << 24),
    FoldKind.SELECTING: LongLists(mean=2048, items=6 * 10**7),
    FoldKind.PLAIN: LongLists(mean=30_000, items=10**8),
}


@dataclass(frozen=True)
class SegmentedKernel(Kernel):
    """Its arguments are those of all its parts, but for the temporaries."""

    sorts: tuple[SegmentedSort, ...]
    folds: tuple[SegmentedFolds, ...]
    rest: Kernel


@dataclass(frozen=True)
class _SegmentedBuilder:
    takes_sorts: bool
    fold_kinds: tuple[FoldKind, ...]
    assumes_tidy: bool

    def __call__(self, body: Body) -> Kernel:
        temporaries = Temporaries()
        body, sorts = without_sorts(body, temporaries, self.assumes_tidy) if self.takes_sorts else (body, [])
        takes_folds = self.fold_kinds and kind_of(body) in self.fold_kinds
        body, folds = without_folds(body, temporaries) if takes_folds else (body, [])
        rest = build_kernel(body)
        if not sorts and not folds:
            return rest
        parts = [*[x for sort in sorts for x in (sort.counting, sort.writing) if x], *[x.kernel for x in folds], rest]
        arguments = dict.fromkeys(x for part in parts for x in part.arguments if not temporary_in(x.value))
        arguments |= dict.fromkeys(Argument("array", sort.column) for sort in sorts if sort.column)
        arguments |= dict.fromkeys(Argument("cells", sort.output) for sort in sorts if sort.output)
        source = "\n".join(part.source for part in parts)
        return SegmentedKernel(source, tuple(arguments), (), tuple(sorts), tuple(folds), rest)


def builder(rows: int, items: int, assumes_tidy: bool) -> Builder:
    """What builds the GPU's kernel for a launch over so many rows, whose lists hold about so many items."""
    takes_sorts = any(lists.are(rows, items) for lists in FOR_SORTS)
    may_fold = assumes_tidy and items <= tuning.GIANT_LIST * rows
    kinds = tuple([kind for kind, lists in FOR_FOLDS.items() if may_fold and lists.are(rows, items)])
    return _SegmentedBuilder(takes_sorts, kinds, assumes_tidy) if takes_sorts or kinds else build_kernel
