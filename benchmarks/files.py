"""The ADL queries from files to histograms, and the reader alone. Files are written if they are missing."""

import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import awkward as ak
import cramjam
import dask_awkward as dak
import hist.dask
import uproot
from dask.system import CPU_COUNT

import distrag
from benchmarks.clusters import client_of, client_shared_with_peers, settle
from benchmarks.peers.rdataframe import RDataFrame
from benchmarks.reporting.results import Table
from benchmarks.reporting.timing import first_and_warm, hardware, peak_resident, timed
from distrag.demo import adl
from distrag.demo.files import write_events

FILE_EVENTS, DISTINCT_FILES = 1_000_000, 4
PLAIN, ON_CPU, ON_GPU, UNCHANGED = "dask-awkward", "distrag, CPU", "distrag, GPU", "GPU, uproot.dask"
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


def once(lazy):
    start = time.perf_counter()
    return lazy.compute().values(flow=True), time.perf_counter() - start


class Cases:
    """Each query on zstd TTrees, and Q3 on the other `formats`, which are slow to write."""

    def __init__(self, folder, count, queries, formats):
        events, self.paths = count * FILE_EVENTS, paths_of(folder, count)
        host = f"{CPU_COUNT} cores of {hardware('cpu')}"
        self.times = Table(f"{events:,} events from zstd TTrees to a histogram, on {host}, ms", events)
        self.formats = Table(f"Q3 on {events:,} events in other formats, on {host}, ms", events)
        self.other = Table("Building the query, and the first run with the kernel cached or not yet, s")
        self.cases = [(self.times, name, name, self.paths) for name in queries]
        self.cases += [(self.formats, kind, "q3", paths_of(folder, count, kind, DISTINCT_FILES)) for kind in formats]

    def time(self, client, peer, source, cases=None, repeats=3):
        for table, line, name, paths in self.cases if cases is None else cases:
            start, lazy = time.perf_counter(), filled(name, source(paths))
            self.other.put(line, f"{peer}: building", time.perf_counter() - start)
            result, ms, first = first_and_warm(lazy.compute, repeats, partial(settle, client))
            table.time(line, peer, result.values(flow=True), ms)
            self.other.put(line, f"{peer}: first run", first)
            print(f"{peer}, {line}: {ms:.0f} ms", flush=True)

    def time_plain(self, client):
        """With the better partition size, as tried on a file for each core. Slow queries run once, on warm workers."""
        for case in self.cases:
            name, few = case[2], case[3][:CPU_COUNT]
            once(filled(name, plain(few[:1], CPU_COUNT)))
            trials = {steps: once(filled(name, plain(few, steps)))[1] for steps in (1, 5)}
            steps = min(trials, key=trials.get)
            is_quick = trials[steps] * len(case[3]) / len(few) < 4
            self.time(client, PLAIN, partial(plain, steps=steps), [case], 3 if is_quick else 0)

    def time_rdataframe(self, root):
        for table, line, name, paths in self.cases:
            if table is self.times:
                counts, ms, first = root.timed(name, paths)
                table.time(line, f"RDataFrame {root.version}", counts, ms)
                self.other.put(line, "RDataFrame: first run", first)
        self.times.compare(f"RDataFrame {root.version}", ON_CPU)


def from_files(results, queries, scale, folder, root_config, has_gpu, formats):
    cases = Cases(folder, max(round(100 * scale), 1), queries, formats)
    with client_shared_with_peers() as client:
        cases.time_plain(client)
        with distrag.enable("cpu", "raise"):
            cases.time(client, ON_CPU, distrag.read)
    if root_config:
        cases.time_rdataframe(RDataFrame(root_config, folder))
    if has_gpu:
        with client_of(gpus=1, workers=1) as client, distrag.enable("gpu", "raise"):
            cases.time(client, ON_GPU, distrag.read)
            cases.time(client, UNCHANGED, plain, cases.cases[: len(queries)])
            results.add("files-memory", memory_table(client, cases.paths))
    for name, table in (("files", cases.times), ("files-formats", cases.formats), ("files-cold", cases.other)):
        for peer in (ON_CPU, ON_GPU, UNCHANGED):
            table.compare(PLAIN, peer)
        if table.cells:
            results.add(name, table)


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


