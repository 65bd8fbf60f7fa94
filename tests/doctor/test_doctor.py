"""`distrag doctor`, on this machine and on a cluster."""

import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import awkward as ak
import dask
import pytest
from distributed import Client, Security

import distrag
from distrag.cli import main
from distrag.doctor import checks
from distrag.gpu import probe
from distrag.runtime import devices
from distrag.scheduler import versions
from tests.deploy.servers import until


def problems():
    return {each.subject: f"{each.found}; {each.remedy}" for each in checks.examine() if each.remedy}


def failure(capsys, *arguments):
    with pytest.raises(SystemExit, match="1"):
        main(["doctor", *arguments])
    return "".join(capsys.readouterr())


def test_a_sound_installation(capsys, device):
    main(["doctor"])
    printed = capsys.readouterr().out
    assert f"{device.upper()} kernel    ran" in printed
    assert printed.endswith("No problems found.\n")


def test_no_compiler_and_no_gpu():
    environment = {**os.environ, "CXX": "no-such-compiler", "CUDA_VISIBLE_DEVICES": "", "DASK_DISTRAG__DEVICE": "gpu"}
    command = [sys.executable, "-m", "distrag", "doctor"]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert ended.returncode == 1
    for part in ("CXX=no-such-compiler was not found", "install g++", "set device to auto", "2 problem(s)"):
        assert part in ended.stdout


def test_a_compiler_that_does_not_work(monkeypatch):
    monkeypatch.setenv("CXX", "false")
    assert "name a working g++" in problems()["C++ compiler"]


def test_a_wrong_answer_from_a_kernel(monkeypatch):
    monkeypatch.setattr(distrag, "fuse", lambda function, **_: lambda jets: function(jets) + 1)
    assert "it gave [36.0, 1.0, 86.0], not [35.0, 0.0, 85.0]" in problems()["CPU kernel"]


def test_a_wrong_setting():
    with dask.config.set({"distrag.fallback": "never"}):
        assert "fallback must be one of" in problems()["settings"]


