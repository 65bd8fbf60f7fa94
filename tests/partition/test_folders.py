"""Folders as people keep them."""

import os
import shutil

import awkward as ak
import fsspec
import pyarrow.parquet as pq
import pytest

import distrag
from distrag.partition.listing import listed
from tests.helpers.columns import total, write
from tests.helpers.web import serving

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def enabled():
    with distrag.enable(fallback="raise"):
        yield


def names(given, top):
    return [os.path.relpath(span.file.url, top) for span in listed(given, None)]


def copies(top, *others):
    original = write(top / "a.root", x=[1])
    for name in others:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(original, top / name)


LEFTOVERS = """a.root.bak a.root~ a.root.old a.root_orig b.root.part b.root.tmp12 b.root.crdownload b.partial #a.root#
    .a.root.Xk3 ._a.root .cache/c.root _temporary/0/c.root _delta_log/c.parquet _metadata""".split()


@pytest.mark.parametrize("pattern", ["", "/*", "/**"])
def test_backups_and_partial_files_are_not_data(tmp_path, pattern):
    copies(tmp_path, "_b.root", "_c/d.pool.root.1", "no-suffix", *LEFTOVERS)
    (tmp_path / "notes.txt").write_text("root files of 2018, from the grid")
    (tmp_path / "PAR1.log").write_text("PAR1 is how Parquet starts")
    os.mkfifo(tmp_path / "pipe")
    assert names(f"{tmp_path}{pattern}", tmp_path) == ["_b.root", "_c/d.pool.root.1", "a.root", "no-suffix"]


@pytest.mark.parametrize("name", ["a.root.1", "a.root.v2", "backup/a.root", "2018.bak/a.root"])
def test_what_may_be_a_copy_is_named(tmp_path, name):
    copies(tmp_path, name)
    with pytest.warns(UserWarning, match=f"look like copies.*{name.partition('/')[0]}"):
        assert names(tmp_path, tmp_path) == ["a.root"]
    assert names(tmp_path / name, tmp_path) == [name]


def test_patterns(tmp_path):
    top = tmp_path / "run [1]"
    copies(top, "a.root.bak", "b10.root", "b9.root", "x/y/c.root", "x/d.root")
    assert names(f"{top}/*.root", top) == ["a.root", "b9.root", "b10.root"]
    assert names(f"{top}/*.bak", top) == ["a.root.bak"]
    assert names(f"{top}/b?.root", top) == ["b9.root"]
    assert names(f"{top}/*/y/*.root", top) == ["x/y/c.root"]
    assert names(f"{top}/**/[cd].root", top) == ["x/d.root", "x/y/c.root"]


def test_links_lead_where_the_system_says(tmp_path, monkeypatch):
    write(tmp_path / "top/a.root", x=[1])
    write(tmp_path / "far/a.root", x=[10])
    write(tmp_path / "far/inner/b.root", x=[100])
    (tmp_path / "top/link").symlink_to(tmp_path / "far/inner")
    (tmp_path / "top/loop").symlink_to(tmp_path / "top")
    monkeypatch.chdir(tmp_path)
    assert total(distrag.read("top")) == total(distrag.read("top/**/*.root")) == 101
    for name in ("top/link/../a.root", "top/link/../*.root", f"file://{tmp_path}/top/link/../a.root"):
        assert total(distrag.read(name)) == 10
    assert total(distrag.read("top/link/..")) == 110
    (tmp_path / "top/broken.root").symlink_to("nowhere")
    with pytest.raises(FileNotFoundError, match=r"broken\.root does not exist"):
        distrag.read("top")


def test_a_text_file_is_not_called_damaged(tmp_path):
    (tmp_path / "list.root").write_text("root://server//store/a.root\n" * 20)
    with pytest.raises(OSError, match=r"list\.root is neither a ROOT file nor a Parquet file"):
        distrag.read(tmp_path)


@pytest.mark.parametrize("name", ["a.root", "a.parquet"])
def test_one_file_under_two_names(tmp_path, name):
    path = write(tmp_path / name, x=[1])
    os.link(path, tmp_path / f"hard-{name}")
    for other in (tmp_path / f"hard-{name}", f"file://{path}", {path: "Events"}):
        with pytest.warns(UserWarning, match=f"more than once.*{name}"):
            assert len(distrag.read([path, other])) == 2
    with serving(tmp_path) as server, pytest.warns(UserWarning, match="more than once"):
        distrag.read([f"{server.url}/{name}?authz=one", f"{server.url}/{name}?authz=two"])
    assert len(distrag.read([path, write(tmp_path / f"alike-{name}", x=[1])])) == 2


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_only_trees_must_have_one_name(tmp_path, on_error):
    paths = write(tmp_path / "a.root", x=[1]), write(tmp_path / "b.root", "Runs", x=[10])
    with pytest.raises(ValueError, match=r"different names.*'Runs' in .*b\.root"):
        distrag.read(tmp_path, on_error=on_error)
    assert total(distrag.read(dict(zip(paths, ["Events", "Runs"], strict=True)))) == 11


def test_hive_keys_become_columns(tmp_path, small_chunks):
    top = tmp_path / "owner=me"
    for k, folder in enumerate(["year=2017/era=B", "year=2017/era=a%2Fb", "year=2018/era=7"]):
        write(top / folder / "part.parquet", x=range(k + 2))
    expected = pq.read_table(top).to_pylist()
    for given, step in ((top, None), (f"{top}/*/*/*.parquet", 2)):
        events = distrag.read(given, step_size=step)
        assert events.compute().tolist() == expected
        assert ak.sum(events.x[events.era == "7"] + events.year[events.era == "7"]).compute() == 6 + 4 * 2018
    assert ak.sum(distrag.persist(events).year).compute() == 5 * 2017 + 4 * 2018
    assert distrag.explain(ak.sum(events.year)).columns == {"year"}
    assert distrag.read(top / "year=2018").fields == ["x", "era"]


def test_hive_keys_that_are_missing_or_stored(tmp_path):
    for folder in ("n=1/x=9", "n=__HIVE_DEFAULT_PARTITION__", "other"):
        write(tmp_path / folder / "part.root", x=[1])
    assert distrag.read(tmp_path).compute().tolist() == [{"x": 1, "n": 1}, {"x": 1, "n": None}, {"x": 1, "n": None}]


def test_hive_keys_of_partitions_that_have_no_value_or_no_rows(tmp_path):
    write(tmp_path / "era=B/part.parquet", x=[1])
    write(tmp_path / "other/part.parquet", x=[2])
    write(tmp_path / "none/era=C/part.parquet", x=[])
    events = distrag.read(tmp_path, step_size=1)
    assert [events.partitions[k].era.compute().tolist() for k in range(2)] == [["B"], [None]]
    assert str(distrag.read(tmp_path / "none").compute().type) == "0 * {x: ?float64, era: string}"


def test_remote_folders_follow_the_same_rules(tmp_path):
    write(tmp_path / "n=2/_a.root", x=[1])
    shutil.copy(write(tmp_path / "n=3/b.root", x=[10]), tmp_path / "n=3/b.root.bak")
    fsspec.filesystem("memory").put(str(tmp_path), f"/{tmp_path.name}", recursive=True)
    with serving(tmp_path, token="a/b*c") as server:
        for url in (f"memory://{tmp_path.name}", f"{server.url}/?authz=a/b*c", f"{server.url}/*/*.root?authz=a/b*c"):
            assert distrag.read(url).compute().tolist() == [{"x": 1, "n": 2}, {"x": 10, "n": 3}]
