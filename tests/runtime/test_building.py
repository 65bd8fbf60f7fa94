"""Which kernels are built, and when."""

import threading

import awkward as ak
import numpy as np
import pytest

import distrag
from distrag.cpu import toolchain
from distrag.runtime import building
from tests.helpers.cuda import stand_in

LISTS = ak.Array([[1.0, 20.0, 35.0], [], [50.0, 5.0]])


def centred(x):
    return ak.max(x - ak.sum(x), axis=1)


@pytest.fixture
def builds(monkeypatch):
    """The sources that are asked for. Each waits for a second one, which only another thread can ask for."""
    sources, together, library = [], threading.Barrier(2, timeout=60), toolchain.library

    def waiting(source, *flags):
        if threading.current_thread() is not threading.main_thread():
            sources.append(source)
            together.wait()
        return library(source, *flags)

    monkeypatch.setattr(building, "usable_cores", lambda: 2)
    monkeypatch.setattr(toolchain, "library", waiting)
    monkeypatch.setattr(toolchain, "_loaded", {})
    return sources


def test_the_kernels_of_all_stages_are_built_together(builds):
    assert distrag.fuse(centred, device="cpu")(LISTS).to_list() == centred(LISTS).to_list()
    assert len(set(builds)) == len(builds) == 2


def test_a_gpus_kernels_are_built_together(builds):
    with stand_in():
        assert distrag.fuse(centred)(LISTS).to_list() == centred(LISTS).to_list()
    assert len(set(builds)) == len(builds) == 2


def test_no_kernel_is_built_for_a_launch_without_rows(monkeypatch):
    monkeypatch.setattr(toolchain, "_loaded", {})
    sums = distrag.fuse(lambda x, none: (ak.sum(x), ak.sum(none * none)), device="cpu")
    assert sums(LISTS, ak.Array(np.zeros(0))) == (111, 0)
    assert len(toolchain._loaded) == 1
