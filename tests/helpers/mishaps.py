"""A query with a known answer, and things that go wrong on the worker that reads one of its partitions."""

from functools import cache, partial

import awkward as ak
import dask_awkward as dak
import hist
import hist.dask
import numpy as np

import distrag
from distrag.cpu.device import Cpu
from distrag.demo import adl
from distrag.demo.files import write_events
from distrag.gpu import health

ROWS, PARTITIONS = 2000, 12


def part(number):
    return adl.events(ROWS, number)[["MET_pt", "Jet_pt"]]


def _load(mishap, number):
    mishap(number)
    return part(number)


def nothing(number):
    pass


def generated(mishap=nothing, partitions=PARTITIONS):
    meta = ak.Array(part(0).layout.to_typetracer(forget_length=True))
    return dak.from_map(partial(_load, mishap), range(partitions), meta=meta)


def read(folder):
    """The same events as `generated`."""
    paths = [folder / f"{number}.root" for number in range(PARTITIONS)]
    for number, path in enumerate(paths):
        if not path.exists():
            write_events(path, ROWS, number)
    return distrag.read(list(map(str, paths)), step_size=ROWS)


def query(events, cut=40):
    kind = hist.dask.Hist if isinstance(events, dak.Array) else hist.Hist
    return kind.new.Reg(50, 0, 100).Int64().fill(events.MET_pt[ak.sum(events.Jet_pt > cut, axis=1) >= 2])


def counts(events, cut=40, **options):
    return distrag.compute(query(events, cut), fallback="raise", **options)[0].values(flow=True).tolist()


@cache
def expected(cut=40, partitions=PARTITIONS):
    return sum(query(part(k), cut).values(flow=True) for k in range(partitions)).tolist()


def poison(device):
    """Every later kernel of this process fails. On the CPU that is a stand-in for what a GPU does."""
    if device == "gpu":
        import cupy as cp

        stray = cp.RawKernel('extern "C" __global__ void stray(long long at) { *(int*)at = 1; }', "stray")
        stray((1,), (1,), (np.int64(8),))
        try:
            cp.cuda.runtime.deviceSynchronize()
        except cp.cuda.runtime.CUDARuntimeError:
            return
        raise AssertionError("writing to address 8 did no harm")

    def fail(*_):
        raise RuntimeError("cudaErrorIllegalAddress")

    Cpu.execute, health.sticky_error = fail, lambda: "an illegal memory access (CUDA error 700)"
