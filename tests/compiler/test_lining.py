"""Arrays that come from the same rows stay in them, and where the rows do not line up the answer is still eager's."""

import pickle

import awkward as ak
import dask_awkward as dak
import hist
import numpy as np
import pytest

import distrag
from distrag.compiler.passes import lift
from tests.helpers.samples import assert_fuses, program_of

X = [[1.0, 5.0], [7.0], [2.0, 3.0, 9.0], [4.0], [8.0, 6.0]]
# In `Y` each row is as long as in `X`. In `SHIFTED` only all rows together are.
Y = [[6.0, 2.0], [5.0], [1.0, 8.0, 3.0], [9.0], [7.0, 4.0]]
SHIFTED = [[], [6.0, 2.0, 5.0, 1.0], [8.0], [3.0, 9.0, 7.0], [4.0]]
W = [0.5, 2.0, 3.0, 1.5, 4.0]


def events(x=X, y=Y, w=W):
    return ak.Array({"x": x, "y": y, "w": w})


def histogram(values, weight):
    return hist.Hist.new.Reg(20, 0, 20).Weight().fill(values, weight=weight)


def first_beside_weight(e):
    return histogram(ak.flatten(e.y[:, :1]), e.w)


def chosen_beside_weight(e):
    return histogram(ak.flatten(e.y[e.y > 6]), e.w[ak.any(e.x > 6, axis=1)])


def two_lists(e):
    return histogram(ak.flatten(e.x), ak.flatten(e.y))


def arithmetic(e):
    x, y = ak.flatten(e.x), ak.flatten(e.y)
    product = (x * y + x) * y
    return histogram(product[product > 20] / 30, (x - y)[product > 20])


def masked(e):
    return ak.sum(ak.flatten(e.x)[ak.flatten(e.y) > 4] ** 2)


def unflattened(e):
    again = ak.unflatten(ak.flatten(e.y) * 2, ak.num(e.x))
    return histogram(ak.sum(again * e.x, axis=1) / 10, e.w)


def written(e):
    kept = e.w > 1
    pairs = ak.zip({"x": ak.flatten(e.x), "y": ak.flatten(e.y)})
    return pairs, pairs[::-2], ak.unflatten(pairs, ak.num(e.y))[kept], ak.argmax(pairs.x - pairs.y, axis=0)


@pytest.fixture
def general(monkeypatch):
    """Holds an item for each run of a general program."""
    runs, make = [], lift._GeneralProgram.__call__
    monkeypatch.setattr(lift._GeneralProgram, "__call__", lambda self: runs.append(self) or make(self))
    return runs


def test_a_list_of_one_item_needs_no_assumption():
    def best(e):
        kept = e.w > 1
        x = e.x[kept]
        return histogram(ak.fill_none(ak.flatten(x[ak.argmax(x, axis=1, keepdims=True)]), -1), e.w[kept])

    program = program_of(best, events())
    assert len(program.launches) == 1 and program.general is None
    assert_fuses(best, events(x=SHIFTED[::-1]))


LINED_UP = [first_beside_weight, two_lists, arithmetic, masked, unflattened]


@pytest.mark.parametrize("function", LINED_UP)
def test_rows_that_line_up_need_one_launch(function, general):
    assert len(program_of(function, events()).launches) == 1
    assert_fuses(function, events())
    assert not general


@pytest.mark.parametrize("function", [two_lists, arithmetic, masked, unflattened, written])
def test_other_rows_take_the_general_program(function, general):
    assert_fuses(function, events(y=SHIFTED))
    assert general


def test_arrays_are_written_from_their_rows(general):
    assert_fuses(written, events())
    assert not general


@pytest.mark.parametrize(("y", "lines_up"), [([[1.0], [7.0], [9.0], [], [2.0, 8.0]], True), (SHIFTED, False)])
def test_a_selected_item_beside_a_selected_event(y, lines_up, general):
    assert_fuses(chosen_beside_weight, events(y=y))
    assert bool(general) != lines_up


def test_one_item_still_repeats_and_a_mask_may_be_short():
    assert_fuses(lambda e: ak.flatten(e.x[e.x > 8]) * e.w, events())
    assert_fuses(lambda e: e.w[ak.flatten(e.x[e.x > 6]) > 7], events())


@pytest.mark.parametrize("function", [first_beside_weight, two_lists, arithmetic, unflattened])
def test_unequal_lengths_are_still_an_error(function):
    short = events(y=[[], *Y[1:]])
    with pytest.raises(ValueError):
        function(short)
    with pytest.raises(ValueError, match=r"compatible lengths|cannot broadcast|does not fit"):
        distrag.fuse(function, fallback="raise")(short)


def test_a_wrong_assumption_causes_no_error_of_its_own():
    def picked(e):
        return ak.sum(ak.unflatten(ak.flatten(e.y), ak.num(e.x))[:, 0])

    assert_fuses(picked, events(y=SHIFTED))


def test_the_general_program_travels_with_the_fast_one():
    program = pickle.loads(pickle.dumps(program_of(two_lists, events())))
    assert len(program.general().launches) > 1


@pytest.mark.parametrize("y", [Y, SHIFTED])
def test_a_graph_gives_eagers_answer(y):
    with distrag.enable(fallback="raise"):
        lazy = dak.from_awkward(events(y=y), 1)
        got = (ak.flatten(lazy.x) * ak.flatten(lazy.y)).compute(scheduler="sync")
    np.testing.assert_array_equal(got, ak.flatten(X) * ak.flatten(y))
