"""Reading from a real XRootD server on this machine."""

import os
import shutil
import socket
import tempfile
import traceback
from contextlib import ExitStack, contextmanager
from pathlib import Path

import awkward as ak
import numpy as np
import pytest
import uproot
from coffea import processor
from coffea.nanoevents import BaseSchema
from distributed import Client

import distrag
from distrag.columns.spans import File
from distrag.partition import remote
from distrag.partition.storage import ChangedFileError, storage_of
from tests.deploy.servers import alive, reserved_ports, running, until
from tests.helpers import files
from tests.helpers.columns import total, write
from tests.helpers.compare import assert_same
from tests.helpers.queries import computed, query

QUERY = "?authz=Bearer%20s3cr3t*[x]"


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def xrootd(top, port):
    """It cannot be told where to listen, so it is told whom to answer. It refuses to run as root."""
    settings = top / "xrootd.cfg"
    settings.write_text(
        f"xrd.port {port}\nxrd.allow host localhost\nall.export / r/o\noss.localroot {top}/data\n"
        f"all.adminpath {top}/run\nall.pidpath {top}/run\n"
    )
    command = ["xrootd", "-I", "v4", "-c", settings, *["-R", "nobody"] * (os.geteuid() == 0)]
    with running(command, top / "log", cwd=top) as process:
        until(lambda: alive(process, top / "log") and accepts(port), "xrootd")
        yield


class Site:
    def __init__(self, top, port, stack):
        self.top, self.port, self.stack = top, port, stack
        stack.enter_context(xrootd(top, port))

    def restart(self):
        self.stack.close()
        self.stack.enter_context(xrootd(self.top, self.port))


@pytest.fixture(scope="module")
def site():
    # pytest's own folders are closed to other users.
    with tempfile.TemporaryDirectory() as name, reserved_ports(1) as (port,), ExitStack() as stack:
        top = Path(name)
        for folder, mode in ((top, 0o755), (top / "data", 0o755), (top / "run", 0o700)):
            folder.mkdir(exist_ok=True)
            folder.chmod(mode)
        if os.geteuid() == 0:
            shutil.chown(top / "run", "nobody")
        yield Site(top, port, stack)


@pytest.fixture
def served(site, tmp_path):
    """A folder, and its URL."""
    (folder := site.top / "data" / tmp_path.name).mkdir()
    with distrag.enable(fallback="raise"):
        yield folder, f"root://127.0.0.1:{site.port}//{folder.name}"


@pytest.mark.parametrize("kind", files.FORMATS)
def test_files_folders_and_patterns_with_a_token(served, kind):
    folder, url = served
    paths, expected = files.write_several(folder, [2000, 300], kind)
    shutil.copy(paths[0], f"{paths[0]}.bak")
    named = [f"{url}/{Path(path).name}{QUERY}" for path in paths]
    for given in (named, url, f"{url}/{QUERY}", f"{url}/part[01].*t{QUERY}"):
        events = distrag.read(given, step_size=700, storage_options={"timeout": 60})
        assert_same(query(expected), computed(query(events)))


def test_on_workers_and_through_uproot(served):
    folder, url = served
    _, expected = files.write_several(folder, [2000, 300])
    urls = [f"{url}/part{k}.root?authz=s3cr3t" for k in range(2)]
    with distrag.cluster(gpus=0, workers=2) as cluster, Client(cluster):
        for events in (distrag.read(urls), uproot.dask(dict.fromkeys(urls, "Events"), open_files=False)):
            assert_same(query(expected), computed(query(events)))
            assert "uproot" not in repr(distrag.explain(query(events)))


@pytest.mark.parametrize("count", [1021, 1022, 1023, 1024, 2046, 2048])
def test_any_number_of_ranges(served, monkeypatch, count):
    folder, url = served
    (folder / "bytes").write_bytes(content := np.random.default_rng(0).bytes(3_000_000))
    monkeypatch.setattr("distrag.partition.storage.RETRY_PAUSES", ())
    short = [(100 * k, 100 * k + 10) for k in range(count)]
    for ranges in (short, [*short[2:], (5, 2_500_000)]):
        assert storage_of(File(f"{url}/bytes")).read_many(ranges) == [content[start:stop] for start, stop in ranges]


@pytest.mark.parametrize(("name", "cause"), [("gone.root", "does not exist"), ("closed.root", "PermissionError")])
def test_missing_and_forbidden_files_are_named_at_once(served, monkeypatch, name, cause):
    folder, url = served
    os.chmod(write(folder / "closed.root", x=[1]), 0)
    looks, look = [], remote.Connection.size_and_validators
    monkeypatch.setattr(remote.Connection, "size_and_validators", lambda self: looks.append(self) or look(self))
    with pytest.raises(OSError, match=f"{name} .*{cause}") as caught:
        distrag.read(f"{url}/{name}{QUERY}")
    assert len(looks) == 1
    assert "s3cr3t" not in "".join(traceback.format_exception(caught.value))


def test_a_replaced_file_and_a_new_one(served):
    folder, url = served
    write(folder / "a.root", x=np.ones(10_000))
    old = distrag.read(url)
    assert total(old) == 10_000
    os.replace(write(folder / "b.root", x=np.full(10_000, 2)), folder / "a.root")
    write(folder / "b.root", x=[5])
    assert total(distrag.read(url)) == 20_005
    with pytest.raises(ChangedFileError, match=r"a\.root was replaced"):
        total(old)
    rewritten = distrag.read(f"{url}/a.root")
    write(folder / "a.root", x=np.ones(5_000))
    with pytest.raises(ChangedFileError, match=r"a\.root was truncated"):
        total(rewritten)


def test_a_server_that_restarts(site, served):
    folder, url = served
    events = distrag.read(f"{url}/{Path(write(folder / 'a.root', x=np.ones(10_000))).name}")
    assert total(events) == 10_000
    site.restart()
    assert ak.sum(events.x + 1).compute() == 20_000


def test_a_coffea_job(served):
    folder, url = served
    _, events = files.write_several(folder, [120, 50, 70])
    fileset = {"a": [f"{url}/{name}.root{QUERY}" for name in ("part0", "absent", "part1", "part2")]}
    run = distrag.Runner(processor.IterativeExecutor(), schema=BaseSchema, skipbadfiles=True)
    with pytest.warns(UserWarning, match=r"absent\.root") as caught:
        assert run(fileset, lambda x: x.row.tolist(), treename="Events") == events.row.tolist()
    assert "s3cr3t" not in f"{[str(each.message) for each in caught]} {distrag.report()}"
