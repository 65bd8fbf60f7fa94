"""What calls have learned of types and graphs, for later calls. It holds none of their data."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any

from distrag.trace.deferred.nodes import TypedCall
from distrag.trace.inference import Inference
from distrag.trace.types import Meta

_MOST_CALLS, _MOST_LAYOUTS, _MOST_PLANS = 100_000, 2_000, 2_048


class Memo:
    def __init__(self) -> None:
        self.inference = Inference()
        self.calls: dict[tuple[Any, ...], TypedCall] = {}
        self.layouts: dict[tuple[Any, ...], Meta] = {}
        self.facts: dict[tuple[Any, ...], Any] = {}
        self.plans: dict[tuple[Any, ...], Any] = {}
        self._tables: dict[int, tuple[Mapping[Any, Any], dict[Any, Any]]] = {}
        self._lock = threading.Lock()

    def keep_plan(self, key: tuple[Any, ...], plan: Any) -> None:
        with self._lock:
            self.plans[key] = plan
            if len(self.plans) > _MOST_PLANS:
                del self.plans[next(iter(self.plans))]

    def is_unchanged(self, table: Mapping[Any, Any]) -> bool:
        """Whether a table of behaviours holds what it held when it was first met."""
        if id(table) not in self._tables:
            self._tables[id(table)] = table, dict(table)
        return self._tables[id(table)][1] == table

    def known_table(self, table: Any) -> Any:
        """An equal table that has been met, if any. Awkward makes a new one whenever it merges two."""
        if table is None or id(table) in self._tables:
            return table
        return next((known for known, _ in list(self._tables.values()) if known == table), table)


_memo = Memo()


def shared_memo(is_outdated: bool = False) -> Memo:
    """It starts anew when it is full or outdated. That costs time, and changes no answer."""
    global _memo
    if is_outdated or len(_memo.calls) + len(_memo.facts) > _MOST_CALLS or len(_memo.layouts) > _MOST_LAYOUTS:
        _memo = Memo()
    return _memo
