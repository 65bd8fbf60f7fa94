"""The plugin itself: what is fused, what is read, where inputs come from, and how results merge."""

import operator
import os
import subprocess
import sys
import warnings
from typing import Protocol

import awkward as ak
import dask
import dask_awkward as dak
import hist.dask
import numpy as np
import pytest
import uproot
from dask.base import collections_to_dsk
from dask.core import get_dependencies
from dask.sizeof import sizeof
from distributed import Client

import distrag
from tests.helpers import cases
from tests.helpers.compare import assert_same
from tests.helpers.samples import as_dict, filled

pytestmark = pytest.mark.timeout(120)
EVENTS = cases.plain()[["row", "x", "w", "key"]]
PARTS = [EVENTS[:5], EVENTS[5:5], EVENTS[5:]]


def query(e):
    return ak.sum(e.x[e.x > 0], axis=1) + e.key


def doubled(array):
    return array * 2


def same(want, got):
    assert_same(as_dict(want), as_dict(got))


@pytest.fixture(autouse=True)
def restored():
    yield
    distrag.disable()


@pytest.fixture
def events():
    return dak.from_awkward(EVENTS, 3)


@pytest.fixture
def files(tmp_path):
    for k, part in enumerate(PARTS[::2]):
        ak.to_parquet(part, tmp_path / f"{k}.parquet", extensionarray=False)
    return str(tmp_path)


def around_a_user_function(e, apply):
    return ak.sum(apply(e.x[e.x > 0] + 1), axis=1) + e.key


def test_a_user_function_falls_back_between_two_kernels(events):
    lazy = around_a_user_function(events, lambda x: x.map_partitions(doubled))
    want, plan = around_a_user_function(EVENTS, doubled), distrag.explain(lazy)
    assert [fallback.operation for fallback in plan.fallbacks] == ["doubled"]
    assert len(plan.kernels) >= 2
    with pytest.warns(distrag.FallbackWarning, match="doubled: it is not known to be pure"):
        same(want, distrag.compute(lazy)[0])
    with pytest.raises(distrag.FallbackError, match="doubled"):
        distrag.compute(lazy, fallback="raise")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        same(want, distrag.compute(lazy, fallback="ignore")[0])


def test_every_reason_is_reported(events):
    lazy = events.x.map_partitions(doubled), ak.values_astype(events.w, complex)
    with pytest.raises(distrag.FallbackError, match="doubled") as caught:
        distrag.compute(lazy, fallback="raise")
    assert "complex128" in str(caught.value)


def test_a_marked_function_joins_the_kernel(events):
    lazy = around_a_user_function(events, lambda x: x.map_partitions(distrag.fuse(doubled, pure=True)))
    assert len(distrag.explain(lazy).kernels) == 1
    same(around_a_user_function(EVENTS, doubled), distrag.compute(lazy, fallback="raise")[0])


def test_a_users_own_map_partitions_stays_per_partition(events):
    with distrag.enable(fallback="raise"):
        assert events.x.map_partitions(ak.local_index, axis=0).compute().to_list() == [0, 1, 2, 3] * 3


def columns(*lazy):
    return {name.partition(".")[0] for name in distrag.explain(lazy).columns}


def test_only_needed_columns_are_read_through_a_fallback(files):
    events = dak.from_parquet(files)
    lazy = events[events.key > 1].map_partitions(lambda e: e.x * 2)
    assert columns(lazy) == {"key", "x"}
    same(EVENTS[EVENTS.key > 1].x * 2, distrag.compute(lazy, fallback="ignore")[0])


@pytest.mark.parametrize(
    ("function", "read"),
    [
        (lambda e: e[1:-1].key, {"key"}),
        (lambda e: e[e.row > 2][::-1].key, {"row", "key"}),
        (lambda e: ak.concatenate([e, e[e.row > 2]]).key, {"row", "key"}),
        (lambda e: ak.concatenate([e, e]).x, {"x"}),
        (lambda e: e.key - ak.mean(e.w), {"key", "w"}),
        (lambda e: ak.local_index(e[e.row > 2], axis=0), {"row"}),
    ],
)
def test_only_needed_columns_are_read_across_partitions(files, function, read):
    with distrag.enable(fallback="raise"):
        lazy = function(dak.from_parquet(files))
        assert columns(lazy) == read
        same(function(EVENTS), lazy.compute())


