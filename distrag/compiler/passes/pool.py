"""Lays a kernel's run-time tables end to end, in one buffer for each type.

Statements that differ in their tables then differ only in constants, which `reroll` makes one loop of. And a GPU
gets one upload in place of many.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import numpy as np

from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, node, rewriter, walk
from distrag.compiler.passes.body import Body

# With fewer tables there is little to gain, and a lookup in a pool takes a few more instructions.
FEWEST_TABLES = 9


def pool(body: Body) -> Body:
    tables = [expr for expr in walk(body.statements) if expr.op == "data"]
    if len(tables) < FEWEST_TABLES:
        return body
    contents: defaultdict[str, bytearray] = defaultdict(bytearray)
    starts = {}
    for table in tables:
        starts[table] = s.param(len(contents[table.dtype]) // np.dtype(table.dtype).itemsize, role="table start")
        contents[table.dtype] += table.attr
    pools = {dtype: s.data(np.frombuffer(joined, dtype)) for dtype, joined in contents.items()}

    def rule(expr: Expr) -> Expr:
        if expr.op not in ("size", "load", "search") or expr.args[0] not in starts:
            return expr
        table, *rest = expr.args
        whole, start = pools[table.dtype], starts[table]
        if expr.op == "size":
            return s.param(len(table.attr) // np.dtype(table.dtype).itemsize, role="table size")
        if expr.op == "load":
            index, limit = rest
            if limit is s.UNLIMITED:
                return s.load(whole, s.add(start, index), limit, expr.attr)
            return s.load(whole, s.select(s.lt(index, 0), -1, s.add(start, index)), s.add(start, limit), expr.attr)
        size, first, last, x = rest
        begin = s.add(start, first)
        return node("search", s.INDEX, (whole, s.size(whole), begin, s.add(begin, s.span(first, last, size)), x))

    return replace(body, statements=list(map(rewriter(rule), body.statements)))
