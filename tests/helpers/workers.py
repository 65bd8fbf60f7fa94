"""Local clusters for tests, and the deaths of their workers."""

import logging
import os
import signal
import time
from contextlib import contextmanager, suppress

from distributed import Client, SchedulerPlugin

import distrag


@contextmanager
def started(device, workers=2, **options):
    options = {"silence_logs": logging.CRITICAL, **options}
    with distrag.cluster(gpus=int(device == "gpu"), workers=workers, **options) as cluster, Client(cluster) as client:
        yield client


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return found


def pids(client):
    """Of the workers, as the scheduler knows them."""
    return client.run_on_scheduler(lambda dask_scheduler: {x.pid for x in dask_scheduler.running})


def first_time(marker):
    """True for one caller among all processes."""
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Killer(SchedulerPlugin):
    """Each time that a task goes to a worker or ends there is a moment. At the chosen ones, that worker dies."""

    def __init__(self, scheduler, chosen):
        self.scheduler, self.chosen = scheduler, chosen
        self.moments, self.killed = 0, set()

    def transition(self, key, start, finish, *_, **__):
        if finish not in ("processing", "memory"):
            return
        task = self.scheduler.tasks[key]
        if self.moments in self.chosen:
            pid = (task.processing_on or next(iter(task.who_has))).pid
            with suppress(ProcessLookupError):  # it was chosen a moment ago too
                os.kill(pid, signal.SIGKILL)
                self.killed.add(pid)
        self.moments += 1


@contextmanager
def killing(client, chosen):
    scheduler = client.cluster.scheduler
    scheduler.add_plugin(killer := Killer(scheduler, chosen), name="killer")
    try:
        yield killer
    finally:
        scheduler.remove_plugin("killer")
