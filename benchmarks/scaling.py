"""Strong and weak scaling over GPUs or CPU workers. Every answer is checked.

python -m benchmarks.scaling cpu|gpu --workers 1 2 4 8 [--workloads files resident] [--kinds weak]

One cluster starts with the most workers, and loses some after each round. Work comes in equal parts: weak scaling
gives each worker `--parts` of them, and strong scaling shares out what the most workers get.
"""

import argparse
import gc
import json
import logging
import tempfile
from functools import cache, partial
from pathlib import Path

import awkward as ak
import dask_awkward as dak
import hist.dask
import numpy as np
from distributed import Client, wait

import distrag
from benchmarks.adl import filled
from benchmarks.clusters import give_own_cores, settle
from benchmarks.reporting.results import assert_agree
from benchmarks.reporting.timing import hardware, header, row, timed
from distrag.demo import adl
from distrag.demo.files import write_events

WIDTH, STENCIL_STEPS = 1024, 8


class Inputs:
    """One part of each kind, and any number of copies of it as a collection."""

    def __init__(self, options, folder):
        self.options, self.folder = options, folder
        self.events, self.rows = int(options.events), int(options.rows)
        self.eager = cache(lambda: adl.events(self.events))

    def files(self, parts):
        paths = [self.folder / f"{k}.root" for k in range(parts)]
        if not paths[0].exists():
            write_events(paths[0], self.events, 0)
        for path in paths[1:]:
            if not path.exists():
                path.hardlink_to(paths[0])
        return distrag.read(list(map(str, paths)), "Events", step_size=self.events)

    def matrix(self, parts):
        """Made by a kernel, and kept on the workers."""
        meta = ak.Array(noise(1).layout.to_typetracer(forget_length=True))
        divisions = tuple(range(0, (parts + 1) * self.rows, self.rows))
        source = dak.from_map(noise, [self.rows] * parts, meta=meta, divisions=divisions)
        backend = "cupy" if self.options.device == "gpu" else "numpy"
        matrix = np.sqrt(source).to_dask_array().to_backend(backend).persist()
        wait(matrix)
        return matrix


def noise(rows):
    return ak.from_numpy(np.random.default_rng(0).random((rows, WIDTH), np.float32), regulararray=True)


# A workload takes the inputs and gives two functions. One prepares a run over some parts, and the other checks it.


def query(inputs, keep):
    function = adl.QUERIES[inputs.options.query]
    want = filled(function, inputs.eager()).values(flow=True)

    def prepare(parts):
        values = function(keep(inputs.files(parts)))
        return hist.dask.Hist.new.Reg(100, 0, 200).Double().fill(values).compute

    return prepare, lambda got, parts: assert_agree(parts * want, got.values(flow=True), inputs.options.query)


def monte_carlo(inputs):
    """As examples/monte_carlo.py, on resident events."""

    def migrations(true_pt, measured_pt):
        truly, seemingly = (ak.sum(pt > 60, axis=1) >= 2 for pt in (true_pt, measured_pt))
        return ak.sum(truly), ak.sum(seemingly & ~truly), ak.sum(truly & ~seemingly)

    def prepare(parts):
        pt = distrag.persist(inputs.files(parts)).Jet_pt
        return partial(
            distrag.compute, *migrations(pt, distrag.random(pt, "normal", seed=1, loc=pt, scale=np.sqrt(pt)))
        )

    jets = inputs.eager().Jet_pt
    flat, earlier = ak.flatten(jets).to_numpy(), {}
    want = np.array(migrations(jets, ak.unflatten(np.random.default_rng(1).normal(flat, np.sqrt(flat)), ak.num(jets))))

    def check(got, parts):
        assert got[0] == parts * want[0]
        assert np.all(abs(np.array(got) / parts - want) <= 6 * np.sqrt(2 * want)), f"{got} against {parts} x {want}"
        assert got == earlier.setdefault(parts, got), "the number of workers changed the random numbers"

    return prepare, check


def smoothed(block):
    for _ in range(STENCIL_STEPS):
        block = (block + sum(np.roll(block, step, axis) for step in (-1, 1) for axis in (0, 1))) / 5
    return block


def stencil(inputs):
    """The edges wrap around, so each copy of a part ends as that part would alone."""
    want = (smoothed(np.sqrt(noise(inputs.rows).to_numpy())) ** 2).sum(axis=0, dtype=np.float64)

    def prepare(parts):
        image = inputs.matrix(parts)
        image = image.map_overlap(smoothed, depth={0: STENCIL_STEPS, 1: 0}, boundary="periodic", meta=image)
        return (image**2).sum(axis=0, dtype=np.float64).to_backend("numpy").compute

    return prepare, lambda got, parts: np.testing.assert_allclose(got, parts * want, rtol=1e-6)


