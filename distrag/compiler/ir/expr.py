"""The one node type of the compiler.

Nodes are interned, so equal subexpressions are one object and `is` compares whole programs. Every
expression is total: a load outside its array gives zero and nothing traps. So where a node is evaluated
is purely a matter of speed. Errors are separate statements. Only a `table` trusts its operand: that must be room enough
wherever the node is evaluated.
`ops.py` lists the kinds of node.
"""

from __future__ import annotations

import gc
import hashlib
import sys
import threading
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

from distrag.compiler.ir.ops import BINDERS, COSTLY

# Passes recurse over the program, as deep as its longest chain of operations, which `trace/storing.py` bounds.
_RECURSION_LIMIT = 200_000


class Expr:
    """A node: an operation from `ops.py`, its dtype, its operands, and an attribute whose type the operation sets.

    `free` has bit k set if the node depends on loop variable k; `costly`, if costly work in it does.
    """

    __slots__ = ("args", "attr", "costly", "dtype", "free", "op")

    def __init__(self, op: str, dtype: str, args: tuple[Expr, ...], attr: Any) -> None:
        self.op, self.dtype, self.args, self.attr = op, dtype, args, attr
        free = costly = 0
        for arg in args:
            free |= arg.free
            costly |= arg.costly
        if op == "var":
            free = 1 << attr
        elif op in BINDERS:
            free &= ~(1 << attr)
        self.free: int = free
        self.costly: int = free if op in COSTLY else costly & free

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{'' if self.attr is None else f' {self.attr!r}'}>"


_Parts = tuple[str, str, tuple[Expr, ...], Hashable]


class _Workspace(threading.local):
    nodes: dict[_Parts, Expr] | None = None
    memos: dict[str, dict[Any, Any]]


_workspace = _Workspace()
_permanent: dict[_Parts, Expr] = {}
_limits: list[int] = []
_limits_lock = threading.Lock()


@contextmanager
def workspace() -> Iterator[None]:
    """Nodes are built and compared inside one workspace; its tables go when it ends."""
    if _workspace.nodes is not None:
        yield
        return
    with _limits_lock:
        _limits.append(_limits[0] if _limits else sys.getrecursionlimit())
        sys.setrecursionlimit(max(_RECURSION_LIMIT, _limits[0]))
    _workspace.nodes, _workspace.memos = {}, {}
    try:
        yield
    finally:
        _workspace.nodes, _workspace.memos = None, {}
        with _limits_lock:
            limit = _limits.pop()
            if not _limits:
                sys.setrecursionlimit(limit)


@contextmanager
def without_collection() -> Iterator[None]:
    """For work that makes many objects and touches no data. The garbage collector would take a third of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def in_workspace() -> bool:
    return _workspace.nodes is not None


def memo(name: str) -> dict[Any, Any]:
    """A cache that lives as long as the workspace."""
    return _workspace.memos.setdefault(name, {})


def node(op: str, dtype: str, args: tuple[Expr, ...] = (), attr: Hashable = None) -> Expr:
    """The node with exactly these parts."""
    table = _permanent if not args and op in ("const", "var", "seq") else _workspace.nodes
    assert table is not None, "expressions are built inside a workspace"
    key = (op, dtype, args, attr)
    found = table.get(key)
    return found if found is not None else table.setdefault(key, Expr(op, dtype, args, attr))


def with_args(expr: Expr, args: Iterable[Expr]) -> Expr:
    args = tuple(args)
    return expr if args == expr.args else node(expr.op, expr.dtype, args, expr.attr)


def walk(roots: Iterable[Expr], seen: set[Expr] | None = None) -> Iterator[Expr]:
    """Every node once, in an order that depends on structure alone."""
    seen = set() if seen is None else seen
    stack = list(roots)[::-1]
    while stack:
        expr = stack.pop()
        if expr not in seen:
            seen.add(expr)
            yield expr
            stack.extend(expr.args[::-1])


def bottom_up(
    root: Expr, done: Container[Expr], operands: Callable[[Expr], Iterable[Expr]] = attrgetter("args")
) -> Iterator[Expr]:
    """The nodes that are not `done`, each after its operands, without recursion. The caller must make each `done`."""
    stack = [] if root in done else [(root, iter(operands(root)))]
    while stack:
        for arg in stack[-1][1]:
            if arg not in done:
                stack.append((arg, iter(operands(arg))))
                break
        else:
            yield stack.pop()[0]


def operands_first(roots: Iterable[Expr]) -> list[Expr]:
    """Every node once, each after its operands."""
    order: dict[Expr, None] = {}
    for root in roots:
        for expr in bottom_up(root, order):
            order[expr] = None
    return list(order)


class Detached:
    """Expressions that outlive their workspace. However deep they are, they can be pickled."""

    def __init__(self, *groups: Iterable[Expr]) -> None:
        places: dict[Expr, int] = {}
        self._parts: list[tuple[str, str, list[int], Hashable]] = []

        def place(root: Expr) -> int:
            for expr in bottom_up(root, places):
                self._parts.append((expr.op, expr.dtype, [places[arg] for arg in expr.args], expr.attr))
                places[expr] = len(places)
            return places[root]

        self._groups = [[place(root) for root in roots] for roots in groups]

    def digest(self) -> str:
        """Equal in all processes for equal expressions that call no outside function."""
        return hashlib.sha256(repr((self._parts, self._groups)).encode()).hexdigest()

    def attached(self) -> list[list[Expr]]:
        """The same expressions in the current workspace."""
        made: list[Expr] = []
        for op, dtype, args, attr in self._parts:
            made.append(node(op, dtype, tuple([made[k] for k in args]), attr))
        return [[made[k] for k in group] for group in self._groups]


def rewriter(rule: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """Apply `rule` from the leaves up. It must not add free variables."""
    done: dict[Expr, Expr] = {}

    def rewrite(root: Expr) -> Expr:
        for expr in bottom_up(root, done):
            done[expr] = rule(with_args(expr, map(done.__getitem__, expr.args)) if expr.args else expr)
        return done[root]

    return rewrite


class Unsupported(Exception):
    """This cannot be fused; the text says why."""


class NeedsEagerLayout(Unsupported):
    """The result depends on how eager Awkward lays its input out, so what makes that input cannot be fused either."""
