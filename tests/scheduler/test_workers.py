"""Any Client: who its workers are, what they must have installed, and what they share."""

import asyncio
import ctypes
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import awkward as ak
import dask
import dask_awkward as dak
import pytest
from distributed import Client, LocalCluster, Nanny, get_worker

import distrag
from distrag import cache
from distrag.demo import adl
from distrag.scheduler import versions
from distrag.scheduler.members import current_client, members
from distrag.scheduler.plugin.kernel_store import KernelStore
from distrag.scheduler.roles import Role
from distrag.scheduler.worker import check_cancelled, running, sharing
from tests.helpers import mishaps
from tests.helpers.mishaps import counts, expected, generated
from tests.helpers.workers import die, first_time, pids, started, until

LOOPBACK = {"host": "tcp://127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}


def in_process(workers, **options):
    return LocalCluster(n_workers=workers, threads_per_worker=1, processes=False, **LOOPBACK, **options)


@contextmanager
def joining(client, **environment):
    """One more worker process."""

    async def start():
        options = {"host": "127.0.0.1", "nthreads": 1, "env": environment, "silence_logs": 50}
        return await Nanny(client.scheduler.address, **options)

    nanny = client.sync(start)
    try:
        until(lambda: nanny.pid in pids(client))
        yield nanny.worker_address
    finally:
        client.sync(nanny.close)


@pytest.fixture
def empty():
    with LocalCluster(n_workers=0, **LOOPBACK) as cluster, Client(cluster) as client:
        yield client


def test_with_no_worker():
    with running():
        check_cancelled()
        assert sharing() == (1, 1)
    assert current_client() is None
    script = (
        "import sys, distrag.scheduler.members as m; assert not (m.current_client() or 'distributed' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_workers_in_this_process(device):
    with in_process(2) as cluster, Client(cluster) as client:
        assert current_client() is client
        assert client.submit(current_client).result() is None
        with dask.config.set(scheduler="threads"):
            assert current_client() is None
        found = members(client)
        assert {x.address for x in found} == client.nthreads().keys()
        assert [x.threads for x in found] == [1, 1]
        assert device == "cpu" or all(x.gpu_bytes > 1e9 for x in found)
        assert counts(generated()) == expected()
        client.unregister_scheduler_plugin("distrag")
        assert members(client) == found


def test_an_asynchronous_client():
    async def main():
        async with in_process(2, asynchronous=True) as cluster, Client(cluster, asynchronous=True) as client:
            assert current_client() is None
            with distrag.enable(fallback="raise"):
                total = await client.compute(ak.count(generated().MET_pt))
            assert "distrag" in cluster.scheduler.plugins
            return total

    assert asyncio.run(main()) == mishaps.ROWS * mishaps.PARTITIONS


def test_an_adaptive_cluster_with_no_worker_yet():
    with in_process(0) as cluster, Client(cluster) as client:
        assert members(client) == []
        cluster.adapt(minimum=0, maximum=2, interval="50ms", wait_count=100)
        assert counts(generated()) == expected()
        assert members(client)


def is_any_stolen(role, tasks, seconds, interval):
    """All the tasks prefer one of two workers. `interval` is that of Dask's own rounds of stealing."""

    def task(_):
        time.sleep(seconds)
        return get_worker().address

    rounds = {"distributed.scheduler.work-stealing-interval": interval}
    with dask.config.set(rounds), in_process(2) as cluster, Client(cluster) as client:
        home, keys = (
            members(client)[0].address,
            [(f"part-{role.value if role else 'other'}-0123", k) for k in range(tasks)],
        )
        with dask.annotate(**(role.annotations if role else {})):
            futures = [client.submit(task, key[1], key=key, workers=[home], allow_other_workers=True) for key in keys]
        return set(client.gather(futures)) != {home}


@pytest.mark.parametrize(("role", "stolen"), [(Role.RESIDENT, False), (None, True)])
def test_resident_tasks_are_not_stolen(role, stolen):
    assert is_any_stolen(role, tasks=8, seconds=0.1, interval="20ms") == stolen


@pytest.mark.parametrize(("role", "stolen"), [(Role.QUERY, True), (None, False)])
def test_an_idle_worker_takes_fused_tasks_before_dasks_own_round(role, stolen):
    assert is_any_stolen(role, tasks=6, seconds=0.3, interval="1h") == stolen


def test_a_graphs_tasks_state_their_roles():
    def roles(events):
        graph = dask.base.collections_to_dsk([ak.sum(events.MET_pt * 2)])
        return {Role.of(layer.annotations) for layer in graph.layers.values()} - {None}

    with distrag.enable():
        events = dak.from_awkward(adl.events(40), 4)
        assert roles(events) == {Role.QUERY}
        assert roles(distrag.persist(events)) == {Role.RESIDENT}


def test_each_kernel_is_built_once(empty, tmp_path, device):
    """No two workers share a cache. On a GPU host, the second one is a CPU worker."""

    def fetch(name, mishap=None):
        def build():
            with (tmp_path / name).open("a") as log:
                print(os.getpid(), file=log)
            time.sleep(0.3)
            if mishap and first_time(tmp_path / f"{name}.mishap"):
                mishap()
            return name.encode()

        with running():
            return cache.fetch((name,), ".bin", build)[1]

    def everywhere(*args):
        places = [{"workers": [x.address], "allow_other_workers": True, "pure": False} for x in members(empty)]
        return [empty.submit(fetch, *args, **place) for place in places]

    def builds(name):
        return len((tmp_path / name).read_text().split())

    def query_alone(address):
        assert counts(generated(partitions=1), workers=[address], device="auto") == expected(partitions=1)

    with ExitStack() as stack:
        first = stack.enter_context(joining(empty, DISTRAG_CACHE_DIR=str(tmp_path / "first")))
        query_alone(first)
        stack.enter_context(joining(empty, DISTRAG_CACHE_DIR=str(tmp_path / "second"), CUDA_VISIBLE_DEVICES=""))
        assert device == "cpu" or sorted(x.gpu_bytes > 0 for x in members(empty)) == [False, True]
        assert counts(generated(), device="auto") == expected()

        assert empty.gather(everywhere("plain")) == [b"plain"] * 2
        assert builds("plain") == 1
        outcomes = everywhere("fails", lambda: 1 / 0)
        assert {type(x.exception()) for x in outcomes} == {ZeroDivisionError, type(None)}
        assert empty.gather(everywhere("dies", die)) == [b"dies"] * 2
        assert (builds("fails"), builds("dies")) == (2, 2)

        def forbid_building():
            from distrag.cpu import toolchain
            from distrag.gpu.codegen import nvrtc

            toolchain._build = nvrtc.compile_source = None

        late = stack.enter_context(joining(empty, DISTRAG_CACHE_DIR=str(tmp_path / "late")))
        empty.run(forbid_building, workers=[late])
        query_alone(late)
        assert cache.entries(tmp_path / "late")


def test_the_store_is_bounded_and_serves_those_who_wait():
    async def main():
        store = KernelStore({"a", "b"}.__contains__, most_bytes=10)
        assert await store.claim("large", "a") is None
        waiting = asyncio.ensure_future(store.claim("large", "b"))
        await asyncio.sleep(0)
        store.settle("large", "a", bytes(11))
        assert await waiting == bytes(11)
        for key in "xyz":
            store.settle(key, "a", bytes(4))
        assert set(store.built) == {"y", "z"}
        assert await store.claim("x", "gone") is None
        assert await asyncio.wait_for(store.claim("x", "a"), 10) is None

    asyncio.run(main())


def test_after_a_restart(device):
    with started(device, workers=1) as client:
        (before,) = members(client)
        client.restart()
        client.wait_for_workers(1)
        (after,) = members(client)
        assert before.address != after.address
        assert (after.gpu_bytes > 0) == (device == "gpu")


STRANGERS = {
    "awkward": (
        "awkward-2.0.0.dist-info/METADATA",
        "Name: awkward\nVersion: 2.0.0",
        "has awkward 2.0.0, but the client",
    ),
    "distrag": ("distrag.py", "__version__ = '0.0.1'", "has distrag 0.0.1, but the client has distrag 0"),
    "nothing": ("sitecustomize.py", "import sys; sys.modules['distrag'] = None", "cannot load distrag"),
}


@pytest.mark.parametrize("stranger", STRANGERS)
def test_an_unfit_worker_is_named(stranger, empty, tmp_path, monkeypatch):
    """It joins while a query waits for workers, and is still there for the next query."""
    name, text, problem = STRANGERS[stranger]
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with distrag.enable():
        waiting = empty.compute(ak.count(generated().MET_pt))
    command = [sys.executable, "-m", "distributed.cli.dask_worker", empty.scheduler.address, "--no-nanny"]
    command += ["--host", "127.0.0.1", "--no-dashboard", "--nthreads", "1"]

    @contextmanager
    def worker():
        with subprocess.Popen(command, cwd=tmp_path) as process:
            try:
                yield until(lambda: process.poll() is not None or process.pid in pids(empty))
            finally:
                process.kill()

    with worker(), pytest.raises(RuntimeError, match=f"worker tcp://127.0.0.1:.* {problem}"):
        waiting.result(120)
    waiting.release()
    with worker(), pytest.raises(RuntimeError, match=f"worker tcp://127.0.0.1:.* {problem}"):
        counts(generated())
    until(lambda: not pids(empty))
    assert members(empty) == []


class Unopenable:
    def __reduce__(self):
        return pytest.fail, ("the plan was unpickled",)


@pytest.mark.parametrize(("name", "version"), [("Python", "3.9.1"), ("dask_awkward", "2020.1.0"), ("hist", "1.0.0")])
def test_a_plan_is_not_opened_with_other_versions(name, version):
    line, _, content = versions.pack([Unopenable(), mishaps.query(mishaps.part(0))]).partition(b"\n")
    needed = json.loads(line)
    assert name in needed
    assert "coffea" not in needed
    with pytest.raises(RuntimeError, match=f"this worker has {name} .*, but the client has {name} {version};"):
        versions.unpack(json.dumps({**needed, name: version}).encode() + b"\n" + content)


def test_harmless_differences_are_allowed():
    ours = {"Python": "3.12.1", "numpy": "2.4.6"}
    assert versions.mismatch("a", {"Python": "3.12.9", "numpy": "2.0.2"}, "b", ours) is None
    assert versions.mismatch("a", {"Python": "3.12.9"}, "b", ours) == "a has no numpy, but b has numpy 2.4.6"


def has_context():
    driver, flags, active = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint(), ctypes.c_int()
    assert not driver.cuInit(0)
    assert not driver.cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(active))
    return bool(active.value)


ON_ONE_GPU = """
from tests.helpers.mishaps import counts, expected, generated
from tests.helpers.workers import started
from tests.scheduler.test_workers import has_context, members, sharing

with started("gpu") as client:
    assert all(x.gpu_bytes > 1e9 for x in members(client))
    assert counts(generated()) == expected()
    assert list(client.run(sharing).values()) == [(2, 2), (2, 2)]
    assert any(client.run(has_context).values())
assert not has_context()
"""


@pytest.mark.gpu
def test_workers_share_a_gpu_and_the_client_keeps_off_it():
    done = subprocess.run([sys.executable, "-c", ON_ONE_GPU], cwd=Path(__file__).parents[2], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
