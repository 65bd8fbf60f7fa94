"""Which kernels are built, and when."""

import threading

import awkward as ak
import numpy as np
import pytest

import distrag
from distrag import cache
from distrag.compiler.launch import Launch
from distrag.cpu import toolchain
from distrag.runtime import building, executor
from tests.helpers.cuda import stand_in
from tests.helpers.samples import assert_fuses

LISTS = ak.Array([[1.0, 20.0, 35.0], [], [50.0, 5.0]])


def centred(x):
    return ak.max(x - ak.sum(x), axis=1)


@pytest.fixture
def builds(monkeypatch):
    """What is asked of the cache. Each waits for a second request, which only another thread can make."""
    keys, together, fetch = [], threading.Barrier(2, timeout=60), cache.fetch

    def waiting(parts, suffix, build):
        if threading.current_thread() is not threading.main_thread() and len(keys) < 2:
            keys.append(parts)
            together.wait()
        return fetch(parts, suffix, build)

    monkeypatch.setattr(building, "usable_cores", lambda: 2)
    monkeypatch.setattr(cache, "fetch", waiting)
    monkeypatch.setattr(toolchain, "_loaded", {})
    return keys


def test_the_kernels_of_all_stages_are_built_together(builds):
    assert distrag.fuse(centred, device="cpu")(LISTS).to_list() == centred(LISTS).to_list()
    assert len(set(builds)) == len(builds) == 2


def test_a_gpus_kernels_are_built_together(builds):
    with stand_in():
        assert distrag.fuse(centred)(LISTS).to_list() == centred(LISTS).to_list()
    assert len(set(builds)) == len(builds) == 2


def test_a_launch_whose_rows_are_still_to_be_counted_is_built_with_the_others(monkeypatch):
    rounds = []
    monkeypatch.setattr(toolchain, "_loaded", {})
    monkeypatch.setattr(executor, "load_together", lambda loaders: rounds.append([load() for load in loaders]))
    weighted = distrag.fuse(lambda x, y: ak.sum(ak.flatten(x[x > 2]) * y), device="cpu")
    assert weighted(LISTS, ak.Array([1.0, 2.0, 3.0, 4.0])) == 260
    assert [len(each) for each in rounds] == [len(toolchain._loaded)]


def test_lists_that_were_made_for_selected_rows_need_no_second_run(monkeypatch):
    builds, kernel = [], Launch.kernel
    monkeypatch.setattr(
        Launch, "kernel", lambda launch, build, tidy: builds.append(tidy) or kernel(launch, build, tidy)
    )
    assert_fuses(lambda x, y: ak.sum(x[ak.num(x) < 3] * y), LISTS, ak.Array([[], [2.0, 3.0]]))
    assert builds and all(builds)


def test_the_teams_of_a_stage_are_built_together_when_long_rows_first_come(monkeypatch):
    def of_both(x, y):
        return ak.sum(ak.max(x, axis=1)), ak.sum(ak.min(y, axis=1))

    x, y = (ak.unflatten(np.arange(rows + 2000.0), [*[1] * rows, 2000]) for rows in (200, 300))
    with stand_in() as gpu:
        builders, build = set(), gpu.kernels.team_function
        monkeypatch.setattr(gpu.kernels, "team_function", lambda *x: builders.add(threading.get_ident()) or build(*x))
        assert_fuses(of_both, x, y)
    assert builders - {threading.get_ident()}


def closest(x):
    a, b, c = ak.unzip(ak.combinations(x, 3))
    return ak.sum(ak.count_nonzero(a + b > c, axis=1))


@pytest.mark.parametrize(("longest", "built"), [(5, 1), (60, 2)])
def test_teams_are_built_ahead_only_if_a_row_will_be_deferred(monkeypatch, longest, built):
    counts, together = [*[1, 0] * 5000, longest], []
    monkeypatch.setattr(executor, "load_together", lambda loaders: together.append(len(loaders)))
    with stand_in() as gpu:
        assert_fuses(closest, ak.unflatten(np.arange(sum(counts)) % 7, counts))
        assert len([x for x in gpu.launched if x.name.startswith("run_")]) == built
    assert together == [built + 1]  # with the kernels that merge sums


def test_no_kernel_is_built_for_a_launch_without_rows(monkeypatch):
    monkeypatch.setattr(toolchain, "_loaded", {})
    sums = distrag.fuse(lambda x, none: (ak.sum(x), ak.sum(none * none)), device="cpu")
    assert sums(LISTS, ak.Array(np.zeros(0))) == (111, 0)
    assert len(toolchain._loaded) == 1
