"""Loop nests, and the expressions that close them.

A loop binds the variable just above the highest one that is free in it. So two loops that differ only in
the name of their variable are one node, and substitution cannot capture. Variable 0 is kept for the loop
over variations, which `reroll` wraps around finished statements.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, memo, node, with_args
from distrag.compiler.ir.ops import BINDERS, NESTS, STATEMENTS

VARIATION, FIRST_LEVEL = 0, 1
ROW = 1 << FIRST_LEVEL


class Loop(NamedTuple):
    """`start <= variable < stop`, where `0 <= start` and `stop <= extent` whatever the outer loops do."""

    level: int
    start: Expr
    stop: Expr
    extent: Expr


class Guard(NamedTuple):
    condition: Expr


class Cursor(NamedTuple):
    """Binds a write position. It starts at `origins[row]` and advances by `amount` on each visit."""

    level: int
    origins: Expr
    amount: Expr


Step = Loop | Guard | Cursor
Steps = tuple[Step, ...]
NOTHING_TO_DO = node("seq", "void")


def upto(level: int, length: Expr) -> Loop:
    return Loop(level, s.ZERO, length, length)


def guarded(steps: Steps, condition: Expr) -> Steps:
    return steps if condition is s.TRUE or Guard(condition) in steps else (*steps, Guard(condition))


def variables(steps: Steps) -> list[Expr]:
    return [s.var(step.level) for step in steps if isinstance(step, Loop)]


def _free_level(free: int) -> int:
    return max(free.bit_length(), FIRST_LEVEL)


def _bind(op: str, level: int, head: tuple[Expr, ...], body: Expr) -> Expr:
    if body is NOTHING_TO_DO or (op == "cursor" and not body.free >> level & 1):
        return body
    free = body.free & ~(1 << level)
    for expr in head:
        free |= expr.free
    if op == "for" and free and head[:2] == (s.ZERO, s.ONE):
        return substitute(body, {level: s.ZERO})
    canonical = _free_level(free)
    if canonical != level:
        body = substitute(body, {level: s.var(canonical)})
    return node(op, "void", (*head, body), canonical)


def _when(condition: Expr, body: Expr) -> Expr:
    if condition is s.FALSE or body is NOTHING_TO_DO:
        return NOTHING_TO_DO
    return body if condition is s.TRUE else node("if", "void", (condition, body))


def nest(steps: Steps, body: Expr) -> Expr:
    for step in reversed(steps):
        if isinstance(step, Guard):
            body = _when(step.condition, body)
        else:
            body = _bind("for" if isinstance(step, Loop) else "cursor", step.level, step[1:], body)
    return body


def yields(steps: Steps, *values: Expr) -> Expr:
    return nest(steps, node("yield", "void", values))


def unnest(statement: Expr, level: int) -> tuple[Steps, Expr]:
    """The inverse of `nest`, with variables numbered from `level`."""
    steps: list[Step] = []
    while statement.op in NESTS:
        *head, body = statement.args
        if statement.op == "if":
            steps.append(Guard(*head))
        else:
            steps.append(Loop(level, *head) if statement.op == "for" else Cursor(level, *head))
            body = substitute(body, {statement.attr: s.var(level)})
            level += 1
        statement = body
    return tuple(steps), statement


def retarget(statement: Expr, replace: Callable[[Expr], Expr]) -> Expr:
    """The nest with another innermost statement, which has the same free variables."""
    if statement.op in NESTS:
        return with_args(statement, (*statement.args[:-1], retarget(statement.args[-1], replace)))
    return statement if statement is NOTHING_TO_DO else replace(statement)


def merge(statements: Iterable[Expr]) -> Expr:
    """One statement that runs all these, in any order, sharing equal loops and guards."""
    groups: dict[object, list[Expr]] = {}
    for outer in statements:
        for statement in outer.args if outer.op == "seq" else (outer,):
            nested = statement.op in NESTS
            key = (statement.op, statement.attr, statement.args[:-1]) if nested else len(groups)
            groups.setdefault(key, []).append(statement)
    merged = [
        with_args(group[0], (*group[0].args[:-1], merge([member.args[-1] for member in group])))
        if len(group) > 1
        else group[0]
        for group in groups.values()
    ]
    return merged[0] if len(merged) == 1 else node("seq", "void", tuple(merged))


def substitute(expr: Expr, mapping: Mapping[int, Expr]) -> Expr:
    """Replace free variables, all at once."""
    mask = 0
    for level, value in mapping.items():
        if value.op != "var" or value.attr != level:
            mask |= 1 << level
    return _substitute(expr, mapping, mask, memo("substitute")) if expr.free & mask else expr


def _substitute(expr: Expr, mapping: Mapping[int, Expr], mask: int, done: dict[object, Expr]) -> Expr:
    touched = expr.free & mask
    if not touched:
        return expr
    op = expr.op
    if op == "var":
        return mapping[expr.attr]
    values = [mapping[level] for level in range(touched.bit_length()) if touched >> level & 1]
    key = (expr, touched, *values)
    result = done.get(key)
    if result is not None:
        return result
    if op in BINDERS:
        free = expr.free & ~touched
        for value in values:
            free |= value.free
        level = _free_level(free)
        head = tuple([_substitute(arg, mapping, mask, done) for arg in expr.args[:-1]])
        inner_mask = touched | (1 << expr.attr if level != expr.attr else 0)
        body = _substitute(expr.args[-1], {**mapping, expr.attr: s.var(level)}, inner_mask, done)
        result = _bind(op, level, head, body)
    else:
        result = rebuilt(expr, tuple([_substitute(arg, mapping, mask, done) for arg in expr.args]))
    done[key] = result
    return result


def rebuilt(expr: Expr, args: tuple[Expr, ...]) -> Expr:
    """The simplest node that means the same operation on these operands."""
    op = expr.op
    if op not in STATEMENTS:
        return s.build(op, expr.dtype, args, expr.attr)
    if op in BINDERS:
        return _bind(op, expr.attr, args[:-1], args[-1])
    return _when(*args) if op == "if" else node(op, expr.dtype, args, expr.attr)


def dependents(roots: Iterable[Expr], mask: int, leaves: Container[Expr] = ()) -> Iterator[Expr]:
    """Every part that depends on the variables in `mask`, except `leaves` and what only they use."""
    seen, stack = set(), list(roots)[::-1]
    while stack:
        expr = stack.pop()
        if expr.free & mask and expr not in seen and expr not in leaves:
            seen.add(expr)
            yield expr
            stack.extend(expr.args[::-1])


def replacer(known: Mapping[Expr, Expr], mask: int) -> Callable[[Expr], Expr]:
    """Replaces whole expressions that depend on the variables in `mask`, and simplifies what uses them."""
    done = dict(known)

    def replace(expr: Expr) -> Expr:
        if not expr.free & mask or not expr.args:
            return expr
        if expr not in done:
            args = tuple([replace(arg) for arg in expr.args])
            if expr.op == "if":
                done[expr] = _when(*args)
            elif expr.op in BINDERS and args[-1] is NOTHING_TO_DO:
                done[expr] = NOTHING_TO_DO
            elif expr.op in STATEMENTS or args == expr.args:
                done[expr] = with_args(expr, args)
            else:
                done[expr] = s.build(expr.op, expr.dtype, args, expr.attr)
        return done[expr]

    return replace


def move(steps: Steps, mapping: Mapping[int, Expr], level: int) -> tuple[Steps, dict[int, Expr], int]:
    """Substitute in `steps` and number their variables from `level`.

    Also gives the mapping and the next free level for what lies inside them.
    """
    inner = dict(mapping)
    moved: Steps = ()
    for step in steps:
        if isinstance(step, Guard):
            moved = guarded(moved, substitute(step.condition, inner))
        else:
            head = [substitute(expr, inner) for expr in step[1:]]
            moved += (Loop(level, *head) if isinstance(step, Loop) else Cursor(level, *head),)
            inner[step.level] = s.var(level)
            level += 1
    return moved, inner, level


def fold(kind: str, steps: Steps, value: Expr) -> Expr:
    """`value` combined over the domain with the ufunc `kind`. Minimum and maximum pass over NaN."""
    empty = s.const(s.identity(kind, value.dtype), value.dtype)
    # The innermost steps go where a closed form can take their place.
    while steps and value is not empty:
        last = steps[-1]
        if isinstance(last, Guard):
            if any(isinstance(step, Loop) for step in steps) and kind not in ("logical_or", "logical_and"):
                break
            value = (
                s.either(s.negate(last.condition), value)
                if kind == "logical_and"
                else s.select(last.condition, value, empty)
            )
        elif value.free >> last.level & 1:
            break
        elif isinstance(last, Cursor):
            pass
        elif kind == "logical_or":
            value = s.both(s.lt(last.start, last.stop), value)
        elif kind == "add" and value.dtype == s.INDEX:
            value = s.mul(value, last.stop if last.stop is last.extent and last.start is s.ZERO else trips(last))
        else:
            break
        steps = steps[:-1]
    if value is empty:
        return empty
    if not steps and not (kind in ("minimum", "maximum") and s.is_float(value.dtype)):
        return value
    return node("fold", value.dtype, (yields(steps, value),), kind)


def trips(loop: Loop) -> Expr:
    return s.greatest(s.sub(loop.stop, loop.start), 0)


def count(steps: Steps) -> Expr:
    return fold("add", steps, s.ONE)


def pick(kind: str, steps: Steps, key: Expr = s.ZERO) -> tuple[Expr, list[Expr]]:
    """Whether the domain has a point, and the variables of its "first", "minimum" or "maximum" one.

    Of equal keys the first wins, and nothing beats a leading NaN.
    """
    chosen = node("pick", "bool", (yields(steps, key, *variables(steps)),), (kind, key.dtype, len(variables(steps))))
    point = [node("picked", s.INDEX, (chosen,), k + 1) for k in range(len(variables(steps)))]
    return node("picked", "bool", (chosen,), 0), point


def picked_by_folds(picked: Expr) -> Expr:
    """One part of a pick's answer from folds alone, which unlike the pick can be spread over threads."""
    return _pick_by_folds(picked.args[0])[picked.attr]


