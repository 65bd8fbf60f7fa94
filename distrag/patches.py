"""Replaces, only while some thread traces, the few library functions that bypass the array protocols."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

# (owner, attribute, function that wraps the original). A wrapper must pass calls without tracers through.
Patch = tuple[Any, str, Callable[[Any], Any]]
# Each gives the patches for one library, or none if the program has not imported it.
PATCHERS: list[Callable[[], Iterable[Patch]]] = []

_lock = threading.Lock()
_originals: dict[tuple[Any, str], Any] = {}
_tracers: list[None] = []


@contextmanager
def while_tracing() -> Iterator[None]:
    with _lock:
        _tracers.append(None)
        for patcher in PATCHERS:
            for owner, name, wrapper in patcher():
                if (owner, name) not in _originals:
                    _originals[owner, name] = vars(owner)[name]
                    setattr(owner, name, wrapper(_originals[owner, name]))
    try:
        yield
    finally:
        with _lock:
            _tracers.pop()
            while _originals and not _tracers:
                (owner, name), original = _originals.popitem()
                setattr(owner, name, original)