def _from_json(folder):
    for k, part in enumerate(PARTS[::2]):
        ak.to_json(part, folder / f"{k}.json", line_delimited=True)
    return dak.from_json(str(folder / "*.json"))


def _meta(array):
    return ak.Array(array.layout.to_typetracer(forget_length=True))


def _halves():
    return [dak.from_awkward(part, 2) for part in PARTS[::2]]


SOURCES = {
    "persist": lambda _: dak.from_awkward(EVENTS, 3).persist(),
    "from_delayed": lambda _: dak.from_delayed([dask.delayed(operator.getitem)(PARTS, k) for k in range(3)]),
    "from_delayed_data": lambda _: dak.from_delayed([dask.delayed(part, traverse=False) for part in PARTS]),
    "from_lists": lambda _: dak.from_lists([part.to_list() for part in PARTS[::2]]),
    "from_json": _from_json,
    "repartition": lambda _: dak.from_awkward(EVENTS, 3).repartition(rows_per_partition=5),
    "n_to_one": lambda _: dak.from_awkward(EVENTS, 4).repartition(n_to_one=2),
    "concatenate": lambda _: ak.concatenate(_halves()),
    "partitions": lambda _: dak.from_awkward(ak.concatenate([EVENTS, EVENTS]), 4).partitions[2:],
    "no_meta": lambda _: dak.from_map(PARTS.__getitem__, range(3)),
    "wrong_meta": lambda _: dak.from_map(PARTS.__getitem__, range(3), meta=_meta(ak.values_astype(EVENTS, "int8"))),
    "optimized": lambda _: dask.optimize(dak.from_awkward(EVENTS, 3))[0],
}


@pytest.mark.parametrize("inside", [True, False], ids=["built_inside", "built_before"])
@pytest.mark.parametrize("source", SOURCES)
def test_inputs_from_any_layer(source, inside, tmp_path):
    if inside:
        distrag.enable(fallback="raise")
    events = SOURCES[source](tmp_path)
    got = distrag.compute(query(events), ak.sum(events.key), fallback="raise")
    same((query(EVENTS), ak.sum(EVENTS.key)), got)


def test_partitions_whose_types_differ():
    parts = [ak.Array([[1, 2], []]), ak.Array([[0.5], [None, 2.5]]), ak.Array([[], []])]
    with distrag.enable(fallback="ignore"):
        lazy = dak.from_map(parts.__getitem__, range(3), meta=_meta(parts[0]))
        got = dask.compute(lazy * 2, ak.sum(lazy), ak.mean(lazy), ak.argmax(lazy), ak.max(lazy))
    whole = ak.concatenate(parts)
    same((whole * 2, ak.sum(whole), ak.mean(whole), ak.argmax(whole), ak.max(whole)), got)


def test_uproot_with_a_read_report(tmp_path):
    with uproot.recreate(tmp_path / "good.root") as file:
        file.mktree("t", {"x": "var * float64", "w": "var * float64", "key": "int64"})
        file["t"].extend({name: EVENTS[name] for name in ("x", "w", "key")})
    names = {str(tmp_path / name): "t" for name in ("good.root", "missing.root")}
    with distrag.enable(fallback="raise"):
        events, report = uproot.dask(names, open_files=False, allow_read_errors_with_report=True)
        assert columns(query(events), report) == {"x", "key"}
        got, report = dask.compute(query(events), report)
    same(query(EVENTS), got)
    assert report.exception.to_list() == [None, "FileNotFoundError"]


reads = []


def read_and_note(k):
    reads.append(k)
    return PARTS[k]


