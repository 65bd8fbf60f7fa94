"""The eight queries, from arrays and files, under each scheduler."""

import threading

import awkward as ak
import dask
import dask_awkward as dak
import numpy as np
import pytest
import uproot
from distributed import Client

import distrag
from distrag.demo import adl
from tests.helpers.compare import assert_same
from tests.helpers.samples import TTBAR, as_on_gpu, assert_fuses, filled

EVENTS = adl.events(4000)


def histograms(events, lazy):
    return {name: filled(query(events), lazy) for name, query in adl.QUERIES.items()}


@pytest.fixture(scope="module")
def ttbar(data):
    with uproot.open({data / TTBAR: "Events"}) as tree:
        eager = tree.arrays(filter_name=["MET_*", "Jet_*", "Muon_*", "Electron_*"])
    return eager, uproot.dask({data / TTBAR: "Events"}, steps_per_file=4)


@pytest.mark.parametrize("name", adl.QUERIES)
def test_query_is_one_kernel(name):
    query = adl.QUERIES[name]
    lazy = filled(query(dak.from_awkward(EVENTS, 3)), lazy=True)
    assert len(distrag.explain(lazy).kernels) == 1
    assert_same(filled(query(EVENTS)), distrag.compute(lazy, fallback="raise")[0])


@pytest.mark.parametrize("name", adl.QUERIES)
def test_query_on_open_data(name, ttbar):
    eager, events = ttbar
    lazy = filled(adl.QUERIES[name](events), lazy=True)
    assert len(distrag.explain(lazy).kernels) == 1
    assert_same(filled(adl.QUERIES[name](eager)), distrag.compute(lazy, fallback="raise")[0])


@pytest.mark.parametrize("scheduler", ["sync", "threads"])
def test_all_queries_share_one_kernel(scheduler):
    lazy = histograms(dak.from_awkward(EVENTS, 5), lazy=True)
    assert len(distrag.explain(lazy).kernels) == 1
    assert_same(histograms(EVENTS, lazy=False), distrag.compute(lazy, fallback="raise", scheduler=scheduler)[0])


def test_query_values():
    assert_fuses(lambda events: {name: query(events) for name, query in adl.QUERIES.items()}, EVENTS)


def test_the_gpus_source_gives_the_same_values(monkeypatch):
    monkeypatch.setattr("distrag.cpu.blocks.builder", lambda *_: as_on_gpu)
    test_query_values()


def test_only_needed_columns_are_read(ttbar):
    plan = distrag.explain(filled(adl.q4(ttbar[1]), lazy=True))
    assert plan.columns == {"MET_pt", "Jet_pt"}
    assert plan.tasks <= 4 + 2


def test_two_threads_read_baskets_that_are_stored_inside_the_tree(data, monkeypatch):
    reader, seen = uproot.models.TObjArray.Model_TObjArrayOfTBaskets, []
    branch, read = uproot.open({data / TTBAR: "Events"})["MET_pt"], reader.read
    other = threading.Thread(target=lambda: seen.append(len(branch.embedded_baskets)))

    def interrupted(*args):
        other.start()
        other.join(0.2)
        yield from read(*args)

    monkeypatch.setattr(reader, "read", interrupted)
    with distrag.enable():
        assert len(branch.embedded_baskets) == 1
        other.join()
    assert seen == [1]


def test_parquet(tmp_path):
    for k in range(2):
        ak.to_parquet(EVENTS[k * 2000 : (k + 1) * 2000], tmp_path / f"{k}.parquet")
    events = dak.from_parquet(str(tmp_path))
    assert distrag.explain(filled(adl.q3(events), lazy=True)).columns == {"Jet_pt", "Jet_eta"}
    assert_same(histograms(EVENTS, lazy=False), distrag.compute(histograms(events, lazy=True), fallback="raise")[0])


def test_an_event_with_500_jets():
    rng = np.random.default_rng(1)
    events = adl.events(6)
    counts = [3, 500, 0, 70, 33, 0]
    for field, scale in {"pt": 90, "eta": 2, "phi": 3, "mass": 9, "btag": 1}.items():
        events[f"Jet_{field}"] = ak.unflatten(rng.random(sum(counts)) * scale, counts)
    queries = {name: query for name, query in adl.QUERIES.items() if name != "q6"}
    assert_fuses(lambda e: {name: query(e) for name, query in queries.items()}, events)
    # Eager Awkward needs gigabytes for the 20 million triples, so NumPy goes through them in slices.
    want = []
    for event in adl._p4(events, "Jet")[np.array(counts) >= 3]:
        p, best = np.stack([event[k].to_numpy() for k in "xyzt"]), (np.inf, None)
        for a in range(p.shape[1] - 2):
            b, c = np.triu_indices(p.shape[1] - a - 1, 1)
            x, y, z, t = p[:, [a]] + p[:, a + 1 + b] + p[:, a + 1 + c]
            gap = abs(np.sqrt(np.maximum(t * t - x * x - y * y - z * z, 0)) - 172.5)
            best = min(best, (gap.min(), np.hypot(x, y)[gap.argmin()]))
        want.append(best[1])
    assert_same(ak.Array(want), distrag.fuse(adl.q6, fallback="raise")(events))


@pytest.mark.parametrize("keep", [slice(0, 0), slice(0, 1)])
def test_hardly_any_events(keep):
    assert_fuses(lambda events: histograms(events, lazy=False), EVENTS[keep])


def test_two_workers(ttbar, device):
    eager, events = ttbar
    with distrag.cluster(gpus=int(device == "gpu"), workers=2) as cluster, Client(cluster) as client:
        assert type(cluster).__name__ == ("LocalCUDACluster" if device == "gpu" else "LocalCluster")
        assert cluster.scheduler_address.startswith("tcp://127.0.0.1:")
        assert len(client.scheduler_info()["workers"]) == 2
        with distrag.enable(fallback="raise"):
            lazy = histograms(events, lazy=True)
            assert len(distrag.explain(lazy).kernels) == 1
            generated = dak.from_awkward(EVENTS, 20)
            got, many, jets = dask.compute(
                lazy, histograms(generated, lazy=True), generated.Jet_pt[generated.Jet_pt > 90]
            )
            with pytest.raises(IndexError, match="partition"):
                generated.Jet_pt[:, 0].compute()
        assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
    assert_same(histograms(eager, lazy=False), got)
    assert_same(histograms(EVENTS, lazy=False), many)
    assert_same(EVENTS.Jet_pt[EVENTS.Jet_pt > 90], jets)
