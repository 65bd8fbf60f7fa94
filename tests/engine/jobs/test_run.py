"""`run` in this process: chunks, merging, columns, memory and errors."""

import collections
import contextlib
import json
import threading
import warnings

import awkward as ak
import hist
import numpy as np
import pytest
import uproot

import distrag
from distrag.engine.jobs.kinds import FileKind
from distrag.scheduler.jobs import dividing
from tests.helpers import files


@pytest.fixture
def written(tmp_path):
    return files.write_several(tmp_path, [250, 0, 130, 300])


@pytest.fixture
def loads(monkeypatch):
    """The fields, the rows and the thread of each load."""
    found, load = [], FileKind.load

    def noted(self, spans, request, target):
        is_ahead = threading.current_thread() is not threading.main_thread()
        found.append((set(request.fields), sum(x.stop - x.start for x in spans), is_ahead))
        return load(self, spans, request, target)

    monkeypatch.setattr(FileKind, "load", noted)
    return found


def summary(events):
    jets = events.Jet_pt[abs(events.Jet_eta) < 2]
    return {
        "count": len(events),
        "spectrum": hist.Hist.new.Reg(20, 0, 200).Int64().fill(ak.flatten(jets)),
        "sums": np.array([ak.sum(events.row), ak.count(jets)]),
        "picked": {"rows": events.row[events.passed], "lists": jets[events.met > 60]},
    }


def lengths(events):
    return [len(events)]


@pytest.mark.parametrize("kind", files.FORMATS)
@pytest.mark.parametrize("step_size", [None, 70])
def test_results_merge_to_those_of_all_rows(tmp_path, kind, step_size):
    paths, events = files.write_several(tmp_path, [250, 130, 300], kind)
    got, want = distrag.run(summary, paths, step_size=step_size), summary(events)
    assert got["count"] == distrag.report().events == 680
    assert got["spectrum"] == want["spectrum"] and got["sums"].tolist() == want["sums"].tolist()
    for name, array in want["picked"].items():
        files.assert_equal(got["picked"][name], array)


def test_a_dataset_starts_with_one_file_and_then_joins_them(written):
    assert distrag.run(lengths, written[0]) == [250, 430]
    assert distrag.run(lengths, written[0], step_size=200) == [200, 50, 0, 130, 200, 100]


def test_chunks_fit_the_memory_that_a_worker_has(written, monkeypatch):
    monkeypatch.setattr("distrag.scheduler.jobs.crews.MEMORY_LIMIT", 200 * 4096)
    assert distrag.run(lengths, written[0], device="cpu") == [200, 180, 200, 100]


def test_work_across_rows_sees_whole_chunks(written):
    paths, events = written
    got = distrag.run(lambda x: [int(ak.sum(x.met > ak.mean(x.met)))], paths)
    assert got == [ak.sum(part.met > ak.mean(part.met)) for part in (events[:250], events[250:])]


def test_returned_records_hold_their_own_rows_alone(written):
    paths, events = written
    got = distrag.run(lambda x: x[x.row % 50 == 0], paths)
    files.assert_equal(got[events.fields], events[events.row % 50 == 0])
    assert got.nbytes < events.nbytes / 10 and not got.attrs
    assert [x.Jet_pt.tolist() for x in distrag.run(lambda x: [x[2]], paths)] == events.Jet_pt[[2, 252]].tolist()


def test_folders_give_columns(tmp_path):
    for year in (2017, 2018):
        (tmp_path / f"year={year}").mkdir()
        files.write(tmp_path / f"year={year}" / "a.parquet", files.events(year - 2010), "parquet")
    assert distrag.run(lambda x: x.year, tmp_path).tolist() == [2017] * 7 + [2018] * 8


def test_a_fileset_gives_each_dataset_its_result(written, tmp_path):
    paths, _ = written
    fileset = {"a": {"files": {paths[0]: "Events"}, "metadata": {"scale": 2}}, "b": paths[1:], "none": []}
    (tmp_path / "fileset.json").write_text(json.dumps(fileset))
    for given in (fileset, tmp_path / "fileset.json"):
        got = distrag.run(lambda x: len(x) * x.attrs["@metadata"].get("scale", 1), given)
        assert got == {"a": 500, "b": 430, "none": None}


