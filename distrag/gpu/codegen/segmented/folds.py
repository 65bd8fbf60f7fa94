"""Folds over a row's list, as the operators of `segmented_reduce`.

An item's index holds its row in the upper half, so the operators can compute any expression of the row and the item.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from distrag.compiler.emit.interface import CTYPES, Interface
from distrag.compiler.emit.render import Renderer
from distrag.compiler.ir import loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, rewriter, walk
from distrag.compiler.kernel import Kernel
from distrag.compiler.passes.body import Body
from distrag.compiler.passes.schedule import looped_lists
from distrag.gpu.codegen import tuning
from distrag.gpu.codegen.segmented.temporaries import Temporaries, has_loops, is_needed, once_a_row

_ITEM = loops.FIRST_LEVEL + 1


class FoldKind(Enum):
    """What decides how cuda.compute compares with our own drivers."""

    REGULAR = auto()  # over regular lists, which get no team
    SELECTING = auto()  # over some of the items, where a team's loads wait for its branches
    PLAIN = auto()


class SegmentedFolds(NamedTuple):
    """Folds over one list. Each row gets a structure like `empty`, and `totals` read its fields."""

    kernel: Kernel
    empty: np.ndarray
    totals: tuple[Expr, ...]


def _identity(fold: Expr) -> Expr:
    return s.const(s.identity(fold.attr, fold.dtype), fold.dtype)


def _item(fold: Expr) -> Expr | None:
    """What the item adds to the fold, unless that takes a loop."""
    loop = fold.args[0]
    if loop.op != "for" or has_loops(loop):
        return None
    steps, last = loops.unnest(loop, _ITEM)
    guards = [step.condition for step in steps if isinstance(step, loops.Guard)]
    return s.select(s.both(*guards), last.args[0], _identity(fold)) if len(guards) == len(steps) - 1 else None


def _foldable(body: Body) -> list[list[Expr]]:
    """The folds of each list, if they are all the loops of the body. Else a team does all while the row is cached."""
    folds = once_a_row(body.statements, "fold")
    rest = list(walk(body.statements, seen=set(folds)))
    if any(part.op == "for" for part in rest) or not all(map(_item, folds)):
        return []
    groups = defaultdict(list)
    for fold in folds:
        groups[fold.args[0].args[:2]].append(fold)
    return [] if any(len(list(walk(x))) > tuning.LARGEST_OPERATOR for x in groups.values()) else list(groups.values())


def kind_of(body: Body) -> FoldKind | None:
    """None if the body's folds cannot be taken out, or are always slower that way."""
    folds = [fold for group in _foldable(body) for fold in group]
    if not folds:
        return None
    if not any(looped_lists(fold) for fold in folds):
        return FoldKind.REGULAR
    if any(fold.args[0].args[-1].op == "if" for fold in folds):
        return FoldKind.SELECTING
    # An operator cannot keep its row's values from one item to the next.
    return None if any(_by_place(fold).free & loops.ROW for fold in folds) else FoldKind.PLAIN


def _by_place(fold: Expr) -> Expr:
    """The item of an input's list, by its place in the content. That spares each item the load of its row's offset."""
    item, extent = _item(fold), fold.args[0].args[2]
    assert item is not None
    if extent.op != "length":
        return item
    position = s.sub(s.var(_ITEM), extent.args[0])
    by_place = loops.replacer({s.add(extent.args[0], position): s.var(_ITEM)}, 1 << _ITEM)
    return by_place(loops.substitute(item, {_ITEM: position}))


def _for_any_row(expr: Expr) -> Expr:
    """The test for a tidy row must not assume one."""
    return expr.args[0] if expr.op == "offset" else s.span(*expr.args[:3]) if expr.op == "length" else expr


def without_folds(body: Body, temporaries: Temporaries) -> tuple[Body, list[SegmentedFolds]]:
    """A giant list would keep one block busy long after the others, so its row counts as untidy."""
    steps, known, is_tidy = [], {}, body.is_tidy
    for folds in _foldable(body):
        is_tidy = s.both(is_tidy, s.le(rewriter(_for_any_row)(folds[0].args[0].args[1]), tuning.GIANT_LIST))
        structure = np.dtype([(f"total{k}", fold.dtype) for k, fold in enumerate(folds)], align=True)
        empty = np.array([tuple(s.identity(fold.attr, fold.dtype) for fold in folds)], structure)
        totals = tuple(temporaries.new(fold.dtype) for fold in folds)
        steps.append(SegmentedFolds(_operators(body, folds, is_tidy), empty, totals))
        for fold, total in zip(folds, totals, strict=True):
            stride = structure.itemsize // np.dtype(fold.dtype).itemsize
            known[fold] = s.load(total, s.mul(s.var(loops.FIRST_LEVEL), stride), s.UNLIMITED)
    statements = [*map(loops.replacer(known, loops.ROW), body.statements)]
    return replace(body, statements=statements, is_tidy=is_tidy), steps


def _operators(body: Body, folds: Sequence[Expr], is_tidy: Expr) -> Kernel:
    interface, (start, stop, extent, _) = Interface(), folds[0].args[0].args
    items, item, origin = [*map(_by_place, folds)], Renderer(interface, body.limit), s.ZERO
    item.names[s.var(_ITEM)] = "place"
    if extent.op == "length":
        origin, item.extents[_ITEM] = extent.args[0], extent.args[2:]
    item.block(*items)
    # An algorithm starts from any item, so a NaN must already have been passed over.
    values = [
        f"fold::{fold.attr}()({item.name(_identity(fold))}, {item.name(x)})"
        for fold, x in zip(folds, items, strict=True)
    ]
    item.line(f"return {{{', '.join(values)}}};")

    edge = Renderer(interface, body.limit)
    is_wanted = s.both(is_tidy, is_needed(body.statements, *folds), s.lt(start, stop))
    ends = [s.select(is_wanted, s.add(origin, end), 0) for end in (start, stop)]
    edge.block(*ends)
    edge.line(f"return is_stop ? {edge.name(ends[1])} : {edge.name(ends[0])};")

    members = " ".join(f"{CTYPES[fold.dtype]} total{k};" for k, fold in enumerate(folds))
    both = ", ".join(f"fold::{fold.attr}()(a.total{k}, b.total{k})" for k, fold in enumerate(folds))
    return interface.kernel(
        [
            f"struct Totals {{ {members} }};",
            f"FN Totals combined(const Totals a, const Totals b) {{ return {{{both}}}; }}",
            f"FN Totals of_item(const State& s, const i64 row, const i64 place) {{\n{item.text()}\n}}",
            f"FN i64 edge_of(const State& s, const i64 row, const bool is_stop) {{\n{edge.text()}\n}}",
        ]
    )
