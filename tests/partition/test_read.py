"""`distrag.read`, and the inputs of other libraries that use its reader."""

import functools
import shutil

import awkward as ak
import dask
import dask_awkward as dak
import fsspec
import hist.dask
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import uproot

import distrag
from distrag.engine.place import Place
from distrag.graphs.files.inputs_adapter import source_of
from distrag.partition.decoding import native
from distrag.partition.formats.ttree import TreeTable
from distrag.partition.table import Table
from distrag.settings import current
from tests.helpers import files
from tests.helpers.compare import assert_same
from tests.helpers.files import assert_equal
from tests.helpers.queries import computed, query
from tests.helpers.samples import TTBAR
from tests.helpers.web import serving

pytestmark = pytest.mark.usefixtures("nvcomp")

SAMPLES = [
    TTBAR,
    "cmsopendata2015_ttbar_19980_NANOAOD_RNTupleImporter_rntuple_v1-0-0-1.root",
    "Run2012BC_DoubleMuParked_Muons_1000evts_rntuple_v1-0-0-0.root",
    *[f"uproot-HZZ-{codec}.root" for codec in ("lz4", "lzma", "zlib", "zstd")],
    *[f"nano_{name}" for name in ("dy.root", "dy.parquet", "dy_rntuple.root", "dimuon.root", "dy_empty.root")],
]


@pytest.fixture(autouse=True)
def enabled():
    with distrag.enable(fallback="raise"):
        yield


def through_the_device(collection):
    """Every column as the kernels get it, brought back to the host."""
    reader, partitions = source_of(collection.dask.layers[collection.name])
    target = Place(current()).target()
    return [reader.array(reader.load(partition, reader.request, target)) for partition in partitions]


@pytest.mark.parametrize("name", SAMPLES)
def test_every_branch_of_a_sample_is_as_its_library_reads_it(data, name):
    path = data / name
    tree = None if name.endswith("parquet") else "events" if "HZZ" in name else "Events"
    expected = ak.from_parquet(path) if tree is None else uproot.open({path: tree}).arrays()
    step = len(expected) // 2 + 1
    events = distrag.read(path, tree, step_size=step)
    assert events.type.content == expected.type.content
    for start, stop, part in zip(events.divisions, events.divisions[1:], through_the_device(events), strict=False):
        assert_equal(part, expected[start:stop])
    assert events.divisions[-1] == len(expected)


@pytest.mark.parametrize("codec", files.CODECS)
@pytest.mark.parametrize("kind", ["ttree", "rntuple"])
def test_each_codec_is_decoded_without_uproot(tmp_path, monkeypatch, small_chunks, kind, codec):
    paths, expected = files.write_several(tmp_path, [450, 1, 0, 230], kind, codec=codec)
    for table in Table.__subclasses__():
        monkeypatch.delattr(table, "through_library")
    for step in (None, 70):
        events = distrag.read(paths, step_size=step)
        assert_same(query(expected), computed(query(events)))
        assert_equal(ak.concatenate(through_the_device(events))[expected.fields], expected)


@pytest.mark.parametrize("codec", files.CODECS)
def test_without_the_systems_libraries_pythons_decompress(tmp_path, monkeypatch, codec):
    paths, expected = files.write_several(tmp_path, [300], codec=codec, cluster=300)
    missing = {f"{name}.missing": symbols for name, symbols in native.LIBRARIES.items()}
    monkeypatch.setattr(native, "LIBRARIES", missing)
    monkeypatch.setattr(native, "codecs", functools.cache(native.codecs.__wrapped__))
    assert not any(native.codecs()[1:])
    assert_equal(distrag.read(paths).compute()[expected.fields], expected)


def test_without_a_compiler_uproot_decodes_and_the_plan_says_so(tmp_path, monkeypatch):
    paths, expected = files.write_several(tmp_path, [300])
    monkeypatch.setenv("CXX", "no-such-compiler")
    events = distrag.read(paths)
    assert "uproot decodes met" in repr(distrag.explain(events.met))
    assert_equal(events.met.compute(), expected.met)