def matrix_product(inputs):
    block = np.sqrt(noise(inputs.rows).to_numpy())
    want = block.T @ block

    def prepare(parts):
        matrix = inputs.matrix(parts)
        return (matrix.T @ matrix).to_backend("numpy").compute

    return prepare, lambda got, parts: np.testing.assert_allclose(got, parts * want, rtol=1e-3)


WORKLOADS = {
    "files": partial(query, keep=lambda events: events),
    "resident": partial(query, keep=distrag.persist),
    "monte-carlo": monte_carlo,
    "stencil": stencil,
    "matrix-product": matrix_product,
}


def measure(client, workloads, counts, options):
    """{(workload, workers, parts): ms}"""
    times = {}
    for workers in counts[::-1]:
        if spare := list(client.nthreads())[workers:]:
            client.retire_workers(spare)
        assert len(client.nthreads()) == workers
        for name, (prepare, check) in workloads.items():
            for parts in {parts_for(kind, workers, counts, options) for kind in options.kinds}:
                got, times[name, workers, parts] = timed(prepare(parts), options.repeats, partial(settle, client))
                check(got, parts)
                print(f"{name}, {workers} worker(s), {parts} parts: {times[name, workers, parts]:.0f} ms", flush=True)
                gc.collect()  # frees the resident data
                settle(client)
    return times


def parts_for(kind, workers, counts, options):
    return options.parts * (workers if kind == "weak" else counts[-1])


def positive(text):
    if float(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(float(text))


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", choices=("cpu", "gpu"))
    parser.add_argument("--workers", nargs="+", type=positive, default=[1, 2], help="on GPUs, one for each")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--kinds", nargs="+", choices=("weak", "strong"), default=["weak", "strong"])
    parser.add_argument("--cores", type=positive, default=1, help="for each local CPU worker")
    parser.add_argument("--query", choices=adl.QUERIES, default="q5")
    parser.add_argument("--parts", type=positive, default=16, help="for each worker")
    parser.add_argument("--events", type=positive, default=500_000, help="in a part")
    parser.add_argument("--rows", type=positive, help=f"in a dense part, each of {WIDTH} float32")
    parser.add_argument("--repeats", type=positive, default=3)
    parser.add_argument("--folder", help="for the files; every worker must see it")
    parser.add_argument(
        "--cluster", type=json.loads, default={}, help="""options for distrag.cluster, as in '{"gpus": 1}'"""
    )
    options = parser.parse_args()
    options.rows = options.rows or (32768 if options.device == "gpu" else 2048)
    return options


def main():
    options = parse()
    device, counts = options.device, sorted(set(options.workers))
    setup = {"kind": "local", "gpus": counts[-1] * (device == "gpu"), "workers": counts[-1], **options.cluster}
    is_local = setup["kind"] == "local"
    with (
        tempfile.TemporaryDirectory(dir=options.folder) as folder,
        distrag.cluster(**{"silence_logs": logging.ERROR, **setup}) as cluster,
        Client(cluster) as client,
        distrag.enable(device=device, fallback="raise"),
    ):
        client.wait_for_workers(counts[-1])
        cores = (
            f", {give_own_cores(client, options.cores)} core(s) for each worker" if device == "cpu" and is_local else ""
        )
        inputs = Inputs(options, Path(folder))
        times = measure(client, {name: WORKLOADS[name](inputs) for name in options.workloads}, counts, options)
        (machine,) = client.run(hardware, device).values()

    print(f"{machine}{cores}; a part is {options.events:,} events or {options.rows:,} x {WIDTH} numbers")
    print(f"the query is {options.query.upper()}; times in ms; efficiency against {counts[0]} worker(s)\n")
    header("workload", "scaling", "workers", "parts", "time", "efficiency")
    for name in options.workloads:
        for kind in options.kinds:
            sizes = {workers: parts_for(kind, workers, counts, options) for workers in counts}
            rates = {workers: parts / workers / times[name, workers, parts] for workers, parts in sizes.items()}
            for workers, parts in sizes.items():
                row(name, kind, workers, parts, times[name, workers, parts], f"{rates[workers] / rates[counts[0]]:.0%}")


if __name__ == "__main__":
    main()
