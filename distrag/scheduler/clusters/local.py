"""Workers on this machine."""

from __future__ import annotations

from typing import Any

from dask.system import CPU_COUNT
from distributed import LocalCluster, Nanny, Worker
from distributed.core import Server

from distrag.gpu import probe
from distrag.scheduler.clusters.options import parameters, refuse_unknown

# A Dask scheduler runs anyone's code, so a local one listens on loopback alone.
_LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
_PASSED_ON = (LocalCluster, Nanny, Worker, Server)


def start(gpus: int | None, workers: int | None, **options: Any) -> Any:
    options = {**_LOOPBACK, **options}
    if gpus == 0 or (gpus is None and not probe.count()):
        return _on_cpus(workers, options)
    if probe.obstacle():
        raise RuntimeError(f"GPU workers cannot start: {probe.obstacle()}; gpus=0 starts CPU workers")
    if gpus is not None and gpus > probe.count():
        raise ValueError(f"gpus={gpus}, but only {probe.count()} can be seen")
    from distrag.scheduler.clusters import cuda  # noqa: PLC0415 (it loads CUDA)

    refuse_unknown("local", options, parameters(cuda.LocalCUDACluster, *_PASSED_ON), "dask_cuda.LocalCUDACluster")
    return cuda.on_gpus(gpus or probe.count(), workers, options)


def _on_cpus(workers: int | None, options: dict[str, Any]) -> Any:
    refuse_unknown("local", options, parameters(*_PASSED_ON), "distributed.LocalCluster")
    if probe.count() and options.get("processes", True):
        options["env"] = {"CUDA_VISIBLE_DEVICES": "", **options.get("env", {})}
    if not options.get("processes", True) and not options.get("security"):
        options.setdefault("protocol", "tcp://")  # Dask's own choice, inproc, takes no host
    # Reading holds the GIL, so each core gets a process.
    return LocalCluster(n_workers=workers or CPU_COUNT, **{"threads_per_worker": 1, **options})