@pytest.mark.parametrize("kind", files.FORMATS)
def test_the_collection_works_with_distrag_disabled(tmp_path, kind):
    paths, expected = files.write_several(tmp_path, [250, 130], kind)
    distrag.disable()
    events = distrag.read(paths, step_size=200)
    plain = dak.from_awkward(expected, 3)  # not eager: dask-histogram's own sum drops the variances of counts
    assert_same(computed(query(plain)), computed(query(events)))
    assert_equal(events.compute()[expected.fields], expected)
    assert list(dak.necessary_columns(events.Jet_pt[events.passed]).values()) == [{"Jet_pt", "passed"}]
    assert len(events) == 380


def test_every_way_to_name_files(tmp_path):
    paths, expected = files.write_several(tmp_path, [30] * 11)
    (tmp_path / "README").write_text("not data")
    (tmp_path / "_SUCCESS").touch()
    ways = [
        paths,
        tuple(tmp_path / f"part{k}.root" for k in range(11)),
        tmp_path,
        f"{tmp_path}/part*.root",
        f"file://{tmp_path}/*.root",
        f"{tmp_path}/*.root:Events",
        {f"{tmp_path}/*.root": "Events"},
        [{path: {"object_path": "Events", "steps": [[0, 10], [10, 30]]}} for path in paths],
    ]
    for way in ways:
        assert distrag.read(way).row.compute().tolist() == expected.row.tolist(), way


@pytest.mark.parametrize("kind", files.FORMATS)
def test_the_format_is_told_from_the_content_and_names_stay_text(tmp_path, kind):
    path = files.write(tmp_path / "plain", files.events(50), kind)
    odd = shutil.move(path, tmp_path / "run [1]: *é.txt")
    assert (
        distrag.read(str(odd)).row.compute().tolist()
        == distrag.read(tmp_path).row.compute().tolist()
        == list(range(50))
    )


@pytest.mark.parametrize("kind", files.FORMATS)
@pytest.mark.parametrize("ranges", [True, False])
def test_files_on_a_web_server(tmp_path, kind, ranges):
    paths, expected = files.write_several(tmp_path, [400, 100], kind)
    with serving(tmp_path, ranges) as server:
        events = distrag.read([f"{server.url}/{path.rpartition('/')[2]}" for path in paths], step_size=300)
        assert_same(query(expected), computed(query(events)))
        assert_equal(events.compute()[expected.fields], expected)


def test_other_fsspec_addresses(tmp_path):
    paths, expected = files.write_several(tmp_path, [100, 100])
    memory = fsspec.filesystem("memory")
    for k, path in enumerate(paths):
        memory.put(path, f"/{tmp_path.name}/{k}.root")
    archive = shutil.make_archive(tmp_path.with_name(f"{tmp_path.name}-packed"), "zip", tmp_path)
    for url in (f"memory://{tmp_path.name}", f"memory://{tmp_path.name}/*.root", f"zip://*.root::{archive}"):
        assert_same(query(expected), computed(query(distrag.read(url))))


def test_formats_can_be_mixed(tmp_path):
    arrays = [files.events(120, seed) for seed in range(3)]
    paths = [files.write(tmp_path / kind, array, kind) for kind, array in zip(files.FORMATS, arrays, strict=True)]
    assert_same(query(ak.concatenate(arrays)), computed(query(distrag.read(paths))))


@pytest.mark.parametrize("kind", files.FORMATS)
def test_partitions_keep_to_clusters_and_to_the_step_size(tmp_path, kind):
    paths, _ = files.write_several(tmp_path, [1000, 40, 40, 40], kind)
    assert distrag.read(paths).npartitions == 1
    assert distrag.read(paths, step_size=350).divisions == (0, 300, 600, 900, 1120)
    assert distrag.read(paths[0], step_size=60).divisions[:5] == (0, 60, 100, 160, 200)
    by_bytes = distrag.read(paths[0], step_size="20kB").divisions
    assert 3 <= len(by_bytes) <= 11
    assert all(start % 100 == 0 for start in by_bytes)


def test_tasks_are_sized_by_the_needed_columns(tmp_path, monkeypatch):
    paths, expected = files.write_several(tmp_path, [4000], cluster=50)
    for name in ("_CPU_TASK", "_GPU_TASK"):
        monkeypatch.setattr(f"distrag.scheduler.grouping.{name}", 10_000)
    events = distrag.read(paths, step_size=50)
    with dask.config.set(num_workers=1):
        narrow, wide = distrag.explain(ak.sum(events.met)), distrag.explain(query(events))
        assert narrow.tasks < wide.tasks / 3 < events.npartitions / 3
        assert_same(query(expected), computed(query(events)))


