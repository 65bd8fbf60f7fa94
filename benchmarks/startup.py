"""Fixed costs: the import, a query's first result in a new process, and a cached call on few events."""

import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.reporting.timing import first_and_warm, hardware, in_a_new_process, timed

FEW = 1000


def call_of(name, device, pure=False):
    from benchmarks import adl

    columns = adl.generate(FEW)
    if device == "gpu":
        import cupy as cp

        columns = adl.moved(columns, cp.asarray)
    return partial(adl.fused(name, device, pure), adl.as_events(columns, own_offsets=True))


def measure(name, device):
    """In a new process. CUDA is started and the events are in place before the first call is timed."""
    start = time.perf_counter()
    import distrag  # noqa: F401

    imported = time.perf_counter() - start
    return {"import": imported, "first": first_and_warm(call_of(name, device), 0)[2]}


def fixed_costs(results, queries, device):
    from benchmarks.reporting.results import Table

    table = Table(f"Fixed costs on {hardware(device)}, with {FEW:,} resident events")
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(max(os.cpu_count() // 2, 1)) as pool:

        def started(name):
            return in_a_new_process("benchmarks.startup", os.path.join(folder, name), name, device)

        for column in ("empty cache, s", "disk cache, s"):
            for name, run in zip(queries, pool.map(started, queries), strict=True):
                table.put(name, "import, s", run["import"])
                table.put(name, column, run["first"])
    for name in queries:
        table.put(name, "cached call, µs", 1e3 * timed(call_of(name, device), 500)[1])
        table.put(name, "with pure=True, µs", 1e3 * timed(call_of(name, device, pure=True), 500)[1])
    results.add(f"{device}-fixed-costs", table)


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
