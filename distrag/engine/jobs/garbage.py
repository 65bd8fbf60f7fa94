"""Keeps Python's garbage collector to a task's own objects.

A full collection takes half a second once coffea is imported, and every dozen calls on NanoEvents would start one.
"""

from __future__ import annotations

import gc
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_MOST_FROZEN_SECONDS = 30
_freezing, _frozen_seconds = threading.Lock(), 0.0


def collect_all() -> None:
    global _frozen_seconds
    gc.unfreeze()
    gc.collect()
    _frozen_seconds = 0.0


@contextmanager
def older_objects_frozen() -> Iterator[None]:
    """Of tasks that run side by side, the first does this for all."""
    global _frozen_seconds
    if not _freezing.acquire(blocking=False):
        yield
        return
    started = time.monotonic()
    gc.freeze()
    try:
        yield
    finally:
        _frozen_seconds += time.monotonic() - started
        # Without either collection, task after task would freeze the same garbage.
        if _frozen_seconds > _MOST_FROZEN_SECONDS:
            collect_all()
        else:
            gc.collect()
            gc.unfreeze()
        _freezing.release()
