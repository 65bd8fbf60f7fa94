"""Mends uproot while distrag is enabled."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from typing import Any

from uproot.behaviors.TBranch import TBranch

from distrag.patches import ENABLED, Replacement

_embedded_baskets = vars(TBranch)["embedded_baskets"].fget
_lock = threading.RLock()


def _whole_list(branch: Any) -> Any:
    """uproot shows other threads this list before it has filled it, and partitions of one file share a branch."""
    with _lock:
        return _embedded_baskets(branch)


@ENABLED.replaces("Threads that share a branch see all its embedded baskets.")
def _replacements() -> Iterator[Replacement]:
    yield TBranch, "embedded_baskets", property(_whole_list)
