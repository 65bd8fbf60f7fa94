"""Ties the futures of `Client.compute` to their computation, so that `report` follows the result that is taken."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from distributed import Client, Future

from distrag import metering
from distrag.engine.reports import Computation
from distrag.patches import ENABLED, Patch
from distrag.trace.tree import leaves

_computations: weakref.WeakKeyDictionary[Any, Computation] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def share_records(computation: Computation) -> None:
    """Dask does not run again what a future still holds, so those tasks will send nothing."""
    with _lock:
        held = set(_computations.values())
    for earlier in held:
        computation.hear_all_of(earlier)


def _submitting(submit: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(submit)
    def compute(*args: Any, **kwargs: Any) -> Any:
        before, futures = metering.own_latest(), submit(*args, **kwargs)
        if isinstance(started := metering.own_latest(), Computation) and started is not before:
            with _lock:
                _computations.update((future, started) for future in leaves(futures) if isinstance(future, Future))
        return futures

    return compute


@contextmanager
def _following(futures: Any) -> Iterator[None]:
    if found := {_computations[x] for x in leaves(futures) if isinstance(x, Future) and x in _computations}:
        metering.set_latest(frozenset(found))
    yield
    for computation in found:
        computation.require_same_rows()


def _taking_one(take: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(take)
    def result(future: Any, *args: Any, **kwargs: Any) -> Any:
        with _following(future):
            return take(future, *args, **kwargs)

    return result


def _taking_several(take: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(take)
    def gather(client: Any, futures: Any, *args: Any, **kwargs: Any) -> Any:
        with _following(futures):
            return take(client, futures, *args, **kwargs)

    return gather


@ENABLED.wraps("`report` is that of the futures whose results were taken last.")
def _patches() -> Iterator[Patch]:
    yield Client, "compute", _submitting
    yield Client, "gather", _taking_several
    yield Future, "result", _taking_one
