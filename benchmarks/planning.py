"""What very many partitions cost before any data is read, and what a task and a merge cost on a cluster.

python -m benchmarks.planning [--parts graphs costs large]
"""

import argparse
import pickle
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import awkward as ak
import dask
import dask_awkward as dak
import hist.dask
import numpy as np
import psutil
import uproot
from distributed.protocol.pickle import dumps

import distrag
from benchmarks.clusters import client_of, settle
from benchmarks.files import filled
from benchmarks.reporting.timing import hardware, header, peak_resident, row, timed
from distrag.demo import adl
from distrag.demo.files import write_events


def generated(count, rows=10):
    meta = ak.Array(adl.events(1).layout.to_typetracer(forget_length=True))
    return dak.from_map(partial(adl.events, rows), range(count), meta=meta)


def listed(first, count):
    """Files of a million events are taken to be like the first, and planning opens no other."""
    names = [first, *[first.with_name(f"{k}.root") for k in range(1, count)]]
    return uproot.dask(dict.fromkeys(map(str, names), "Events"), open_files=False)


def planned(lazy):
    """All that the client and the scheduler do to a graph: its tasks, and the bytes that are sent."""
    (optimised,) = dask.optimize(lazy)
    sent = dumps(optimised.dask)
    return len(dict(pickle.loads(sent))), len(sent)


def graphs(folder):
    large, small = write_events(folder / "large.root", 1_000_000, 0), write_events(folder / "small.root", 100_000, 0)
    sources = {
        "uproot.dask": partial(listed, large),
        "distrag.read": lambda count: distrag.read(small, step_size=100_000 // count),
        "from_map": generated,
    }
    header("input", "partitions", "building, s", "planning, s", "peak MB", "tasks for each", "bytes for each")
    planned(filled("q5", generated(2)))
    for name, source in sources.items():
        for count in (10_000, 100_000):
            start = time.perf_counter()
            lazy = filled("q5", source(count))
            built = time.perf_counter()
            tasks, size = planned(lazy)
            seconds = time.perf_counter() - built
            tracemalloc.start()
            planned(lazy)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            row(name, f"{count:,}", built - start, seconds, peak / 1e6, f"{tasks / count:.3g}", size / count)


def wide(bins, events):
    return hist.dask.Hist.new.Reg(bins, 0, 200).Double().fill(events.MET_pt)


def costs(client):
    header("bins", "tasks", "query, ms", "scheduler CPU for a task, ms", "merging one result, ms")
    for bins, count in ((100, 2), (100, 2000), (1_000_000, 200)):
        lazy = wide(bins, generated(count))
        tasks, busy = distrag.explain(lazy).tasks, time.process_time()
        result, ms = timed(lazy.compute, 2, partial(settle, client))
        busy = (time.process_time() - busy) / 3
        assert result.sum(flow=True) == 10 * count
        row(f"{bins:,}", tasks, ms, 1e3 * busy / tasks, 1e3 * distrag.report().stages["merge"].seconds / count)


def large(client, bins):
    """The client's process also holds the scheduler."""
    count, start = 8, time.perf_counter()
    (result,) = distrag.compute(wide(bins, generated(count, 1000)), fan_in=2)
    seconds, peaks = time.perf_counter() - start, [peak_resident(), max(client.run(peak_resident).values())]
    values = np.concatenate([adl.events(1000, seed).MET_pt.to_numpy() for seed in range(count)])
    cells, counts = np.unique(result.axes[0].index(values) + 1, return_counts=True)
    assert (result.values(flow=True)[cells] == counts).all() and result.sum(flow=True) == len(values)
    header("histogram, GB", "partitions", "fan_in", "s", "client's peak, GB", "a worker's peak, GB")
    row(8 * bins / 1e9, count, 2, seconds, *[peak / 1e9 for peak in peaks])


def main():
    parts = ("graphs", "costs", "large")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--bins", type=float, default=2.7e8, help="of the large histogram")
    options = parser.parse_args()
    print(f"{hardware('cpu')}, {psutil.cpu_count()} cores\n")
    with distrag.enable(fallback="raise"):
        if "graphs" in options.parts:
            with tempfile.TemporaryDirectory() as folder:
                graphs(Path(folder))
        if {"costs", "large"} & set(options.parts):
            with client_of(workers=2, memory_limit=0) as client:
                if "costs" in options.parts:
                    costs(client)
                if "large" in options.parts:
                    large(client, int(options.bins))


if __name__ == "__main__":
    main()
