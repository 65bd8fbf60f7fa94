"""Times the ADL queries from files to histograms, and the reader alone. Files are written into FOLDER if missing.

python -m benchmarks.files FOLDER [EVENTS] --parts plain cpu gpu formats host memory resident
"""

import argparse
import contextlib
import logging
import math
import os
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import awkward as ak
import cramjam
import dask_awkward as dak
import hist.dask
import psutil
import uproot
from dask.system import CPU_COUNT
from distributed import Client

import distrag
from benchmarks.adl import assert_agree
from benchmarks.timing import hardware, header, row, timed
from distrag.demo import adl
from distrag.demo.files import write_events

FILE_EVENTS = 1_000_000
JETS = ["Jet_pt", "Jet_eta", "Jet_phi", "Jet_mass"]
FORMATS = {
    "zstd": uproot.ZSTD(1),
    "LZ4": uproot.LZ4(1),
    "zlib": uproot.ZLIB(1),
    "LZMA": uproot.LZMA(1),
    "RNTuple": None,
    "Parquet": None,
}


def write(path, seed, kind):
    """Clusters of 10,000 events; in Parquet, row groups of 250,000. RNTuple and Parquet use zstd."""
    partial = path.with_suffix(".part")
    if kind == "Parquet":
        ak.to_parquet(adl.events(FILE_EVENTS, seed), partial, row_group_size=250_000, extensionarray=False)
    elif kind == "RNTuple":
        events = adl.events(FILE_EVENTS, seed)
        with uproot.recreate(partial, compression=uproot.ZSTD(1)) as file:
            ntuple = file.mkrntuple("Events", events.layout.form)
            for start in range(0, FILE_EVENTS, 10_000):
                ntuple.extend(ak.to_packed(events[start : start + 10_000]))
    else:
        write_events(partial, FILE_EVENTS, seed, FORMATS[kind])
    partial.rename(path)


def paths_of(folder, count, kind="zstd", distinct=None):
    """Beyond the `distinct` files, the paths are hard links to those."""
    suffix = "parquet" if kind == "Parquet" else "root"
    name = "events" if kind == "zstd" else kind
    paths, distinct = [Path(folder, f"{name}-{k}.{suffix}") for k in range(count)], min(distinct or count, count)
    if missing := [k for k in range(distinct) if not paths[k].exists()]:
        with ProcessPoolExecutor(mp_context=get_context("fork")) as pool:
            list(pool.map(write, [paths[k] for k in missing], missing, [kind] * len(missing)))
    for k, path in enumerate(paths):
        if not path.exists():
            os.link(paths[k % distinct], path)
    return list(map(str, paths))


def filled(name, events):
    return hist.dask.Hist.new.Reg(100, 0, 200).Double().fill(adl.QUERIES[name](events))


def plain(paths, steps=1):
    if paths[0].endswith("parquet"):
        return dak.from_parquet(paths)
    return uproot.dask(dict.fromkeys(paths, "Events"), open_files=False, steps_per_file=steps)


@contextlib.contextmanager
def client_of(**options):
    with distrag.cluster(silence_logs=logging.ERROR, **options) as cluster, Client(cluster) as client:
        yield client


def seconds(lazy, repeats):
    """The histogram's counts, and the median time of `compute`. The first run, which compiles, is not counted."""
    result, ms = timed(lazy.compute, repeats)
    return result.values(flow=True), ms / 1e3


def once(lazy):
    start = time.perf_counter()
    return lazy.compute().values(flow=True), time.perf_counter() - start


def plain_seconds(name, paths):
    """With the better partition size, as tried on a file for each core."""
    few = paths[:CPU_COUNT]
    once(filled(name, plain(few[:1], CPU_COUNT)))
    trials = {steps: once(filled(name, plain(few, steps)))[1] for steps in (1, 5)}
    steps = min(trials, key=trials.get)
    counts, taken = once(filled(name, plain(paths, steps)))
    return counts, min(taken, once(filled(name, plain(paths, steps)))[1]) if taken < 3 else taken, steps


