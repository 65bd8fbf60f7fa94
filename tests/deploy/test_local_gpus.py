"""dask-cuda's real local cluster, with a mock of the driver's management library."""

import os

import dask
import pytest
from distributed import Client, WorkerPlugin


class Mark(WorkerPlugin):
    def setup(self, worker):
        worker.is_marked = True


def what_it_has(dask_worker):
    return os.environ.get("ANALYSIS"), os.environ["CUDA_VISIBLE_DEVICES"], dask_worker.is_marked


def test_each_worker_gets_the_users_variables_and_plugins(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("RAPIDS_NO_INITIALIZE", "")  # dask-cuda sets it
    with dask.config.set(dask.config.config.copy()):
        from distrag.scheduler.clusters import cuda

        options = {"host": "127.0.0.1", "dashboard_address": None, "env": {"ANALYSIS": "top"}, "plugins": [Mark()]}
        with cuda.on_gpus(1, 2, options) as cluster, Client(cluster) as client:
            assert list(client.run(what_it_has).values()) == [("top", "0", True)] * 2
    with pytest.raises(ValueError, match="its own CUDA_VISIBLE_DEVICES"):
        cuda.on_gpus(1, 1, {"env": {"CUDA_VISIBLE_DEVICES": "1"}})
