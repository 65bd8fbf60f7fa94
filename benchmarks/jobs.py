"""Whole coffea jobs through `distrag.Runner` and `distrag.run`.

python -m benchmarks.jobs processors [--files 64] [--events 100000] [--workers 2] [--folder KEPT]
python -m benchmarks.jobs datasets [--workers 2]

`processors` checks three processors against coffea's `Runner`, and gives their rates. They and their files come from
workloads/ under $DISTRAG_SHARED or ../shared. `datasets` measures what many datasets and many files cost.
"""

import argparse
import importlib
import os
import pickle
import shutil
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import awkward as ak
import hist
import numpy as np
from coffea import processor
from coffea.nanoevents import BaseSchema, NanoAODSchema
from distributed import Client

import distrag
from benchmarks.decoding import workload
from benchmarks.reporting.timing import header, peak_resident, row
from distrag.demo.files import write_events

DATASETS = 4


@contextmanager
def started(workers):
    with distrag.cluster(workers=workers) as cluster, Client(cluster) as client:
        yield client


def seconds_of(function, *args, **kwargs):
    start = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start


def assert_multiple(got, want, factor, where="result"):
    """A value on a bin's edge may move to the next bin."""
    if isinstance(want, dict):
        assert got.keys() == want.keys(), where
        for key in want:
            assert_multiple(got[key], want[key], factor, f"{where}[{key!r}]")
    elif isinstance(want, hist.Hist):
        a, b = got.values(flow=True), want.values(flow=True)
        for k, axis in enumerate(want.axes):
            a = np.take(a, got.axes[k].index(list(axis)), k) if axis.traits.growth else a
        assert np.abs(a - factor * b).sum() <= 1e-3 * factor * np.abs(b).sum(), where
    else:
        np.testing.assert_allclose(got, factor * want, rtol=1e-4, err_msg=where)


def compare_processors(options, folder):
    """The files are copies of one, so coffea's result for one file of each dataset tells that for all."""
    nanoaod, processors = workload(), importlib.import_module("processors")
    paths = nanoaod.write_files(folder, options.files // DATASETS * DATASETS, "lzma", options.events)
    fileset, few = processors.fileset(paths, DATASETS), processors.fileset(paths[:DATASETS], DATASETS)
    instances = {name: processors.PROCESSORS[name]() for name in options.processors}

    def plain(instance):
        kept = folder / f"coffea-{type(instance).__name__}-{options.events}.pickle"
        if not kept.exists():
            run = processor.Runner(processor.FuturesExecutor(workers=DATASETS), schema=NanoAODSchema)
            kept.write_bytes(pickle.dumps(run(few, instance, treename="Events")))
        return pickle.loads(kept.read_bytes())

    with ThreadPoolExecutor(len(instances) if os.cpu_count() >= 16 else 1) as pool:
        answers = pool.map(plain, instances.values())
        with started(options.workers) as client:
            wanted = dict(zip(instances, answers, strict=True))
            runner, events = distrag.Runner(processor.DaskExecutor(client=client)), len(paths) * options.events
            header("processor", "first call, s", "compiling, s", "Runner on new files, M events/s", "run, M events/s")
            for name, instance in instances.items():
                first, cold = seconds_of(runner, fileset, instance, treename="Events")
                compiling = distrag.report().stages.compile.seconds
                nanoaod.renewed(paths)
                again, warm = seconds_of(runner, fileset, instance, treename="Events")
                report = distrag.report()
                apart, other = seconds_of(distrag.run, instance.process, fileset, "Events", schema=NanoAODSchema)
                for got in (first, again, processor.accumulate(apart.values())):
                    assert_multiple(got, wanted[name], len(paths) // DATASETS)
                row(name, cold, compiling, events / warm / 1e6, events / other / 1e6)
                print(report, flush=True)
    print("All results agree with coffea's.")


def spectrum(events):
    about = events.metadata
    pt = ak.flatten(events.Jet_pt[events.MET_pt > 20])
    return {about["dataset"]: hist.Hist.new.Reg(50, 0, 200).Weight().fill(pt, weight=about["xsec"])}


def dealt_out(paths, datasets):
    return {f"set{k}": {"files": paths[k::datasets], "metadata": {"xsec": 1.5 + k}} for k in range(datasets)}


def many_datasets(options, folder):
    paths = [str(folder / f"{k}.root") for k in range(2000)]
    write_events(paths[0], 2000, 0)
    for path in paths[1:]:
        shutil.copyfile(paths[0], path)
    with started(options.workers) as client:
        runner = distrag.Runner(processor.DaskExecutor(client=client), schema=BaseSchema, chunksize=100_000)
        runner(dealt_out(paths[:16], 2), spectrum, treename="Events")
        header("files", "datasets", "seconds", "workers' CPU seconds", "largest worker, MB")
        for files, datasets in [(200, 1), (200, 200), (2000, 1)]:
            before = sum(client.run(time.process_time).values())
            seconds = seconds_of(runner, dealt_out(paths[:files], datasets), spectrum, treename="Events")[1]
            used, peak = sum(client.run(time.process_time).values()) - before, max(client.run(peak_resident).values())
            row(files, datasets, seconds, used, peak / 1e6)
        first_task(runner, paths)


def first_task(runner, paths):
    """The job ends at its first call."""
    fileset = dealt_out([other_name(path, k) for k in range(50) for path in paths], 200)

    def ending(events):
        raise InterruptedError(time.time())

    start, used = time.time(), time.process_time()
    try:
        runner(fileset, ending, treename="Events")
    except Exception as error:
        if not isinstance(error.__cause__, InterruptedError):
            raise
        print(f"200 datasets of 100,000 files: the first call began after {error.__cause__.args[0] - start:.1f} s.")
    used = time.process_time() - used
    print(f"The client and its scheduler took {used:.1f} s of CPU, and at most {peak_resident() / 1e6:,.0f} MB.")


def other_name(path, number):
    return f"{os.path.dirname(path)}{'/.' * number}/{os.path.basename(path)}"


def main():
    parts = {"processors": compare_processors, "datasets": many_datasets}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--files", type=int, default=64)
    parser.add_argument("--events", type=int, default=100_000, help="in each file")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--folder", type=Path, help="keeps the files, and coffea's results")
    parser.add_argument("--processors", nargs="+", default=["central_jets", "dileptons", "top_pairs"])
    options = parser.parse_args()
    os.environ["PYTHONWARNINGS"] = "ignore:Missing cross-reference"
    warnings.filterwarnings("ignore", "Missing cross-reference")
    with tempfile.TemporaryDirectory() as temporary:
        parts[options.part](options, options.folder or Path(temporary))


if __name__ == "__main__":
    main()
