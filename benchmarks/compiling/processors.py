"""Times the kernels of whole coffea processors, on events in memory, beside plain coffea on one core.

python -m benchmarks.compiling.processors [cpu] [gpu] [graph] [--processors top_pairs] [--gpu-events 16000000]

It starts with an empty kernel cache, and checks every result against coffea's. "Kernels" is the compute stage of a
fused call, so it leaves out the processor's own Python. `graph` counts the launches of a Dask graph. The processors
and their events come from workloads/ under $DISTRAG_SHARED or ../shared.
"""

import argparse
import importlib
import os
import statistics
import tempfile
import time
import warnings

import awkward as ak
import numpy as np
from coffea.nanoevents import NanoAODSchema, NanoEventsFactory
from coffea.nanoevents.mapping import SimplePreloadedColumnSource

import distrag
from benchmarks.decoding import workload
from benchmarks.jobs.workload import assert_multiple
from benchmarks.reporting.timing import hardware, header, row
from distrag.compiler.passes import lift

ABOUT = {"dataset": "sample", "xsec": 1.5, "is_data": False}
CPU_EVENTS, DISTINCT_EVENTS = 300_000, 100_000
REPEATS = 3


def events_of(branches, count):
    """NanoEvents that repeat these branches' rows, with every column in memory."""
    copies, columns = count // DISTINCT_EVENTS, {}
    for name, array in branches.items():
        if isinstance(array, np.ndarray):
            columns[name] = ak.Array(np.tile(array, copies))
            continue
        counts = np.tile(ak.to_numpy(ak.num(array)), copies)
        columns[f"n{name}"] = ak.Array(counts.astype(np.int32))
        offsets = ak.index.Index64(np.concatenate([[0], counts.cumsum()]))
        for field in array.fields:
            content = ak.contents.NumpyArray(np.tile(ak.to_numpy(ak.flatten(array[field])), copies))
            columns[f"{name}_{field}"] = ak.Array(ak.contents.ListOffsetArray(offsets, content))
    source = SimplePreloadedColumnSource(columns, uuid="generated", num_rows=count, object_path="Events")
    return ak.materialize(NanoEventsFactory.from_preloaded(source, metadata=ABOUT).events())


def called(process, events):
    """A processor may assign fields, so each call gets an array of its own."""
    return process(ak.Array(events.layout, behavior=events.behavior, attrs=events.attrs))


def measure(name, process, events, device, want, plain_rate, programs):
    """A second device finds the `programs` made, so its first call has less to do."""
    fused, seconds = distrag.fuse(process, device=device), []
    lift.observers.append(programs.append)
    start = time.perf_counter()
    called(fused, events)
    first, compiling = time.perf_counter() - start, distrag.report().stages.compile.seconds
    lift.observers.remove(programs.append)
    for _ in range(REPEATS):
        got = called(fused, events)
        seconds.append(distrag.report().stages.compute.seconds)
    assert_multiple(got, want, len(events) // DISTINCT_EVENTS)
    rate, launches = len(events) / statistics.median(seconds), sum(len(program.launches) for program in programs)
    row(name, f"{len(events):,}", launches, first, compiling, rate / 1e6, plain_rate / 1e6, rate / plain_rate)


def graph_launches(nanoaod, instances):
    header("as a graph", "launches")
    with tempfile.TemporaryDirectory() as folder:
        (path,) = nanoaod.write_files(folder, 1, "zstd", 1000)
        for name in instances.keys() - {"dileptons"}:  # which needs Python's numbers
            events = NanoEventsFactory.from_root({path: "Events"}, mode="dask", metadata=ABOUT).events()
            row(name, len(distrag.explain(instances[name].process(events)).kernels))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["cpu", "graph"])
    parser.add_argument("--processors", nargs="+", default=["top_pairs", "dileptons", "central_jets"])
    parser.add_argument("--gpu-events", type=int, default=16_000_000, help=f"a multiple of {DISTINCT_EVENTS:,}")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    warnings.simplefilter("ignore", RuntimeWarning)  # coffea's, about branches that the events lack
    NanoAODSchema.warn_missing_crossrefs = False
    nanoaod, processors = workload(), importlib.import_module("processors")
    instances = {name: processors.PROCESSORS[name]() for name in options.processors}
    branches = nanoaod.branches(DISTINCT_EVENTS)
    distinct, on_host = events_of(branches, DISTINCT_EVENTS), events_of(branches, CPU_EVENTS)
    wanted, plain, programs = {}, {}, {name: [] for name in instances}
    for name, instance in instances.items():
        wanted[name] = called(instance.process, distinct)
        start = time.perf_counter()
        called(instance.process, on_host)
        plain[name] = CPU_EVENTS / (time.perf_counter() - start)
    for device in [part for part in options.parts if part != "graph"]:
        events = on_host if device == "cpu" else ak.to_backend(events_of(branches, options.gpu_events), "cuda")
        rates = ("kernels, M events/s", "coffea, M events/s", "speed-up")
        header(hardware(device), "events", "launches", "first call, s", "compiling, s", *rates)
        for name, instance in instances.items():
            with tempfile.TemporaryDirectory() as cache:
                os.environ["DISTRAG_CACHE_DIR"] = cache
                measure(name, instance.process, events, device, wanted[name], plain[name], programs[name])
        print()
    if "graph" in options.parts:
        graph_launches(nanoaod, instances)


if __name__ == "__main__":
    main()
