"""What a real analysis costs to plan, to send and to start.

python -m benchmarks.compiling.plans [start] [explain] [--device gpu]

`start` runs the processor TopPairs in new processes, first with an empty kernel cache and then with its kernels on
disk. A process gets the pickled graph, as a worker does, or calls the processor under `fuse`. `explain` plans the
analysis `systematics` with 50 variations. Both come from workloads/ under $DISTRAG_SHARED or ../shared.
"""

import argparse
import importlib
import json
import pickle
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import awkward as ak
import cloudpickle
import dask
from coffea.nanoevents import NanoEventsFactory
from dask.base import collections_to_dsk

import distrag
from benchmarks.decoding import workload
from benchmarks.reporting.timing import hardware, header, in_a_new_process, row

EVENTS, VARIATIONS = 20_000, 50


def events_of(path, mode):
    return NanoEventsFactory.from_root({path: "Events"}, mode=mode).events()


def top_pairs():
    workload()
    return importlib.import_module("processors").TopPairs().process


def pickled_graph(path, device):
    with distrag.enable(device, fallback="raise"):
        results = list(top_pairs()(events_of(path, "dask")).values())
        return cloudpickle.dumps((collections_to_dsk(results), [x.__dask_keys__() for x in results]))


def measure(way, folder, device):
    """In a new process, whose device has already run another query. Gives the seconds that later runs do not take."""
    (path,) = Path(folder).glob("*.root")
    distrag.fuse(ak.sum, device=device)(ak.Array([1.0]))
    fused, times = distrag.fuse(top_pairs(), device=device, fallback="raise"), []
    graph = Path(folder, "graph").read_bytes()
    for _ in range(3):
        events = events_of(str(path), "virtual") if way == "fuse" else None
        start = time.perf_counter()
        fused(events) if way == "fuse" else dask.get(*pickle.loads(graph))
        times.append(time.perf_counter() - start)
    return times[0] - min(times[1:]), min(times[1:])


def start(device):
    with tempfile.TemporaryDirectory() as folder:
        (path,) = workload().write_files(folder, 1, "zstd", EVENTS)
        size = Path(folder, "graph").write_bytes(pickled_graph(path, device))
        print(f"The graph of TopPairs pickles to {size / 1e6:.2f} MB.\n")
        header(f"{EVENTS:,} events", "to start with an empty cache, s", "with kernels on disk, s", "a later run, s")
        for way in ("graph", "fuse"):
            arguments = __spec__.name, Path(folder, f"{way}-kernels"), "--measure", way, folder, device
            cold, warm = in_a_new_process(*arguments), in_a_new_process(*arguments)
            row(way, cold[0], *warm)


def explain(device):
    """Each side plans histograms that it has built itself, and has not planned before. Ours also renders."""
    data = Path(workload().__file__).parents[1] / "data"
    systematics = importlib.import_module("analyses").systematics

    def cpu_seconds(plan):
        histograms, start = list(systematics(data, True, VARIATIONS).values()), time.process_time()
        plan(histograms)
        return time.process_time() - start

    def ours():
        with distrag.enable(device):
            return cpu_seconds(lambda histograms: distrag.explain(histograms).kernels)

    times = [(cpu_seconds(collections_to_dsk), ours()) for _ in range(3)]
    plain, fused = map(statistics.median, zip(*times[1:], strict=True))
    header("variations", "collections_to_dsk, s", "explain, s", "ratio")
    row(VARIATIONS, plain, fused, fused / plain)


def main():
    parts = {"start": start, "explain": explain}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore", RuntimeWarning)  # coffea's, about cross-references that these files lack
    if options.measure:
        print(json.dumps(measure(*options.measure)))
        return
    print(hardware(options.device))
    for part in options.parts:
        print()
        parts[part](options.device)


if __name__ == "__main__":
    main()
