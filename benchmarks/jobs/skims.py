"""Skims on one core, with distrag and without: python -m benchmarks.jobs.skims NANOAOD_FILE [--events N]

Each runs in a new process with an empty kernel cache, so the first time includes compiling. Times are in seconds.
"""

import argparse
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import awkward as ak
import dask
import dask_awkward as dak
import numpy as np
import uproot

import distrag
from benchmarks.reporting.timing import first_and_warm, hardware, header, row

_PARTITIONS, _BASKET = 4, 50_000


def write_events(folder, events):
    """As Parquet and as ROOT, 50 columns: 26 numbers for each event, and two collections of 12 fields."""
    rng = np.random.default_rng(0)

    def numbers(count):
        return rng.exponential(30, count).astype(np.float32)

    def collection(mean):
        counts = rng.poisson(mean, events)
        names = ["pt", *[f"field{k}" for k in range(11)]]
        return ak.unflatten(ak.zip({name: numbers(counts.sum()) for name in names}), counts)

    flat = {name: numbers(events) for name in ["MET_pt", *[f"number{k}" for k in range(25)]]}
    whole, step = ak.Array({**flat, "Jet": collection(4), "Muon": collection(1)}), -(-events // _PARTITIONS)
    for k in range(_PARTITIONS):
        ak.to_parquet(whole[k * step : (k + 1) * step], folder / f"{k}.parquet", extensionarray=False)
        with uproot.recreate(folder / f"{k}.root", compression=uproot.ZSTD(1)) as file:
            tree = file.mktree("Events", {name: whole[name].type.content for name in whole.fields})
            for start in range(k * step, min((k + 1) * step, events), _BASKET):
                tree.extend({name: whole[name][start : min(start + _BASKET, (k + 1) * step)] for name in whole.fields})


def by_events(events):
    return events[events.MET_pt > 30]


def by_objects(events):
    events["Jet"] = events.Jet[events.Jet.pt > 30]
    events["HT"] = ak.sum(events.Jet.pt, axis=1)
    return events[events.HT > 60]


def all_columns(path):
    return len(by_events(uproot.dask({path: "Events"})).compute())


def all_columns_by_read(path):
    return len(by_events(distrag.read(path, "Events")).compute())


OPENERS = {
    "dak.from_parquet": lambda folder: dak.from_parquet(f"{folder}/*.parquet"),
    "uproot.dask": lambda folder: uproot.dask({f"{folder}/*.root": "Events"}),
    "distrag.read": lambda folder: distrag.read(f"{folder}/*.root", "Events"),
}


def to_parquet(skim, opener, source, target):
    dak.to_parquet(skim(OPENERS[opener](source)), str(target))


def _timed(work, is_fused, repeats):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as cache, dask.config.set(scheduler="sync"):
        os.environ["DISTRAG_CACHE_DIR"] = cache
        if is_fused:
            distrag.enable(device="cpu", fallback="raise")
        result, warm, first = first_and_warm(work, repeats)
    return result, first, warm / 1e3


def timed_alone(work, is_fused, repeats):
    """The result, the first time, and the median of the later ones."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_timed, work, is_fused, repeats).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nanoaod")
    parser.add_argument("--events", type=float, default=1e6)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print(hardware("cpu"))
    header("skim", "first, without distrag", "with", "later, without", "with")

    def compare(name, plain, fused):
        without, within = timed_alone(plain, False, options.repeats), timed_alone(fused, True, options.repeats)
        assert without[0] == within[0]
        row(name, without[1], within[1], without[2], within[2])

    for opener, skim in (("uproot.dask", all_columns), ("distrag.read", all_columns_by_read)):
        compare(f"all columns, from `{opener}`", *[partial(skim, options.nanoaod)] * 2)
    with tempfile.TemporaryDirectory() as temporary:
        source, plain, fused = (Path(temporary, name) for name in ("source", "plain", "fused"))
        source.mkdir()
        write_events(source, int(options.events))
        cases = [("events", by_events, opener) for opener in OPENERS] + [("jets too", by_objects, "dak.from_parquet")]
        for name, skim, opener in cases:
            writes = [partial(to_parquet, skim, opener, source, target) for target in (plain, fused)]
            compare(f"50 columns to Parquet, from `{opener}`: {name}", *writes)
            assert ak.almost_equal(ak.from_parquet(plain), ak.from_parquet(fused), rtol=1e-5)


if __name__ == "__main__":
    main()
