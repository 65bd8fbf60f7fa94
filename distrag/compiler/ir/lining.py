"""Keeps in their rows the items of arrays that were flattened or selected from the same rows.

Two such arrays pair up by position, which in general takes a count, a scan and a table over the partition for each.
Nearly always, though, every row gives both the same number of items. The fast program assumes so.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from distrag.compiler.ir import lists, loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.assumptions import WRONG_ASSUMPTION, assumed, decided, decided_steps
from distrag.compiler.ir.expr import Expr
from distrag.compiler.ir.loops import Guard, Loop, Steps
from distrag.compiler.ir.values import Lst, Num, Rec, Scope, Value, record, substitute

# Puts lists on one dense domain, whatever their items are.
Pairing = Callable[[Scope, Sequence[Lst]], list[Lst]]


def shared_rows(scope: Scope, given: Sequence[Lst]) -> Steps:
    """The steps that these whole arrays all start with in the fast program."""
    if not scope.is_top:
        return ()
    shared: Steps = ()
    for step, *others in zip(*[decided_steps(lst.steps, True) for lst in given], strict=False):
        if any(other != step for other in others):
            break
        shared += (step,)
    return shared if shared and isinstance(shared[0], Loop) else ()


def unassuming(scope: Scope) -> Scope:
    """Where checks are made by the general program alone."""
    return scope.when(s.negate(assumed()))


def _points(lst: Lst, assumes: bool, skipped: int = 0) -> Lst:
    """The list in one of the programs, without so many first steps, and with its loop variables as its item."""
    point = record({str(variable.attr): Num(variable) for variable in loops.variables(lst.steps)})
    steps = decided_steps(lst.steps, assumes)
    if assumes:
        return Lst(steps[skipped:], point)
    return Lst(steps, point, lst.size, count=None if lst.count is None else decided(lst.count, False))


def _item(scope: Scope, lst: Lst, fast: Value, general: Value) -> Value:
    """The list's item at one of two points."""
    point = lists.blend(scope, assumed(), fast, general)
    assert isinstance(point, Rec)
    mapping = {int(key): part.expr for key in point.fields if isinstance(part := point[key], Num)}
    return substitute(lst.item, mapping, scope.level)


def _point_at(scope: Scope, points: Lst, position: Expr) -> Value:
    return lists.at(scope, points, position) if loops.variables(points.steps) else points.item


def _paired_in_row(row: Scope, tails: Sequence[Lst]) -> tuple[Steps, list[Value]]:
    """One domain for the items that the row gives to each array, and each array's point in it."""
    single = next((tail for tail in tails if not loops.variables(tail.steps)), None)
    leader = single or tails[0]
    total = loops.count(leader.steps)
    for tail in tails:
        count = loops.count(tail.steps)
        row.require(s.eq(total, count), WRONG_ASSUMPTION, total, count)
    if single:
        return single.steps, [_point_at(row, tail, s.ZERO) for tail in tails]
    return (loops.upto(row.level, total),), [_point_at(row.upto(total), tail, row.next) for tail in tails]


def _either_domain(fast: Steps, total: Expr) -> Steps:
    """In the general program, the first loop runs up to `total`, and the other steps do nothing."""
    steps: Steps = ()
    for step in fast:
        if isinstance(step, Guard):
            steps = loops.guarded(steps, s.select(assumed(), step.condition, s.TRUE))
        else:
            stop = s.ONE if steps else total
            bounds = [s.select(assumed(), *pair) for pair in zip(step[1:], (s.ZERO, stop, stop), strict=True)]
            steps += (Loop(step.level, *bounds),)
    return steps


def lined_up(scope: Scope, given: Sequence[Lst], pairing: Pairing) -> list[Lst]:
    """What `pairing` gives for these open lists. It must pair items by position if the lengths are equal."""
    rows = shared_rows(scope, given)
    if not rows:
        return pairing(scope, given)
    tails = [_points(lst, True, len(rows)) for lst in given]
    tail, fast = _paired_in_row(scope.when(assumed()).inside(rows), tails)
    general = pairing(unassuming(scope), [_points(lst, False) for lst in given])
    total = lists.length(general[0])
    steps = _either_domain(rows + tail, total)
    count = None if lists.is_dense(steps) else s.select(assumed(), loops.count(rows + tail), total)
    return [
        Lst(steps, _item(scope.inside(steps), lst, point, other.item), other.size, count=count)
        for lst, point, other in zip(given, fast, general, strict=True)
    ]


def regrouped(scope: Scope, flat: Lst, groups: Steps, count: Expr, start: Expr) -> Lst:
    """A list of `count` items for each point of `groups`, which is one loop and guards, and has `shared_rows`.

    The general program takes them from `start` on, and its caller checks that they fit.
    """
    rows = shared_rows(scope, [flat, Lst(groups, flat.item)])
    tail, whole = _points(flat, True, len(rows)), _points(flat, False)
    found = loops.count(tail.steps)
    wanted = loops.fold("add", decided_steps(groups, True)[len(rows) :], count)
    scope.when(assumed()).inside(rows).require(s.eq(found, wanted), WRONG_ASSUMPTION, found, wanted)

    def item(inner: Scope, k: Expr) -> Value:
        return _item(inner, flat, _point_at(inner, tail, k), lists.at(inner, whole, s.add(start, k)))

    length = s.select(assumed(), found, s.least(s.greatest(count, 0), lists.length(whole)))
    return Lst(groups, lists.tabulated(scope.inside(groups), length, item))
