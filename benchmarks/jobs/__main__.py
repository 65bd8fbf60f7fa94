"""Whole coffea jobs on LZMA files that no worker has seen, through `distrag.Runner` and through its peers.

python -m benchmarks.jobs RESULTS [--parts ...] [--folder KEPT] [--agc FOLDER]

coffea      coffea's Runner, with a warm worker on each core and a file for each
alone       the same on one file, which shows whether those workers slow each other
cpu         distrag on those workers
cold        the first job of new GPU workers, with empty kernel caches, over coffea's files
gpu         distrag on one GPU
dask        the processors that have a Dask mode, under `enable` on one GPU
scaling     one CPU worker and up to eight, in turn, each with one core and four files
rdataframe  RDataFrame, and distrag's CPU workers on the same files; it needs --root-config
datasets    what many datasets and many files cost

By default, all parts run that this machine can, but the last. Every result is checked against coffea's. The files and
the processors come from workloads/ under $DISTRAG_SHARED or ../shared, and 128 files take 16 GB. With --agc, the
Analysis Grand Challenge's processor takes their place.
"""

import argparse
import os
import statistics
import tempfile
import warnings
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from dask.system import CPU_COUNT

from benchmarks.clusters import client_of, client_shared_with_peers, give_own_cores
from benchmarks.jobs.datasets import many_datasets
from benchmarks.jobs.passes import Passes, median_of
from benchmarks.jobs.rdataframe import WITH_A_PEER_IN_ROOT, RootPasses
from benchmarks.jobs.workload import DATASETS, GrandChallenge, Workload
from benchmarks.reporting.results import Results, Table
from benchmarks.reporting.timing import hardware
from distrag.gpu import probe

PARTS = ("coffea", "alone", "cpu", "cold", "gpu", "dask", "scaling", "rdataframe", "datasets")
_NEED_A_GPU = {"gpu", "cold", "dask"}
_IN_DASK_MODE = ("central_jets", "top_pairs")
_SCALED = min(CPU_COUNT, 8)


