"""The kernel cache, seen from new processes."""

import os
import subprocess
import sys

import pytest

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


def test_racing_reuse_and_damage(tmp_path):
    for process in [start(tmp_path) for _ in range(3)]:
        finish(process)
    built = entries(tmp_path)
    assert len(built) == 1

    finish(start(tmp_path, cut=47.5))
    assert entries(tmp_path) == built

    (entry,) = tmp_path.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(whole[: len(whole) // 2])
    finish(start(tmp_path))
    assert entry.stat().st_size > len(whole) // 2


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
