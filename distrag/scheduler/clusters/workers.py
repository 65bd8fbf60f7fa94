"""What a worker is given, whether it runs in a batch job or in a pod."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from distrag.scheduler.clusters.options import count, mapping

# A GPU's workers read and decompress with a thread on each of their cores.
CORES_PER_GPU, LEAST_CORES_PER_GPU_WORKER = 8, 2
BYTES_PER_CORE = 4 * 2**30


@dataclass(frozen=True)
class Worker:
    """One worker process, with its share of a job's or a pod's cores."""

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
