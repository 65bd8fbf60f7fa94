"""Tells whether the running code sees one chunk of a dataset, or a whole array."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import dask.local

_is_for_a_chunk: ContextVar[bool] = ContextVar("is for a chunk", default=False)


@contextmanager
def for_a_chunk() -> Iterator[None]:
    """Around the running or tracing of a function that is given each chunk in turn."""
    token = _is_for_a_chunk.set(True)
    try:
        yield
    finally:
        _is_for_a_chunk.reset(token)


def sees_a_chunk() -> bool:
    """Also in plain Dask, where the task for a partition has a key of (name, number)."""
    return _is_for_a_chunk.get() or isinstance(_running_task(), tuple)


def _running_task() -> object:
    """Dask's local schedulers keep a task's key nowhere but in the call that runs it."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not dask.local.execute_task.__code__:
        frame = frame.f_back
    if frame is not None:
        return frame.f_locals["key"]
    worker = sys.modules.get("distributed.worker")
    return worker and getattr(worker.thread_state, "key", None)
