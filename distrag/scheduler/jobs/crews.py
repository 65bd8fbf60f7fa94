"""Those who run a job's tasks: a Dask cluster, a pool of processes, or this process."""

from __future__ import annotations

import itertools
import os
import threading
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, Protocol

import dask
from dask.sizeof import sizeof
from distributed import Client, KilledWorker
from distributed.system import MEMORY_LIMIT
from tblib import pickling_support

from distrag import metering
from distrag.callers import current_worker
from distrag.engine.jobs.job import Job
from distrag.engine.jobs.portions import Portion
from distrag.engine.jobs.task import JobTask, surveyed
from distrag.engine.jobs.totals import Total
from distrag.engine.place import Place, Sharing
from distrag.engine.reports import Computation, Expected, Record, record_of
from distrag.scheduler import worker
from distrag.scheduler.grouping import Slot, slots
from distrag.scheduler.measuring import measured
from distrag.scheduler.roles import Role
from distrag.scheduler.tasks import Packed

# Dask sends a task to the worker that holds its input, unless there are many such tasks. So the first are dealt out.
_ROUNDS_DEALT_OUT = 4
# The scheduler takes 2 ms for each new task, and meanwhile hears nothing from its workers.
_MOST_UNFINISHED = 512
Tasks = Iterable[Sequence[Portion]]

# Dask would take a total for a few bytes, and so neither spill it nor mind moving it.
sizeof.register(Total)(lambda total: total.size(sizeof))


class Crew(Protocol):
    """Runs one job."""

    slots: list[Slot]

    @property
    def client(self) -> Client | None:
        """That of its cluster, if it has one."""

    def survey(self, portions: Sequence[Portion], parts: int, least_rows: int) -> Iterator[list[list[Portion]]]:
        """For each portion in turn, the tasks that it makes."""

    def total(self, tasks: Tasks, computation: Computation, name: str) -> Total:
        """The computation hears of each task, as one of the layer with this name."""


class _Sealed:
    """Keeps Dask from searching a task's portions for futures, and from printing their credentials if it fails."""

    def __init__(self, *content: Any) -> None:
        self.content = content


def _itself(packed: Packed) -> Packed:
    return packed


def _survey(packed: Packed, sealed: _Sealed) -> _Sealed:
    return _Sealed(*surveyed(packed.opened(), *sealed.content))


def _work(packed: Packed, sealed: _Sealed) -> Total:
    name, number, portions = sealed.content
    with worker.running(), measured(name, number):
        job: Job = packed.opened()
        here = current_worker()
        memory = (here.memory_manager.memory_limit or MEMORY_LIMIT) // here.state.nthreads
        return JobTask(job, portions, worker.place(job.settings), memory).run()


def _merge(name: str, number: int, *totals: Total) -> Total:
    with measured(name, number):
        return Total(totals[0].joins_arrays).extend(totals)


def _raise_any_error(futures: Iterable[Any]) -> None:
    for future in futures:
        if future.status == "error":
            future.result()