def test_results_of_every_kind_share_one_pass():
    reads.clear()

    def results(e, lazy):
        good = e.x[e.x > 0]
        return ak.sum(good), ak.max(e.key), good, ak.num(good), filled(ak.flatten(good), lazy), ak.mean(good)

    with distrag.enable(fallback="raise"):
        lazy = results(dak.from_map(read_and_note, range(3), meta=_meta(EVENTS)), lazy=True)
        layers = collections_to_dsk(lazy).layers
        same(results(EVENTS, lazy=False), dask.compute(*lazy, scheduler="sync"))
    assert sorted(reads) == [0, 1, 2]
    assert sum(name.startswith("fused-") for name in layers) == 1


def many_partitions(e):
    return ak.sum(e), ak.var(e), ak.argmax(e % 7), ak.num(e[e > 3], axis=0), ak.sum(e - ak.mean(e) > 0)


@pytest.mark.parametrize("fan_in", [2, 5])
def test_fan_in_is_bounded(fan_in):
    numbers = ak.Array(np.arange(40.0))
    with distrag.enable(fallback="raise"):
        events = dak.from_awkward(numbers, 20)
        lazy = (*many_partitions(events), filled(events, lazy=True))
    with distrag.enable(fan_in=fan_in):
        graph = dict(collections_to_dsk(lazy))
    assert max(len(get_dependencies(graph, key)) for key in graph) == fan_in
    for scheduler in ("sync", "threads"):
        got = distrag.compute(*lazy, fan_in=fan_in, scheduler=scheduler)
        same((*many_partitions(numbers), filled(numbers)), got)


@pytest.mark.parametrize("kept", [slice(None), slice(3, 70, 2)])
def test_tasks_are_those_that_dask_would_make(monkeypatch, kept):
    events = dak.from_map(lambda k: EVENTS[k % 4 :], range(80), meta=ak.Array(EVENTS.layout.to_typetracer(True)))
    with distrag.enable(fallback="raise"):
        lazy = (query(events) + ak.sum(events.key)).partitions[kept]
        ours = dask.optimize(lazy)[0]
        monkeypatch.setattr("distrag.graphs.dask_adapter.with_direct_layers", lambda graph: graph)
        dasks = dask.optimize(lazy)[0]
    assert set(map(type, ours.dask.layers.values())) != set(map(type, dasks.dask.layers.values()))
    assert ours.dask.get_all_dependencies() == dasks.dask.get_all_dependencies()
    assert_same(*[ak.concatenate(dask.get(dict(x.dask), x.__dask_keys__())) for x in (dasks, ours)])


def test_large_histograms_are_merged_in_smaller_groups(monkeypatch):
    monkeypatch.setattr("distrag.graphs.fused_layers._BYTES_IN_A_MERGE", 25_000)
    with distrag.enable(fallback="raise"):
        lazy = hist.dask.Hist.new.Reg(1000, 0, 40).Double().fill(dak.from_awkward(ak.Array(np.arange(40.0)), 20))
        graph, result = dict(collections_to_dsk([lazy])), lazy.compute()
    assert max(len(get_dependencies(graph, key)) for key in graph) == 3
    assert result.sum() == 40 and sizeof((result,)) > 8000


