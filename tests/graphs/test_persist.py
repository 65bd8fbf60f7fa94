"""`distrag.persist`, and how few tasks a query takes."""

import gc
import os
import pickle
import time
import weakref

import awkward as ak
import dask
import dask_awkward as dak
import pytest
from distributed import Client

import distrag
from distrag.partition import resident
from distrag.scheduler.tasks import Packed
from tests.helpers import files
from tests.helpers.compare import assert_same
from tests.helpers.files import assert_equal
from tests.helpers.queries import computed, query


@pytest.fixture(autouse=True)
def enabled():
    with distrag.enable(fallback="raise"):
        yield


@pytest.fixture(scope="module")
def two_workers(device):
    with distrag.cluster(gpus=int(device == "gpu"), workers=2) as cluster:
        yield cluster


@pytest.fixture
def client(two_workers):
    with Client(two_workers) as client:
        yield client


@pytest.mark.parametrize("kind", files.FORMATS)
def test_each_column_is_read_once(tmp_path, kind):
    paths, expected = files.write_several(tmp_path, [400, 300, 200], kind)
    events = distrag.persist(distrag.read(paths, step_size=100))
    assert ak.sum(events.Jet_pt > 30).compute() == ak.sum(expected.Jet_pt > 30)
    assert distrag.report().bytes_read > 0
    assert ak.sum(events.Jet_pt > 50).compute() == ak.sum(expected.Jet_pt > 50)
    assert (distrag.report().bytes_read, distrag.report().events) == (0, 900)
    assert_same(query(expected), computed(query(events)))
    assert_equal(events.compute()[expected.fields], expected)
    for path in paths:
        os.remove(path)
    assert_same(query(expected), computed(query(events)))
    assert_equal(events.Jet_pt[events.passed].compute(), expected.Jet_pt[expected.passed])
    assert_equal(events.partitions[4].row.compute(), expected.row[400:500])
    assert_same(distrag.random(expected.met, "normal", seed=1), distrag.random(events.met, "normal", seed=1).compute())


def test_a_selection_keeps_the_columns_that_it_comes_from(tmp_path):
    paths, expected = files.write_several(tmp_path, [400])
    events = distrag.read(paths, step_size=100)
    kept = distrag.persist(events[events.met > 30])
    for _ in range(2):
        assert_same(query(expected[expected.met > 30]), computed(query(kept)))
    assert distrag.report().bytes_read == 0


def test_what_comes_from_no_file_is_made_once():
    made, expected = [], ak.concatenate([files.events(50, seed) for seed in range(9)])
    events = dak.from_map(
        lambda seed: made.append(seed) or files.events(50, seed), range(9), meta=ak.to_backend(expected, "typetracer")
    )
    kept = distrag.persist(events)
    assert_same(query(expected), computed(query(kept)))
    assert_equal(kept.compute(), expected)
    distrag.disable()
    assert_equal(kept.Jet_pt.compute(), expected.Jet_pt)
    assert sorted(made) == list(range(9))


def test_it_still_works_with_distrag_disabled(tmp_path):
    paths, expected = files.write_several(tmp_path, [200])
    events = distrag.persist(distrag.read(paths))
    distrag.disable()
    assert_same(query(expected), computed(query(events)))
    with pytest.raises(TypeError, match="persist takes a dask-awkward array"):
        distrag.persist(expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nanoevents_keep_their_cross_references(data):
    factory = pytest.importorskip("coffea.nanoevents").NanoEventsFactory
    given = {str(data / "nano_dy.root"): "Events"}
    events = distrag.persist(factory.from_root(given, mode="dask", steps_per_file=9).events())
    for _ in range(2):
        assert_same(factory.from_root(given).events().Muon.matched_gen.pt, events.Muon.matched_gen.pt.compute())
    assert distrag.report().bytes_read == 0


def shards_here():
    gc.collect()
    found = [x for x in gc.get_objects() if type(x) is resident.Shard]
    return sum(bundle.size for shard in found for chunk in shard.chunks.values() for bundle in chunk.bundles)


def test_dropping_the_collection_frees_the_memory(tmp_path):
    paths, expected = files.write_several(tmp_path, [400])
    before, events = shards_here(), distrag.persist(distrag.read(paths))
    assert ak.sum(events[events.passed].row).compute() == ak.sum(expected.row[expected.passed])
    assert shards_here() >= before + 3600
    shard = weakref.ref(events.dask.layers[events.name].residences[0].shards[0])
    del events
    assert (shards_here(), shard()) == (before, None)


def test_on_a_cluster_a_few_tasks_go_to_the_data(tmp_path, client):
    paths, expected = files.write_several(tmp_path, [1000, 1000], cluster=10)
    events = distrag.persist(distrag.read(paths, step_size=10))
    assert events.npartitions == 200
    assert distrag.explain(ak.sum(events.met)).tasks <= 10
    for _ in range(3):
        assert_same(query(expected), computed(query(events)))
    report = distrag.report()
    assert (report.events, report.bytes_read) == (2000, 0)
    assert [each.events for each in report.workers.values()] == [1000, 1000]
    assert_equal(events.Jet_pt[events.passed].compute(), expected.Jet_pt[expected.passed])
    held = client.run(shards_here)
    assert all(held.values())
    assert_equal(events.Jet_pt[events.passed].compute(), expected.Jet_pt[expected.passed])
    assert [each.events for each in distrag.report().workers.values()] == [1000, 1000]
    assert client.run(shards_here) == held

    del events
    gc.collect()
    deadline = time.monotonic() + 30
    while any(client.run(shards_here).values()):
        assert time.monotonic() < deadline


def test_on_a_cluster_partitions_from_memory_are_kept_too(client):
    expected = files.events(600)
    events = distrag.persist(dak.from_awkward(expected, 30))
    assert_same(query(expected), computed(query(events)))
    assert_equal(events.compute(), expected)
    assert distrag.explain(ak.sum(events.met)).tasks <= 10


def test_skipped_rows_reach_the_clients_report(tmp_path, client):
    paths, expected = files.write_several(tmp_path, [300, 300, 300])
    events = distrag.read(paths, on_error="skip", step_size=300)
    os.truncate(paths[1], 1000)
    with pytest.warns(UserWarning, match="skipped rows 0 to 300"):
        assert ak.sum(events.row).compute() == ak.sum(expected.row) - ak.sum(expected.row[300:600])
    assert [(each.file, each.start, each.stop) for each in distrag.report().skipped] == [(paths[1], 0, 300)]
    assert distrag.report().events == 600


def test_many_tasks_share_one_plan(client):
    expected = files.events(400)
    total = ak.sum(dak.from_awkward(expected, 40).Jet_pt > 30)
    graph = dict(dask.base.collections_to_dsk([total]))
    assert (
        sum(
            Packed.__name__.encode() in pickle.dumps(task)
            for task in graph.values()
            if "fused" in str(getattr(task, "key", ""))
        )
        == 1
    )
    assert total.compute() == ak.sum(expected.Jet_pt > 30)


@pytest.mark.parametrize("fan_in", [2, 5])
def test_integer_results_do_not_depend_on_the_partitions(tmp_path, small_chunks, client, fan_in):
    paths, expected = files.write_several(tmp_path, [700, 13, 400])
    for step in (37, 500, None):
        (got,) = distrag.compute(query(distrag.read(paths, step_size=step)), fan_in=fan_in)
        assert got == query(expected)
