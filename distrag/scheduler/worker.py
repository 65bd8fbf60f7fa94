"""What a fused task asks of the worker that runs it. All of it also works with no worker."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from typing import Any

from distrag.callers import current_worker
from distrag.engine.place import Place, Sharing
from distrag.gpu import health
from distrag.settings import Settings

_inside: ContextVar[bool] = ContextVar("inside a fused task", default=False)


@cache
def _module(name: str) -> Any:
    """These import distributed, which is slow, so they wait until something else has."""
    return import_module(f"distrag.scheduler.plugin.{name}")


def _task_link() -> Any:
    worker = current_worker()
    if worker is None or _module("distributed_adapter").current_key(worker) is None:
        return None
    return _module("link").link_of(worker)


@contextmanager
def running() -> Iterator[None]:
    """Wraps a fused task. If it fails with the CUDA context poisoned, the worker restarts and the task runs again.

    An exception with `names_cause = True` reaches the user instead; the worker restarts all the same.
    """
    if _inside.get():
        yield
        return
    link, token = _task_link(), _inside.set(True)
    try:
        with link.task() if link else nullcontext():
            try:
                yield
            except Exception as error:
                poison = health.sticky_error()
                if poison is None:
                    raise
                if link and link.worker.nanny:
                    link.restart(error, poison)
                remedy = f"worker {link.address} has no nanny to restart it; restart it" if link else "restart Python"
                message = f"the CUDA context was lost to {poison}, so this process cannot use its GPU again: {remedy}"
                if not getattr(error, "names_cause", False):
                    raise RuntimeError(message) from error
                error.add_note(message)
                raise
    finally:
        _inside.reset(token)


def check_cancelled() -> None:
    """Raises `distributed.Reschedule` once Dask has cancelled the calling task. Let it pass.

    Dask drops such a task, unless it has been asked for again meanwhile: then any other exception would fail it.
    """
    worker = current_worker()
    if worker is not None:
        adapter = _module("distributed_adapter")
        key = adapter.current_key(worker)
        if key is not None and adapter.is_cancelled(worker, key):
            raise sys.modules["distributed"].Reschedule


def sharing() -> Sharing:
    """The scheduler sends each change, so this asks nobody."""
    link = _task_link() or (_module("link").nearest() if "distrag.scheduler.plugin.link" in sys.modules else None)
    return Sharing(*link.sharing[1:]) if link else Sharing()


def place(settings: Settings) -> Place:
    return Place(settings, sharing(), check_cancelled)
