"""Workers on this machine."""

from __future__ import annotations

from typing import Any

from dask.system import CPU_COUNT
from distributed import LocalCluster, Nanny, Worker
from distributed.core import Server
from distributed.system import MEMORY_LIMIT

from distrag.gpu import probe
from distrag.scheduler.clusters.options import parameters, refuse_unknown
from distrag.scheduler.clusters.workers import LEAST_CORES_PER_GPU_WORKER

# A Dask scheduler runs anyone's code, so a local one listens on loopback alone.
_LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
_PASSED_ON = (LocalCluster, Nanny, Worker, Server)
# A job's Python keeps one process busy long before the GPU is. So workers share a GPU, as many as get this much each.
_MOST_ON_A_GPU, _LEAST_GPU_BYTES, _LEAST_HOST_BYTES = 6, 12e9, 8e9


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
    gpus = gpus or probe.count()
    return cuda.on_gpus(gpus, workers or gpus * workers_on_each(gpus), options)


def workers_on_each(gpus: int) -> int:
    """How many workers share each GPU, if this machine's first `gpus` are used."""
    by_gpu = min(map(probe.shareable_bytes, range(gpus))) // _LEAST_GPU_BYTES
    by_host = min(CPU_COUNT // LEAST_CORES_PER_GPU_WORKER, MEMORY_LIMIT // _LEAST_HOST_BYTES) // gpus
    return max(int(min(_MOST_ON_A_GPU, by_gpu, by_host)), 1)


def _on_cpus(workers: int | None, options: dict[str, Any]) -> Any:
    refuse_unknown("local", options, parameters(*_PASSED_ON), "distributed.LocalCluster")
    if probe.count() and options.get("processes", True):
        options["env"] = {"CUDA_VISIBLE_DEVICES": "", **options.get("env", {})}
    if not options.get("processes", True) and not options.get("security"):
        options.setdefault("protocol", "tcp://")  # Dask's own choice, inproc, takes no host
    # Reading holds the GIL, so each core gets a process.
    return LocalCluster(n_workers=workers or CPU_COUNT, **{"threads_per_worker": 1, **options})