def test_across_partitions_on_a_cluster(device):
    def results(e):
        return *many_partitions(e), e[::-3], e[[5, 1]], ak.run_lengths(e // 9), ak.sort(-e), e + np.arange(40)

    numbers = ak.Array(np.arange(40.0))
    with distrag.cluster(gpus=int(device == "gpu"), workers=2) as cluster, Client(cluster):
        distrag.enable(fallback="ignore", fan_in=2)
        got = dask.compute(*results(dak.from_awkward(numbers, 7).persist()))
        distrag.disable()
    same(results(numbers), got)


def test_a_client_computes_a_histogram_in_the_background():
    with distrag.cluster(gpus=0, workers=1, processes=False) as cluster, Client(cluster) as client, distrag.enable():
        lazy = hist.dask.Hist.new.Reg(4, 0, 8, name="x").Double().fill(dak.from_awkward(ak.Array(range(4)), 2) * 2)
        got = client.compute(lazy).result()
        assert type(got) is hist.Hist and got == lazy.compute()
    assert got.axes.name == ("x",) and got.values().tolist() == [1, 1, 1, 1]


def test_the_configuration_can_be_passed_to_workers():
    """SSHCluster sends it this way."""
    with distrag.enable(fan_in=3):
        passed = dask.config.deserialize(dask.config.serialize(dask.config.global_config))
    assert passed["distrag"]["fan_in"] == 3


def test_an_optimiser_that_was_configured_before_is_set_aside():
    with dask.config.set(awkward_array_optimize=False):
        with distrag.enable():
            assert len(distrag.explain(query(dak.from_awkward(EVENTS, 2))).kernels) >= 1
        assert dask.config.get("awkward_array_optimize") is False


def test_float32_sums_accumulate_in_float64():
    values = np.ones(4000, np.float32)
    values[0] = 2**24  # in float32, adding one to this changes nothing
    lists = ak.unflatten(values, np.ones(4000, np.int64))
    with distrag.enable(fallback="raise"):
        flat, ragged = dak.from_awkward(ak.Array(values), 4), dak.from_awkward(lists, 4)
        total, columns = dask.compute(ak.sum(flat), ak.sum(ragged, axis=0))
    assert total.dtype == np.float32 and total == np.float32(2**24 + 3999)
    assert str(columns.type) == "1 * float32" and columns[0] == total


def test_other_ways_out(events, tmp_path):
    want = query(EVENTS)
    with distrag.enable(fallback="raise"):
        lazy = query(events)
        dak.to_parquet(ak.zip({"q": lazy}), str(tmp_path))
        same(want, ak.from_parquet(tmp_path).q)
        same(want, ak.concatenate(dask.compute(*lazy.to_delayed())))
        same(want, ak.Array(lazy.to_dask_array().compute()))
        same(want, lazy.persist().compute())
        same(want, dask.optimize(lazy)[0].compute())
        same(want[:2], lazy.head(2))
        total = ak.sum(lazy)
        same([ak.sum(want)] * 3, dask.compute(total.to_delayed(), total.persist(), dask.optimize(total)[0]))
        same(want - ak.sum(want), (lazy.persist() - total.persist()).compute())


def test_errors_name_the_row_and_the_partition():
    lists = ak.Array([[1], [2], [3], [4, 5], [], [6]])
    with distrag.enable(fallback="raise"):
        lazy = dak.from_awkward(lists, 2)
        failing = lazy[:, 0]
        with pytest.raises(IndexError, match="row 1 of partition 1"):
            failing.compute()
        assert lazy[ak.num(lazy) > 0][:, 0].compute().to_list() == [1, 2, 3, 4, 6]


def test_field_names_are_only_data():
    names = ['a"b', "line\nbreak", "*/ }; int main() { /*", "back\\", "{0}", "é", "self"]
    records = ak.zip({name: EVENTS.key + k for k, name in enumerate(names)})

    def results(e):
        return sum(e[name] for name in names), e[e[names[0]] > 2], ak.with_field(e, e[names[1]] * 2, 'new\n"')

    with distrag.enable(fallback="raise"):
        lazy = results(dak.from_awkward(records, 3))
        assert not any("int main" in kernel.source for kernel in distrag.explain(lazy).kernels)
        same(results(records), dask.compute(*lazy))


def patched_state():
    """Every attribute of the libraries' modules and classes, and Dask's configuration."""
    libraries = (
        "awkward",
        "dask",
        "dask_awkward",
        "dask_histogram",
        "distributed",
        "uproot",
        "boost_histogram",
        "hist",
    )
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] in libraries]
    owners = [*modules, *(x for module in modules for x in list(vars(module).values()) if isinstance(x, type))]
    # A protocol's class sets its own `__init__` when it is first used.
    owners = [owner for owner in owners if not isinstance(owner, type) or Protocol not in owner.__mro__]
    found = {(id(owner), name): x for owner in owners for name, x in list(vars(owner).items())}
    kept = {key: id(x) for key, x in found.items() if callable(x) or isinstance(x, property) or key[1] == "dak_cache"}
    return kept, repr(dask.config.config)