def test_a_function_may_write_its_skim(written, tmp_path):
    def skim(events):
        about = events.attrs["@metadata"]
        ak.to_parquet(events[events.passed], tmp_path / f"{about['fileuuid']}-{about['entrystart']}.parquet")

    paths, events = written
    assert distrag.run(skim, paths) is None
    rows = [row for path in tmp_path.glob("*.parquet") for row in ak.from_parquet(path).row.tolist()]
    assert sorted(rows) == events.row[events.passed].tolist()


@pytest.mark.parametrize("read", [lambda x: x["filename"], lambda x: {**x}["filename"], lambda x: x.copy()["filename"]])
def test_a_joined_chunk_that_asks_for_its_file_runs_again_file_by_file(written, read):
    def named(events):
        if len(events) == 250:
            return []
        try:
            return [(read(events.attrs["@metadata"]), len(events))]
        except BaseException:
            return [("swallowed", len(events))]

    paths, _ = written
    assert distrag.run(named, paths) == [(paths[1], 0), (paths[2], 130), (paths[3], 300)]


def test_files_with_other_columns_are_not_joined(tmp_path):
    arrays = [files.events(10), files.events(20), ak.with_field(files.events(30), 1, "extra"), files.events(40)]
    paths = [files.write(tmp_path / f"{k}.root", array) for k, array in enumerate(arrays)]
    got = distrag.run(lambda x: [(len(x), "extra" in x.fields)], paths)
    assert got == [(10, False), (20, False), (30, True), (40, False)]


def test_columns_are_loaded_together_ahead_and_on_demand(written, loads, monkeypatch, tmp_path):
    def changeable(events, unique=tmp_path):
        total = ak.sum(events.met[ak.any(events.Jet_pt > 40, axis=1)])
        return {"total": total, "late": int(ak.max(events.row)) if len(events) == 30 else 0}

    assert distrag.run(changeable, written[0], step_size=100)["late"] == 2_000_129
    first, ahead, late = loads
    assert first == ({"met", "Jet_pt"}, 100, False) and late == ({"row"}, 580, False)
    assert ahead == ({"met", "Jet_pt"}, 580, True)


def test_files_of_another_kind_are_loaded_ahead_with_the_columns_that_they_have(loads, tmp_path):
    def total(events, unique=tmp_path):
        return sum(ak.sum(events[name]) for name in events.fields if name != "unused")

    kinds = [{"x": [1], "y": [2], "z": [[4]]}, {"x": [8], "z": [16], "unused": [32]}]
    for k, columns in enumerate(kinds):
        ak.to_parquet(ak.Array(columns), tmp_path / f"{k}.parquet")
    assert distrag.run(total, tmp_path / "0.parquet") == 7
    loads.clear()
    assert distrag.run(total, tmp_path / "1.parquet") == 24
    assert loads == [({"x"}, 1, True), ({"z"}, 1, False)]


def test_lists_with_one_counter_but_other_lengths(tmp_path):
    with uproot.recreate(tmp_path / "a.root", compression=None) as file:
        tree = file.mktree("Events", {"Jet": "var * {a: float32, b: float32}"})
        tree.extend({"Jet": ak.Array([[{"a": 1, "b": 2}], []] * 2)})
    with uproot.open({tmp_path / "a.root": "Events"}) as tree:
        basket = tree["Jet_b"].basket(0)
        assert basket.uncompressed_bytes == basket.compressed_bytes
        table = int(tree["Jet_b"].member("fBasketSeek")[0]) + basket.member("fLast")
    files.overwrite(tmp_path / "a.root", table + 8, basket.member("fKeylen").to_bytes(4, "big"))
    got = distrag.run(lambda x: [ak.sum(x.Jet_a, axis=1) + 10 * ak.sum(x.Jet_b, axis=1)], tmp_path / "a.root")
    assert got[0].tolist() == [1, 20, 21, 0]


def test_each_call_has_its_own_state_and_its_own_columns(written):
    spectrum = hist.Hist.new.Reg(1, 0, 1e9).Int64()

    def filling(events):
        spectrum.fill(events.row)
        met = ak.to_numpy(events.met)
        met *= 2
        if len(events) > 300:
            raise MemoryError
        return {"spectrum": spectrum, "met": events.met}

    paths, events = written
    got = distrag.run(filling, paths)
    assert got["spectrum"].sum() == 680 and spectrum.sum() == 0
    files.assert_equal(got["met"], events.met * 2)


