"""The demo's eight queries on a cluster that the job has started. Put your own analysis in its place.

python demo.py [--events N]
"""

import argparse

import awkward as ak
import dask
import dask_awkward as dak
import hist.dask
from distributed import Client

import distrag
from distrag.demo import adl

PARTITION_EVENTS = 500_000


def histograms(count: int, step: int = PARTITION_EVENTS) -> dict[str, hist.dask.Hist]:
    """The workers generate the events, so they need no shared files."""
    sizes = [min(step, count - start) for start in range(0, count, step)]
    types = ak.to_backend(adl.events(1), "typetracer")
    events = dak.from_map(adl.events, sizes, range(len(sizes)), meta=types)
    return {name: hist.dask.Hist.new.Reg(100, 0, 200).Double().fill(q(events)) for name, q in adl.QUERIES.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Run the demo's queries on the cluster at DASK_SCHEDULER_ADDRESS.")
    parser.add_argument("--events", type=int, default=20_000_000)
    count = parser.parse_args().events
    if count < 1:
        parser.error("--events must be at least 1")
    # The sbatch script and the Kubernetes operator both set DASK_SCHEDULER_ADDRESS, which Client reads.
    with Client(), distrag.enable():
        for name, histogram in dask.compute(histograms(count))[0].items():
            print(f"{name}: {histogram.sum(flow=True):.0f} entries")
