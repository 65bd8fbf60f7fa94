"""What a worker is given, whether it runs in a batch job or in a pod."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from distrag.scheduler.clusters.options import count, mapping

# One process feeds a GPU, and it reads and decompresses with a thread on each of its cores.
CORES_PER_GPU = 8
BYTES_PER_CORE = 4 * 2**30


def initial_workers(gpus: int | None, workers: int | None) -> int:
    if gpus and workers and gpus != workers:
        raise ValueError(
            f"gpus={gpus} starts {gpus} workers, not workers={workers}: only a local cluster shares GPUs; "
            "leave workers out, or pass gpus=0 for CPU workers"
        )
    return gpus or workers or 0


@dataclass(frozen=True)
class Worker:
    on_gpu: bool
    cores: int

    @property
    def module(self) -> str:
        return "dask_cuda.cli" if self.on_gpu else "distributed.cli.dask_worker"

    def threads(self, given: Any) -> int:
        if given is not None:
            return count("threads_per_worker", given)
        return 1 if self.on_gpu else self.cores

    def environment(self, given: Any) -> dict[str, str]:
        """A worker cannot tell its share of a node's cores, and must leave alone GPUs that it did not ask for."""
        variables = mapping("env", {} if given is None else given)
        for name in variables:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise ValueError(f"env must be a dict of environment variables, and {name!r} cannot name one")
        hidden = {} if self.on_gpu else {"CUDA_VISIBLE_DEVICES": ""}
        return {"DASK_DISTRAG__READ_THREADS": str(self.cores), **hidden, **variables}
