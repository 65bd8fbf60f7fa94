"""The scheduler plugin. It knows the workers, shares their kernels and settles their faults; Dask schedules."""

from __future__ import annotations

import asyncio
import pickle
from collections import Counter
from collections.abc import Sequence
from importlib.resources import files
from typing import Any, NamedTuple

from distributed import SchedulerPlugin

from distrag.scheduler import versions
from distrag.scheduler.plugin import distributed_adapter as adapter
from distrag.scheduler.plugin.kernel_store import KernelStore
from distrag.scheduler.roles import Role
from distrag.scheduler.tls import separate_connections
from distrag.version import __version__

NAME = "distrag"
# A task fails once it has been running in this many CUDA contexts when they were poisoned.
MOST_POISONINGS = 3
_SECONDS_TO_NOTICE_A_DEATH = 5
_SECONDS_BEFORE_STEALING = 0.02


class _Hardware(NamedTuple):
    """What a worker runs on."""

    host: str
    cores: frozenset[int]
    gpu: str | None
    gpu_bytes: int


class _GreeterAsText:
    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickles as a `Greeter`. Its class would need distrag to be importable, and its bytecode this Python."""
        text = files("distrag.scheduler.plugin").joinpath("greeter.py").read_text()
        names = {"text": text, "module": {"__name__": "distrag_greeter"}, "version": __version__}
        return eval, ("exec(text, module) or module['Greeter'](version)", names)


class Coordinator(SchedulerPlugin):  # type: ignore[misc]
    name, idempotent = NAME, True

    def start(self, scheduler: Any) -> None:
        separate_connections()
        self.scheduler = scheduler
        self.hardware: dict[str, _Hardware] = {}
        self.problems: dict[str, str] = {}
        self.poisonings: Counter[Any] = Counter()
        self.kernels = KernelStore(scheduler.workers.__contains__)
        self.changed, self.changes = asyncio.Event(), 0
        self.will_steal = False
        calls = {
            "distrag_members": self.members,
            "distrag_join": self.join,
            "distrag_refuse": self.refuse,
            "distrag_claim": self.kernels.claim,
            "distrag_poisoned": self.poisoned,
        }
        adapter.add_handlers(scheduler, calls, {"distrag-settle": self.kernels.settle})  # type: ignore[arg-type]
        greeter = pickle.dumps(_GreeterAsText(), protocol=5)
        adapter.give_to_later_workers(scheduler, NAME, greeter)
        for address in scheduler.workers:
            scheduler.loop.add_callback(self._greet, address, greeter)

    async def _greet(self, address: str, greeter: bytes) -> None:
        if problem := await adapter.give_to_worker(self.scheduler, address, NAME, greeter):
            await asyncio.sleep(_SECONDS_TO_NOTICE_A_DEATH)
            self.refuse(address, f"did not take distrag's worker plugin ({problem})")

    async def members(self) -> dict[str, Any] | None:
        """Waits for workers that have started but not yet said what they are. None once the plugin is removed."""
        if self.scheduler.plugins.get(NAME) is not self:
            return None
        workers, awaited = self.scheduler.workers, adapter.serving(self.scheduler)
        while any(x in workers and x not in self.hardware and x not in self.problems for x in awaited):
            await self.changed.wait()
        serving = adapter.serving(self.scheduler)
        return {
            "versions": versions.installed(),
            "problems": [self.problems[x] for x in serving if x in self.problems],
            "members": [(x, workers[x].nthreads, self.hardware[x].gpu_bytes) for x in serving if x in self.hardware],
        }

    def join(
        self, address: str, found: dict[str, str | None], host: str, cores: list[int], gpu: str | None, gpu_bytes: int
    ) -> dict[str, Any]:
        address, own = self.scheduler.coerce_address(address), _Hardware(host, frozenset(cores), gpu, gpu_bytes)
        if address in self.scheduler.workers:
            self.hardware[address] = own
            # A client is refused unless it agrees with the scheduler.
            if problem := versions.mismatch(f"worker {address}", found, "the client", versions.installed()):
                self._mark_unfit(address, problem)
            self._announce(own)
        return {"address": address, "sharing": self._sharing(own)}

    def refuse(self, address: str, problem: str) -> None:
        address = self.scheduler.coerce_address(address)
        if address in self.scheduler.workers:
            self._mark_unfit(address, f"worker {address} {problem}")
            self._announce(None)

    def remove_worker(self, scheduler: Any, worker: str, **_: Any) -> None:
        self.problems.pop(worker, None)
        self.kernels.abandon(worker)
        self._announce(self.hardware.pop(worker, None))

    def _sharing(self, own: _Hardware) -> dict[str, int]:
        others = self.hardware.values()
        on_host = sum(x.host == own.host and not x.cores.isdisjoint(own.cores) for x in others)
        on_gpu = sum(x.gpu == own.gpu for x in others) if own.gpu else 1
        return {"change": self.changes, "on_host": max(on_host, 1), "on_gpu": max(on_gpu, 1)}

    def _announce(self, changed: _Hardware | None) -> None:
        self.changes += 1
        self.changed.set()
        self.changed.clear()
        for address, own in self.hardware.items():
            if changed and (own.host == changed.host or (own.gpu and own.gpu == changed.gpu)):
                adapter.note_to_worker(self.scheduler, address, "distrag-sharing", **self._sharing(own))

    def transition(self, key: Any, start: str, finish: str, *_: Any, **__: Any) -> None:
        role = adapter.role_of(self.scheduler, key)
        if finish == "waiting" and role is Role.RESIDENT:
            adapter.forbid_stealing(self.scheduler, key)
            for shard in adapter.inputs_of(self.scheduler, key):
                if adapter.role_of(self.scheduler, shard) is Role.SHARD:
                    adapter.send_to_holders(self.scheduler, shard, [key])
        elif finish == "memory":
            adapter.acquit(self.scheduler, key)
            if role is Role.SHARD:
                adapter.send_to_holders(self.scheduler, key, adapter.waiters_of(self.scheduler, key))
            elif role is Role.QUERY:
                self._steal_soon()
        elif finish == "no-worker" and role is not None:
            adapter.let_run_anywhere(self.scheduler, key)
        elif finish == "forgotten":
            self.poisonings.pop(key, None)
        elif finish == "processing" and self.problems and adapter.assignee(self.scheduler, key) in self.problems:
            self.scheduler.loop.add_callback(self._fail_if_misplaced, key)  # not in the middle of a transition

    def _steal_soon(self) -> None:
        """Dask looks for idle workers once a second, and a short job's last tasks would wait behind others."""
        if not self.will_steal:
            self.will_steal = True
            self.scheduler.loop.call_later(_SECONDS_BEFORE_STEALING, self._steal)

    def _steal(self) -> None:
        self.will_steal = False
        if adapter.steal_now(self.scheduler):
            self._steal_soon()  # it may have asked for the task that is running

    def _mark_unfit(self, address: str, problem: str) -> None:
        self.problems[address] = problem
        for key in adapter.assigned(self.scheduler, address):
            self._fail_if_misplaced(key)

    def _fail_if_misplaced(self, key: Any) -> None:
        """A worker dies of a task that it cannot unpickle, and Dask would only say that it died."""
        problem = self.problems.get(adapter.assignee(self.scheduler, key) or "")
        if problem and "distrag" in versions.pickled(adapter.content_of(self.scheduler, key))[1]:
            adapter.fail(self.scheduler, key, adapter.failure_of(RuntimeError(f"{problem}; {versions.ADVICE}")))

    async def poisoned(self, address: str, casualties: Sequence[tuple[Any, bool, dict[str, Any]]]) -> None:
        """The worker is about to exit. Each casualty is a task's key, whether its error names the cause, and that."""
        explained = any(names_cause for _, names_cause, _ in casualties)
        for key, names_cause, failure in casualties:
            if adapter.assignee(self.scheduler, key) == address:
                self.poisonings[key] += not explained
                if names_cause or self.poisonings[key] >= MOST_POISONINGS:
                    adapter.fail(self.scheduler, key, failure)
        await adapter.dismiss(self.scheduler, address)