def geometric_mean(values):
    values = list(values)
    return math.prod(values) ** (1 / len(values))


class Runs:
    """Times by peer, format and query. Every answer is compared with the first for the same files."""

    def __init__(self):
        self.times, self.answers = {}, {}

    def add(self, peer, kind, name, counts, taken):
        assert_agree(self.answers.setdefault((kind, name), counts), counts, f"{name} of {kind} by {peer}")
        self.times[peer, kind, name] = taken
        print(f"{peer}, {kind}, {name}: {taken:.3f} s", flush=True)

    def ours(self, peer, kind, events, names, repeats):
        with distrag.enable(fallback="raise"):
            for name in names:
                self.add(peer, kind, name, *seconds(filled(name, events), repeats))

    def table(self, cases):
        peers = [peer for peer in dict.fromkeys(key[0] for key in self.times) if peer != "dask-awkward"]
        header("files", "query", "dask-awkward, s", *[cell for peer in peers for cell in (f"{peer}, s", "speed-up")])
        gains = {peer: [] for peer in peers}
        for kind, name in cases:
            base, cells = self.times.get(("dask-awkward", kind, name)), []
            for peer in peers:
                taken = self.times.get((peer, kind, name))
                cells += [taken and f"{taken:.3f}", taken and base and base / taken]
                gains[peer] += [base / taken] if taken and base and kind == "zstd" else []
            row(kind, name.upper(), base, *cells)
        means = [cell for each in gains.values() for cell in (None, geometric_mean(each) if each else None)]
        row("zstd", "geometric mean", None, *means)


def baskets_alone(paths, threads):
    """Fetches and decompresses the jets' baskets, and nothing else. It is given their places."""
    places = []
    for path in paths:
        with uproot.open({path: "Events"}) as tree:
            for branch in map(tree.__getitem__, JETS):
                seeks, sizes = (
                    branch.member(x)[: branch.num_baskets].tolist() for x in ("fBasketSeek", "fBasketBytes")
                )
                places.append((path, branch.basket(0).member("fKeylen"), seeks, sizes))

    def one(path, key, seeks, sizes):
        with open(path, "rb", buffering=0) as file:
            for seek, size in zip(seeks, sizes, strict=True):
                stored = memoryview(os.pread(file.fileno(), size, seek))
                cramjam.zstd.decompress(
                    stored[key + 9 :], output_len=int.from_bytes(stored[key + 6 : key + 9], "little")
                )

    with ThreadPoolExecutor(threads) as pool:
        return timed(lambda: list(pool.map(one, *zip(*places, strict=True))), 3)[1]


def host_path(paths):
    from distrag.partition.decoding.targets import Target
    from distrag.scheduler.files.inputs_adapter import source_of

    header("threads", "baskets alone, Mev/s", "distrag's host path, Mev/s", "%")
    for threads in sorted({1, CPU_COUNT}):
        chosen = paths[: 2 * threads]
        events = distrag.read(chosen, step_size=FILE_EVENTS)
        reader, partitions = source_of(events.dask.layers[events.name])
        reader = reader.project_manually(frozenset(JETS))

        def load(reader=reader, partitions=partitions, threads=threads):
            return sum(reader.load(each, reader.request, Target(threads)).length for each in partitions)

        count, ours = timed(load, 3)
        alone = baskets_alone(chosen, threads)
        row(threads, count / alone / 1e3, count / ours / 1e3, 100 * alone / ours)


def peak_memory():
    """On a worker: its peak resident size since the last call, and what it took from the GPU's pool."""
    from distrag.gpu import memory

    status = Path("/proc/self/status").read_text()
    peaks = int(status.partition("VmHWM:")[2].split()[0]) * 1024, memory.pool().total_bytes()
    Path("/proc/self/clear_refs").write_text("5")
    memory.pool().free_all_blocks()
    return peaks


