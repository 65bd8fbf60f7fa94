"""Files on a web server: credentials, retries and round trips."""

import pickle
import sys
import threading
import traceback
import warnings

import awkward as ak
import dask
import dask_awkward as dak
import fsspec
import numpy as np
import pytest
import uproot

import distrag
from distrag.columns.spans import public_name, split_query
from distrag.partition import remote
from distrag.partition.decoding.targets import Target
from tests.helpers.columns import total, write
from tests.helpers.web import serving

SECRET = "Bearer s3cr3t.t0k3n*[x]"
QUERY = "?authz=Bearer%20s3cr3t.t0k3n*[x]"


@pytest.fixture(autouse=True)
def enabled(monkeypatch):
    monkeypatch.setattr("distrag.partition.storage.RETRY_PAUSES", (0, 0, 0))
    with distrag.enable(fallback="raise"):
        yield


@pytest.fixture
def server(tmp_path):
    write(tmp_path / "a.root", x=np.ones(10_000))
    with serving(tmp_path) as started:
        yield started


def with_token(server, name, how, token=SECRET, **options):
    if how == "query":
        return distrag.read(f"{server.url}/{name}?authz={token.replace(' ', '%20')}", **options)
    return distrag.read(f"{server.url}/{name}", storage_options={"headers": {"Authorization": token}}, **options)


@pytest.mark.parametrize(
    ("url", "name", "query"),
    [
        ("root://host:1094//a.root?authz=a:b@c/d", "root://host:1094//a.root", "?authz=a:b@c/d"),
        ("https://me:pass@host/a@b.root?sig", "https://host/a@b.root", "?sig"),
        ("s3://bucket/part?.root", "s3://bucket/part?.root", ""),
        ("zip://a.root::https://host/b.zip?key=1", "zip://a.root::https://host/b.zip", "?key=1"),
        ("/data/what?x=1.root", "/data/what?x=1.root", ""),
    ],
)
def test_the_parts_of_a_url(url, name, query):
    assert (public_name(url), split_query(url)[1]) == (name, query)


@pytest.mark.parametrize("how", ["query", "header"])
def test_renewed_credentials_are_used(server, how):
    for server.token in ("the first", "the second"):
        assert total(with_token(server, "a.root", how, server.token)) == 10_000


def test_credentials_that_are_renewed_in_fsspecs_configuration(server, monkeypatch):
    for server.token in ("the first", "the second"):
        monkeypatch.setitem(fsspec.config.conf, "http", {"headers": {"Authorization": server.token}})
        assert total(distrag.read(f"{server.url}/a.root")) == 10_000


def test_other_libraries_inputs_use_renewed_credentials(server, tmp_path):
    write(tmp_path / "a.parquet", x=np.ones(10_000))
    for server.token in ("the first", "the second"):
        options = {"headers": {"Authorization": server.token}}
        assert total(uproot.dask({f"{server.url}/a.root": "Events"}, open_files=False, **options)) == 10_000
        assert total(dak.from_parquet(f"{server.url}/a.parquet", storage_options=options)) == 10_000


def test_brackets_in_a_web_address_are_no_pattern(server, tmp_path):
    write(tmp_path / "b[1].root", x=[3])
    assert total(distrag.read(f"{server.url}/b[1].root")) == 3


def test_a_tree_can_be_named_before_the_query(server):
    server.token = SECRET
    assert total(distrag.read(f"{server.url}/a.root:Events{QUERY}")) == 10_000


@pytest.mark.parametrize("how", ["query", "header"])
def test_no_token_is_shown(server, tmp_path, how):
    server.token, shown = SECRET, []
    (tmp_path / "page.root").write_text("<html>")
    events, skipping = with_token(server, "a.root", how), with_token(server, "a.root", how, on_error="skip")
    lazy = ak.sum(events.x)
    shown += [events.name, events.dask.layers[events.name].inputs, distrag.explain(lazy)]
    shown += [distrag.explain(lazy)._repr_html_(), list(dask.base.collections_to_dsk([lazy]))]

    def fails(attempt, cause):
        with pytest.raises((OSError, ValueError), match=cause) as caught:
            attempt()
        shown.extend([*traceback.format_exception(caught.value), caught.value.__context__])

    fails(lambda: with_token(server, "gone.root", how), r"gone\.root does not exist")
    fails(lambda: with_token(server, "page.root", how), r"page\.root is neither")
    fails(lambda: with_token(server, "a.root", how, tree="Runs"), r"a\.root has no tree")
    fails(lambda: with_token(server, "*.parquet", how), "no file matches")
    fails(lambda: distrag.read(f"zip://a.root::{server.url}/gone.zip{QUERY}"), r"gone\.zip does not exist")
    server.token = "another"
    fails(lazy.compute, r"a\.root cannot be read: .*403")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert total(skipping) == 0
    report = distrag.report()
    shown += [*[str(each.message) for each in caught], report, report._repr_html_(), pickle.dumps(report.skipped)]
    assert caught
    assert "s3cr3t" not in repr(shown)
    server.token = SECRET
    assert total(distrag.read(report.skipped)) == 10_000


