"""Has files looked at by the workers, which may see files that the client does not, and keep the metadata."""

from __future__ import annotations

import threading
import uuid
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from dask.system import CPU_COUNT

from distrag.callers import current_worker
from distrag.partition import skips
from distrag.partition.dataset import Inspectors
from distrag.scheduler.members import current_client, members

if TYPE_CHECKING:
    from distributed import Client

_TOPIC = "distrag-skips"
_subscribed: weakref.WeakSet[Client] = weakref.WeakSet()
_lock = threading.Lock()


def inspectors() -> Inspectors:
    """The current Client's workers, or else this process."""
    if (client := current_client()) is None:
        return Inspectors(CPU_COUNT, None, _Events())
    return Inspectors(sum(member.threads for member in members(client)), partial(_run, client), _Events())


def _run(client: Client, jobs: Sequence[Callable[[], Any]]) -> list[Any]:
    keys = [f"read-metadata-{uuid.uuid4().hex}" for _ in jobs]
    return list(client.gather(client.map(_call, list(map(_Opaque, jobs)), key=keys)))


class _Opaque:
    """Keeps Dask from searching a job's files for futures, and from printing them, with credentials, if it fails."""

    def __init__(self, job: Callable[[], Any]) -> None:
        self.job = job


def _call(opaque: _Opaque) -> Any:
    return opaque.job()


class _Events:
    """Takes what a task skips to its collection's ledger. A worker's events travel ahead of its results."""

    def listen(self) -> None:
        with _lock:
            if (client := current_client()) is not None and client not in _subscribed:
                client.subscribe_topic(_TOPIC, lambda event: skips.deliver(event[1]["message"]))
                _subscribed.add(client)

    def send(self, message: skips.Message) -> None:
        if here := current_worker():
            here.log_event(_TOPIC, {"message": message})
