"""The kernel cache, seen from new processes."""

import errno
import io
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from distrag import cache as kernel_cache
from distrag.cli import main

SCRIPT = """
import sys
import awkward as ak, dask_awkward as dak, hist.dask, distrag
from distrag.demo import adl

events, cut = adl.events(500), float(sys.argv[1])
lazy = dak.from_awkward(events, 2)
histogram = hist.dask.Hist.new.Reg(20, 0, cut * 4).Double().fill(ak.flatten(lazy.Jet_pt[lazy.Jet_pt > cut]))
assert distrag.compute(histogram, fallback=sys.argv[2])[0].sum(flow=True) == ak.sum(events.Jet_pt > cut)
"""


def start(cache, cut=30, fallback="raise", **variables):
    environment = {**os.environ, "DISTRAG_CACHE_DIR": str(cache), **variables}
    command = [sys.executable, "-c", SCRIPT, str(cut), fallback]
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)


def finish(process):
    errors = process.communicate()[1]
    assert process.returncode == 0, errors
    return errors


def entries(cache):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in cache.iterdir()}


def test_racing_reuse_and_damage(tmp_path, device):
    for process in [start(tmp_path) for _ in range(3)]:
        finish(process)
    built = entries(tmp_path)
    assert len(built) == (2 if device == "gpu" else 1)  # a GPU also builds the kernels that merge sums

    finish(start(tmp_path, cut=47.5))
    assert entries(tmp_path) == built

    halves = {entry: entry.stat().st_size // 2 for entry in tmp_path.iterdir()}
    for entry, half in halves.items():
        os.truncate(entry, half)
    finish(start(tmp_path))
    assert all(entry.stat().st_size > half for entry, half in halves.items())


def test_a_folder_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert "kernels are not kept for later runs" in finish(start(tmp_path / "file" / "cache"))


def test_another_toolchain_gets_another_entry(tmp_path, device):
    if device != "cpu":
        pytest.skip("the host compiler builds only the CPU's kernels")
    for process in [start(tmp_path, CXX=command) for command in ("c++", "c++ -g")]:
        finish(process)
    assert len(entries(tmp_path)) == 2


def test_without_a_compiler(tmp_path):
    errors = finish(start(tmp_path, fallback="warn", CXX="no-such-compiler", DASK_DISTRAG__DEVICE="cpu"))
    assert "FallbackWarning" in errors
    assert "no C++ compiler was found" in errors


@pytest.fixture
def small_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTRAG_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("DISTRAG_CACHE_SIZE", "35kB")
    return tmp_path


def store(name, hours_ago=0):
    path, _ = kernel_cache.fetch((name,), ".so", lambda: bytes(10_000))
    if hours_ago:
        os.utime(path, (time.time() - 3600 * hours_ago,) * 2)
    return path


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EDQUOT])
def test_a_full_folder_keeps_no_partial_file(small_cache, monkeypatch, number):
    class Full(io.FileIO):
        def write(self, data):
            super().write(data[:100])
            if Path(f"/proc/self/fd/{self.fileno()}").resolve().parent == small_cache:
                raise OSError(number, os.strerror(number))
            return 100 + super().write(data[100:])

    monkeypatch.setattr(kernel_cache, "open", Full, raising=False)
    with pytest.warns(UserWarning, match=f"kernels are not kept for later runs.*{os.strerror(number)}"):
        path = store("kernel")
    assert path.read_bytes().startswith(bytes(10_000)) and not list(small_cache.iterdir())


def test_the_entries_unused_for_longest_make_room(small_cache):
    notes = small_cache / "notes.txt"
    notes.write_bytes(bytes(50_000))
    os.utime(notes, (0, 0))
    reused, _, newer = store("reused", hours_ago=3), store("unused", hours_ago=2), store("newer", hours_ago=1)
    assert store("reused") == reused
    newest = store("newest")
    assert set(small_cache.iterdir()) == {notes, reused, newer, newest}


def test_entries_that_may_be_loading_outlast_the_bound(small_cache):
    paths = {store(str(number)) for number in range(6)}
    assert set(small_cache.iterdir()) == paths


@pytest.mark.parametrize("size", ["plenty", "-1GB", "GB", "1e999"])
def test_a_bound_that_is_no_size(small_cache, monkeypatch, size):
    monkeypatch.setenv("DISTRAG_CACHE_SIZE", size)
    with pytest.raises(ValueError, match="DISTRAG_CACHE_SIZE must be a size"):
        store("kernel")


def test_the_command_shows_and_clears_only_kernels(small_cache, capsys):
    (small_cache / "notes.txt").touch()
    store("one"), store("two")
    main(["cache"])
    assert capsys.readouterr().out == f"{small_cache}: 2 file(s), 19.59 kiB of at most 34.18 kiB\n"
    main(["cache", "clear"])
    assert "removed 2 file(s)" in capsys.readouterr().out
    assert [path.name for path in small_cache.iterdir()] == ["notes.txt"]
