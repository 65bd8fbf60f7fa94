"""First passes over files that cost as much to read as NanoAOD, against liblzma, and the memory that they take.

python -m benchmarks.decoding RESULTS [--scale 0.1] [--files FOLDER]

The files come from workloads/nanoaod.py, under $DISTRAG_SHARED or ../shared. At full scale they take 38 GB.
A first pass is the whole call, building the collection included, on a running cluster whose kernels are built, over
files that no process has seen. Without a GPU, only the part for one core runs.
"""

import argparse
import lzma
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from shutil import copyfile

import awkward as ak
import dask
import hist
import numpy as np
import uproot

import distrag
from benchmarks.clusters import client_of
from benchmarks.files import filled, peak_memory
from benchmarks.reporting.results import Results, Table, assert_agree
from benchmarks.reporting.timing import hardware
from distrag.demo import adl
from distrag.gpu import probe

BRANCHES = ["Jet_*", "Muon_*", "Electron_*"]
CODECS, REPEATS = ("lzma", "zstd"), 3
ONE_CORE_FILES, SUMS_FILES, Q3_FILES = 3, 32, 128
_FRAME_HEADER = 9


def workload():
    folder = Path(os.environ.get("DISTRAG_SHARED") or Path(__file__).parents[2] / "shared") / "workloads"
    if not (folder / "nanoaod.py").exists():
        raise SystemExit(f"there is no nanoaod.py in {folder}; set DISTRAG_SHARED")
    sys.path.append(str(folder))
    return import_module("nanoaod")


def write_first(folder, codec, events):
    return workload().write_files(folder, 1, codec, events)[0]


def copies_of(first, count):
    paths = [first.removesuffix("0.root") + f"{k}.root" for k in range(count)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda path: os.path.exists(path) or copyfile(first, path), paths))
    return paths


class Expected:
    """What uproot reads from one file. All files of a codec are alike, and both codecs have the same values."""

    def __init__(self, path):
        with uproot.open({path: "Events"}) as tree:
            events = tree.arrays(filter_name=BRANCHES)
        columns = {name: ak.to_numpy(ak.flatten(events[name])).astype(np.float64) for name in events.fields}
        self.sums = {name: (values.sum(), np.abs(values).sum()) for name, values in columns.items()}
        self.q3 = hist.Hist.new.Reg(100, 0, 200).Double().fill(adl.QUERIES["q3"](events)).values(flow=True)

    def check_sums(self, found, files):
        for (name, (total, scale)), value in zip(self.sums.items(), found, strict=True):
            assert abs(value - files * total) <= 1e-5 * files * scale, f"{name}: {value}, and not {files * total}"

    def check_q3(self, found, files):
        assert_agree(files * self.q3, found, "Q3")


def sums(paths, expected):
    events = distrag.read(paths)
    expected.check_sums(dask.compute(*[ak.sum(events[name]) for name in expected.sums]), len(paths))


def q3(paths, expected):
    expected.check_q3(filled("q3", distrag.read(paths)).compute().values(flow=True), len(paths))


def seconds_of(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def first_pass(query, paths, expected):
    return seconds_of(query, workload().renewed(paths), expected)


def on_one_core(paths, expected):
    """In a process of its own: one file's bytes of baskets, and the seconds of liblzma for those and of distrag for
    all the files, taken in turns."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    path, content = paths[0], Path(paths[0]).read_bytes()
    with uproot.open({path: "Events"}) as tree:
        keys = [x.basket_key(k) for x in tree.values(filter_name=BRANCHES) for k in range(x.num_baskets)]
    streams = [content[key.fSeekKey + key.fKeylen + _FRAME_HEADER : key.fSeekKey + key.fNbytes] for key in keys]

    def by_liblzma():
        for stream in streams:
            lzma.decompress(stream)

    with distrag.enable("cpu", "raise"), dask.config.set(scheduler="sync"):
        first_pass(sums, [path], expected)
        turns = [(seconds_of(by_liblzma), first_pass(sums, paths, expected)) for _ in range(REPEATS)]
    return sum(key.fObjlen for key in keys), *map(statistics.median, zip(*turns, strict=True))


def median_first_pass(query, paths, expected):
    first_pass(query, paths, expected)  # builds the kernels
    seconds = [first_pass(query, paths, expected) for _ in range(REPEATS)]
    print(f"{query.__name__} of {len(paths)} like {Path(paths[0]).name}: {np.round(seconds, 2)} s\n{distrag.report()}")
    return statistics.median(seconds)


def peaks_of(client, paths, expected):
    table = Table("The sums on one GPU worker: peak MB")
    for chosen in (paths[: len(paths) // 10], paths[: len(paths) // 10 * 10]):
        client.run(peak_memory)
        first_pass(sums, chosen, expected)
        ((host, gpu),) = client.run(peak_memory).values()
        table.put(f"{len(chosen)} files", "host", host / 1e6)
        table.put(f"{len(chosen)} files", "GPU", gpu / 1e6)
    return table


def measure(results, folder, events, has_gpu):
    with ProcessPoolExecutor(len(CODECS), get_context("spawn")) as pool:
        firsts = list(pool.map(write_first, [folder] * len(CODECS), CODECS, [events] * len(CODECS)))
        expected = Expected(firsts[1])
        one_core = pool.submit(on_one_core, copies_of(firsts[0], ONE_CORE_FILES), expected)
        with ThreadPoolExecutor() as copiers:
            paths = dict(zip(CODECS, copiers.map(copies_of, firsts, [Q3_FILES * has_gpu] * 2), strict=True))
        size, theirs, ours = one_core.result()
    print(f"on one core: liblzma {theirs:.2f} s for a file, distrag {ours:.2f} s for {ONE_CORE_FILES}")
    table = Table(
        f"From files of {events:,} events, on {hardware('cpu')}" + (f" and {hardware('gpu')}" if has_gpu else "")
    )

    def put(line, files, seconds, is_sums=True):
        table.put(line, "files", files)
        table.put(line, "s", seconds)
        table.put(line, "million events a second", files * events / seconds / 1e6)
        if is_sums:
            table.put(line, "MB/s", files * size / seconds / 1e6)
            table.put(line, "times liblzma", files * theirs / seconds)

    put("liblzma on one core, the baskets alone", 1, theirs)
    put("sums, one core", ONE_CORE_FILES, ours)
    if has_gpu:
        with client_of(gpus=1, workers=1) as client, distrag.enable("gpu", "raise"):
            put("sums, GPU", SUMS_FILES, median_first_pass(sums, paths["lzma"][:SUMS_FILES], expected))
            for codec in CODECS:
                put(f"Q3, GPU, {codec}", Q3_FILES, median_first_pass(q3, paths[codec], expected), is_sums=False)
            results.add("decoding-memory", peaks_of(client, paths["lzma"], expected))
    results.add("decoding", table)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, help="a folder")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the events in a file")
    parser.add_argument("--files", type=Path, help="a folder that keeps the files")
    options = parser.parse_args()
    events = round(workload().FILE_EVENTS * options.scale)
    with tempfile.TemporaryDirectory() as temporary:
        measure(Results(options.results), options.files or temporary, events, probe.obstacle() is None)


if __name__ == "__main__":
    main()
