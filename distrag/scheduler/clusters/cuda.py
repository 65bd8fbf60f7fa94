"""dask-cuda's local cluster, able to put several workers on one GPU."""

from __future__ import annotations

import os
from typing import Any

from distrag.gpu.probe import how_to_install

try:
    import dask_cuda
except ImportError as error:
    raise RuntimeError(f"GPU workers need dask-cuda ({error}); {how_to_install()}, or pass gpus=0") from error


class LocalCUDACluster(dask_cuda.LocalCUDACluster):  # type: ignore[misc]
    """Once every GPU has a worker, further workers take the GPUs in turn."""

    def new_worker_spec(self) -> dict[Any, Any]:
        devices, taken = self.cuda_visible_devices, self.worker_spec
        if set(devices) - set(taken):
            return {name: self._with_users_options(spec) for name, spec in super().new_worker_spec().items()}
        names = (f"{device}-{turn}" for turn in range(1, len(taken) + 1) for device in devices)
        k, name = next((k, name) for k, name in enumerate(names) if name not in taken)
        return {name: taken[devices[k % len(devices)]]}

    def _with_users_options(self, spec: dict[str, Any]) -> dict[str, Any]:
        """dask-cuda puts its own variables and plugins in place of those that it was given."""
        given, own = self.new_spec["options"], spec["options"]
        own["env"] = {**(given.get("env") or {}), **own["env"]}
        own["plugins"] = [*own["plugins"], *(given.get("plugins") or ())]
        return spec


def on_gpus(gpus: int, workers: int, options: dict[str, Any]) -> Any:
    if "CUDA_VISIBLE_DEVICES" in (options.get("env") or {}):
        raise ValueError("each worker gets its own CUDA_VISIBLE_DEVICES; to choose the GPUs, set it for this process")
    visible = (
        os.environ["CUDA_VISIBLE_DEVICES"].split(",") if "CUDA_VISIBLE_DEVICES" in os.environ else map(str, range(gpus))
    )
    return LocalCUDACluster(CUDA_VISIBLE_DEVICES=",".join(list(visible)[:gpus]), n_workers=workers, **options)
