"""Worker processes that die, leave, join and lose their CUDA contexts, and a user who interrupts or errs."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import dask
import pytest

import distrag
from distrag.scheduler.members import members
from distrag.scheduler.plugin.coordinator import MOST_POISONINGS
from distrag.scheduler.worker import check_cancelled, running, sharing
from tests import kills
from tests.helpers import mishaps
from tests.helpers.mishaps import counts, expected, generated, poison
from tests.helpers.workers import first_time, pids, started, until


@pytest.fixture(scope="module")
def shared_client(device):
    """Any restart outlasts this timeout, after which Dask alone would close the worker for good."""
    impatient = dask.config.set({"distributed.deploy.lost-worker-timeout": "500ms"})
    with impatient, started(device, threads_per_worker=2) as client:
        members(client)
        yield client


@pytest.fixture
def client(shared_client):
    until(lambda: len(pids(shared_client)) == 2)
    return shared_client


def replaced(client, before):
    """How many of these processes are gone, once the cluster is whole again."""
    return len(before - until(lambda: (now := pids(client)) != before and len(now) == len(before) and now))


@pytest.mark.parametrize(("seed", "source"), list(enumerate(kills.SOURCES)))
def test_random_kills(client, tmp_path, seed, source):
    assert kills.run(client, kills.SOURCES[source](tmp_path), seed, most_kills=1) == (True, 1)


@pytest.mark.timeout(120)
def test_persisted_columns_come_back_after_every_worker_died(client, tmp_path):
    events, before = distrag.persist(mishaps.read(tmp_path)), pids(client)
    assert counts(events) == expected()
    for pid in before:
        os.kill(pid, signal.SIGKILL)
    until(lambda: len(pids(client) - before) == 2)
    assert counts(events, 41) == expected(41)


def test_a_shard_that_is_made_again_is_no_longer_suspected(client, tmp_path):
    events = distrag.persist(mishaps.read(tmp_path))
    assert counts(events) == expected()
    shards = [task for key, task in client.cluster.scheduler.tasks.items() if "resident-shard" in key]
    before, holder = pids(client), next(iter(shards[-1].who_has))
    lost = [task for task in shards if holder in task.who_has]
    for task in lost:
        task.suspicious = 2
    os.kill(holder.pid, signal.SIGKILL)
    assert replaced(client, before) == 1 and counts(events, 41) == expected(41)
    assert {task.suspicious for task in lost} == {0}


def test_a_worker_is_added_and_another_retired(client, tmp_path):
    def hold(number):
        (tmp_path / f"{os.getpid()}.read").touch()
        if number >= 4:
            (tmp_path / "held").touch()
            until((tmp_path / "go").exists)

    before, (leaving, staying) = pids(client), members(client)
    with ThreadPoolExecutor() as pool:
        result = pool.submit(counts, generated(hold, 40))
        try:
            until((tmp_path / "held").exists)
            client.cluster.scale(3)
            (added,) = until(lambda: pids(client) - before)
            until((tmp_path / f"{added}.read").exists)
            assert client.run(sharing, workers=[staying.address])[staying.address].on_host == 3
            assert leaving.address in client.retire_workers([leaving.address])
        finally:
            (tmp_path / "go").touch()
        assert result.result() == expected(partitions=40)
    until(lambda: [x.on_host for x in client.run(sharing).values()] == [2, 2])


def test_a_poisoned_context_restarts_its_worker(client, tmp_path, device):
    before = pids(client)
    assert counts(generated(lambda k: k == 5 and first_time(tmp_path / "once") and poison(device))) == expected()
    assert replaced(client, before) == 1


def test_a_task_that_always_poisons_is_given_up(client, tmp_path, device):
    def task():
        with running():
            (tmp_path / str(os.getpid())).touch()
            poison(device)
            raise OSError("the launch failed")

    with pytest.raises(RuntimeError, match=r"not tried again.*illegal memory access.*the launch failed"):
        client.submit(task).result()
    assert len(list(tmp_path.iterdir())) == MOST_POISONINGS
    assert counts(generated()) == expected()


class DamagedFile(ValueError):
    names_cause = True


def test_an_error_that_names_the_cause_arrives_and_spares_other_tasks(client, tmp_path, device):
    def bystander():
        with running():
            if first_time(tmp_path / "started"):
                until((tmp_path / "poisoned").exists)
                raise OSError("the launch failed")
        return os.getpid()

    def culprit():
        with running():
            assert first_time(tmp_path / "tried")
            until((tmp_path / "started").exists)
            poison(device)
            (tmp_path / "poisoned").touch()
            time.sleep(0.3)  # the bystander fails first
            raise DamagedFile("basket 3 of a.root")

    before, place = pids(client), {"workers": [members(client)[0].address], "allow_other_workers": True}
    spared, failed = client.submit(bystander, **place), client.submit(culprit, **place)
    with pytest.raises(DamagedFile, match="basket 3") as caught:
        failed.result()
    assert caught.traceback[-1].name == "culprit"
    assert replaced(client, before) == 1
    assert spared.result() in pids(client)


UNRESTARTABLE = """
import pytest, sys
from distributed import Client
from distrag.scheduler.worker import running
from tests.helpers.mishaps import counts, generated, poison
from tests.helpers.workers import started, until