def _pick_by_folds(chosen: Expr) -> list[Expr]:
    kind, _, depth = chosen.attr
    steps, last = unnest(chosen.args[0], _free_level(chosen.free))
    if last is NOTHING_TO_DO:
        return [s.FALSE, *[s.ZERO] * depth]
    key, *point = last.args

    def earliest(domain: Steps) -> list[Expr]:
        found = []
        for variable in point:
            found.append(fold("minimum", domain, variable))
            domain = guarded(domain, s.eq(variable, found[-1]))
        return found

    exists = fold("logical_or", steps, s.TRUE)
    if kind == "first":
        return [exists, *earliest(steps)]
    wins = s.eq(key, fold(kind, steps, key))
    if s.is_float(key.dtype):
        first_key = substitute(key, {v.attr: at for v, at in zip(point, earliest(steps), strict=True) if v.op == "var"})
        wins = s.either(s.is_nan(first_key), wins)
    return [exists, *earliest(guarded(steps, wins))]


def table(steps: Steps, value: Expr, capacity: Expr) -> Expr:
    """The values over the domain, in order, in an array with room for `capacity`."""
    return node("table", value.dtype, (capacity, yields(steps, value)))


def argsort(keys: Expr, length: Expr) -> Expr:
    """The stable order of a table of `order_key`s."""
    return node("argsort", s.INDEX, (keys, length))


