"""Every use of distributed's private names and of its servers' inner state."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import dask.config
from dask.utils import parse_timedelta
from distributed import Nanny, SpecCluster, stealing
from distributed.core import Status, error_message
from distributed.deploy import Cluster
from distributed.utils import sync

from distrag.scheduler.roles import Role

CLOSED = (Status.closing, Status.closed, Status.failed)


def _stimulus() -> str:
    return f"distrag-{time.time()}"


def add_handlers(server: Any, calls: Mapping[str, Callable[..., Any]], notes: Mapping[str, Callable[..., Any]]) -> None:
    """A call is answered. A note comes on the stream between scheduler and worker, in order, and is not."""
    server.handlers.update(calls)
    server.stream_handlers.update(notes)


def note_to_worker(scheduler: Any, address: str, op: str, **content: Any) -> None:
    scheduler.worker_send(address, {"op": op, **content})


def note_to_scheduler(worker: Any, op: str, **content: Any) -> None:
    worker.loop.add_callback(worker.batched_send, {"op": op, **content})


def wait_on(worker: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a coroutine function on the worker's event loop, from another thread."""
    return sync(worker.loop, function, *args, **kwargs)


def on_event_loop(worker: Any) -> bool:
    return bool(worker.thread_id == threading.get_ident())


def current_key(worker: Any) -> Any:
    """None outside a task's own thread."""
    return worker.active_threads.get(threading.get_ident())


def is_cancelled(worker: Any, key: Any) -> bool:
    task = worker.state.tasks.get(key)
    return task is None or task.state in ("cancelled", "resumed") or worker.status in CLOSED


def serving(scheduler: Any) -> list[str]:
    """The workers that have started and are not leaving. A paused one will go on."""
    return [address for address, state in scheduler.workers.items() if state.status in (Status.running, Status.paused)]


def give_to_later_workers(scheduler: Any, name: str, plugin: bytes) -> None:
    scheduler.worker_plugins[name] = plugin


async def give_to_worker(scheduler: Any, address: str, name: str, plugin: bytes) -> str | None:
    """What went wrong, if anything. `register_worker_plugin` would fail as a whole if one worker died."""
    message = {"op": "plugin-add", "plugin": plugin, "name": name}
    answer = (await scheduler.broadcast(msg=message, workers=[address], on_error="return"))[address]
    return repr(answer) if isinstance(answer, Exception) else answer.get("exception_text")


def role_of(scheduler: Any, key: Any) -> Role | None:
    task = scheduler.tasks.get(key)
    return Role.of(task.annotations) if task else None


def forbid_stealing(scheduler: Any, key: Any) -> None:
    """Of every task with this key's prefix. Taking one task off the list would not last: Dask puts it back."""
    stealing.fast_tasks.add(scheduler.tasks[key].prefix.name)


def steal_now(scheduler: Any) -> bool:
    """One round of Dask's own work stealing, unless that is turned off. Whether it has asked for any task."""
    thief = scheduler.extensions.get("stealing")
    if thief is None or not scheduler.idle:
        return False
    thief.balance()
    return bool(thief.in_flight)


def inputs_of(scheduler: Any, key: Any) -> list[Any]:
    return [task.key for task in scheduler.tasks[key].dependencies]


def waiters_of(scheduler: Any, key: Any) -> list[Any]:
    return [task.key for task in scheduler.tasks[key].waiters or ()]


def send_to_holders(scheduler: Any, held: Any, keys: Iterable[Any]) -> None:
    """These tasks should run where `held` is. Dask would copy so small a thing instead."""
    holders = scheduler.tasks[held].who_has or ()
    for key in keys:
        scheduler.tasks[key].worker_restrictions = {holder.address for holder in holders} or None
        scheduler.tasks[key].loose_restrictions = True


def acquit(scheduler: Any, key: Any) -> None:
    """Dask fails a task that has seen four workers die, even if it was made again and again in between."""
    scheduler.tasks[key].suspicious = 0


def let_run_anywhere(scheduler: Any, key: Any) -> None:
    """A task that has found no worker at all would wait for ever for the one that it only prefers."""
    scheduler.tasks[key].worker_restrictions = None


def assigned(scheduler: Any, address: str) -> list[Any]:
    return [task.key for task in scheduler.workers[address].processing]


def assignee(scheduler: Any, key: Any) -> str | None:
    task = scheduler.tasks.get(key)
    return task.processing_on.address if task is not None and task.processing_on is not None else None


def content_of(scheduler: Any, key: Any) -> Any:
    return scheduler.tasks[key].run_spec


def failure_of(error: BaseException) -> dict[str, Any]:
    """An exception as `fail` takes it. The scheduler passes it on unopened."""
    message = error_message(error)
    return {
        "exception": message["exception"].data,
        "traceback": message["traceback"] and message["traceback"].data,
        "exception_text": message["exception_text"],
        "traceback_text": message["traceback_text"],
    }


def fail(scheduler: Any, key: Any, failure: Mapping[str, Any]) -> None:
    """As if the worker that the task is assigned to had reported this failure."""
    task = scheduler.tasks[key]
    scheduler.handle_task_erred(key, _stimulus(), worker=task.processing_on.address, run_id=task.run_id, **failure)


async def dismiss(scheduler: Any, address: str) -> None:
    """Its tasks go to other workers, and are not suspected of having killed it."""
    await scheduler.remove_worker(address, stimulus_id=_stimulus(), expected=True, close=False)


def spare_restarting_workers(cluster: Any) -> None:
    """A cluster closes for good a worker that is absent 15 s after it left, even while its nanny restarts it."""
    if not isinstance(cluster, SpecCluster) or "_update_worker_status" in vars(cluster):
        return
    as_usual = cluster._update_worker_status

    def forget_if_closed(name: Any, nanny: Any) -> None:
        if nanny.status != Status.running and cluster.workers.get(name) is nanny:
            cluster._futures.add(asyncio.ensure_future(cluster.workers.pop(name).close()))

    def update(op: str, message: Any) -> None:
        name = cluster.scheduler_info["workers"][message]["name"] if op == "remove" else None
        if not isinstance(nanny := cluster.workers.get(name), Nanny):
            as_usual(op, message)
            return
        delay = parse_timedelta(dask.config.get("distributed.deploy.lost-worker-timeout"))
        asyncio.get_running_loop().call_later(delay, forget_if_closed, name, nanny)
        Cluster._update_worker_status(cluster, op, message)

    cluster._update_worker_status = update
