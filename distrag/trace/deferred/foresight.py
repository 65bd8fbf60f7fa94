"""What can be known of a value without computing it: whether making it can fail, and which arrays are as long.

The lowering knows both. So a node is lowered the first time that its graph is asked about, and the answer is kept.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from distrag.compiler.ir import lists
from distrag.compiler.ir.expr import Expr, workspace
from distrag.compiler.ir.values import Lst
from distrag.patches import TRACING
from distrag.trace.deferred.lowering import Lowerer
from distrag.trace.deferred.memo import Memo
from distrag.trace.deferred.nodes import Node, StoredArray, ancestors
from distrag.trace.recorder import Trace
from distrag.trace.tracer import History, Tracer, symbol_of


@dataclass(eq=False)
class Facts:
    """One for all nodes that are made in the same way. Arrays with the same `rows` are equally long."""

    can_raise: bool = False
    # It, or something that it is made from, can raise.
    is_doubtful: bool = False
    rows: object = field(default_factory=object)


class Foresight:
    def __init__(self, memo: Memo, storage_of: Callable[[Node], StoredArray]) -> None:
        self._memo, self._storage_of = memo, storage_of
        self.lengths: dict[object, int] = {}
        self._facts: WeakKeyDictionary[Node, Facts] = WeakKeyDictionary()
        self._leaves: list[int] = []  # their lengths
        self._reals: dict[str, int] = {}  # only which are equal counts
        self._lowered: dict[Facts, Any] = {}
        self._rows: dict[Expr, object] = {}
        self._lowerer: Lowerer | None = None
        self._workspace = ExitStack()

    def close(self) -> None:
        self._workspace.close()

    def forget(self) -> None:
        """For when an array has changed. Its nodes count as new ones from then on."""
        self._facts.clear()

    def facts_of(self, node: Node) -> Facts:
        facts, shared = self._facts, self._memo.facts
        for each in ancestors([node], facts.__contains__):
            if each in facts:
                continue
            if each.call is None:
                meta, aliases, length = self._storage_of(each)
                self._leaves.append(length)
                key: tuple[Any, ...] = (each.meta, meta, aliases, len(self._leaves), self._leaves.index(length))
                facts[each] = shared.setdefault(key, Facts())
                self.lengths[facts[each].rows] = length
            else:
                reals = [self._reals.setdefault(number, len(self._reals)) for number in each.reals]
                key = (each.call, each.part, *reals, *[facts[operand] for operand in each.operands])
                facts[each] = shared.get(key) or shared.setdefault(key, self._learn(each))
        return facts[node]

    def _learn(self, node: Node) -> Facts:
        if self._lowerer is None:
            self._workspace.enter_context(workspace())
            self._lowerer = Lowerer(Trace(self._memo.inference), self._storage_of, self._reals)
        facts, lowered = self._facts, self._lowered
        with TRACING.lasting():
            for each in ancestors(node.operands, lambda x: facts[x] in lowered):
                if facts[each] not in lowered:
                    self._lower(each, facts[each], self._lowerer)
            found = Facts()
            found.can_raise, found.rows = self._lower(node, found, self._lowerer)
        found.is_doubtful = found.can_raise or any(facts[operand].is_doubtful for operand in node.operands)
        return found

    def _lower(self, node: Node, facts: Facts, lowerer: Lowerer) -> tuple[bool, object]:
        operands = [self._lowered[self._facts[operand]] for operand in node.operands]
        self._lowered[facts] = None
        if any(operand is None for operand in operands) or (node.call and node.call.runs_users_code):
            return True, facts.rows
        try:
            result = lowerer.source(node) if node.call is None else lowerer.result(node, operands)
        except Exception:  # nothing is promised, so the call is run, and that reports the problem
            return True, facts.rows
        self._lowered[facts] = result
        can_raise = _adds_checks(lowerer.history_of(result), set(map(lowerer.history_of, operands)))
        value = symbol_of(result).value if isinstance(result, Tracer) else None
        if not isinstance(value, Lst):
            return can_raise, facts.rows
        return can_raise, self._rows.setdefault(lists.length(value), facts.rows)


def _adds_checks(history: History, seen: set[History]) -> bool:
    """Whether a check or an eager call lies between this history and those that were seen."""
    stack = [history]
    while stack:
        each = stack.pop()
        if each not in seen:
            if each.checks or each.call is not None:
                return True
            seen.add(each)
            stack += each.parents
    return False
