"""Which error a fused call raises, and what it says."""

import awkward as ak
import dask_awkward as dak
import numpy as np
import pytest
from awkward import contents, index

import distrag
from tests.helpers.samples import assert_fuses, kernels_of

X = ak.Array([[1.0, 2.0, 3.0], [4.0], [5.0, 6.0], [], [7.0], []])
Y = ak.Array([[1, 2], [3], [4, 5], [], [6], []])


def fused(function):
    return distrag.fuse(function, fallback="raise")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[:, 1], r"index 1 of a list of length 1 \(in row 1\)"),
        (lambda x: x[:, -1], r"index -1 of a list of length 0 \(in row 3\)"),
        (lambda x: x[ak.local_index(x) * 2], r"index 4 of a list of length 3 \(in row 0\)"),
        (lambda x: x[ak.num(x) > 0][:, [0, -2]], r"index -2 of a list of length 1 \(in row 1\)"),
        (lambda x: x[ak.num(x) != 1][:, 0], r"index 0 of a list of length 0 \(in row 3\)"),
        (lambda x: x[ak.num(x) + 3], r"index 6 of a list of length 6 \(in row 0\)"),
        (lambda x: ak.Array([1.0, 2.0, 3.0])[3 - ak.num(x)], r"index 3 of a list of length 3 \(in row 3\)"),
        (lambda x: x[-7], r"index -7 of a list of length 6$"),
    ],
)
def test_an_index_out_of_range_names_index_length_and_row(function, message):
    with pytest.raises(IndexError):
        function(X)
    with pytest.raises(IndexError, match=message):
        fused(function)(X)


def test_the_first_operation_wins_over_a_lower_row():
    with pytest.raises(IndexError, match="row 3"):
        fused(lambda x, y: (x[:, 0], x + y))(X, Y)
    with pytest.raises(ValueError, match=r"lengths 3 and 2 differ \(in row 0\)"):
        fused(lambda x, y: (x + y, x[:, 0]))(X, Y)


@pytest.mark.parametrize("shift", range(8))
def test_the_first_operation_wins_in_a_graph(shift):
    """Each shift gives the layers other names, and so other hashes."""
    with distrag.enable(fallback="raise"), pytest.raises(IndexError, match=r"index 0 .*row 3"):
        x = dak.from_awkward(X + shift, 1)
        (x[:, 0] + x[:, 1] + x[:, 2]).compute()


def test_the_order_of_operations_counts_and_not_that_of_results():
    def query(x):
        first, second = x[:, 0], x[:, 2]
        return second, first

    with pytest.raises(IndexError, match=r"index 0 .*row 3"):
        fused(query)(X)


def test_the_lowest_row_wins_on_every_run():
    counts = np.ones(300_000, np.int64)
    counts[[123_457, 123_458, 200_000, 299_999]] = 0
    x, query = ak.unflatten(np.zeros(counts.sum()), counts), fused(lambda x: ak.sum(x[:, 0]))
    for _ in range(5):
        with pytest.raises(IndexError, match=r"row 123457\)"):
            query(x)


def test_the_first_operation_wins_though_its_launch_comes_later():
    def query(x, y):
        needs_total = x[ak.local_index(x) + ak.count(x)]
        return ak.sum(needs_total), ak.sum(x + y)

    assert len(kernels_of(query, X, Y)) > 1
    with pytest.raises(IndexError, match=r"index 7 of a list of length 3 \(in row 0\)"):
        fused(query)(X, Y)


def test_the_first_operation_wins_over_a_check_on_the_host():
    with pytest.raises(IndexError, match="row 3"):
        fused(lambda x: (x[:, 0], x[99]))(X)
    with pytest.raises(IndexError, match="index 99"):
        fused(lambda x: (x[99], x[:, 0]))(X)


def test_the_first_operation_wins_over_one_that_falls_back():
    with pytest.raises(IndexError, match="row 3"):
        distrag.fuse(lambda x, y: (x[:, 0], ak.enforce_type(y, "2 * int64")), fallback="ignore")(X, Y)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:, 0][ak.num(x) > 0],
        lambda x: ak.where(ak.num(x) > 0, x[:, 0], 0.0),
        lambda x: ak.mask(x[:, 0], ak.num(x) > 0),
        lambda x: x[:, 0][:2],
        lambda x: ak.num(x[:, 0], axis=0),
        lambda x: ak.zip({"a": x[:, 0], "b": ak.num(x)}).b,
    ],
)
def test_a_check_is_not_skipped_when_its_row_is_dropped_later(function):
    with pytest.raises(IndexError, match="row 3"):
        fused(function)(X)


