"""A launch over long lists: steps for cuda.compute, and then a kernel for what is left."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from distrag.compiler.kernel import Argument, Kernel
from distrag.compiler.launch import Builder
from distrag.compiler.passes.body import Body
from distrag.gpu.codegen import tuning
from distrag.gpu.codegen.kernel import build_kernel
from distrag.gpu.codegen.segmented.folds import SegmentedFolds, without_folds
from distrag.gpu.codegen.segmented.sorts import SegmentedSort, without_sorts
from distrag.gpu.codegen.segmented.temporaries import Temporaries, temporary_in


class LongLists(NamedTuple):
    """From this mean length on, and so many items in all, an algorithm is about as fast as a team, or faster."""

    mean: int
    items: int

    def are(self, rows: int, items: int) -> bool:
        return items >= max(self.items, self.mean * rows)


FOR_SORTS = LongLists(mean=16, items=1 << 22)
FOR_FOLDS = LongLists(mean=2048, items=1 << 26)


@dataclass(frozen=True)
class SegmentedKernel(Kernel):
    """Its arguments are those of all its parts, but for the temporaries."""

    sorts: tuple[SegmentedSort, ...]
    folds: tuple[SegmentedFolds, ...]
    rest: Kernel


@dataclass(frozen=True)
class _Builder:
    takes_sorts: bool
    takes_folds: bool
    assumes_tidy: bool

    def __call__(self, body: Body) -> Kernel:
        temporaries = Temporaries()
        body, sorts = without_sorts(body, temporaries, self.assumes_tidy) if self.takes_sorts else (body, [])
        body, folds = without_folds(body, temporaries) if self.takes_folds else (body, [])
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
    takes_sorts = FOR_SORTS.are(rows, items)
    takes_folds = assumes_tidy and FOR_FOLDS.are(rows, items) and items <= tuning.GIANT_LIST * rows
    return _Builder(takes_sorts, takes_folds, assumes_tidy) if takes_sorts or takes_folds else build_kernel
