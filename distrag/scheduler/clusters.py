"""Standard Dask clusters, set up for distrag."""

from __future__ import annotations

import operator
from typing import Any

from distrag.gpu import probe

# A Dask scheduler runs anyone's code, so a local one listens on loopback alone.
_LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def _count(name: str, value: Any, least: int) -> int | None:
    if value is not None and (isinstance(value, bool) or not hasattr(value, "__index__") or value < least):
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
    return None if value is None else operator.index(value)


def cluster(kind: str = "local", *, gpus: int | None = None, workers: int | None = None, **options: Any) -> Any:
    """A Dask cluster to give to `distributed.Client`. Other options go to the cluster's own class.

    "local" starts a worker on each GPU, or on each CPU core if there is no GPU or `gpus` is 0. More `workers`
    than `gpus` share them.
    """
    if kind != "local":
        raise ValueError(f"kind must be 'local', not {kind!r}")
    gpus, workers = _count("gpus", gpus, 0), _count("workers", workers, 1)
    for option in ("n_workers", "CUDA_VISIBLE_DEVICES"):
        if option in options:
            raise TypeError(f"distrag.cluster takes gpus= and workers= instead of {option}=")
    if gpus == 0 or (gpus is None and not probe.count()):
        return _on_cpus(workers, {**_LOOPBACK, **options})
    if probe.obstacle():
        raise RuntimeError(f"GPU workers cannot start: {probe.obstacle()}; gpus=0 starts CPU workers")
    if gpus is not None and gpus > probe.count():
        raise ValueError(f"gpus={gpus}, but only {probe.count()} can be seen")
    from distrag.scheduler.cuda_cluster import on_gpus  # noqa: PLC0415 (it loads CUDA)

    return on_gpus(gpus or probe.count(), workers, {**_LOOPBACK, **options})


def _on_cpus(workers: int | None, options: dict[str, Any]) -> Any:
    from dask.system import CPU_COUNT  # noqa: PLC0415
    from distributed import LocalCluster  # noqa: PLC0415 (it is slow to import)

    if probe.count() and options.get("processes", True):
        options["env"] = {"CUDA_VISIBLE_DEVICES": "", **options.get("env", {})}
    # Reading holds the GIL, so each core gets a process.
    return LocalCluster(n_workers=workers or CPU_COUNT, **{"threads_per_worker": 1, **options})
