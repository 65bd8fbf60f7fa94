"""Tasks send what they measured to the client, where each computation that is still wanted takes its own."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from distrag import metering
from distrag.callers import current_worker
from distrag.engine.reports import Computation, Record, record_of

if TYPE_CHECKING:
    from distributed import Client

_TOPIC = "distrag"
_followed: weakref.WeakSet[Computation] = weakref.WeakSet()
_subscribed: weakref.WeakSet[Client] = weakref.WeakSet()
_lock = threading.Lock()


def follow(computation: Computation, client: Client | None) -> None:
    """From now on it hears of its tasks, and it is what this thread reports."""
    metering.set_latest(computation)
    with _lock:
        _followed.add(computation)
        if client is not None and client not in _subscribed:
            client.subscribe_topic(_TOPIC, lambda event: _hear(event[1]))
            _subscribed.add(client)


def _hear(record: Record) -> None:
    with _lock:
        computations = list(_followed)
    for computation in computations:
        computation.hear(record)


@contextmanager
def measured(layer: str, task: object) -> Iterator[metering.Meter]:
    """Around a task. Its record travels ahead of its result, so the client has it when `compute` returns."""
    with metering.measuring() as meter:
        yield meter
    if here := current_worker():
        here.log_event(_TOPIC, record_of(meter, layer, task, here.address))
    else:
        _hear(record_of(meter, layer, task))
