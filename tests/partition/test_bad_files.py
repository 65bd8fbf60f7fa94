"""Files that are missing, damaged or unlike the others."""

import os
import random
import re

import awkward as ak
import numpy as np
import pytest
import uproot

import distrag
from distrag.partition.storage import ReadError
from tests.helpers import files
from tests.helpers.web import serving

pytestmark = pytest.mark.usefixtures("nvcomp")
quietly = pytest.mark.filterwarnings("ignore:skipped")


@pytest.fixture(autouse=True)
def enabled(monkeypatch):
    monkeypatch.setattr("distrag.partition.storage.RETRY_PAUSES", (0, 0, 0))
    with distrag.enable(fallback="raise"):
        yield


def total(events):
    return ak.sum(events.row + ak.sum(events.Jet_id, axis=1))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"files": 3}, TypeError, "files must be a path"),
        ({"files": []}, ValueError, "no files"),
        ({"tree": 3}, TypeError, "tree must be a name"),
        ({"on_error": "ignore"}, ValueError, "on_error must be 'raise' or 'skip'"),
        *[({"step_size": size}, ValueError, "step_size must be") for size in (0, -5, 2.5, True, "lots", "MB", "0MB")],
    ],
)
def test_wrong_arguments(options, error, message):
    with pytest.raises(error, match=message):
        distrag.read(**{"files": "any.root", **options})


def test_what_is_not_there(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"gone\.root does not exist"):
        distrag.read(tmp_path / "gone.root")
    with pytest.raises(FileNotFoundError, match=r"no file matches .*/\*\.root"):
        distrag.read(f"{tmp_path}/*.root")
    with pytest.raises(FileNotFoundError, match="holds no ROOT or Parquet file"):
        distrag.read(tmp_path)
    with serving(tmp_path) as server, pytest.raises(FileNotFoundError, match=r"gone\.root does not exist"):
        distrag.read(f"{server.url}/gone.root")


def test_what_is_not_a_data_file(tmp_path):
    for content, cause in [(b"", "it has no bytes"), (b"<html>", "it starts with b'<htm'")]:
        (tmp_path / "page.root").write_bytes(content)
        with pytest.raises(OSError, match=f"page.root is neither a ROOT file nor a Parquet file: {cause}"):
            distrag.read(tmp_path / "page.root")


def test_a_malformed_sample(data):
    with pytest.raises(OSError, match=r"nano_dy_malformed\.parquet is "):
        distrag.read(data / "nano_dy_malformed.parquet")


def test_the_tree_must_be_plain_or_named(tmp_path):
    with uproot.recreate(tmp_path / "two.root") as file:
        for name in ("a", "inner/b"):
            file.mktree(name, {"x": np.int32}).extend({"x": np.arange(len(name), dtype=np.int32)})
    with pytest.raises(ValueError, match=r"two\.root has several trees, so name one of them: 'a', 'inner/b'"):
        distrag.read(tmp_path / "two.root")
    with pytest.raises(ValueError, match=r"two\.root has no tree 'c'; its trees are: 'a', 'inner/b'"):
        distrag.read(tmp_path / "two.root", "c")
    assert len(distrag.read(tmp_path / "two.root", "inner/b")) == 7


@pytest.mark.parametrize("kind", files.FORMATS)
@pytest.mark.parametrize("kept", [0.02, 0.5, 0.9])
def test_a_truncated_file(tmp_path, kind, kept):
    paths, _ = files.write_several(tmp_path, [200, 2000], kind)
    before = distrag.read(paths)
    os.truncate(paths[1], int(kept * os.path.getsize(paths[1])))
    for use in (lambda: total(before), lambda: total(distrag.read(paths))):
        with pytest.raises(OSError, match=f"{re.escape(paths[1])}.* truncated"):
            use().compute()


@pytest.mark.parametrize("kind", files.FORMATS)
def test_only_the_columns_in_use_must_agree(tmp_path, kind):
    first, second = files.events(100), files.events(100, 1)
    second = ak.with_field(ak.without_field(second, "Jet_pt"), second.met * np.float64(1), "met")
    paths = [files.write(tmp_path / name, array, kind) for name, array in (("a", first), ("b", second))]
    events = distrag.read(paths)
    assert total(events).compute() == total(first) + total(second)
    assert ak.sum(ak.num(events.Jet_eta)).compute() == ak.count(first.Jet_eta) + ak.count(second.Jet_eta)
    with pytest.raises(ValueError, match=r"/b has no column 'Jet_pt'"):
        ak.sum(events.Jet_pt).compute()
    with pytest.raises(ValueError, match=r"/b, the column 'met' has the type float64, but in the collection float32"):
        events.met.compute()


def test_a_file_listed_twice_is_reported(tmp_path):
    path = files.write(tmp_path / "a.root", files.events(10))
    (tmp_path / "link.root").symlink_to(path)
    with pytest.warns(UserWarning, match=r"listed more than once.*a\.root"):
        assert len(distrag.read(tmp_path)) == 20


def damage(path, branch, number):
    start, stop = files.basket_payload(path, branch, number)
    original = open(path, "rb").read()[start:stop]  # noqa: SIM115
    files.overwrite(path, start + 9, bytes(stop - start - 9))
    return lambda: files.overwrite(path, start, original)


