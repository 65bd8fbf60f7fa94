"""Sorts and folds of long lists go to cuda.compute: the real one with `--device gpu`, and else a stand-in."""

from contextlib import nullcontext
from importlib import import_module

import awkward as ak
import numpy as np
import pytest

import distrag
from distrag.gpu.codegen import tuning
from distrag.gpu.codegen.segmented import kernel
from tests.helpers.cuda import stand_in
from tests.helpers.samples import assert_fuses

COUNTS = [70, 0, 1, 700, 45, 2, 90]


@pytest.fixture
def ran(device, monkeypatch):
    """The segmented algorithms that have run. All lists count as long."""
    monkeypatch.setattr(kernel, "FOR_SORTS", [kernel.LongLists(1, 1)])
    monkeypatch.setattr(kernel, "FOR_FOLDS", dict.fromkeys(kernel.FOR_FOLDS, kernel.LongLists(1, 1)))
    names = []
    with nullcontext() if device == "gpu" else stand_in():
        algorithms = import_module("distrag.gpu.runtime.algorithms")
        sort, reduce = algorithms.segmented_sort, algorithms.segmented_reduce
        kinds = {1: "keys", 2: "pairs"}
        monkeypatch.setattr(algorithms, "segmented_sort", lambda *x: (names.append(kinds[len(x[1])]), sort(*x))[1])
        monkeypatch.setattr(algorithms, "segmented_reduce", lambda *x: (names.append("reduce"), reduce(*x))[1])
        yield names


def lists_of(dtype, *odd, counts=COUNTS):
    """Whole numbers, so that sums are exact and keys tie."""
    rng = np.random.default_rng(0)
    values = rng.integers(-20, 20, sum(counts)).astype(dtype)
    for value in odd:
        values[rng.integers(0, len(values), 20)] = value
    return ak.unflatten(values, counts)


def assert_same_bits(got, wanted):
    assert ak.flatten(got).to_numpy().tobytes() == ak.flatten(wanted).to_numpy().tobytes()


def test_folds_take_any_expression_of_the_item_and_its_row(ran, monkeypatch):
    monkeypatch.setattr(tuning, "ROWS_FOR_WARPS", 1)  # so that a warp takes each list

    def folds(x, w):
        scaled = x[x > 0] * w
        return ak.min(x, axis=1), ak.sum(scaled, axis=1), ak.any(x == 7, axis=1), ak.max(x[:, 1:], axis=1)

    assert_fuses(folds, lists_of(np.float32, np.nan, -np.inf), ak.Array(np.arange(7.0)))
    assert ran == ["reduce", "reduce"]


def test_folds_of_selected_rows_and_of_regular_lists(ran):
    assert_fuses(lambda x, w: ak.sum(ak.max(x, axis=1)[w > 2]), lists_of(np.int16), ak.Array(np.arange(7)))
    assert_fuses(lambda x: ak.mean(x, axis=1), ak.Array(np.arange(600.0).reshape(6, 100)))
    assert ran == ["reduce", "reduce"]


def test_a_team_keeps_folds_that_other_loops_wait_for(ran):
    assert_fuses(lambda x: ak.argmax(abs(x - ak.sum(x, axis=1)), axis=1), lists_of(np.float64))
    assert not ran


def test_a_giant_list_and_a_broken_one_go_to_the_general_kernel(ran, monkeypatch):
    monkeypatch.setattr(tuning, "GIANT_LIST", 200)
    assert_fuses(lambda x: ak.sum(x * 3, axis=1), lists_of(np.int32))
    assert ran == ["reduce"]
    layout = lists_of(np.int32).layout
    broken = ak.Array(ak.contents.ListOffsetArray(ak.index.Index64([0, 70, 60, 90]), layout.content))
    for function in (lambda x: ak.sum(x * 3, axis=1), ak.sort):
        with pytest.raises(ValueError, match="runs from 70 to 60"):
            distrag.fuse(function)(broken)


def test_values_alone_are_sorted_where_no_position_is_used(ran):
    def sorts(x, small):
        return ak.sort(x), ak.sort(x * 2, ascending=False), ak.sort(x[x != 3]) + 1, ak.sort(small), ak.sort(small > 0)

    x, small = lists_of(np.float32, np.inf, -np.inf, -0.0)[2:], lists_of(np.int8, -128, 127)[2:]
    for got, wanted in zip(assert_fuses(sorts, x, small), sorts(x, small), strict=True):
        assert_same_bits(got, wanted)
    assert ran.count("keys") == 5 and "pairs" not in ran


@pytest.mark.parametrize("function", [ak.sort, lambda x: ak.sort(-x, ascending=False)])
def test_nan_comes_first_and_keeps_its_bits(ran, function):
    x = lists_of(np.float32, -np.nan, np.nan, -0.0)
    got = distrag.fuse(function)(x)
    assert ak.array_equal(got, function(x), equal_nan=True) and ran == ["pairs"]
    if function is ak.sort:
        assert_same_bits(got, x[ak.argsort(x)])


def test_positions_are_sorted_along_where_they_are_used(ran):
    def sorts(x, y, w):
        order = ak.argsort(x, ascending=False)
        return y[order], ak.argsort(order[order]), ak.sort(y[y > 0])[w > 2][:, :5]

    assert_fuses(sorts, lists_of(np.float32, np.nan, -0.0), lists_of(np.int64) ** 3, ak.Array(np.arange(7)))
    assert set(ran) == {"keys", "pairs"}


def test_sorts_of_repeated_rows_and_of_missing_items(ran):
    x = lists_of(np.float64)[[3, 0, 3, 1]]
    assert_fuses(lambda x: (ak.sort(x), ak.argsort(ak.mask(x, x > 0))), x)
    assert ran.count("keys") == 1 and "pairs" in ran


def test_a_sorted_list_is_grouped_without_sorting_it_for_each_group(ran):
    def groups(x):
        ordered = ak.sort(x)
        return ak.sum(ak.unflatten(ordered, ak.flatten(ak.run_lengths(ordered)), axis=1), axis=2)

    assert_fuses(groups, lists_of(np.int64, counts=[70, 1, 300, 45]))
    assert 0 < len(ran) < 5


def test_an_error_after_a_sort_has_its_details(ran):
    with pytest.raises(IndexError, match=r"index 0 of a list of length 0 \(in row 1"):
        distrag.fuse(lambda x: ak.sort(x)[:, 0])(lists_of(np.float32))
