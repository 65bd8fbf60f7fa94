"""Jobs on a cluster: their tasks, their merging, and workers that die."""

import _thread
import asyncio
import threading
import time
import warnings

import awkward as ak
import pytest
from distributed import Client, get_worker

import distrag
from distrag.scheduler.members import current_client
from distrag.warning import warn
from tests.helpers import files
from tests.helpers.workers import die, first_time, pids, started, until


@pytest.fixture(scope="module")
def shared_client(device):
    with started(device) as client:
        yield client


@pytest.fixture
def client(shared_client):
    until(lambda: len(pids(shared_client)) == 2)
    return shared_client


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return files.write_several(tmp_path_factory.mktemp("files"), [30 + k for k in range(19)])


def is_idle(client):
    return client.run_on_scheduler(lambda dask_scheduler: not dask_scheduler.tasks)


def test_results_merge_in_a_tree_in_the_order_of_the_files(client, written, monkeypatch):
    monkeypatch.setattr("distrag.scheduler.jobs.crews._MOST_UNFINISHED", 3)
    monkeypatch.setattr("distrag.scheduler.jobs.crews._ROUNDS_DEALT_OUT", 1)
    paths, events = written
    got = distrag.run(lambda x: {"rows": x.row[x.passed], "workers": {get_worker().address}}, paths, fan_in=3)
    assert got["rows"].tolist() == events.row[events.passed].tolist()
    report = distrag.report()
    assert report.events == len(events) and got["workers"] == report.workers.keys() and len(report.workers) == 2
    until(lambda: is_idle(client))


def test_few_files_are_shared_among_tasks(client, written, tmp_path):
    paths, events = written
    with pytest.warns(UserWarning, match="absent"):
        got = distrag.run(
            lambda x: [x.row.tolist()], [paths[0], tmp_path / "absent.root"], step_size=4, on_error="skip"
        )
    assert got == [events.row[k : min(k + 4, 30)].tolist() for k in range(0, 30, 4)]
    assert len(distrag.report().workers) == 2 and len(distrag.report().skipped) == 1


def test_an_error_arrives_once_and_ends_the_job(client, written, tmp_path):
    def failing(events):
        if len(events) == 30:
            assert first_time(tmp_path / "raised")
            raise KeyError("the user's")
        return len(events)

    with pytest.raises(KeyError, match="the user's") as caught:
        distrag.run(failing, written[0])
    assert f"while processing rows 0 to 30 of {written[0][0]}" in caught.value.__notes__
    until(lambda: is_idle(client))


def test_an_interrupted_job_stops_and_leaves_the_cluster_usable(client, written, tmp_path, interruptible):
    def slow(events):
        (tmp_path / "begun").touch()
        time.sleep(0.2)

    threading.Thread(target=lambda: until((tmp_path / "begun").exists) and _thread.interrupt_main()).start()
    with pytest.raises(KeyboardInterrupt):
        distrag.run(slow, written[0] * 100, step_size=1)
    until(lambda: is_idle(client))
    assert distrag.run(len, written[0]) == len(written[1])


def test_an_asynchronous_client_is_left_alone(client):
    async def inside():
        async with Client(client.scheduler.address, asynchronous=True):
            return current_client()

    assert asyncio.run(inside()) is None and current_client() is client


def test_runner_counts_each_event_once_though_a_worker_dies(client, written, tmp_path):
    from coffea import processor
    from coffea.nanoevents import BaseSchema

    def deadly(events):
        if ak.any(events.row == 12_000_000) and first_time(tmp_path / "died"):
            die()
        return {events.metadata["dataset"]: events.row.tolist()}

    paths, events = written
    run = distrag.Runner(processor.DaskExecutor(client=client), schema=BaseSchema)
    got = run({"a": paths[:9], "b": paths[9:]}, deadly, treename="Events")
    assert got["a"] + got["b"] == events.row.tolist() and (tmp_path / "died").exists()
    assert distrag.report().events == len(events)


def test_a_warning_in_a_task_reaches_the_client(client):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        client.submit(warn, "from a task").result()
        until(lambda: "from a task" in [str(each.message) for each in caught])