class ClusterCrew:
    """Results merge in a tree on the workers. The job is a task's result, so it comes back after any worker's death."""

    def __init__(self, job: Job, client: Client, fan_in: int, priority: int = 0) -> None:
        self.slots, self.client = slots(client, job.settings), client
        self._fan_in, self._priority, self._token = fan_in, priority, uuid.uuid4().hex
        with warnings.catch_warnings():
            # Dask advises to scatter it, but scattered data die with their worker.
            warnings.filterwarnings("ignore", "Sending large graph")
            self._job = client.submit(_itself, Packed(self._token, job), key=f"job-{self._token}", priority=priority)
        self._surveys, self._merges = 0, 0
        self._wanted: list[Any] = []
        self._unfinished: dict[int, Any] = {}
        self._room = threading.Semaphore(max(_MOST_UNFINISHED, _ROUNDS_DEALT_OUT * len(self.slots)))

    def _submit(self, function: Callable[..., Any], name: str, number: int, sealed: _Sealed) -> Any:
        place: dict[str, Any] = {}
        if number < _ROUNDS_DEALT_OUT * len(self.slots):
            place = {"workers": [self.slots[number % len(self.slots)].address], "allow_other_workers": True}
        with dask.annotate(**Role.QUERY.annotations):
            key = f"{name}-{self._token}", number
            return self.client.submit(function, self._job, sealed, key=key, priority=self._priority, **place)

    def survey(self, portions: Sequence[Portion], parts: int, least_rows: int) -> Iterator[list[list[Portion]]]:
        first, self._surveys = self._surveys, self._surveys + len(portions)
        futures = [
            self._submit(_survey, "survey", number, _Sealed(portion, parts, least_rows))
            for number, portion in enumerate(portions, first)
        ]
        self._wanted += futures
        return (list(future.result().content) for future in futures)

    def _merged(self, futures: Sequence[Any], computation: Computation) -> Any:
        name, self._merges = f"merge-{self._token}", self._merges + 1
        computation.layers[name] = Expected(self._merges)
        key, priority = (name, self._merges), self._priority + 1
        return self.client.submit(partial(_merge, *key), *futures, key=key, priority=priority)

    def _in_turn(self, number: int, sealed: _Sealed) -> Any:
        """Waits until few enough tasks are unfinished."""

        def finished(future: Any) -> None:
            self._unfinished.pop(number)
            self._room.release()

        self._room.acquire()
        future = self._unfinished[number] = self._submit(_work, "run", number, sealed)
        future.add_done_callback(finished)
        return future

    def total(self, tasks: Tasks, computation: Computation, name: str) -> Total:
        computation.layers[f"merge-{self._token}"] = Expected(0)  # before the progress bar first reads them
        # Only what has not been merged yet is held, so the workers forget the rest. The last level is the oldest.
        levels: list[list[Any]] = [[]]
        given = []
        try:
            for number, portions in enumerate(tasks):
                given.append(portions)
                levels[0].append(self._in_turn(number, _Sealed(name, number, portions)))
                _raise_any_error(itertools.chain(*levels))
                for k, level in enumerate(levels):
                    if len(level) == self._fan_in:
                        levels += [[]] * (k + 1 == len(levels))
                        levels[k + 1].append(self._merged(level, computation))
                        level.clear()
            rest = [future for level in reversed(levels) for future in level]
            self._wanted.append(self._merged(rest, computation) if len(rest) > 1 else rest[0])
            total: Total = self._wanted[-1].result()
            return total
        except KilledWorker as error:
            if error.task[0] != f"run-{self._token}":
                raise
            named = ", ".join(map(str, given[error.task[1]]))
            raise RuntimeError(f"workers kept dying, of a crash or for lack of memory, on: {named}") from error
        finally:
            self._wanted += [future for level in levels for future in level]

    def close(self) -> None:
        """An error's traceback would keep the futures, and so the tasks running."""
        for future in [*self._wanted, *self._unfinished.copy().values(), self._job]:
            future.release()


def _work_alone(job: Job, portions: Sequence[Portion], name: str, number: int, workers: int) -> tuple[Total, Record]:
    with metering.measuring() as meter:
        task = JobTask(job, portions, Place(job.settings, Sharing(workers, workers)), MEMORY_LIMIT // workers)
        try:
            with worker.running():
                task.run()
        except Exception as error:
            task.total.error = error
    return task.total, record_of(meter, name, number)


def _work_in_pool(packed: Packed, *arguments: Any) -> tuple[Total, Record]:
    total, record = _work_alone(packed.opened(), *arguments)
    if total.error is not None:
        pickling_support.install(total.error)  # for its causes and its traceback
    return total, {**record, "worker": f"process {os.getpid()}"}


def _summed(job: Job, results: Iterable[tuple[Total, Record]], computation: Computation) -> Total:
    """It ends at the first error."""
    total = job.new_total()
    for part, record in results:
        computation.hear(record)
        if total.extend([part]).error is not None:
            break
    return total


class LoneCrew:
    """This process."""

    client = None

    def __init__(self, job: Job) -> None:
        self._job, self.slots = job, slots(None, job.settings)[:1]

    def survey(self, portions: Sequence[Portion], parts: int, least_rows: int) -> Iterator[list[list[Portion]]]:
        return (surveyed(self._job, portion, parts, least_rows) for portion in portions)

    def total(self, tasks: Tasks, computation: Computation, name: str) -> Total:
        results = (_work_alone(self._job, portions, name, k, 1) for k, portions in enumerate(tasks))
        return _summed(self._job, results, computation)


class PoolCrew:
    """A pool of so many `workers` on this machine, which share its cores and its GPU."""

    client = None

    def __init__(self, job: Job, pool: Executor, workers: int) -> None:
        self._job, self._packed, self._pool = job, Packed("job", job), pool
        self.slots = slots(None, job.settings)[:1] * workers
        self._futures: deque[Future[Any]] = deque()

    def survey(self, portions: Sequence[Portion], parts: int, least_rows: int) -> Iterator[list[list[Portion]]]:
        futures = [self._pool.submit(_survey, self._packed, _Sealed(each, parts, least_rows)) for each in portions]
        return (list(future.result().content) for future in futures)

    def total(self, tasks: Tasks, computation: Computation, name: str) -> Total:
        for number, portions in enumerate(tasks):
            self._futures.append(
                self._pool.submit(_work_in_pool, self._packed, portions, name, number, len(self.slots))
            )
        results = (self._futures.popleft().result() for _ in range(len(self._futures)))
        return _summed(self._job, results, computation)

    def close(self) -> None:
        for future in self._futures:
            future.cancel()