def test_only_the_needed_branches_are_read(tmp_path):
    paths, _ = files.write_several(tmp_path, [3000, 3000], cluster=1000)
    events = distrag.read(paths)
    assert distrag.explain(ak.sum(ak.num(events.Jet_eta))).columns == {"Jet_eta"}
    ak.sum(events.Jet_id).compute()
    stored = sum(uproot.open({path: "Events"})["Jet_id"].member("fBasketBytes").sum() for path in paths)
    assert distrag.report().bytes_read == stored


def test_a_collections_branches_share_their_offsets(tmp_path):
    paths, _ = files.write_several(tmp_path, [300])
    (part,) = through_the_device(distrag.read(paths))
    assert np.shares_memory(part.Jet_pt.layout.offsets.data, part.Jet_eta.layout.offsets.data)


def test_lists_with_one_counter_in_the_first_file_may_differ_in_the_next(tmp_path):
    first = files.write(tmp_path / "a.root", ak.Array({"a_x": [[1.0], [2.0, 3.0]], "a_y": [[4.0], [5.0, 6.0]]}))
    with uproot.recreate(tmp_path / "b.root") as file:
        file.mktree("Events", {"a_x": "var * float64", "a_y": "var * float64"})
        file["Events"].extend({"a_x": ak.Array([[1.0, 1.0], [2.0]]), "a_y": ak.Array([[7.0], [8.0, 9.0]])})
    events = distrag.read([first, tmp_path / "b.root"])
    assert (ak.sum(events.a_x, axis=1) + ak.sum(events.a_y, axis=1)).compute().tolist() == [5, 16, 9, 19]


def test_a_basket_of_several_frames(tmp_path):
    values = np.arange(5_000_000) % 1000
    with uproot.recreate(tmp_path / "large.root", compression=uproot.ZSTD(1)) as file:
        file.mktree("Events", {"x": np.int64}).extend({"x": values})
    assert len(uproot.open(tmp_path / "large.root")["Events/x"].basket(0).block_compression_info) == 3
    x = distrag.read(tmp_path / "large.root").x
    assert ak.sum(x * x).compute() == (values * values).sum()


def test_baskets_inside_the_tree(data, monkeypatch):
    branch = uproot.open({data / TTBAR: "Events"})["Jet_pt"]
    assert branch.embedded_baskets
    monkeypatch.delattr(TreeTable, "through_library")
    assert_equal(distrag.read(data / TTBAR, "Events", step_size=77).Jet_pt.compute(), branch.array())


@pytest.mark.parametrize("kind", files.FORMATS)
def test_files_without_rows(tmp_path, kind):
    paths, expected = files.write_several(tmp_path, [0, 0], kind)
    events = distrag.read(paths)
    assert_same(query(expected), computed(query(events)))
    assert_equal(events.compute()[expected.fields], expected)


def test_strings_and_fixed_sizes_in_a_tree(tmp_path):
    array = ak.Array({"label": ["a", "", "ππ"] * 20, "grid": np.arange(360.0).reshape(60, 2, 3), "n": np.arange(60)})
    with uproot.recreate(tmp_path / "mixed.root") as file:
        file.mktree("Events", {"label": "string", "grid": ("f8", (2, 3)), "n": "i8"})
        file["Events"].extend({name: array[name] for name in array.fields})
    events = distrag.read(tmp_path / "mixed.root", step_size=25)
    chosen = ak.sum(events.grid[events.label == "ππ"])
    assert "reading: uproot decodes label\n" in repr(distrag.explain(chosen))
    assert chosen.compute() == ak.sum(array.grid[2::3])
    assert events.compute().tolist() == array.tolist()


NESTED = [
    {"id": 1, "a.b": 0.5, "tags": ["x", None], "hits": [{"t": 1.5, "cells": [1, 2]}, None], "when": None},
    {"id": 2, "a.b": None, "tags": None, "hits": [], "when": {"day": 3}},
    {"id": 3, "a.b": 2.5, "tags": [], "hits": [{"t": None, "cells": []}], "when": {"day": None}},
]


