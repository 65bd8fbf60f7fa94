"""Lays a kernel's run-time tables end to end, in one buffer for each type. A GPU then gets one upload for many."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, node, rewriter, walk
from distrag.compiler.passes.body import Body

# With fewer tables there is little to gain, and a lookup in a pool takes twice the instructions.
FEWEST_TABLES = 48


def reads_table(expr: Expr) -> bool:
    """Whether it reads a run-time table, such as a correction's, or that table's size."""
    return expr.op in ("size", "load", "search") and expr.args[0].op == "data"


def length_of(table: Expr) -> int:
    return len(table.attr) // np.dtype(table.dtype).itemsize


def joined(tables: Iterable[Expr]) -> tuple[Expr, dict[Expr, int]]:
    """One table of the distinct ones among these, which have one dtype, and where each starts in it."""
    starts, total = {}, 0
    for table in dict.fromkeys(tables):
        starts[table], total = total, total + length_of(table)
    return s.data(np.frombuffer(b"".join(table.attr for table in starts), table.dtype)), starts


def read_from(whole: Expr, start: Expr, read: Expr, operands: Sequence[Expr]) -> Expr:
    """A load or a search, with these operands after its table, where that table is part of `whole`."""
    if read.op == "load":
        index, limit = operands
        if limit is s.UNLIMITED:
            return s.load(whole, s.add(start, index), limit, read.attr)
        return s.load(whole, s.select(s.lt(index, 0), -1, s.add(start, index)), s.add(start, limit), read.attr)
    size, first, last, x = operands
    begin = s.add(start, first)
    return node("search", s.INDEX, (whole, s.size(whole), begin, s.add(begin, s.span(first, last, size)), x))


def pool(body: Body) -> Body:
    tables = dict.fromkeys(expr.args[0] for expr in walk(body.statements) if reads_table(expr))
    if len(tables) < FEWEST_TABLES:
        return body
    by_dtype: defaultdict[str, list[Expr]] = defaultdict(list)
    for table in tables:
        by_dtype[table.dtype].append(table)
    pools = {dtype: joined(each) for dtype, each in by_dtype.items()}

    def rule(expr: Expr) -> Expr:
        if not reads_table(expr):
            return expr
        table, *operands = expr.args
        if expr.op == "size":
            return s.param(length_of(table), role="table size")
        whole, starts = pools[table.dtype]
        return read_from(whole, s.param(starts[table], role="table start"), expr, operands)

    return replace(body, statements=list(map(rewriter(rule), body.statements)))
