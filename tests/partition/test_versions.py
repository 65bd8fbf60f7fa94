"""A collection sees one version of each file, and a new collection sees the present one."""

import os
import shutil

import awkward as ak
import dask_awkward as dak
import numpy as np
import pytest
import uproot
from distributed import Client

import distrag
from distrag.partition import table
from distrag.partition.storage import ChangedFileError
from tests.helpers import files
from tests.helpers.columns import replace, total, write
from tests.helpers.web import serving


def nanoevents(path):
    nano = pytest.importorskip("coffea.nanoevents")
    return nano.NanoEventsFactory.from_root({path: "Events"}, mode="dask", schemaclass=nano.BaseSchema).events()


OPENERS = {
    "read root": ("a.root", distrag.read),
    "read parquet": ("a.parquet", distrag.read),
    "opened": ("a.root", lambda path: uproot.dask({path: "Events"})),
    "unopened": ("a.root", lambda path: uproot.dask({path: "Events"}, open_files=False)),
    "nanoevents": ("a.root", nanoevents),
    "parquet": ("a.parquet", lambda path: dak.from_parquet(path, split_row_groups=False)),
    "row groups": ("a.parquet", lambda path: dak.from_parquet(path, split_row_groups=True)),
}


@pytest.fixture(autouse=True)
def enabled():
    with distrag.enable(fallback="raise"):
        yield


def ones(value=1.0, rows=2000):
    return {"x": np.full(rows, value), "y": np.full(rows, value)}


@pytest.mark.parametrize("rows", [2000, 3000], ids=["equal size and time", "grown"])
@pytest.mark.parametrize("opener", OPENERS)
def test_an_old_collection_keeps_its_version_and_a_new_one_sees_the_present(tmp_path, opener, rows):
    name, opened = OPENERS[opener]
    path = write(tmp_path / name, **ones())
    old, kept = opened(path), distrag.persist(opened(path))
    assert total(old) == total(kept) == 2000
    replace(path, **ones(2.0, rows))
    assert total(opened(path)) == 2 * rows
    assert total(kept) == 2000
    for stale in (old.y, kept.x + kept.y):
        with pytest.raises(ChangedFileError, match=rf"{name} (was replaced|grew)"):
            ak.sum(stale).compute()


@pytest.mark.parametrize("opener", ["opened", "unopened", "parquet"])
def test_what_was_opened_with_distrag_disabled(tmp_path, opener):
    distrag.disable()
    name, opened = OPENERS[opener]
    path = write(tmp_path / name, **ones())
    kept = distrag.persist(opened(path))
    assert distrag.compute(ak.sum(kept.x), ak.sum(opened(path).x)) == (2000, 2000)
    replace(path, **ones(2.0))
    assert distrag.compute(ak.sum(opened(path).x)) == (4000,)
    assert distrag.compute(ak.sum(kept.x)) == (2000,)
    distrag.disable()


@pytest.mark.parametrize("opener", ["read root", "opened", "row groups"])
@pytest.mark.parametrize("is_enabled", [True, False])
def test_a_file_that_grew_before_the_first_compute_is_not_cut_short(tmp_path, opener, is_enabled):
    if not is_enabled:
        distrag.disable()
    name, opened = OPENERS[opener]
    events = opened(path := write(tmp_path / name, **ones()))
    write(tmp_path / f"new-{name}", **ones(rows=3000))
    os.replace(tmp_path / f"new-{name}", path)
    with pytest.raises(ChangedFileError, match=name):
        distrag.compute(ak.sum(events.x))


def test_bytes_that_change_in_the_middle_of_a_large_file(tmp_path):
    path = write(tmp_path / "a.root", cluster=20_000, x=np.ones(100_000))
    old = distrag.read(path)
    files.overwrite(path, files.basket_payload(path, "x", 2)[0], np.array(5.0, ">f8").tobytes())
    assert total(distrag.read(path)) == 100_004
    with pytest.raises(ChangedFileError):
        total(old)


def test_a_file_that_is_replaced_while_it_is_read(tmp_path, monkeypatch):
    path = write(tmp_path / "a.root", **ones())
    events, check = distrag.read(path), table.Table.check
    monkeypatch.setattr(table.Table, "check", lambda *args: (check(*args), replace(path, **ones(2.0))))
    with pytest.raises(ChangedFileError):
        total(events)


def test_what_leaves_the_bytes_alone_is_no_change(tmp_path):
    path = write(tmp_path / "a.root", x=np.ones(100_000))
    events = distrag.read(path)
    assert distrag.read(path).name == events.name
    os.chmod(path, 0o444)
    os.link(path, tmp_path / "link")
    assert total(events) == 100_000
    os.replace(shutil.copy(path, tmp_path / "copy"), path)
    assert total(events) == 100_000


@pytest.mark.parametrize("name", ["a.root", "a.parquet"])
@pytest.mark.parametrize("rows", [10_000, 5_000, 15_000])
def test_on_a_server_without_validators(tmp_path, monkeypatch, name, rows):
    monkeypatch.setattr("distrag.partition.storage.RETRY_PAUSES", (0, 0, 0))
    write(tmp_path / name, **ones(rows=10_000))
    with serving(tmp_path, validators=False) as server:
        old = distrag.read(f"{server.url}/{name}")
        assert total(old) == 10_000
        write(tmp_path / name, **ones(2.0, rows))
        assert total(distrag.read(f"{server.url}/{name}")) == 2 * rows
        with pytest.raises(ChangedFileError, match=name):
            total(old)


@pytest.mark.parametrize("ranges", [True, False])
def test_a_new_collection_is_not_served_from_persist_where_only_the_middle_changed(tmp_path, ranges):
    path = write(tmp_path / "a.root", cluster=20_000, x=np.ones(100_000))
    with serving(tmp_path, ranges, validators=False) as server:
        kept = distrag.persist(distrag.read(f"{server.url}/a.root"))
        assert total(kept) == 100_000
        files.overwrite(path, files.basket_payload(path, "x", 2)[0], np.array(5.0, ">f8").tobytes())
        assert total(distrag.read(f"{server.url}/a.root")) == 100_004


def test_trees_without_rows_have_their_own_names(tmp_path):
    with uproot.recreate(tmp_path / "empty.root") as file:
        file.mktree("first", {"x": np.int32})
        file.mktree("second", {"x": np.float64})
    both = distrag.compute(*[distrag.read(tmp_path / "empty.root", name).x for name in ("first", "second")])
    assert [str(each.type) for each in both] == ["0 * int32", "0 * float64"]


def test_on_a_cluster(tmp_path):
    path = write(tmp_path / "a.root", **ones())
    with Client(processes=False, n_workers=2, threads_per_worker=1, dashboard_address=None):
        for opened in (distrag.read, OPENERS["unopened"][1]):
            replace(path, **ones())
            kept = distrag.persist(opened(path))
            assert total(kept) == 2000
            replace(path, **ones(2.0))
            assert (total(opened(path)), total(kept)) == (4000, 2000)