def test_nested_parquet_from_other_writers(tmp_path):
    for k in range(2):
        pq.write_table(pa.Table.from_pylist(NESTED * 7), tmp_path / f"{k}.parquet", row_group_size=5)
    once = ak.from_parquet(tmp_path / "0.parquet")
    for step in (None, 3):
        events = distrag.read(tmp_path, step_size=step)
        for use in (lambda e: e, lambda e: ak.num(e.hits), lambda e: e.hits.cells * 2, lambda e: e["a.b"] + e.when.day):
            assert_equal(use(events).compute(), ak.concatenate([use(once)] * 2))
    assert distrag.explain(ak.sum(events.hits.t)).columns == {"hits.t"}


def test_parquet_gets_the_readers_threads_where_arrow_was_left_one(tmp_path):
    path, before = files.write(tmp_path / "a.parquet", files.events(10), "parquet"), pa.cpu_count()
    pa.set_cpu_count(1)
    try:
        assert distrag.compute(ak.sum(distrag.read(path).row), read_threads=3) == (45,)
        assert pa.cpu_count() == 3
    finally:
        pa.set_cpu_count(before)


def test_parquet_of_plain_lists(tmp_path):
    array = ak.Array([[1, 2], [], [3]] * 10)
    ak.to_parquet(array, tmp_path / "lists.parquet", row_group_size=7)
    assert_equal((distrag.read(tmp_path / "lists.parquet") + 1).compute(), array + 1)


def test_nested_rntuple(tmp_path):
    rows = [{"name": "ab", "hits": [{"t": 1.5, "cells": [1, 2]}, {"t": 2.5, "cells": []}], "best": None}] * 3
    array = ak.Array([*rows, {"name": "", "hits": [], "best": 4}] * 10)
    events = distrag.read(files.write(tmp_path / "nested.root", array, "rntuple", cluster=7), step_size=10)
    assert events.compute().tolist() == array.tolist()
    total = ak.sum(events.hits.cells) + ak.sum(events.best)
    assert "reading: NumPy decodes best\n" in repr(distrag.explain(total))
    assert total.compute() == 130


INPUTS = {
    "opened": ("ttree", lambda paths: uproot.dask(dict.fromkeys(paths, "Events"), step_size=130)),
    "unopened": ("ttree", lambda paths: uproot.dask(paths, open_files=False, steps_per_file=3, ak_add_doc=True)),
    "steps": ("ttree", lambda paths: uproot.dask({p: {"steps": [[0, 7], [7, 250]]} for p in paths}, open_files=False)),
    "rntuple": ("rntuple", lambda paths: uproot.dask(paths, steps_per_file=2)),
    "parquet": ("parquet", dak.from_parquet),
    "row groups": ("parquet", lambda paths: dak.from_parquet(paths, split_row_groups=True, scan_files=True)),
}


@pytest.mark.parametrize("name", INPUTS)
def test_other_libraries_inputs_use_the_reader(tmp_path, monkeypatch, small_chunks, name):
    kind, open_them = INPUTS[name]
    paths, expected = files.write_several(tmp_path, [250, 250], kind)
    events = open_them(paths)
    with dask.config.set({"awkward_array_optimize": dak.lib.optimize.all_optimizations}):
        plain = events.compute()
    monkeypatch.setattr(type(events.dask.layers[events.name].io_func), "__call__", None)
    assert_same(query(expected), computed(query(events)))
    assert distrag.report().events == 500
    assert_equal(events.compute(), plain)


def test_inputs_that_keep_their_own_reader_are_named(tmp_path):
    paths, expected = files.write_several(tmp_path, [100])
    events = uproot.dask(paths, open_files=False, allow_missing=True)
    assert "uproot reads some files itself, because allow_missing" in repr(distrag.explain(ak.sum(events.met)))
    assert_same(query(expected), computed(query(events)))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nanoevents_use_the_reader(data, monkeypatch, small_chunks):
    factory = pytest.importorskip("coffea.nanoevents").NanoEventsFactory
    given = {str(data / "nano_dy.root"): "Events"}
    lazy, eager = (factory.from_root(given, mode="dask", steps_per_file=3).events(), factory.from_root(given).events())
    monkeypatch.setattr(type(lazy.dask.layers[lazy.name].io_func), "__call__", None)
    for use in (lambda e: e.Jet[e.Jet.pt > 30].mass, lambda e: e.Muon.matched_gen.pt, lambda e: e.MET.pt * e.run):
        assert_same(use(eager), use(lazy).compute())
        assert_same(ak.max(use(eager)), ak.max(use(lazy)).compute())
    assert distrag.explain(ak.sum(lazy.Jet.pt)).columns == {"nJet", "Jet_pt"}


