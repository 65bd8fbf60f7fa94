"""What many datasets and many files cost a job, apart from their events."""

import os
import shutil
import time

import awkward as ak
import hist
from coffea import processor
from coffea.nanoevents import BaseSchema

import distrag
from benchmarks.clusters import client_of
from benchmarks.jobs.passes import seconds_of
from benchmarks.reporting.timing import header, peak_resident, row
from distrag.demo.files import write_events


def spectrum(events):
    about = events.metadata
    pt = ak.flatten(events.Jet_pt[events.MET_pt > 20])
    return {about["dataset"]: hist.Hist.new.Reg(50, 0, 200).Weight().fill(pt, weight=about["xsec"])}


def dealt_out(paths, datasets):
    return {f"set{k}": {"files": paths[k::datasets], "metadata": {"xsec": 1.5 + k}} for k in range(datasets)}


def many_datasets(folder, workers):
    paths = [str(folder / f"{k}.root") for k in range(2000)]
    write_events(paths[0], 2000, 0)
    for path in paths[1:]:
        shutil.copyfile(paths[0], path)
    with client_of(gpus=0, workers=workers) as client:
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
