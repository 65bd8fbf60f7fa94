"""Runs the queries on a local cluster, prints their rates and draws their histograms."""

from __future__ import annotations

import logging
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import hist.dask
import uproot
from distributed import Client
from matplotlib.figure import Figure
from tqdm import tqdm

import distrag
from distrag.cpu import toolchain
from distrag.demo import adl
from distrag.demo.files import write_events
from distrag.gpu import probe

FILE_EVENTS = 500_000
BRANCHES = [
    "MET_pt",
    "MET_phi",
    "Muon_charge",
    "Electron_charge",
    *(f"{name}_{field}" for name in adl.MULTIPLICITY for field in ("pt", "eta", "phi", "mass")),
]
TITLES = {
    "q1": "missing transverse energy",
    "q2": "jet pT",
    "q3": "pT of central jets",
    "q4": "MET with two jets over 40 GeV",
    "q5": "MET with a muon pair near the Z",
    "q6": "pT of the trijet nearest the top mass",
    "q7": "sum of pT of isolated jets",
    "q8": "transverse mass with a third lepton",
}


class BadInput(Exception):
    """A file that the demo cannot use; the text says why."""


def _entries(path: Path) -> int:
    if not path.is_file():
        raise BadInput(f"{path} is not a file")
    try:
        with uproot.open(path) as file:
            if "Events" not in file:
                raise BadInput(
                    f"{path} has no tree named Events; it holds {', '.join(file.keys(cycle=False)) or 'nothing'}"
                )
            missing = sorted(set(BRANCHES) - set(file["Events"].keys()))
            if missing:
                raise BadInput(f"{path} is not NanoAOD: it lacks {', '.join(missing)}")
            return int(file["Events"].num_entries)
    except (OSError, ValueError, uproot.DeserializationError) as error:
        raise BadInput(f"{path} cannot be read as a ROOT file: {' '.join(str(error).split())}") from error


def _generate(client: Client, folder: Path, events: int) -> list[Path]:
    sizes = [min(FILE_EVENTS, events - start) for start in range(0, events, FILE_EVENTS)]
    jobs = [client.submit(write_events, folder / f"events-{seed}.root", size, seed) for seed, size in enumerate(sizes)]
    return [job.result() for job in tqdm(jobs, "writing events", unit="file", leave=False, disable=None)]


def _draw(histograms: dict[str, hist.Hist], path: Path) -> None:
    figure = Figure(figsize=(16, 7), layout="constrained")
    for axes, (name, histogram) in zip(figure.subplots(2, 4).flat, histograms.items(), strict=True):
        axes.stairs(histogram.values(), histogram.axes[0].edges, fill=True)
        axes.set(xlabel="GeV", ylabel="entries", xlim=(0, 200))
        axes.set_title(f"{name.upper()}: {TITLES[name]}", fontsize="medium")
    figure.savefig(path, dpi=100)


def demo(files: Sequence[Path], generated: int, picture: Path, device: str, workers: int | None) -> None:
    if files and not sum(map(_entries, files)):
        raise BadInput("the files hold no events")
    if not picture.absolute().parent.is_dir():
        raise BadInput(f"the folder of {picture} does not exist")
    if device == "gpu" and probe.obstacle():
        raise BadInput(f"--device gpu, but {probe.obstacle()}")
    on_gpu = device != "cpu" and probe.obstacle() is None
    if device == "auto" and probe.count() and not on_gpu:
        print(f"The demo runs on the CPU: {probe.obstacle()}")
    workers = workers or (probe.count() if on_gpu else None)  # these queries have little Python to share out
    fuses = on_gpu or toolchain.compiler() is not None
    if not fuses:  # said once here, instead of in a warning from every query
        print(f"The demo runs in eager Awkward, which is slow: {toolchain.NO_COMPILER}")
    with (
        tempfile.TemporaryDirectory(prefix="distrag-demo-") as folder,
        distrag.cluster(gpus=None if on_gpu else 0, workers=workers, silence_logs=logging.ERROR) as cluster,
        Client(cluster) as client,
        distrag.enable(device, "warn" if fuses else "ignore"),
    ):
        events = distrag.read(files or _generate(client, Path(folder), generated), "Events")
        total = len(events)
        where = f"{len(cluster.workers)} {'GPU' if on_gpu else 'CPU'} worker(s)"
        print(f"{total:,} events in {events.npartitions} partition(s), on {where}")
        histograms, rows = {}, []
        for name, query in tqdm(adl.QUERIES.items(), "queries", unit="query", leave=False, disable=None):
            lazy, seconds = hist.dask.Hist.new.Reg(100, 0, 200).Double().fill(query(events)), []
            for _ in range(2):
                start = time.perf_counter()
                histograms[name] = lazy.compute()
                seconds.append(time.perf_counter() - start)
            filled = int(histograms[name].sum(flow=True))
            times = f"{seconds[0]:>10.2f}{seconds[1]:>10.2f}{total / seconds[1]:>14,.0f}"
            rows.append(f"{name.upper():6}{TITLES[name]:39}{filled:>12,}{times}")
    print(f"{'query':45}{'entries':>12}{'first, s':>10}{'again, s':>10}{'events/s':>14}", *rows, sep="\n")
    _draw(histograms, picture)
    print(f"Times include reading the files; a first run may also compile. The histograms are in {picture}")
