"""How every benchmark times and reports."""

import json
import os
import platform
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path


def timed(function, repeats=7, between=lambda: None):
    """The result and the median of `repeats` warm runs, in ms. `between` is not timed."""
    return first_and_warm(function, repeats, between)[:2]


def first_and_warm(function, repeats, between=lambda: None):
    """As `timed`, and also the first run's time, in s."""
    times = []
    for _ in range(1 + repeats):
        between()
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return result, 1e3 * statistics.median(times[1:] or times), times[0]


def timed_on_gpu(function, repeats=15):
    """As `timed`, between CUDA events around the whole call."""
    import cupy as cp

    result = function()
    times = []
    for _ in range(repeats):
        start, stop = cp.cuda.Event(), cp.cuda.Event()
        start.record()
        function()
        stop.record()
        stop.synchronize()
        times.append(cp.cuda.get_elapsed_time(start, stop))
    return result, statistics.median(times)


def in_a_new_process(module, kernel_cache, *arguments):
    """Runs a module with this folder as its kernel cache, and none of CUDA's own. Gives the JSON that it prints."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    environment = {**os.environ, "DISTRAG_CACHE_DIR": str(kernel_cache), "CUDA_CACHE_DISABLE": "1"}
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def copy_bandwidth():
    """In bytes a ms, counting reads and writes."""
    import cupy as cp

    source, target = cp.random.random(1 << 28, cp.float32), cp.empty(1 << 28, cp.float32)
    copy = partial(target.data.copy_from_device_async, source.data, source.nbytes, cp.cuda.get_current_stream())
    return 2 * source.nbytes / timed_on_gpu(copy)[1]


def hardware(device):
    if device == "gpu":
        import cupy as cp

        return cp.cuda.runtime.getDeviceProperties(0)["name"].decode()
    described = Path("/proc/cpuinfo")
    lines = described.read_text().splitlines() if described.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())


def peak_resident():
    """This process's largest resident size, in bytes."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def _text(cell):
    if isinstance(cell, float):
        return f"{cell:,.{0 if cell >= 100 else 1 if cell >= 10 else 2}f}"
    return "" if cell is None else str(cell)


def row(*cells):
    """One line of a Markdown table."""
    print("| " + " | ".join(map(_text, cells)) + " |", flush=True)


def header(*names):
    row(*names)
    row(*["---"] * len(names))