def memory_table(client, paths):
    header("events", "peak host MB", "peak GPU MB")
    with distrag.enable():
        for chosen in (paths[: len(paths) // 10], paths):
            lazy = filled("q7", distrag.read(chosen))
            client.run(peak_memory)
            lazy.compute()
            ((host, gpu),) = client.run(peak_memory).values()
            row(f"{len(chosen) * FILE_EVENTS:,}", host / 1e6, gpu / 1e6)


def resident_table(client, paths):
    """Each run has a new cut. Building the query is left out, as everywhere."""
    from distrag.gpu import memory

    def q4(events, cut):
        return (
            hist.dask.Hist.new.Reg(100, 0, 200).Double().fill(events.MET_pt[ak.sum(events.Jet_pt > cut, axis=1) >= 2])
        )

    events, cuts, answers = distrag.persist(distrag.read(paths)), (40.5, 41.5, 42.5, 43.5, 44.5, 45.5), {}
    header("gpu_memory", "first query, s", "a new cut, ms", "MB read again", "GPU MB")
    budget = None
    for _ in range(2):
        with distrag.enable(fallback="raise", gpu_memory=budget):
            runs = [once(q4(events, cut)) for cut in cuts]
        for cut, (counts, _) in zip(cuts, runs, strict=True):
            assert (answers.setdefault(cut, counts) == counts).all()
        ((taken, used),) = client.run(lambda: (memory.pool().total_bytes(), memory.pool().used_bytes())).values()
        assert budget is None or taken <= budget
        times = sorted(each for _, each in runs[1:])
        row(
            budget and f"{budget / 1e9:.2f} GB",
            runs[0][1],
            1e3 * times[2],
            distrag.report().bytes_read / 1e6,
            taken / 1e6,
        )
        budget = used // 4


def main():
    parts = ("plain", "cpu", "gpu", "formats", "host", "memory", "resident")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("events", nargs="?", type=float, default=1e8)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--queries", nargs="+", default=list(adl.QUERIES))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    count, chosen, runs = math.ceil(options.events / FILE_EVENTS), set(options.parts), Runs()
    # The other formats are slow to write, and only Q3 reads them.
    files = {"zstd": paths_of(options.folder, count)}
    for kind in list(FORMATS)[1:] if "formats" in chosen else ():
        files[kind] = paths_of(options.folder, count, kind, CPU_COUNT // 2)
    queries = {kind: options.queries if kind == "zstd" else ["q3"] for kind in files}
    print(f"{hardware('cpu')}, {CPU_COUNT} cores, {psutil.virtual_memory().total / 1e9:.0f} GB; {count}M events\n")

    if chosen & {"plain", "cpu"}:
        with client_of(gpus=0):
            for kind, paths in files.items():
                for name in queries[kind] if "plain" in chosen else ():
                    counts, taken, steps = plain_seconds(name, paths)
                    runs.add("dask-awkward", kind, name, counts, taken)
                    print(f"  with {steps} partition(s) for each file")
                if "cpu" in chosen:
                    runs.ours("CPU", kind, distrag.read(paths), queries[kind], 1)
    if "host" in chosen:
        host_path(files["zstd"])
    if chosen & {"gpu", "memory", "resident"}:
        with client_of(gpus=1) as client:
            for kind, paths in files.items() if "gpu" in chosen else ():
                start, events = time.perf_counter(), distrag.read(paths)
                print(f"distrag.read took {time.perf_counter() - start:.2f} s")
                runs.ours("GPU", kind, events, queries[kind], 3 if kind == "zstd" else 1)
            if "gpu" in chosen:
                runs.ours("GPU, uproot.dask", "zstd", plain(files["zstd"]), options.queries, 3)
            if "memory" in chosen:
                memory_table(client, files["zstd"])
            if "resident" in chosen:
                resident_table(client, paths_of(options.folder, 5 * count, distinct=count))
    if runs.times:
        runs.table([(kind, name) for kind in files for name in queries[kind]])


if __name__ == "__main__":
    main()