def test_chunks_shrink_when_memory_runs_out_unless_their_size_is_fixed(written):
    def hungry(events):
        if len(events) > 100:
            raise MemoryError
        return {"rows": events.row, "lengths": [len(events)]}

    paths, events = written
    got = distrag.run(hungry, paths)
    assert got["rows"].tolist() == events.row.tolist() and 60 < max(got["lengths"]) <= 100
    with pytest.raises(MemoryError, match=r"rows 0 to 200 of .*part0\.root.*smaller chunks"):
        distrag.run(hungry, paths, step_size=200)


@pytest.mark.parametrize(
    "value", [lambda x: object(), lambda x: np.zeros(len(x)), lambda x: x.row if len(x) == 250 else 1]
)
def test_what_cannot_be_merged_is_named(written, value):
    with pytest.raises(ValueError, match=r"result\['outer'\]\[3\] cannot be merged"):
        distrag.run(lambda x: {"outer": {3: value(x)}}, written[0])


def test_merging_keeps_the_kinds_of_containers(written):
    def containers(events):
        counts = collections.defaultdict(int, {len(events): 1})
        return {"set": {len(events)}, "counts": counts, "counter": collections.Counter("ab"), "tuple": (len(events),)}

    got = distrag.run(containers, written[0])
    assert got == {"set": {250, 430}, "counts": {250: 1, 430: 1}, "counter": {"a": 2, "b": 2}, "tuple": (250, 430)}
    assert got["counts"]["absent"] == 0


def test_an_error_keeps_its_type_and_names_its_file_and_rows(written):
    def failing(events):
        if ak.any(events.row == 2_000_005):
            raise KeyError("the user's")

    with pytest.raises(KeyError, match="the user's") as caught:
        distrag.run(failing, written[0], on_error="skip")
    assert caught.value.__notes__[-1] == f"while processing rows 0 to 130 of {written[0][2]}"


def test_skipped_rows_add_to_nothing_and_can_be_run_again(written, tmp_path):
    def counting(events):
        count = len(events)
        try:
            return {"count": count, "rows": events.row, "jets": int(ak.sum(events.Jet_pt > 0))}
        except Exception:
            return {"count": count}

    paths, events = written
    (start, stop), intact = files.basket_payload(paths[3], "Jet_pt", 1), (tmp_path / "part3.root").read_bytes()
    files.overwrite(paths[3], start, bytes(stop - start))
    files.overwrite(paths[2], files.basket_payload(paths[2], "met", 0)[0], bytes(20))  # which is not used
    fileset = {"a": [*paths, str(tmp_path / "late.root")]}
    with pytest.raises(OSError, match=r"part3\.root"):
        distrag.run(counting, paths)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = distrag.run(counting, fileset, on_error="skip")["a"]
    assert "report().skipped" in str(caught[-1].message)
    kept = events[(events.row < 3_000_100) | (events.row >= 3_000_200)]
    assert got["count"] == distrag.report().events == 580 and got["jets"] == ak.count(kept.Jet_pt)
    assert got["rows"].tolist() == kept.row.tolist()

    skipped = distrag.report().skipped
    assert {(x.file, x.start, x.stop) for x in skipped} == {(paths[3], 100, 200), (fileset["a"][-1], 0, None)}
    (tmp_path / "part3.root").write_bytes(intact)
    files.write(tmp_path / "late.root", files.events(7))
    assert distrag.run(counting, skipped)["a"]["count"] == 107


def test_a_column_that_is_only_foreseen_skips_nothing(written):
    paths, _ = written
    files.overwrite(paths[3], files.basket_payload(paths[3], "met", 0)[0], bytes(20))
    assert distrag.run(lambda x: len(x) + (ak.sum(x.met < 0) if len(x) == 250 else ak.sum(x.row < 0)), paths) == 680


@pytest.mark.parametrize(
    ("options", "error"),
    [({"on_error": "no"}, ValueError), ({"step_size": 0}, ValueError), ({"colour": 1}, TypeError), ({}, OSError)],
)
def test_wrong_arguments(tmp_path, options, error):
    with pytest.raises(error, match=next(iter(options), "absent")):
        distrag.run(len, tmp_path / "absent.root", **options)


def test_the_progress_bar_counts_tasks_and_events(written, monkeypatch):
    shown = []
    monkeypatch.setattr("distrag.scheduler.jobs.running.showing", lambda x: shown.append(x) or contextlib.nullcontext())
    for name in ("_ON_CPUS", "_ON_GPUS"):
        monkeypatch.setattr(dividing, name, dividing._ON_CPUS._replace(files=2))
    distrag.run(len, written[0])
    assert shown[0]() == (2, 2, 680)