def test_a_row_that_was_dropped_earlier_is_not_checked():
    assert_fuses(lambda x: (x[ak.num(x) > 0][:, 0], ak.mask(x, ak.num(x) > 1)[:, 1]), X)


def _numbers(length=4):
    return contents.NumpyArray(np.arange(float(length)))


def _offsets(*offsets, dtype=np.int64):
    return contents.ListOffsetArray(index.Index(np.array(offsets, dtype)), _numbers())


def _union(tags, places):
    variants = [_numbers(), contents.NumpyArray(np.ones(2, bool))]
    return contents.UnionArray(index.Index8(np.array(tags, np.int8)), index.Index64(places), variants)


# Each has three items, of which the second is at fault. Reading far outside would crash even without a sanitizer.
FAR = 2**40
INVALID = {
    "offsets decrease": lambda: _offsets(0, 3, 1, 4),
    "offsets pass the end": lambda: _offsets(0, 2, FAR, FAR),
    "offsets pass the end by one": lambda: _offsets(0, 2, 5, 5),
    "unsigned offsets decrease": lambda: _offsets(0, 3, 1, 4, dtype=np.uint32),
    "a start is negative": lambda: contents.ListArray(
        index.Index64([0, -FAR, 2]), index.Index64([1, 2, 3]), _numbers()
    ),
    "a stop passes the end": lambda: contents.ListArray(index.Index64([0, 1, 2]), index.Index64([1, 5, 3]), _numbers()),
    "an index passes the end": lambda: contents.IndexedArray(index.Index64([0, 4, 1]), _numbers()),
    "an index is negative": lambda: contents.IndexedArray(index.Index64([0, -1, 1]), _numbers()),
    "an option passes the end": lambda: contents.IndexedOptionArray(index.Index64([-1, FAR, 1]), _numbers()),
    "a tag is too high": lambda: _union([0, 2, 1], [0, 0, 0]),
    "a tag is negative": lambda: _union([0, -1, 1], [0, 0, 0]),
    "a union's index passes the end": lambda: _union([0, 1, 1], [3, 2, 0]),
}
PLACES = {
    "at the top": lambda layout: layout,
    "in lists": lambda layout: contents.ListOffsetArray(index.Index64([0, 1, 3]), layout),
    "in a record in missing regular lists": lambda layout: contents.IndexedOptionArray(
        index.Index64([-1, 0]), contents.RegularArray(contents.RecordArray([layout], ["field"]), 3)
    ),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("problem", INVALID)
def test_an_invalid_layout_raises(problem, place):
    array = ak.Array(PLACES[place](INVALID[problem]()))
    assert ak.validity_error(array) != ""
    with pytest.raises(ValueError, match=r"invalid layout in (the array|field).*\(in row 1\)"):
        fused(lambda x: ak.sum(ak.ravel(x)))(array)


@pytest.mark.parametrize(
    "function",
    [ak.num, ak.sort, ak.flatten, lambda x: x[:, 7], lambda x: ak.combinations(x, 2), lambda x: ak.max(x, axis=0)],
)
@pytest.mark.parametrize("problem", ["offsets decrease", "offsets pass the end"])
def test_an_invalid_layout_comes_before_every_other_error(problem, function):
    with pytest.raises(ValueError, match="invalid layout"):
        fused(function)(ak.Array(INVALID[problem]()))


def test_a_string_that_passes_the_end():
    letters = contents.NumpyArray(np.zeros(4, np.uint8), parameters={"__array__": "char"})
    words = contents.ListOffsetArray(index.Index64([0, 2, FAR]), letters, parameters={"__array__": "string"})
    with pytest.raises(ValueError, match="invalid layout"):
        fused(lambda x: x == "mu")(ak.Array(words))


def test_the_next_call_works():
    query = fused(lambda x: x[:, 0] * 2)
    for bad, error in ((X, IndexError), (ak.Array(_offsets(0, 3, 1, 4)), ValueError)):
        with pytest.raises(error):
            query(bad)
        assert query(X[:3]).tolist() == [2.0, 8.0, 10.0]


def test_an_error_of_types_is_awkwards_own():
    with pytest.raises(np.exceptions.AxisError):
        fused(lambda x: ak.num(x, axis=2))(X)
    with pytest.raises(ak.errors.FieldNotFoundError):
        fused(lambda x: ak.zip({"eta": x})["pt"])(X)
