"""Clusters, as far as they need no SLURM or Kubernetes; `make test-deploy` has the rest."""

import os
import subprocess
import sys

import awkward as ak
import dask_awkward as dak
import pytest
import yaml
from distributed import Client

import distrag
from distrag.scheduler.clusters import local
from tests.deploy import workload
from tests.deploy.servers import listening, running


def test_a_local_cluster_started_after_enable_listens_only_on_loopback():
    before = listening(os.getpid())
    with distrag.enable("cpu", "raise"), distrag.cluster(gpus=0, workers=1) as cluster, Client(cluster):
        assert {address.ip for address in listening(os.getpid()) - before} == {"127.0.0.1"}
        assert ak.sum(dak.from_awkward(ak.Array([[1, 2], [], [3]]), 2) * 2).compute() == 12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"queue": "gpu"}, "no option 'queue'"),
        ({"memory_limt": "1GB"}, "did you mean 'memory_limit'"),
        ({"n_workers": 2}, "workers= instead"),
    ],
)
def test_unknown_local_options(options, message):
    with pytest.raises(TypeError, match=message):
        distrag.cluster(gpus=0, **options)


@pytest.mark.parametrize(
    ("gpus", "cores", "host_gb", "workers"),
    [
        ([80], 16, 128, 6),
        ([80] * 4, 16, 512, 2),
        ([80, 24], 64, 512, 2),
        ([80], 16, 16, 2),
        ([6], 16, 64, 1),
        ([0], 16, 64, 1),
    ],
)
def test_workers_share_a_gpu_as_far_as_its_machine_has_room(monkeypatch, gpus, cores, host_gb, workers):
    monkeypatch.setattr(local.probe, "shareable_bytes", lambda number: gpus[number] * 10**9)
    monkeypatch.setattr(local, "CPU_COUNT", cores)
    monkeypatch.setattr(local, "MEMORY_LIMIT", host_gb * 10**9)
    assert local.workers_on_each(len(gpus)) == workers


@pytest.mark.parametrize(("kind", "library"), [("slurm", "dask_jobqueue"), ("kubernetes", "dask_kubernetes")])
def test_a_missing_extra(kind, library):
    script = f"import sys, distrag; sys.modules[{library!r}] = None; distrag.cluster({kind!r}, gpus=1)"
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert f"pip install '.[{kind}]'" in ended.stderr.splitlines()[-1]


@pytest.mark.gpu
def test_the_manifest_s_worker_command_on_a_gpu(tmp_path):
    from distributed import LocalCluster

    from distrag import doctor

    _, manifest = yaml.safe_load_all((workload.RECIPES / "daskcluster.yaml").read_text())
    _, *arguments = manifest["spec"]["worker"]["spec"]["containers"][0]["args"]
    with (
        LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster,
        Client(cluster) as client,
    ):
        gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        environment = {**os.environ, "DASK_SCHEDULER_ADDRESS": cluster.scheduler_address, "CUDA_VISIBLE_DEVICES": gpu}
        with running([sys.executable, *arguments], tmp_path / "worker.log", env=environment):
            client.wait_for_workers(1, timeout=120)
            assert doctor.check(client)
            workload.assert_computes(client)