@pytest.mark.parametrize("name", ["gone.root", "a.root"])
def test_missing_and_forbidden_files_are_not_retried(server, name):
    server.token = None if name == "gone.root" else SECRET
    error = PermissionError if server.token else FileNotFoundError
    with pytest.raises(error, match=rf"{name} (does not exist|cannot be read: )"):
        distrag.read(f"{server.url}/{name}")
    assert [method for method, *_ in server.requests] == ["HEAD", "GET"]


def test_dropped_connections_are_retried(server):
    server.drops = lambda number: number <= 6
    assert total(distrag.read(f"{server.url}/a.root")) == 10_000
    server.drops = lambda number: True
    with pytest.raises(OSError, match=r"a\.root cannot be read in 4 attempts: Server"):
        distrag.read(f"{server.url}/a.root")


def test_only_the_ranges_that_failed_are_asked_for_again(server, tmp_path):
    write(tmp_path / "b.root", cluster=10_000, x=np.ones(300_000), y=np.ones(300_000))
    events, failed = distrag.read(f"{server.url}/b.root"), set()
    server.requests.clear()

    def drops(number):
        """aiohttp itself tries twice. One range in five fails both times."""
        asked = server.requests[-1]
        if server.requests.count(asked) == 1 and number % 5 == 0:
            failed.add(asked)
        return asked in failed and server.requests.count(asked) <= 2

    server.drops = drops
    assert total(events) == 300_000
    assert failed
    assert len(server.requests) < 32 + 2 * len(failed) + 8


def test_several_files_are_in_flight_and_each_takes_few_round_trips(server, tmp_path, monkeypatch):
    urls = [f"{server.url}/{k}.root" for k in range(4)]
    for k in range(4):
        write(tmp_path / f"{k}.root", x=np.ones(10_000), y=np.ones(10_000))
    together, trips, ranges = threading.Barrier(4, timeout=20), [], remote.Connection.ranges

    def counted(connection, asked):
        trips.append(len(asked))
        together.wait()
        return ranges(connection, asked)

    monkeypatch.setattr(remote.Connection, "ranges", counted)
    events = distrag.read(urls)
    assert len(trips) <= 4 * 3
    trips.clear()
    assert total(events) == 40_000
    assert trips == [3] * 4  # the merged baskets, and the file's two ends


def test_later_chunks_are_fetched_while_one_is_decoded(server, monkeypatch, small_chunks):
    events, fetches, overlaps = distrag.read(f"{server.url}/a.root"), threading.Semaphore(0), []
    ranges, decode = remote.Connection.ranges, Target.decode

    def waiting(*arguments):
        if not overlaps:
            overlaps.append(all(fetches.acquire(timeout=20) for _ in range(3)))
        return decode(*arguments)

    monkeypatch.setattr(remote.Connection, "ranges", lambda *arguments: fetches.release() or ranges(*arguments))
    monkeypatch.setattr(Target, "decode", waiting)
    assert distrag.compute(ak.sum(events.x), device="cpu") == (10_000,)
    assert overlaps == [True]


def test_without_xrootds_client(monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec_xrootd", None)
    with pytest.raises(ImportError, match=r"root://127.0.0.1//a\.root needs XRootD's client: .* xrootd extra"):
        distrag.read(f"root://127.0.0.1//a.root{QUERY}")


def test_storage_options_must_be_a_dict():
    with pytest.raises(TypeError, match="storage_options must be a dict"):
        distrag.read("a.root", storage_options="anon")