class Origin(NamedTuple):
    """Where a position comes from: it is less than `extent`, and as the variable of `level` it passed `guards`."""

    extent: Expr
    guards: tuple[Expr, ...] = ()
    level: int = FIRST_LEVEL


def origin_of(position: Expr) -> Origin | None:
    """The origin of a position that was selected, picked or sorted.

    Where nothing was, as in an empty list, the position is zero, and what is read there has no say in any result.
    """
    source = position.args[0] if position.op in ("load", "picked") else position
    if position.op == "load" and source.op == "argsort":
        return Origin(source.args[1])
    if (position.op, source.op) not in (("load", "table"), ("picked", "pick")) or position.dtype != s.INDEX:
        return None
    extents, guards, statement = {}, [], source.args[-1]
    while statement.op in ("for", "if"):
        if statement.op == "for":
            extents[s.var(statement.attr)] = statement.args[2]
        else:
            guards.append(statement.args[0])
        statement = statement.args[-1]
    if statement.op != "yield" or (variable := statement.args[position.attr]) not in extents:
        return None
    is_own = extents[variable].free & ~source.free  # it differs with an outer loop of the same nest
    return None if is_own else Origin(extents[variable], tuple(guards), variable.attr)


def scatter(kind: str, dtype: str, length: Expr, nests: Sequence[Expr]) -> Expr:
    """An array over the partition from nests that yield (index, value); `kind` is a ufunc's name or "set"."""
    return node("scatter", dtype, (length, *nests), kind)


def scan(counts: Expr) -> Expr:
    """Zero, then the running totals of a partition-wide array."""
    return node("scan", s.INDEX, (counts,))


def distinct(keys: Expr) -> tuple[Expr, Expr]:
    """The distinct keys of a partition-wide table, ascending, and where each first occurs."""
    return node("unique", keys.dtype, (keys,)), node("firsts", s.INDEX, (keys,))


def rows_first(steps: Steps) -> Steps:
    """The same closed domain, starting with a loop from zero: the one that is spread over threads."""
    for k, step in enumerate(steps):
        if isinstance(step, Loop):
            rest = (*steps[:k], *steps[k + 1 :])
            if step.start is s.ZERO:
                return (step, *rest)
            return (Loop(step.level, s.ZERO, step.stop, step.extent), Guard(s.le(step.start, s.var(step.level))), *rest)
    return (upto(FIRST_LEVEL, s.ONE), *steps)


def origins(steps: Steps, amount: Expr) -> tuple[Expr, Expr]:
    """Where each row's output starts if each point of a `rows_first` domain writes `amount`, and the total."""
    rows = steps[0]
    assert isinstance(rows, Loop)
    each = fold("add", tuple(step for step in steps[1:] if not isinstance(step, Cursor)), amount)
    # The first loop of a combination stops below zero where there are too few items.
    starts = scan(scatter("set", s.INDEX, s.greatest(rows.stop, 0), [yields(steps[:1], s.var(rows.level), each)]))
    # The last of `starts` is the total too, but a sum reaches the host with the launch's status, a wait sooner.
    return starts, fold("add", steps[:1], each)


def numbered(steps: Steps, level: int) -> tuple[Steps, Expr, Expr]:
    """A `rows_first` domain, each point's place in it, and its length. `level` is an unused variable."""
    rows = steps[0]
    assert isinstance(rows, Loop)
    if len(steps) == 1:
        return steps, s.var(rows.level), rows.stop
    starts, total = origins(steps, s.ONE)
    if len(steps) == 2 and isinstance(items := steps[1], Loop) and items.start is s.ZERO:
        return steps, s.add(s.lookup(starts, s.var(rows.level)), s.var(items.level)), total
    return (*steps, Cursor(level, starts, s.ONE)), s.var(level), total
