"""Times the top analysis under many systematic variations: distrag beside plain dask-awkward.

python -m benchmarks.systematics [planning] [cpu] [gpu]
"""

import argparse
import os
import tempfile
import time

import dask
import dask_awkward as dak
from dask.base import collections_to_dsk

import distrag
from benchmarks.adl import as_events, generate
from benchmarks.analyses import systematics
from benchmarks.reporting.timing import hardware, header, row, timed

VARIATIONS, BASELINE_EVENTS = 50, 100_000


def build(events, partitions, variations=VARIATIONS):
    histograms = systematics(None, True, variations, dak.from_awkward(events, partitions))
    return list(histograms.values())


def planned(histograms):
    """A function that runs the graph on one thread, with its planning done."""
    graph = dict(collections_to_dsk(histograms))
    return lambda: dask.get(graph, [histogram.__dask_keys__()[0] for histogram in histograms])


def sample(count):
    return as_events(generate(count), own_offsets=False)


def planning():
    seconds = "building the graph, s", "dask-awkward plans, s", "distrag plans, s"
    header("variations", *seconds, "tasks", "tasks with distrag", "C++ lines")
    for variations in (VARIATIONS, 200):
        start = time.perf_counter()
        histograms = build(sample(1000), 4, variations)
        for histogram in histograms:
            histogram.__dask_graph__()
        building, start = time.perf_counter() - start, time.perf_counter()
        tasks = len(collections_to_dsk(histograms))
        plain, start = time.perf_counter() - start, time.perf_counter()
        plan = distrag.explain(histograms)
        lines = sum(kernel.lines for kernel in plan.kernels)  # they are rendered on first use
        row(variations, building, plain, time.perf_counter() - start, tasks / 4, plan.tasks / 4, lines)
    print("\nTasks are for each partition.\n")


def rates(devices):
    few = build(sample(BASELINE_EVENTS), 1)
    want, plain = timed(planned(few), 1)
    baseline = BASELINE_EVENTS / plain * 1e3
    header(f"{VARIATIONS} variations, one thread", "events", "events/s", "speed-up", "first run, s")
    row("dask-awkward", f"{BASELINE_EVENTS:,}", baseline, None, None)
    for device in devices:
        count = 10_000_000 if device == "gpu" else 1_000_000
        with distrag.enable(device, "raise"):
            run, start = planned(few), time.perf_counter()
            got = run()
            first = time.perf_counter() - start
            rate = count / timed(planned(build(sample(count), 1)), 3)[1] * 1e3
        for a, b in zip(want, got, strict=True):
            moved = abs(a.values(flow=True) - b.values(flow=True)).sum()
            assert a.axes == b.axes and moved < 1e-4 * a.values(flow=True).sum(), f"{moved} entries differ"
        row(f"distrag, {hardware(device)}", f"{count:,}", rate, rate / baseline, first)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["planning", "cpu"])
    parts = parser.parse_args().parts
    print(hardware("cpu"), end="\n\n")
    if "planning" in parts:
        planning()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["DISTRAG_CACHE_DIR"] = cache  # so that the first run compiles
        if devices := [part for part in parts if part != "planning"]:
            rates(devices)


if __name__ == "__main__":
    main()
