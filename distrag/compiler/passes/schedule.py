"""Decides which expressions a block of code evaluates itself, and which it leaves to its branches and loops.

An expression goes into the one branch or loop that needs it, and stays in the block if several do. What a
loop's body does not vary is evaluated before the loop. Loops over one range that do not wait for each other
become one loop, and selections on one condition become one branch.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from distrag.compiler.ir import loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.conditions import conjuncts
from distrag.compiler.ir.expr import Expr, bottom_up, memo, node, walk, with_args
from distrag.compiler.ir.ops import INLINE, LOOPS, STATEMENTS

_BITWISE = {"logical_and": "bitwise_and", "logical_or": "bitwise_or"}
# The owner of an expression that the block itself evaluates. Any other owner is one branch of one of its groups.
_HERE = object()
_MOST_EARLY_LOADS = 32  # each holds a register until it is used


class Needs(NamedTuple):
    """What is always evaluated, and what each branch evaluates if it is taken."""

    always: list[Expr]
    branches: list[list[Expr]]


def is_short_circuit(expr: Expr) -> bool:
    """Whether it is an `and` or an `or` whose second side is worth a branch."""
    return expr.op in ("logical_and", "logical_or") and expr.args[1].costly != 0


def leaves_early(expr: Expr) -> bool:
    """Whether this fold or pick can stop before its last item."""
    return expr.attr in ("logical_or", "logical_and") or (expr.op == "pick" and expr.attr[0] == "first")


def needs(expr: Expr) -> Needs:
    known = memo("needs")
    if expr not in known:
        known[expr] = _needs(expr)
    found: Needs = known[expr]
    return found


def _needs(expr: Expr) -> Needs:
    op, args = expr.op, expr.args
    if op == "select":
        return Needs([args[0]], [[args[1]], [args[2]]])
    if is_short_circuit(expr):
        return Needs([args[0]], [[args[1]]])
    if op == "if":
        return Needs([args[0]], [operands(args[1])])
    if op == "for":
        return Needs([args[0], args[1]], [invariants(expr)])
    if op == "cursor":
        return Needs([args[1]], [invariants(expr)])
    if op == "seq":
        parts = [needs(statement) for statement in args]
        return Needs([x for part in parts for x in part.always], [branch for part in parts for branch in part.branches])
    if op in LOOPS:
        inner = needs(args[-1])
        return Needs([*args[:-1], *inner.always], inner.branches)
    return Needs(list(args[:1] if op == "shortcut" else args), [])


def operands(expr: Expr) -> list[Expr]:
    """All that it needs from outside its own loops."""
    always, branches = needs(expr)
    return [*always, *[x for branch in branches for x in branch]] if branches else always


def invariants(binder: Expr) -> list[Expr]:
    """The largest expressions in the body that do not depend on the bound variable."""
    bit = 1 << binder.attr
    found, seen, stack = [], set(), operands(binder.args[-1])[::-1]
    while stack:
        expr = stack.pop()
        if expr not in seen:
            seen.add(expr)
            if expr.free & bit:
                stack.extend(operands(expr)[::-1])
            elif expr.op not in INLINE:
                found.append(expr)
    return found


def looped_lists(statement: Expr) -> list[Expr]:
    """The lengths of the input lists that bound the row's loops."""
    bounds = [expr.args[1] for expr in walk([statement]) if expr.op == "for"]
    return [x for x in walk(bounds) if x.op in ("span", "length") and x.free == loops.ROW and not x.costly]


def sieve(loop: Expr) -> tuple[Expr, Expr] | None:
    """The loop as two, if a cheap guard spares it inner loops: one yields that guard, and one does the rest."""
    *head, body = loop.args
    if body.op != "if" or loop.attr == loops.VARIATION:
        return None
    bit, conditions = 1 << loop.attr, conjuncts(body.args[0])
    cheap = [x for x in conditions if not x.costly & bit]
    if not cheap:
        return None
    rest = loops.nest((loops.Guard(s.both(*[x for x in conditions if x.costly & bit])),), body.args[1])
    if not any(part.op == "for" for part in loops.dependents([rest], bit)):
        return None
    return with_args(loop, (*head, loops.yields((), s.both(*cheap)))), with_args(loop, (*head, rest))