@pytest.mark.parametrize("is_enabled", [True, False])
def test_disable_also_undoes_what_persist_changed(is_enabled):
    distrag.disable()
    distrag.compute(distrag.persist(dak.from_awkward(EVENTS, 2)))  # whatever this imports is there from now on
    distrag.disable()
    before = patched_state()
    if is_enabled:
        distrag.enable()
    kept = distrag.persist(dak.from_awkward(EVENTS, 2))
    assert patched_state() != before
    distrag.disable()
    assert patched_state() == before
    assert len(kept.compute()) == len(EVENTS)


def test_disable_restores_dask_awkward(events):
    distrag.fuse(ak.sum)(EVENTS.key)  # its patches stay, and some are on the same attributes
    distrag.compute(ak.sum(events.key))  # whatever this imports is there from now on
    before = patched_state()
    with distrag.enable(fallback="raise"):
        with distrag.enable(fallback="ignore"):
            assert dask.config.get("distrag.fallback") == "ignore"
        assert dask.config.get("distrag.fallback") == "raise"
        assert ak.mean(events.key).compute() == dak.mean(events.key).compute() == ak.mean(EVENTS.key)
    assert patched_state() == before
    distrag.enable()
    distrag.enable(fan_in=3)
    distrag.disable()
    distrag.disable()
    assert patched_state() == before
    with pytest.raises(NotImplementedError):
        ak.mean(events.key)


def test_a_graph_outlives_the_block_that_built_it(events):
    def results(e):
        return ak.sum(e.x - ak.mean(e.x), axis=1) + 1, e.key[::-1], ak.local_index(e.x[e.key > 1], axis=0)

    with distrag.enable():
        lazy = results(events)
    same(results(EVENTS), dask.compute(*lazy))


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"device": "tpu"}, ValueError),
        ({"fallback": True}, ValueError),
        ({"fan_in": 1}, ValueError),
        ({"x": 1}, TypeError),
    ],
)
def test_wrong_settings_change_nothing(settings, error):
    before = patched_state()
    with pytest.raises(error, match=next(iter(settings))):
        distrag.enable(**settings)
    assert patched_state() == before


WITHOUT_A_COMPILER = """
import sys, warnings
import awkward as ak, dask_awkward as dak, distrag, pytest
from tests.graphs.test_graphs import EVENTS, query, same

def results(e):
    return query(e), ak.std(e.x), e.key[e.key > ak.mean(e.key)], ak.argmax(e.x, axis=0)

with distrag.enable(device="cpu"):
    lazy = results(dak.from_parquet(sys.argv[1]))
with pytest.warns(distrag.FallbackWarning, match="compiler"):
    same(results(EVENTS), distrag.compute(*lazy, device="cpu"))
with pytest.raises(distrag.FallbackError, match="compiler"):
    distrag.compute(*lazy, device="cpu", fallback="raise")
"""


def test_without_a_compiler_the_work_runs_eagerly(files):
    environment = {**os.environ, "CXX": "/nonexistent"}
    run = subprocess.run([sys.executable, "-c", WITHOUT_A_COMPILER, files], env=environment, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()


SUITE = """
import awkward as ak, dask_awkward as dak
lists = dak.from_awkward(ak.Array([[1, 2], [], [3]]), 2)
mean = ak.mean(lists)

def test_fused():
    assert mean.compute() == 2

def test_not_fused():
    assert lists.map_partitions(lambda x: x + 1).compute().to_list() == [[2, 3], [], [4]]
"""


@pytest.mark.parametrize("options", [[], ["-n", "1"]], ids=["alone", "xdist"])
def test_the_pytest_plugin_tells_the_share(tmp_path, options):
    (tmp_path / "test_suite.py").write_text(SUITE)
    command = [sys.executable, "-m", "pytest", "-p", "distrag.testing", *options]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
    assert "graphs fused with no fallback: 1 of 2 (50.0%)" in run.stdout


def test_json_files_of_one_type_stay_apart(tmp_path):
    paths = [tmp_path / f"{k}.json" for k in range(12)]
    for k, path in enumerate(paths):
        path.write_text(f'{{"x": {k}}}\n')
    with distrag.enable(fallback="raise"):
        got = dask.compute(*[dak.from_json([str(path)]).x for path in paths])
    assert [x.to_list() for x in got] == [[k] for k in range(12)]