with pytest.raises(RuntimeError, match="context was lost to an illegal memory access.*restart Python"):
    counts(generated(lambda k: k or poison(sys.argv[1]), 1), scheduler="threads")
damaged = KeyError("a.root")
damaged.names_cause = True
with pytest.raises(KeyError, match="(?s)a.root.*restart Python"), running():
    raise damaged
with Client(processes=False, n_workers=1, dashboard_address="127.0.0.1:0", host="tcp://127.0.0.1"):
    with pytest.raises(RuntimeError, match="context was lost.*has no nanny"):
        counts(generated())
"""


def test_a_poisoned_context_that_nothing_can_restart(device):
    done = subprocess.run([sys.executable, "-c", UNRESTARTABLE, device], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_ctrl_c_cancels_the_work(client, tmp_path, interruptible):
    def endless(number):
        (tmp_path / f"{number}.started").touch()
        try:
            until(check_cancelled)
        finally:
            (tmp_path / f"{number}.stopped").touch()

    def interrupt():
        until(lambda: list(tmp_path.glob("*.started")))
        os.kill(os.getpid(), signal.SIGINT)

    before = pids(client)
    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        counts(generated(endless, 100))
    until(lambda: not any(client.run(lambda dask_worker: dask_worker.state.executing_count).values()), 60)
    assert 0 < len(list(tmp_path.glob("*.started"))) == len(list(tmp_path.glob("*.stopped"))) < 100
    assert counts(generated()) == expected()
    assert pids(client) == before


def test_a_cancelled_task_that_is_wanted_again_runs_again(client, tmp_path):
    def task():
        if first_time(tmp_path / "started"):
            try:
                until(check_cancelled)
            finally:
                (tmp_path / "noticed").touch()
                until((tmp_path / "go").exists)
        return 42

    (address, *_), _ = members(client)
    future = client.submit(task, key="twice", workers=[address])
    until((tmp_path / "started").exists)
    future.release()
    until((tmp_path / "noticed").exists)
    future = client.submit(task, key="twice", workers=[address])
    state = lambda dask_worker: dask_worker.state.tasks["twice"].state  # noqa: E731
    until(lambda: client.run(state, workers=[address])[address] == "executing")
    (tmp_path / "go").touch()
    assert future.result() == 42


class BadCalibration(Exception):
    pass


def test_a_users_error_arrives_once_with_its_own_type(client, tmp_path):
    def refuse(number):
        if number == 3:
            assert first_time(tmp_path / "tried")
            raise BadCalibration("run 3")

    before = pids(client)
    with pytest.raises(BadCalibration, match="run 3"):
        counts(generated(refuse))
    with pytest.raises(IndexError, match="partition"):
        distrag.compute(generated().Jet_pt[:, 0])
    assert pids(client) == before
