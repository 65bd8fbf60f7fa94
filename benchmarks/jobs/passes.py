"""Times whole jobs, from the call to the merged result, and checks each result."""

import statistics
import threading
import time
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import dask
from coffea import processor
from coffea.nanoevents import NanoAODSchema, NanoEventsFactory

import distrag
from benchmarks.reporting.timing import peak_resident

_SAMPLING_SECONDS = 0.05
_WARMING_EVENTS = 10_000


def seconds_of(function, *args, **kwargs):
    start = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start


@contextmanager
def watching_gpu(samples):
    """Notes the share of the time in which kernels ran, and the bytes in use, as the driver reports them."""
    import pynvml

    pynvml.nvmlInit()
    gpu, done = pynvml.nvmlDeviceGetHandleByIndex(0), threading.Event()

    def watch():
        while not done.wait(_SAMPLING_SECONDS):
            busy = pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu
            samples.append((busy, pynvml.nvmlDeviceGetMemoryInfo(gpu).used))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _peak_since_last_asked():
    peak = peak_resident()
    Path("/proc/self/clear_refs").write_text("5")
    return peak


class Pass(NamedTuple):
    """One job. `cpu_seconds` and `peak_bytes` are sums over the workers. A peer's job has no `report`."""

    seconds: float
    events: int
    cpu_seconds: float
    peak_bytes: int | None = None
    report: object = None
    gpu_samples: list | None = None

    @property
    def rate(self):
        """In million events a second."""
        return self.events / self.seconds / 1e6


class Passes:
    """Jobs of a workload on a running cluster, each over files that no process has seen."""

    def __init__(self, workload, client, on_gpu=False):
        self.workload, self.client, self._on_gpu = workload, client, on_gpu

    def _timed(self, job, paths):
        client, samples = self.client, []
        client.run(_peak_since_last_asked)
        before = sum(client.run(time.process_time).values())
        if self._on_gpu:
            with watching_gpu(samples):
                result, seconds = seconds_of(job)
        else:
            result, seconds = seconds_of(job)
        used = sum(client.run(time.process_time).values()) - before
        peak = sum(client.run(_peak_since_last_asked).values())
        return result, Pass(seconds, len(paths) * self.workload.events, used, peak, gpu_samples=samples)

    def _through(self, runner, name, files):
        instance, paths = self.workload.processors[name](), self.workload.new_files(files)
        fileset = self.workload.fileset(paths)
        result, found = self._timed(lambda: runner(fileset, instance, treename="Events"), paths)
        self.workload.check(name, result, files)
        return found

    def _executor(self):
        return processor.DaskExecutor(client=self.client, status=False)

    def by_distrag(self, name, files):
        found = self._through(distrag.Runner(self._executor(), schema=NanoAODSchema), name, files)
        return found._replace(report=distrag.report())

    def by_coffea(self, name, files, chunksize):
        runner = processor.Runner(self._executor(), schema=NanoAODSchema, chunksize=chunksize, metadata_cache={})
        return self._through(runner, name, files)

    def import_processor(self, name):
        """Part of coffea compiles with Numba when it is imported, for either side."""
        self.client.run(import_module, type(self.workload.processors[name]()).__module__)

    def warm_coffea_up(self, name):
        """Each worker imports what the processor needs, and compiles its Numba functions."""
        instance, (path,) = self.workload.processors[name](), self.workload.new_files(1)
        about = {"dataset": "warming", **self.workload.fileset([path])["sample0"]["metadata"]}

        def call(instance):
            options = {"entry_stop": _WARMING_EVENTS, "metadata": about}
            instance.process(NanoEventsFactory.from_root({path: "Events"}, mode="virtual", **options).events())

        workers, sent = self.client.nthreads(), self.client.scatter(instance, broadcast=True, hash=False)
        self.client.gather([self.client.submit(call, sent, workers=[each], pure=False) for each in workers])

    def in_dask_mode(self, name, files):
        """One graph for all the files. Building it counts."""
        instance, paths = self.workload.processors[name](), self.workload.new_files(files)

        def job():
            with dask.config.set(scheduler=self.client), distrag.enable():
                events = NanoEventsFactory.from_root(dict.fromkeys(paths, "Events"), mode="dask").events()
                return dask.compute(instance.process(events))[0]

        result, found = self._timed(job, paths)
        self.workload.check(name, result, files, datasets=1)
        return found._replace(report=distrag.report())


def median_of(passes, label):
    """The pass with the median time, or the slower of the two in the middle."""
    print(f"{label}: {', '.join(f'{each.seconds:.2f}' for each in passes)} s", flush=True)
    return statistics.median_high(passes)