@pytest.mark.parametrize("codec", ["zstd", "lz4", "zlib", "lzma"])
def test_a_damaged_basket_is_named(tmp_path, codec):
    paths, _ = files.write_several(tmp_path, [500, 500], codec=codec)
    damage(paths[1], "Jet_id", 2)
    with pytest.raises(OSError, match=rf"{re.escape(paths[1])} has a damaged basket of 'Jet_id' \(rows 200 to 300"):
        total(distrag.read(paths)).compute()


@pytest.mark.parametrize("codec", ["lz4", "zlib", "lzma"])
def test_checksums_find_one_wrong_bit(tmp_path, codec):
    (path,), _ = files.write_several(tmp_path, [500], codec=codec, cluster=500)
    at = files.basket_payload(path, "row", 0)[1] - (14 if codec == "lzma" else 1)
    files.overwrite(path, at, bytes([open(path, "rb").read()[at] ^ 1]))  # noqa: SIM115
    with pytest.raises(OSError, match="damaged basket of 'row'"):
        total(distrag.read(path)).compute()


def test_an_rntuples_page_checksum(data, tmp_path):
    path = tmp_path / "muons.root"
    path.write_bytes((data / "Run2012BC_DoubleMuParked_Muons_1000evts_rntuple_v1-0-0-0.root").read_bytes())
    page = uproot.open({path: "Events"}).page_link_list[0][1].pages[0].locator
    files.overwrite(path, page.offset + page.num_bytes // 2, b"\x55\xaa")
    with pytest.raises(OSError, match=r"muons\.root has a damaged page of 'Muon_pt'.*checksum"):
        ak.sum(distrag.read(path).Muon_pt).compute()


def test_a_parquet_page_checksum(tmp_path):
    path = files.write(tmp_path / "a.parquet", files.events(5000)[["met"]], "parquet", 5000)
    files.overwrite(path, 2000, b"\x55\xaa")
    with pytest.raises(OSError, match=r"a\.parquet .*checksum"):
        ak.sum(distrag.read(path).met).compute()


@quietly
@pytest.mark.parametrize("keep", [lambda events: events, distrag.persist], ids=["files", "persisted"])
def test_skipped_rows_add_nothing_and_can_be_read_again(tmp_path, small_chunks, keep):
    paths, expected = files.write_several(tmp_path, [500, 300, 200, 100])
    repairs = [damage(paths[0], "Jet_id", 1), damage(paths[0], "row", 3)]
    os.rename(paths[1], tmp_path / "aside")
    events = keep(distrag.read(paths, on_error="skip", step_size=400))
    os.rename(paths[3], tmp_path / "late")
    good = expected[np.r_[0:100, 200:300, 400:500, 800:1000]]
    assert ak.sum(events.row).compute() == ak.sum(good.row) + ak.sum(expected.row[100:200])
    assert ak.mean(events.row[ak.num(events.Jet_id) >= 0]).compute() == pytest.approx(ak.mean(good.row))
    assert events[["row", "Jet_id"]].compute().tolist() == good[["row", "Jet_id"]].tolist()
    assert total(events).compute() == total(good)
    report = distrag.report()
    ranges = [(paths[0], 100, 200), (paths[0], 300, 400), (paths[1], 0, None), (paths[3], 0, 100)]
    assert [(each.file, each.start, each.stop) for each in report.skipped] == ranges
    assert "damaged basket of 'Jet_id'" in report.skipped[0].reason
    assert report.events == len(good)

    for repair in repairs:
        repair()
    os.rename(tmp_path / "aside", paths[1])
    os.rename(tmp_path / "late", paths[3])
    assert total(distrag.read(report.skipped)).compute() == total(expected) - total(good)


def test_skipping_warns_and_needs_one_good_file(tmp_path):
    path = files.write(tmp_path / "a.root", files.events(10))
    with pytest.warns(UserWarning, match=r"skipped 1 file.*gone\.root does not exist"):
        distrag.read([tmp_path / "gone.root", path], on_error="skip")
    with pytest.raises(FileNotFoundError, match="no file can be read"):
        distrag.read(tmp_path / "gone.root", on_error="skip")


def test_a_passing_error_is_retried_but_not_for_ever(tmp_path):
    _, expected = files.write_several(tmp_path, [200])
    with serving(tmp_path) as server:
        events = distrag.read(f"{server.url}/part0.root")
        server.failures = 3
        assert total(events).compute() == total(expected)
        server.failures, server.requests = 1000, []
        with pytest.raises(OSError, match=r"part0\.root cannot be read in 4 attempts.*503"):
            total(events).compute()
        assert len(server.requests) < 20


@pytest.mark.parametrize("kind", files.FORMATS)
def test_random_damage_gives_an_answer_or_an_error_that_names_the_file(tmp_path, kind):
    """On the host: nvCOMP promises nothing for damaged input. test_decoders.py fuzzes our own code on the GPU too."""
    path = files.write(tmp_path / "whole", files.events(200), kind, codec="none")
    content, rng, named = open(path, "rb").read(), random.Random(1), 0  # noqa: SIM115
    for k in range(60):
        damaged = bytearray(content)
        for at in rng.sample(range(len(content)), 12):
            damaged[at] = rng.choice([0, 255, rng.randrange(256)])
        (copy := tmp_path / f"copy{k}").write_bytes(damaged)
        try:
            assert ak.validity_error(distrag.read(copy).compute(scheduler="sync")) == ""
        except ReadError as error:
            assert str(copy) in str(error)
            named += 1
    assert named > 10
