"""Lists that repeat are converted once, and give the layout that Awkward builds."""

import awkward as ak
import numpy as np
import pytest

import distrag
from distrag.columns.repeated_lists import layout_of_repeats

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
    assert (layout_of_repeats(rows) is not None) == any(table is each for each in QUICK)


def test_lists_that_are_only_equal_are_left_to_awkward():
    assert layout_of_repeats([[1, 2] for _ in PICKS]) is None