class Benchmark:
    """Has a method for each part. The parts share their `clusters`, which start on first need."""

    def __init__(self, options, folder, clusters):
        self.options, self.clusters = options, clusters
        self.workload = (GrandChallenge if options.agc else Workload)(folder, options.events)
        self.results, self.names = Results(options.results), options.processors or self.workload.names
        # So that every core has a file, and every dataset equally many.
        self.core_files = CPU_COUNT if CPU_COUNT < DATASETS else -(-CPU_COUNT // DATASETS) * DATASETS
        machine = f"{CPU_COUNT} cores of {hardware('cpu')}" + ("" if probe.obstacle() else f", {hardware('gpu')}")
        self.rates = Table(f"Million events a second, on {machine}")
        self.costs = Table("Each median pass. The stages' seconds add up over workers and threads")

    def note(self, name, peer, found):
        self.rates.put(name, peer, found.rate)
        costs = {"M events": found.events / 1e6, "s": found.seconds, "CPU s": found.cpu_seconds}
        if found.peak_bytes is not None:
            costs["host MB"] = found.peak_bytes / 1e6
        if found.gpu_samples:
            busy, used = zip(*found.gpu_samples, strict=True)
            costs |= {"GPU MB": max(used) / 1e6, "GPU busy, %": statistics.fmean(busy)}
        if found.report is not None:
            costs |= {stage: cost.seconds for stage, cost in found.report.stages.items()}
            print(found.report, flush=True)
        print(f"{name}, {peer}:", ", ".join(f"{column} {figure:,.2f}" for column, figure in costs.items()), flush=True)
        for column, figure in costs.items():
            self.costs.put(f"{name}, {peer}", column, figure)

    def _first_passes(self, names, *peers):
        """Each peer is a label, what runs a pass, and its files. They take turns, since a host's speed drifts."""
        for name in names:
            for _, run, files in peers:
                run(name, files)  # builds the kernels
            passes = {peer: [] for peer, _, _ in peers}
            for _ in range(self.options.repeats):
                for peer, run, files in peers:
                    passes[peer].append(run(name, files))
            for peer, found in passes.items():
                self.note(name, peer, median_of(found, f"{name}, {peer}"))

    @cached_property
    def on_cpus(self):
        return Passes(self.workload, self.clusters.enter_context(client_shared_with_peers()))

    @cached_property
    def on_gpu(self):
        client = self.clusters.enter_context(client_of(gpus=1, workers=self.options.workers))
        return Passes(self.workload, client, on_gpu=True)

    def _by_coffea(self, peer, files, repeats):
        for name in self.names:
            self.on_cpus.warm_coffea_up(name)
            passes = [self.on_cpus.by_coffea(name, files, self.options.chunksize) for _ in range(repeats)]
            self.note(name, peer, median_of(passes, f"{name}, {peer}"))

    def coffea(self):
        self._by_coffea("coffea", self.core_files, self.options.coffea_repeats)

    def alone(self):
        self._by_coffea("coffea, one file", 1, 1)

    def cpu(self):
        self._first_passes(self.names, ("CPU", self.on_cpus.by_distrag, self.options.cpu_files))

    def cold(self):
        for name in self.names:
            with tempfile.TemporaryDirectory() as empty:
                caches = {"DISTRAG_CACHE_DIR": f"{empty}/distrag", "CUPY_CACHE_DIR": f"{empty}/cupy"}
                with client_of(gpus=1, workers=self.options.workers, env=caches) as client:
                    passes = Passes(self.workload, client, True)
                    passes.import_processor(name)
                    self.note(name, "GPU, cold", passes.by_distrag(name, self.core_files))

    def gpu(self):
        self._first_passes(self.names, ("GPU", self.on_gpu.by_distrag, self.options.files))

    def dask(self):
        names = [name for name in self.names if name in _IN_DASK_MODE]
        self._first_passes(names, ("GPU, Dask mode", self.on_gpu.in_dask_mode, self.options.files))

    def scaling(self):
        with client_of(gpus=0, workers=1) as one, client_of(gpus=0, workers=_SCALED) as many:
            give_own_cores(one, 1, from_the_last=True)  # where there are cores to spare, one that `many` leaves free
            give_own_cores(many, 1)
            self._first_passes(
                self.names,
                ("1 CPU", Passes(self.workload, one).by_distrag, 4),
                (f"{_SCALED} CPU", Passes(self.workload, many).by_distrag, 4 * _SCALED),
            )

    def rdataframe(self):
        if self.options.root_config is None:
            raise SystemExit("the part rdataframe needs --root-config")
        passes, files = RootPasses(self.workload, self.options.root_config), self.options.cpu_files
        print(f"ROOT {passes.version}")
        for name in WITH_A_PEER_IN_ROOT:
            self.note(name, "RDataFrame", passes.median(name, files, self.options.repeats))
        self._first_passes(WITH_A_PEER_IN_ROOT, ("CPU", self.on_cpus.by_distrag, files))

    def datasets(self):
        many_datasets(self.workload.folder, self.options.workers or 2)

    def finish(self):
        for ours in ("CPU", "GPU", "GPU, cold"):
            self.rates.compare(ours, "coffea")
        self.rates.compare("CPU", "RDataFrame")
        self.rates.compare(f"{_SCALED} CPU", "1 CPU")
        if self.rates.cells:
            self.results.add("jobs-costs", self.costs)
            self.results.add("jobs", self.rates)
            print("\nAll results agree with coffea's.")


def parsed(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, help="a folder")
    parser.add_argument("--parts", nargs="+", choices=PARTS)
    parser.add_argument("--processors", nargs="+", help="by default all")
    parser.add_argument("--folder", type=Path, help="keeps the files, and coffea's answers")
    parser.add_argument("--events", type=int, default=1_000_000, help="in each file")
    parser.add_argument("--files", type=int, default=128, help="for the GPU")
    parser.add_argument("--cpu-files", type=int, default=4 * CPU_COUNT, help="for distrag's CPU workers")
    parser.add_argument("--workers", type=int, help="that share the GPU")
    parser.add_argument("--chunksize", type=int, default=1_000_000, help="coffea's")
    parser.add_argument("--agc", help="the Analysis Grand Challenge's folder analyses/cms-open-data-ttbar")
    parser.add_argument("--root-config", help="the path of ROOT's root-config")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--coffea-repeats", type=int, default=3)
    return parser.parse_args(arguments)


def main():
    options = parsed()
    os.environ["PYTHONWARNINGS"] = "ignore:Missing cross-reference"
    warnings.filterwarnings("ignore", "Missing cross-reference")
    if options.agc:
        os.environ["AGC"] = options.agc
    left_out = {
        "datasets",
        *(_NEED_A_GPU if probe.obstacle() else ()),
        *([] if options.root_config else ["rdataframe"]),
    }
    possible = [part for part in PARTS if part not in left_out]
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as clusters:
        benchmark = Benchmark(options, options.folder or Path(temporary), clusters)
        for part in options.parts or possible:
            getattr(benchmark, part)()
        benchmark.finish()


if __name__ == "__main__":
    main()
