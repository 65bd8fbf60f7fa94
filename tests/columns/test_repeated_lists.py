"""Lists that repeat are converted once, and give the layout that Awkward builds."""

import awkward as ak
import numpy as np
import pytest

import distrag
from distrag.columns.repeated_lists import table_and_index

PICKS = np.random.default_rng(0).integers(0, 3, 300)
QUICK = [
    [[[0, 1], [1, 0]], [], [[2], []]],
    [[1.5, float("inf")], [], [-0.0]],
    [[True], [False, True], []],
]
LEFT_TO_AWKWARD = [
    [[1], [2.5], [2**60 + 1]],
    [[1], [None], [2]],
    [[1], [[2]], [3]],
    [[1], [True], [3]],
    [[1], (2,), [3]],
    [["a"], ["b"], []],
    [[{"x": 1}], [{"y": 2}], []],
    [[], [], []],
]


@pytest.mark.parametrize("table", QUICK + LEFT_TO_AWKWARD, ids=str)
def test_the_layout_is_awkwards(table):
    rows, made = [table[k] for k in PICKS], []
    distrag.fuse(lambda _: made.append(ak.Array(rows)))(ak.Array([1]))
    assert made[0].layout.is_equal_to(ak.Array(rows).layout)
    assert (table_and_index(rows) is not None) == any(table is each for each in QUICK)


def test_lists_that_are_only_equal_are_left_to_awkward():
    assert table_and_index([[1, 2] for _ in PICKS]) is None


@pytest.mark.parametrize("options", [{}, {"backend": "cpu"}, {"attrs": {"a": 1}}, {"check_valid": True}], ids=str)
def test_the_constructors_options_hold(options):
    rows = [QUICK[0][k] for k in PICKS]
    got, want = distrag.fuse(lambda _: ak.Array(rows, **options))(ak.Array([1])), ak.Array(rows, **options)
    assert got.layout.is_equal_to(want.layout)
    assert got.attrs == want.attrs


def test_what_follows_is_recorded_and_sees_the_lists_as_they_were():
    def second_of_each_pair(values):
        table = [[[0, 0]], [[0, 1], [1, 0]], [[2, 1], [0, 2]]]
        pairs = ak.Array([table[k] for k in PICKS])
        table[1][0][1] = 0
        return type(pairs) is ak.Array, values[pairs[..., 1]]

    values = ak.unflatten(np.arange(np.sum(PICKS + 1)), PICKS + 1)
    is_real, got = distrag.fuse(second_of_each_pair, fallback="raise")(values)
    assert not is_real
    assert not distrag.report().pauses
    assert ak.array_equal(got, second_of_each_pair(values)[1])


def test_a_write_to_one_row_leaves_its_repeats_alone():
    def written(_):
        table = [[1, 2], [3, 4], [5, 6]]
        array = ak.Array([table[k] for k in PICKS])
        ak.to_numpy(array)[0, 0] = 9
        return array + 0

    assert distrag.fuse(written)(ak.Array([1])).to_list() == written(None).to_list()