def unbranched(statement: Expr, own: int) -> Expr:
    """The nest, with both sides evaluated of each yielded `and` and `or` that depends on the variables in `own`."""
    whole: dict[Expr, Expr] = {}

    def visit(x: Expr) -> Expr:
        if x.free & own and x not in whole:
            whole[x] = node(_BITWISE.get(x.op, x.op), x.dtype, tuple(map(visit, x.args)), x.attr)
        return whole.get(x, x)

    return loops.retarget(statement, visit)


def _header(expr: Expr) -> object:
    """What two expressions must share to be evaluated together."""
    if expr.op == "select":
        return expr.args[0]
    if expr.op in LOOPS and not leaves_early(expr):
        statement = expr.args[-1]
        return statement.op, statement.attr, statement.args[:-1]
    return None


def inner_choices(roots: Sequence[Expr], available: Container[Expr]) -> list[Expr]:
    """The selections that the roots still need, on any of their branches, each after those that it needs."""
    found: dict[Expr, None] = {}
    for root in roots:
        for expr in bottom_up(root, found, lambda x: () if x in available else operands(x)):
            found[expr] = None
    return [x for x in found if (x.op == "select" or is_short_circuit(x)) and x not in available and x not in roots]


def schedule(roots: Iterable[Expr], available: Container[Expr]) -> list[list[Expr]]:
    """The block's own work, in order. Each entry is one statement, or expressions to evaluate together."""
    roots = [root for root in roots if root.op not in INLINE and root not in available]
    # A rank counts the loops beneath, then the selections since; equal ranks cannot wait for each other.
    ranks: dict[Expr, tuple[int, int]] = {}

    def rank(expr: Expr) -> tuple[int, int]:
        if expr.op in INLINE or expr in available:
            return 0, 0
        if expr not in ranks:
            depth, selections = max([rank(x) for x in operands(expr)], default=(0, 0))
            ranks[expr] = (depth + 1, 0) if expr.op in LOOPS else (depth, selections + (expr.op == "select"))
        return ranks[expr]

    for root in roots:
        rank(root)

    owners: dict[Expr, object] = dict.fromkeys(roots, _HERE)
    groups: dict[object, list[Expr]] = {}
    group_of: dict[Expr, list[Expr]] = {}

    def claim(users: list[Expr], owner: object) -> None:
        for expr in users:
            owners[expr] = owner if owners.get(expr, owner) == owner else _HERE

    for expr in reversed(ranks):
        if owners[expr] is not _HERE:
            claim(operands(expr), owners[expr])
            continue
        header = _header(expr)
        key = expr if header is None else (header, ranks[expr])
        group_of[expr] = groups.setdefault(key, [])
        group_of[expr].insert(0, expr)
        always, branches = needs(expr)
        claim(always, _HERE)
        for k, branch in enumerate(branches):
            claim(branch, (key, k))

    order: list[list[Expr]] = []
    placed: set[Expr] = set()

    def place(expr: Expr) -> None:
        if expr in placed or expr not in ranks:
            return
        group = group_of.get(expr, [expr])
        placed.update(group)
        for member in group:
            for operand in operands(member):
                place(operand)
        if expr in group_of:
            order.append(group)

    # Loads go first. After a check, each would have to wait for the one before it.
    loads = [x for x in ranks if x.op == "load" and owners[x] is _HERE and ranks[x] == (0, 0) and not x.costly]
    for load in loads[:_MOST_EARLY_LOADS]:
        place(load)
    for root in roots:
        if root.op in STATEMENTS and root in placed:
            order.append([root])  # the same fill twice counts twice
        place(root)
    return order
