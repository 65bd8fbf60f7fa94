"""Kills workers at random moments of a query, which must give the exact histogram every time.

python -m tests.kills --runs 50 --device gpu
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from distributed import SchedulerPlugin

import distrag
from tests.helpers import mishaps
from tests.helpers.mishaps import counts, expected, pids, until

SOURCES = {
    "generated": lambda folder: mishaps.generated(),
    "files": mishaps.read,
    "resident": lambda folder: distrag.persist(mishaps.read(folder)),
    "resident-generated": lambda folder: distrag.persist(mishaps.generated()),
}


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


def run(client, events, seed, most_kills=2):
    """Whether the histogram was exact, and how many workers were killed. The cluster is whole again afterwards."""
    rng, workers = random.Random(seed), len(pids(client))
    first, second = rng.sample(range(20, 60), 2)
    assert counts(events, 10) == expected(10)  # loads resident data, which may take more tasks than a later query
    with killing(client, ()) as rehearsal:
        assert counts(events, first) == expected(first)
    with killing(client, rng.sample(range(rehearsal.moments), rng.randint(1, most_kills))) as killer:
        exact = counts(events, second) == expected(second)
    until(lambda: len(pids(client) - killer.killed) == workers)
    return exact, len(killer.killed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0, help="of the first run; each further one takes the next")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu")
    options = parser.parse_args()
    started, wrong, killed = time.perf_counter(), 0, 0
    with (
        tempfile.TemporaryDirectory() as folder,
        mishaps.started(options.device, options.workers) as client,
        distrag.enable(device=options.device),
    ):
        # Each has its own files, since a query on persisted ones would not read them.
        sources = [(name, make(Path(tempfile.mkdtemp(dir=folder)))) for name, make in SOURCES.items()]
        for seed in range(options.seed, options.seed + options.runs):
            name, events = sources[seed % len(sources)]
            exact, kills = run(client, events, seed)
            print(f"--seed {seed}: {name}, {kills} killed, {'exact' if exact else 'WRONG'}", flush=True)
            wrong, killed = wrong + (not exact), killed + kills
    seconds = time.perf_counter() - started
    print(f"{options.runs} runs on the {options.device} in {seconds:.0f} s: {killed} workers killed, {wrong} wrong")
    return 1 if wrong or not killed else 0


if __name__ == "__main__":
    sys.exit(main())
