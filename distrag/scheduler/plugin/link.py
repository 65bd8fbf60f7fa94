"""A worker's link to the scheduler plugin."""

from __future__ import annotations

import asyncio
import logging
import os
import pickle
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import psutil

from distrag import cache
from distrag.gpu import health
from distrag.scheduler import versions
from distrag.scheduler.plugin import distributed_adapter as adapter
from distrag.scheduler.plugin.coordinator import MOST_POISONINGS, NAME, Coordinator
from distrag.scheduler.tls import separate_connections

_SECONDS_FOR_OTHER_TASKS = 30
_links: dict[str, Link] = {}
logger = logging.getLogger("distributed.worker")


class Link:
    def __init__(self, worker: Any) -> None:
        separate_connections()
        self.worker, self.address = worker, worker.contact_address
        self.sharing = (-1, 1, 1)
        self.joined = False
        self._tasks, self._state = 0, threading.Condition()
        self._casualties: list[tuple[Any, bool, dict[str, Any]]] = []

    def update_sharing(self, change: int, on_host: int, on_gpu: int) -> None:
        """The answer to joining and later notes come by different routes, so the latest change wins."""
        self.sharing = max(self.sharing, (change, on_host, on_gpu))

    def build_once(self, key: str, build: Callable[[], bytes]) -> bytes:
        built = None
        try:
            found = adapter.wait_on(self.worker, self.worker.scheduler.distrag_claim, key=key, worker=self.address)
            if found is not None:
                return bytes(found)
            built = build()
            return built
        finally:
            adapter.note_to_scheduler(self.worker, "distrag-settle", key=key, payload=built)

    @contextmanager
    def task(self) -> Iterator[None]:
        with self._state:
            self._state.wait_for(lambda: not self._casualties)  # the process is about to exit
            self._tasks += 1
        try:
            yield
        finally:
            with self._state:
                self._tasks -= 1
                self._state.notify_all()

    def restart(self, error: Exception, poison: str) -> NoReturn:
        """Called from a task. The scheduler runs it again elsewhere or fails it; the nanny starts a new process."""
        names_cause = bool(getattr(error, "names_cause", False))
        if not names_cause:
            error = RuntimeError(
                f"this task is not tried again: {MOST_POISONINGS} workers lost their CUDA contexts while they ran it, "
                f"and were restarted. The last had {poison}, and the task raised {error!r}"
            ).with_traceback(error.__traceback__)
        with self._state:
            self._casualties.append((adapter.current_key(self.worker), names_cause, adapter.failure_of(error)))
            self._state.notify_all()
            # The worker's other tasks fail too, and one of them may know why.
            self._state.wait_for(lambda: len(self._casualties) >= self._tasks, _SECONDS_FOR_OTHER_TASKS)
            try:
                logger.error("Restarting worker %s: its CUDA context was lost to %s", self.address, poison)
                call = self.worker.scheduler.distrag_poisoned
                adapter.wait_on(self.worker, call, address=self.address, casualties=self._casualties)
            finally:
                os._exit(1)  # an orderly exit would wait for this thread, and call CUDA to free memory


def _cores() -> list[int]:
    process = psutil.Process()
    return list(process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(os.cpu_count() or 1))


async def attach(worker: Any) -> Link:
    """Tell the scheduler plugin what this worker is. It may be called again."""
    for name in [name for name, link in list(_links.items()) if link.worker.status in adapter.CLOSED]:
        _links.pop(name, None)
    link = _links.setdefault(worker.id, Link(worker))
    adapter.add_handlers(worker, {}, {"distrag-sharing": link.update_sharing})
    gpu, gpu_bytes = await asyncio.to_thread(health.identity) or (None, 0)
    hardware = {"host": socket.gethostname(), "cores": _cores(), "gpu": gpu, "gpu_bytes": gpu_bytes}
    answer = await worker.scheduler.distrag_join(address=worker.contact_address, found=versions.installed(), **hardware)
    link.address, link.joined = answer["address"], True
    link.update_sharing(**answer["sharing"])
    cache.build_once = _build_once
    return link


def link_of(worker: Any) -> Link:
    """For a task's thread. A client that is asynchronous, or not the default one, has not installed the plugins."""
    link = _links.get(worker.id)
    if link is None or not link.joined:
        plugin = pickle.dumps(Coordinator())
        adapter.wait_on(worker, worker.scheduler.register_scheduler_plugin, plugin=plugin, name=NAME, idempotent=True)
        link = adapter.wait_on(worker, attach, worker)
    return link


def nearest() -> Link | None:
    """The calling task's link or, for a thread that a task started, that of a worker in this process."""
    links = [link for link in list(_links.values()) if link.joined and link.worker.status not in adapter.CLOSED]
    return max(links, key=lambda link: adapter.current_key(link.worker) is not None, default=None)


def _build_once(key: str, build: Callable[[], bytes]) -> bytes:
    link = nearest()
    # `Client.run` calls its function on the event loop, which cannot wait for itself.
    return build() if link is None or adapter.on_event_loop(link.worker) else link.build_once(key, build)