@pytest.mark.filterwarnings("ignore:kernels are not kept")
def test_cache_folders_that_will_not_do(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("DISTRAG_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert "set DISTRAG_CACHE_DIR" in problems()["kernel cache"]
    monkeypatch.setenv("DISTRAG_CACHE_DIR", str(tmp_path))
    tmp_path.chmod(0o777)
    assert "anyone can write" in problems()["kernel cache"]


def pretend(monkeypatch, packages):
    installed = checks._installed
    monkeypatch.setattr(checks, "_installed", lambda name: packages.get(name, installed(name)))


def test_a_package_of_another_version(monkeypatch):
    pretend(monkeypatch, {"dask": "2026.1.0"})
    assert "dask is 2026.1.0 (needs <2025.4,>=2025.2); install distrag again" in problems()["packages"]


def test_a_newer_dask_is_fine_without_dask_awkward(monkeypatch):
    pretend(monkeypatch, {"dask": "2026.1.0", "dask-awkward": None, "dask-histogram": None})
    assert "packages" not in problems()


@pytest.mark.skipif(probe.count() > 0, reason="the GPU's packages are installed")
def test_a_gpu_under_a_python_that_is_too_new(monkeypatch):
    monkeypatch.setattr(probe, "driver_version", lambda: (13, 0))
    monkeypatch.setattr(probe, "count", lambda: 1)
    monkeypatch.setattr(probe, "capability", lambda: (9, 0))
    monkeypatch.setattr(probe, "suits_python", lambda: False)
    monkeypatch.setattr(probe, "obstacle", probe.obstacle.__wrapped__)
    assert "make an environment with Python 3.11 or 3.12" in problems()["GPU packages"]
    with pytest.raises(RuntimeError, match=r"make an environment with Python 3\.11 or 3\.12"):
        distrag.cluster()


@pytest.mark.skipif(not probe.suits_python(), reason="this Python is then the only finding")
@pytest.mark.parametrize(
    ("driver", "cupy", "subject", "message"),
    [
        ((11, 8), [], "driver", "update it"),
        ((13, 0), [], "GPU packages", "cupy-cuda13x is missing"),
        ((12, 4), [], "GPU packages", "pip install '.[gpu-cu12]'"),
        ((12, 4), [13], "GPU packages", "for CUDA 13, which the driver lacks"),
        ((13, 0), [12, 13], "GPU packages", "are mixed"),
    ],
)
def test_a_gpu_that_cannot_be_used(monkeypatch, driver, cupy, subject, message):
    monkeypatch.setattr(probe, "driver_version", lambda: driver)
    monkeypatch.setattr(probe, "count", lambda: 1)
    monkeypatch.setattr(probe, "capability", lambda: (9, 0))
    monkeypatch.setattr(probe, "obstacle", lambda: "it is only pretended")
    pretend(monkeypatch, {f"cupy-cuda{major}x": "14.2.0" if major in cupy else None for major in (12, 13)})
    assert message in problems()[subject]


@pytest.fixture
def old_gpu(monkeypatch):
    """A V100 under the driver for CUDA 13, with the packages for CUDA `old_gpu.cuda`."""
    gpu = SimpleNamespace(capability=(7, 0), cuda=13)
    pretended = {"count": lambda: 1, "driver_version": lambda: (13, 0), "suits_python": lambda: True}
    pretended |= {"capability": lambda: gpu.capability, "installed_cuda": lambda: gpu.cuda, "find_spec": lambda _: ...}
    for name, function in {**pretended, "obstacle": probe.obstacle.__wrapped__}.items():
        monkeypatch.setattr(probe, name, function)
    monkeypatch.setattr(devices, "_has_gpu", devices._has_gpu.__wrapped__)
    return gpu


@pytest.mark.parametrize("cupy", ["14.2.0", None])
def test_a_gpu_that_cuda_13_does_not_compile_for(old_gpu, monkeypatch, cupy):
    pretend(monkeypatch, {"cupy-cuda13x": cupy, "cupy-cuda12x": None})
    assert "its gpu-cu12 extra" in problems()["GPU packages"]
    with pytest.warns(UserWarning, match=r"runs on the CPU.*compute capability, 7\.0.*gpu-cu12"):
        assert distrag.fuse(lambda x: ak.sum(x * 2), device="auto")(ak.Array([1, 2])) == 6
    old_gpu.cuda = 12
    assert probe.obstacle() is None
    old_gpu.capability = (5, 2)
    assert "needs at least CUDA 12, which does not compile for this GPU's compute capability, 5.2" in probe.obstacle()


def test_a_cluster(capsys, tmp_path):
    security = Security.temporary()
    (tmp_path / "key").write_text(security.tls_client_key)
    (tmp_path / "cert").write_text(security.tls_client_cert)
    keys = [f"--tls-ca-file={tmp_path}/cert", f"--tls-cert={tmp_path}/cert", f"--tls-key={tmp_path}/key"]
    options = {"security": security, "protocol": "tls://", "env": {"DASK_DISTRAG__DEVICE": "cpu"}}
    with dask.config.set({"distrag.device": "cpu"}), distrag.cluster(gpus=0, workers=2, **options) as cluster:
        address = cluster.scheduler_address
        main(["doctor", address, *keys])
        printed = capsys.readouterr().out
        assert printed.count("\nworker tls://") == 2 and "CPU kernel    ran" in printed
        assert "also needs --tls-ca-file" in failure(capsys, address)

        with Client(cluster) as client:
            older_versions = {**versions.installed(), "awkward": "2.0.0"}
            older, bare = client.nthreads()
            client.run(
                exec,
                f"import distrag.scheduler.versions as v; v.installed = lambda: {older_versions}",
                {},
                workers=[older],
            )
            client.run(exec, "import sys; sys.modules['distrag.doctor.checks'] = None", {}, workers=[bare])
        printed = failure(capsys, address, *keys)
        assert f"worker {older}\n  PROBLEM  versions      it has awkward 2.0.0, but this machine has" in printed
        assert f"worker {bare}\n  PROBLEM  distrag       ModuleNotFoundError" in printed

        cluster.scale(0)
        until(lambda: not cluster.scheduler.workers, "the workers to leave")
        assert "none has connected" in failure(capsys, address, *keys)


def test_an_address_where_nothing_listens(capsys):
    with socket.socket() as closed, dask.config.set({"distributed.comm.timeouts.connect": "200ms"}):
        closed.bind(("127.0.0.1", 0))
        assert "Give the address of a running scheduler" in failure(capsys, "tcp://{}:{}".format(*closed.getsockname()))
    assert dask.config.get("scheduler", None) is None
