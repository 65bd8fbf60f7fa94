"""Kills workers at random moments of a query, which must give the exact histogram every time.

python -m tests.kills --runs 50 --device gpu
"""

import argparse
import random
import sys
import tempfile
import time
from pathlib import Path

import distrag
from tests.helpers import mishaps
from tests.helpers.mishaps import counts, expected
from tests.helpers.workers import killing, pids, started, until

SOURCES = {
    "generated": lambda folder: mishaps.generated(),
    "files": mishaps.read,
    "resident": lambda folder: distrag.persist(mishaps.read(folder)),
    "resident-generated": lambda folder: distrag.persist(mishaps.generated()),
}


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
    began, wrong, killed = time.perf_counter(), 0, 0
    with (
        tempfile.TemporaryDirectory() as folder,
        started(options.device, options.workers) as client,
        distrag.enable(device=options.device),
    ):
        # Each has its own files, since a query on persisted ones would not read them.
        sources = [(name, make(Path(tempfile.mkdtemp(dir=folder)))) for name, make in SOURCES.items()]
        for seed in range(options.seed, options.seed + options.runs):
            name, events = sources[seed % len(sources)]
            exact, kills = run(client, events, seed)
            print(f"--seed {seed}: {name}, {kills} killed, {'exact' if exact else 'WRONG'}", flush=True)
            wrong, killed = wrong + (not exact), killed + kills
    seconds = time.perf_counter() - began
    print(f"{options.runs} runs on the {options.device} in {seconds:.0f} s: {killed} workers killed, {wrong} wrong")
    return 1 if wrong or not killed else 0


if __name__ == "__main__":
    sys.exit(main())
