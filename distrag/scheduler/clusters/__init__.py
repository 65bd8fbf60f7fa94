"""Standard Dask clusters, set up for distrag."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from distrag.scheduler.clusters.options import count

_KINDS = ("local", "slurm", "kubernetes")
_SET_BY_DISTRAG = ("n_workers", "CUDA_VISIBLE_DEVICES")


def cluster(kind: str = "local", *, gpus: int | None = None, workers: int | None = None, **options: Any) -> Any:
    """A Dask cluster to give to `distributed.Client`. Options that are not named here go to the cluster's own class.

    "local" starts up to six workers on each GPU, as far as cores and memory allow, or one on each CPU core if there
    is no GPU or `gpus` is 0. `workers` gives their number in all.

    "slurm" gives a `SLURMCluster` and "kubernetes" a `KubeCluster`, with a worker on each of `gpus` GPUs, or with
    that many CPU `workers` if `gpus` is 0. On "slurm", `workers` may be a multiple of `gpus`, and then they share the
    GPUs. Both take `cores` and `memory` for each job or pod, `image`, `env`, `threads_per_worker` and
    `worker_extra_args`. "slurm" also takes `gpus_per_node`, `gpu_type`, `queue`, `account` and `walltime`.
    "kubernetes" also takes `namespace`, `volumes`, `node_selector`, `pod_spec`, `network_policy` and
    `operator_namespace`.
    """
    if kind not in _KINDS:
        raise ValueError(f"kind must be one of {', '.join(map(repr, _KINDS))}, not {kind!r}")
    gpus = None if gpus is None else count("gpus", gpus, least=0)
    workers = None if workers is None else count("workers", workers)
    for option in _SET_BY_DISTRAG:
        if option in options:
            raise TypeError(f"distrag.cluster takes gpus= and workers= instead of {option}=")
    from distrag.scheduler.tls import separate_connections  # noqa: PLC0415 (it imports Tornado)

    separate_connections()
    return import_module(f"{__name__}.{kind}").start(gpus, workers, **options)
