"""Kills workers at random moments of a `Runner`'s job, and then the whole job, which must resume from its checkpoints.

python -m tests.job_kills --runs 20 --device gpu
"""

import argparse
import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

import awkward as ak
import dask
from coffea import processor
from coffea.nanoevents import BaseSchema

import distrag
from tests.helpers import files
from tests.helpers.workers import killing, pids, started, until


def tally(events):
    jets = int(ak.sum(events.Jet_pt[events.passed] > 40))
    return {"events": len(events), "jets": jets, "rows": events.row[events.met > 80].tolist()}


def is_exact_under_kills(client, fileset, wanted, seed):
    """Also how many workers were killed. The cluster is whole again afterwards."""
    rng, workers = random.Random(seed), len(pids(client))
    chunks = {"chunksize": 150} if seed % 2 else {}
    run = distrag.Runner(processor.DaskExecutor(client=client, treereduction=3), schema=BaseSchema, **chunks)
    with killing(client, ()) as rehearsal:
        assert run(fileset, tally, treename="Events") == wanted
    with killing(client, rng.sample(range(rehearsal.moments), rng.randint(1, 2))) as killer:
        exact = run(fileset, tally, treename="Events") == wanted and distrag.report().events == wanted["events"]
    until(lambda: len(pids(client) - killer.killed) == workers)
    return exact, len(killer.killed)


def checkpointed(fileset, folder, device, pause=0.0):
    kept = processor.SimpleCheckpointer(str(folder))
    run = distrag.Runner(processor.IterativeExecutor(), schema=BaseSchema, chunksize=150, checkpointer=kept)
    with dask.config.set({"distrag.device": device}):
        return run(fileset, lambda events: time.sleep(pause) or tally(events), treename="Events")


def resumes(fileset, wanted, folder, device):
    job = multiprocessing.get_context("spawn").Process(target=checkpointed, args=(fileset, folder, device, 0.2))
    job.start()
    until(lambda: len(list(folder.rglob("*.coffea"))) >= 20)
    job.kill()
    job.join()
    before = len(list(folder.rglob("*.coffea")))
    exact = checkpointed(fileset, folder, device) == wanted
    print(f"killed at {before} of {len(list(folder.rglob('*.coffea')))} chunks: {'exact' if exact else 'WRONG'}")
    return exact


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="of the first run; each further one takes the next")
    parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu")
    options = parser.parse_args()
    wrong = killed = 0
    with tempfile.TemporaryDirectory() as folder:
        paths, events = files.write_several(folder, [250 + 5 * k for k in range(20)])
        fileset, wanted = {"a": paths[:7], "b": paths[7:]}, tally(events)
        with started(options.device) as client, dask.config.set({"distrag.device": options.device}):
            for seed in range(options.seed, options.seed + options.runs):
                exact, kills = is_exact_under_kills(client, fileset, wanted, seed)
                print(f"--seed {seed}: {kills} killed, {'exact' if exact else 'WRONG'}", flush=True)
                wrong, killed = wrong + (not exact), killed + kills
        wrong += not resumes(fileset, wanted, Path(folder, "checkpoints"), options.device)
    print(f"{options.runs} runs on the {options.device}: {killed} workers killed, {wrong} wrong")
    return 1 if wrong or not killed else 0


if __name__ == "__main__":
    sys.exit(main())