@pytest.mark.parametrize("writer", ["parquet", "root"])
def test_a_fused_skim_is_written_and_reads_back_equal(tmp_path, small_chunks, writer):
    paths, expected = files.write_several(tmp_path, [400, 300])

    def skim(events):
        kept = events[ak.any(events.Jet_pt > 60, axis=1)]
        return ak.zip({"row": kept.row, "hard": kept.Jet_pt[kept.Jet_pt > 40]}, depth_limit=1)

    lazy, out = skim(distrag.read(paths, step_size=300)), str(tmp_path / "out")
    written = (
        dak.to_parquet(lazy, out, compute=False) if writer == "parquet" else uproot.dask_write(lazy, out, compute=False)
    )
    assert distrag.explain(written).kernels
    written.compute()
    assert_equal(distrag.read(out)[["row", "hard"]].compute(), skim(expected))


def test_results_that_span_partitions_or_take_two_passes(tmp_path, small_chunks):
    paths, expected = files.write_several(tmp_path, [500, 300])
    events = distrag.read(paths, step_size=200)

    def uses(e):
        above = e.row[e.met > ak.mean(e.met)]
        return {"above": above, "n": ak.num(above, axis=0), "best": ak.argmax(e.met), "each": ak.sum(e.Jet_eta, axis=0)}

    assert_same(uses(expected), computed(uses(events)))
    assert distrag.report().events == 800
    assert_same(
        ak.local_index(expected, axis=0) * expected.row, (ak.local_index(events, axis=0) * events.row).compute()
    )
    drawn = [distrag.random(x.Jet_pt, "normal", seed=1) for x in (expected, events)]
    assert_same(drawn[0], drawn[1].compute())


def test_an_error_names_its_row_and_partition(tmp_path, small_chunks):
    array = ak.Array({"x": [[1.0]] * 730 + [[]] + [[1.0]] * 269})
    events = distrag.read(files.write(tmp_path / "one.root", array), step_size=100)
    with pytest.raises(IndexError, match="row 30 of partition 7"), dask.config.set(num_workers=1):
        hist.dask.Hist.new.Reg(2, 0, 2).Double().fill(events.x[:, 0]).compute()


def test_a_changed_file_is_read_anew(tmp_path):
    for seed in range(2):
        path = files.write(tmp_path / "same.root", files.events(100 + seed, seed))
        assert ak.sum(distrag.read(path).row).compute() == ak.sum(files.events(100 + seed, seed).row)


def test_the_report_has_every_stage(tmp_path, device):
    paths, _ = files.write_several(tmp_path, [2000, 2000])
    computed(query(distrag.read(paths, step_size=500)))
    report = distrag.report()
    assert (report.events, report.skipped) == (4000, [])
    assert list(report.stages) == ["read", "decompress", "copy", "compile", "compute", "merge", "python"]
    for name in ["read", "decompress", "compute", "merge", *["copy"] * (device == "gpu")]:
        assert report.stages[name].seconds > 0 and report.stages[name].peak_bytes > 0, name
    (only,) = report.workers.values()
    assert (only.events, only.bytes_read) == (4000, report.bytes_read)
    assert repr(report).startswith("4,000 events")


def test_memory_does_not_grow_with_the_data(tmp_path, small_chunks):
    paths, peaks = [files.write(tmp_path / f"{k}.root", files.events(600)) for k in range(20)], []
    for chosen in (paths[:2], paths):
        computed(query(distrag.read(chosen)))
        peaks.append({name: distrag.report().stages[name].peak_bytes for name in ("read", "decompress", "compute")})
    assert all(peaks[1][name] <= 3 * peaks[0][name] for name in peaks[0]), peaks
