"""Specialises a launch for tidy rows, as nearly all are. A launch that meets another row is repeated without this.

A row is tidy if its lists are valid, end below 2^30, and have the same offsets wherever the program needs their
lengths to agree. Such lists then share one loop, with 32-bit positions and without checks.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from distrag.compiler.ir import loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, node, walk
from distrag.compiler.ir.loops import ROW
from distrag.compiler.passes.body import Body

# The sum of two positions fits 32 bits.
MOST_ITEMS = 2**30 - 1


def _load_of(position: Expr) -> Expr:
    return position.args[0] if position.op == "cast" else position


def _is_row_list(expr: Expr) -> bool:
    """Whether this is the length of an input list that the row finds without going through another list."""
    if expr.op != "span" or expr.free != ROW or expr.costly or expr.args[2].op != "extent":
        return False
    ends = [_load_of(end) for end in expr.args[:2]]
    return all(x.op == "load" and x.args[0].op == "column" for x in ends) and all(x.op != "span" for x in walk(ends))


def _place_of(span: Expr) -> Expr:
    """Where in its offsets the row finds the list."""
    return _load_of(span.args[0]).args[1]


def _is_packed(span: Expr, rows: Expr) -> bool:
    start, stop = map(_load_of, span.args[:2])
    return start.args == stop.args and start.args[1:] == (s.var(loops.FIRST_LEVEL), rows)


def is_packed_list(length: Expr, rows: Expr) -> bool:
    """Whether this is the length of an input list that starts where the last row's ended."""
    return _is_row_list(length) and _is_packed(length, rows)


def _compared_lengths(statement: Expr) -> Iterator[tuple[Expr, Expr]]:
    """The lists that a check wants of one length: it broadcasts them, or one masks the other."""
    extents, condition = {}, s.TRUE
    while statement.op in ("for", "if"):
        if statement.op == "for":
            extents[s.var(statement.attr)] = statement.args[2]
        condition, statement = statement.args[0], statement.args[-1]
    if statement.op == "fail":
        _, a, b = statement.args
        if condition is s.negate(s.lt(a, b) if a in extents else s.eq(a, b)):
            yield extents.get(a, a), b


def alike_lists(statements: Iterable[Expr]) -> dict[Expr, int]:
    """Lists that should have the same offsets get the same number.

    Those that are read at different places do not: a list that was stored for the selected rows has offsets of its own.
    """
    groups: dict[Expr, list[Expr]] = {}
    for statement in statements:
        for pair in _compared_lengths(statement):
            if all(map(_is_row_list, pair)) and _place_of(pair[0]) is _place_of(pair[1]):
                first, second = (groups.setdefault(span, [span]) for span in pair)
                if first is not second:
                    first += second
                    groups.update(dict.fromkeys(second, first))
    numbers = {span: k for k, span in enumerate(groups)}
    return {span: numbers[group[0]] for span, group in groups.items()}


def tidy(body: Body, rows: Expr, alike: Mapping[Expr, int], totals: Mapping[Expr, Expr]) -> Body:
    """`rows` is the launch's number of rows. Each key of `totals` sums its value over the earlier rows."""
    groups: defaultdict[Expr | int, list[Expr]] = defaultdict(list)
    for span in filter(_is_row_list, loops.dependents(body.statements, ROW)):
        groups[alike.get(span, span)].append(span)
    known: dict[Expr, Expr] = {}
    conditions, packed = [], {}
    for spans in groups.values():
        start, stop, _ = spans[0].args
        limits = list(dict.fromkeys(span.args[2] for span in spans))
        offset = node("offset", s.INDEX, (start,))
        length = node("length", s.INDEX, (offset, stop, *limits))
        room = s.const(MOST_ITEMS)
        for limit in limits:
            room = s.least(limit, room)
        conditions.append(node("within", "bool", (start, stop, room)))
        conditions += [_same_offsets(spans[0], span, rows) for span in spans[1:]]
        if _is_packed(spans[0], rows):
            packed[length] = _load_of(start).args[0]
        for span in spans:
            is_valid = s.either(s.ne(span, 0), s.eq(*span.args[:2]))
            known.update({span: length, span.args[0]: offset, is_valid: s.TRUE})
    for total, span in totals.items():
        if span in known and _is_packed(span, rows):
            known[total] = s.sub(known[span.args[0]], loops.substitute(span.args[0], {loops.FIRST_LEVEL: s.ZERO}))
    replace = loops.replacer(known, ROW)
    remaining = [x for x in map(replace, body.statements) if x is not loops.NOTHING_TO_DO]
    # A flat loop takes the content of all rows up to the limit.
    return Body(remaining, body.limit, s.both(*conditions), packed if body.limit is rows else {})


def _same_offsets(a: Expr, b: Expr, rows: Expr) -> Expr:
    starts, stops = s.eq(a.args[0], b.args[0]), s.eq(a.args[1], b.args[1])
    if _is_packed(a, rows) and _is_packed(b, rows):
        # The row before has compared them, and one untidy row repeats the whole launch.
        starts = s.select(s.eq(s.var(loops.FIRST_LEVEL), 0), starts, s.TRUE)
    return s.both(stops, starts)