def host_path(results, folder):
    from distrag.graphs.files.inputs_adapter import source_of
    from distrag.partition.decoding.targets import Target

    table = Table(f"Four jet columns on {hardware('cpu')}, million events a second")
    for threads in sorted({1, CPU_COUNT}):
        chosen = paths_of(folder, 2 * threads)
        events = distrag.read(chosen, step_size=FILE_EVENTS)
        reader, partitions = source_of(events.dask.layers[events.name])
        reader = reader.project_manually(frozenset(JETS))

        def load(reader=reader, partitions=partitions, threads=threads):
            return sum(reader.load(each, reader.request, Target(threads)).length for each in partitions)

        count, ours = timed(load, 3)
        table.put(f"{threads} thread(s)", "baskets alone", count / baskets_alone(chosen, threads) / 1e3)
        table.put(f"{threads} thread(s)", "distrag", count / ours / 1e3)
    table.compare("distrag", "baskets alone")
    results.add("host-path", table)


def peak_memory():
    """On a worker: its peak resident size since the last call, and what it took from the GPU's pool."""
    from distrag.gpu.runtime import memory

    peaks = peak_resident(), memory.pool().total_bytes()
    Path("/proc/self/clear_refs").write_text("5")
    memory.pool().free_all_blocks()
    return peaks


def memory_table(client, paths):
    table = Table("Q7 on one GPU worker: peak MB of the process, of the GPU and of each stage, and the stages' seconds")
    for chosen in (paths, paths_of(Path(paths[0]).parent, 10 * len(paths), distinct=len(paths))):
        lazy, line = filled("q7", distrag.read(chosen)), f"{len(chosen) * FILE_EVENTS:,} events"
        client.run(peak_memory)
        lazy.compute()
        ((host, gpu),) = client.run(peak_memory).values()
        table.put(line, "host", host / 1e6)
        table.put(line, "GPU", gpu / 1e6)
        for name, stage in distrag.report().stages.items():
            table.put(line, name, stage.peak_bytes / 1e6)
            table.put(f"{line}, s", name, stage.seconds)
    return table


def persisted(results, scale, folder):
    """Q4, each time with a new cut. Building the query is left out, as everywhere."""

    def q4(events, cut):
        chosen = events.MET_pt[ak.sum(events.Jet_pt > cut, axis=1) >= 2]
        return hist.dask.Hist.new.Reg(100, 0, 200).Double().fill(chosen)

    def pool_bytes():
        from distrag.gpu.runtime import memory

        return memory.pool().total_bytes(), memory.pool().used_bytes()

    paths = paths_of(folder, max(round(500 * scale), 1), distinct=CPU_COUNT)
    table, answers, budget = Table(f"{len(paths) * FILE_EVENTS:,} persisted events on {hardware('gpu')}"), {}, None
    with client_of(gpus=1, workers=1) as client:
        events = distrag.persist(distrag.read(paths))
        for _ in range(2):
            with distrag.enable("gpu", "raise", gpu_memory=budget):
                runs = {cut: once(q4(events, cut)) for cut in (40.5, 41.5, 42.5, 43.5, 44.5, 45.5)}
            assert all((answers.setdefault(cut, counts) == counts).all() for cut, (counts, _) in runs.items())
            ((taken, used),) = client.run(pool_bytes).values()
            assert budget is None or taken <= budget
            (first, *later), line = [each for _, each in runs.values()], f"{budget / 1e9:.2f} GB" if budget else "none"
            table.put(f"budget: {line}", "first query, s", first)
            table.put(f"budget: {line}", "a new cut, ms", 1e3 * statistics.median(later))
            table.put(f"budget: {line}", "MB read again", distrag.report().bytes_read / 1e6)
            table.put(f"budget: {line}", "GPU MB", taken / 1e6)
            budget = used // 4
    results.add("persist", table)
