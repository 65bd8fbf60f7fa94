"""The right answer for each fault that random programs found, in distrag or in eager Awkward."""

import math

import awkward as ak
import numpy as np
import pytest
from awkward import contents, index

import distrag
from tests.helpers.generators.differences import difference
from tests.helpers.samples import eagerly

INPUTS = {
    "x": ak.Array([[3.0, 1.0, 2.0], [], [5.0, math.nan], [0.5]]),
    "n": ak.Array([2, 0, 1, 3]),
    "some": ak.Array([[1, None, 3], None, [None], [4, 4]]),
    "deep": ak.Array([[[2, 1], None], [None, [4, 3], [6, 5]], [], [[7]]]),
    "grid": ak.Array(np.arange(8).reshape(4, 2)),
    "hollow": ak.Array(np.zeros((4, 0), np.uint64)),
    "words": ak.Array([["mu", None], [], ["e"], ["tau", "mu"]]),
    "mixed": ak.Array([1, [2, 3], [], 4]),
    "rec": ak.Array([{"a": [1, None], "b": [[2], []]}, {"a": [], "b": [[None, 3]]}] * 2),
    "masked": ak.Array(contents.ByteMaskedArray(index.Index8([1, 0, 1, 1]), ak.to_layout([7, 8, 7, 9]), True)),
}


def run(source, fallback="raise"):
    function = eval(f"lambda {', '.join(INPUTS)}: {source}", {"ak": ak, "np": np})
    return function if fallback is None else distrag.fuse(function, fallback=fallback)(**INPUTS)


@pytest.mark.parametrize(
    "source",
    [
        "[f(x, axis=1) for f in (ak.nanmean, ak.nanvar, ak.nanstd)]",
        "[ak.nanmean(x[n > 5]), ak.moment(x, 3, mask_identity=True), ak.covar(x, x, mask_identity=True)]",
        "[f(y, keepdims=k) for f in (ak.ptp, ak.max) for y in (x, ak.flatten(x)) for k in (True, False)]",
        "[ak.min(x, axis=0), ak.min(ak.flatten(x), axis=0, keepdims=True), ak.ptp(ak.flatten(x), axis=-1)]",
        "[ak.max(x > 9, keepdims=k, initial=3) for k in (True, False)]",
        "[ak.nanmean(n, weight=abs(x), axis=-1)]",
        "[ak.linear_fit(n, n * n), ak.linear_fit(x, x * 2, axis=1, keepdims=True)]",
        "[ak.combinations(n[n > 5], 2, axis=0), ak.combinations(grid[:, :0], 2), ak.combinations(n[:1], 3, axis=0)]",
        "[grid[:, :0] + n, n[n > 5] + n]",
        "[np.clip(some[n > 2][:, 0], None, 2), np.clip(ak.values_astype(n, 'uint8'), -1, 1000)]",
        "[ak.is_none(rec), ak.singletons(rec), ak.is_none(rec[n > 0])]",
        "[f(rec, axis=-1) for f in (ak.num, ak.is_none, ak.local_index)]",
        "[ak.pad_none(rec, 2, axis=-1), ak.fill_none(rec, 0), ak.pad_none(x, 6, axis=0)]",
        "[ak.ravel(mixed), ak.flatten(ak.concatenate([x, ak.drop_none(words)]))]",
        "[ak.str.is_in(words, ['mu']), ak.zeros_like(words), ak.ones_like(words)]",
        "[ak.sort(x, axis=0), ak.argsort(grid * -1, axis=0), ak.sort(ak.zip({'a': x, 'b': -x}))]",
        "[ak.isclose(n > 1, True), ak.max(n > 5, initial=3), ak.max(x > 9, axis=1, initial=3)]",
        "[ak.ones_like(ak.concatenate([n * 0.5, n > 1], mergebool=False))]",
        "[ak.drop_none(ak.concatenate([some, words], axis=1))]",
        "[rec[1], rec[n > 0][-1].b, rec[0]['a', 1]]",
        "[ak.Array({'n': n, 'x': x}), ak.Array(['a', 'b', 'c', 'd'])[n]]",
        "[grid[:, 7::-1], grid[:, :-7:-1], grid[..., -7::-1], grid[:, 2:0:-1], grid[:, :0][:, 1::-2]]",
        "[ak.nanvar(ak.nanargmax(ak.sort(ak.from_regular(hollow)), axis=-1), axis=0)]",
        "[ak.cartesian([x, some[::-1], some], nested=k) for k in (False, True, [0], [1])]",
        "[ak.argcartesian([some, some[::-1]]), ak.cartesian([some, some[::-1]], nested=True)]",
        "[ak.to_regular(x[n == 1]) * 2, n[np.newaxis] + 1]",
        "[ak.to_regular(x[n > 1][:, :1]) + x[n > 1], x[n == 1] * ak.to_regular(-x[n == 1])]",
    ],
)
def test_as_eager_awkward_answers(source):
    wanted = eagerly(lambda: run(source, None)(**INPUTS))
    assert [difference(*pair) for pair in zip(wanted, run(source), strict=True)] == [None] * len(wanted)


def test_numpys_functions_of_tables_at_their_edges():
    def query(reals, integers, events):
        found = [np.isin(events, [2**60 + 1, -1]), np.isin(events, []), np.isin(integers > 0, [True], invert=True)]
        for x in (reals, integers):
            found += [np.searchsorted(np.float32([0, 0, 0.1, 2]), x, side) for side in ("left", "right")]
            found += [np.digitize(x, bins, right) for bins in ([0, 2, 2], [2, 0.1, -1]) for right in (False, True)]
            found += [np.isin(x, np.array([np.nan, 2, 0, 0.1])), np.polyval(np.float32([2, 1]), x)]
            found += [np.interp(x, np.array([-1, 0, 0, 2]), [3, 1, 2, 6], left=-5)]
            found += [np.select([x > 1, x >= 0], [x, 5], default=-1)]
        return found

    arrays = [
        ak.Array(np.float32([-np.inf, -1, -0.5, -0.0, 0, 0.1, 1, 2, 3, np.inf, np.nan])),
        ak.Array(np.int8([-128, -1, 0, 1, 2, 127])),
        ak.Array(np.uint64([2**60, 2**60 + 1, 2**64 - 1])),
    ]
    wanted, found = eagerly(query, *arrays), distrag.fuse(query, fallback="raise")(*arrays)
    assert [difference(*pair) for pair in zip(wanted, found, strict=True)] == [None] * len(wanted)


@pytest.mark.parametrize(
    "source",
    [
        "ak.round(n > 1) - ak.round(n > 2)",
        "ak.ones_like(words, dtype='int8')",
        "ak.broadcast_arrays(grid[:, :1], n)[0]",
        "ak.linear_fit(ak.mask(x, n > 1), x, axis=0)",
        "ak.pad_none(n, 6, axis=0)",
        "ak.zip([deep[1:2, 1:]], depth_limit=1)[:, :, 1:]",
        "ak.cartesian([n, n[:3], n[:2]], axis=0, nested=[0])",
        "ak.broadcast_arrays(n, ak.zip({'a': n, 'b': -n})[n > 2], left_broadcast=False)[0]",
        "ak.broadcast_arrays(grid[:, :1], ak.zip({'a': n, 'b': -n}))[0]",
        "ak.cartesian([ak.zip([x, x]), ak.Array({'a': x, 'b': grid})], nested=True)",
        "ak.without_field(ak.zip([n, mixed], depth_limit=1), '1')",
        "ak.max(ak.values_astype(n, 'timedelta64[s]'))",
    ],
)
def test_as_eager_awkward_answers_by_a_fallback(source):
    assert difference(eagerly(lambda: run(source, None)(**INPUTS)), run(source, "ignore")) is None


@pytest.mark.parametrize(
    "source",
    [
        "np.clip(x, 0, 1)",
        "ak.Array({'a': n, 'b': n[:1]})",
        "grid[n[n > 5], [0, 1]]",
        "ak.to_regular(x[::2, :2]) + x[::2]",
    ],
)
def test_as_eager_awkward_refuses(source):
    with pytest.raises(ValueError):
        run(source, None)(**INPUTS)
    with pytest.raises(ValueError):
        run(source, "ignore")


@pytest.mark.parametrize(
    "source",
    [
        "ak.zip([grid, n])",
        "ak.zip([grid[:, :1], n])",
        "ak.mask(n, grid > 2)",
        "ak.with_field(ak.zip({'a': grid}), n, 'b')",
        "ak.broadcast_arrays(grid, n, right_broadcast=False)[1]",
        "ak.mask(rec, grid > 2)",
    ],
)
def test_an_item_meets_a_regular_list_as_in_the_installed_awkward(source):
    """From 2.16 on the item is repeated. Before, that was an error."""

    def outcome(function):
        try:
            return function()
        except ValueError as error:
            return error

    assert difference(outcome(lambda: run(source, None)(**INPUTS)), outcome(lambda: run(source, "ignore"))) is None


@pytest.mark.filterwarnings("ignore:.* is experimental")
def test_functions_that_the_table_lacks_fall_back():
    if not hasattr(ak, "top_k"):
        pytest.skip("these came with Awkward 2.16")
    for source in ("ak.top_k_values(x * 2, 2) + 1", "ak.top_k_indices(x * 2, 2) + 1", "ak.top_k(x * 2, 2)[0]"):
        with pytest.warns(distrag.FallbackWarning, match="top_k"):
            assert difference(run(source, None)(**INPUTS), run(source, "warn")) is None
    np.testing.assert_array_equal(run("ak.to_dense(x * 2) + 1", "ignore"), ak.to_dense(INPUTS["x"] * 2) + 1)


@pytest.mark.parametrize(
    ("source", "right"),
    [
        ("ak.argsort(deep)", [[[1, 0], None], [None, [1, 0], [1, 0]], [], [[0]]]),
        ("ak.sort(deep)", [[[1, 2], None], [None, [3, 4], [5, 6]], [], [[7]]]),
        ("ak.where(ak.mask(x, n > 1) > 1, 1, x * 0 > 1)", [[1, 0, 1], [], [None, None], [0]]),
        ("ak.max(grid, axis=1, initial=2.0)", [2, 3, 5, 7]),
        ("ak.argsort(ak.Array([[[]], [[2]], [[1]]])[n[n < 3] * 0 + [0, 1, 2]], axis=0)", [[[]], [[2]], [[1]]]),
        ("ak.argsort(ak.mask(x, x != 0.5)[[0, 1, 3], :1], axis=0)", [[0], [], [2]]),
        ("ak.run_lengths(masked)", [2, 1]),
        ("ak.zip([grid[:1], 9])", [[(0, 9), (1, 9)]]),
    ],
)
def test_where_eager_awkward_is_at_fault(source, right):
    assert run(source).tolist() == right


def test_padding_makes_an_option_even_if_every_list_is_long_enough():
    assert str(run("ak.pad_none(x[[0, 2]], 1)").type) == "2 * var * ?float64"


def test_a_loop_that_is_known_to_be_empty():
    def ordered(z):
        least = ak.min(z, axis=2)
        return least[ak.argsort(least)]

    nothing = contents.RegularArray(contents.UnmaskedArray(contents.NumpyArray(np.zeros(0, bool))), 0, 4)
    z = ak.unflatten(nothing, [0, 3, 1])
    assert distrag.fuse(ordered, fallback="raise")(z).to_list() == [[], [None, None, None], [None]]


def test_a_bit_masked_field_that_is_longer_than_its_record():
    field = contents.BitMaskedArray(index.IndexU8([0b0101]), contents.NumpyArray(np.arange(4)), True, 4, True)
    events = ak.Array(contents.RecordArray([field], ["a"], 3))
    assert distrag.fuse(lambda e: e.a + 1, fallback="raise")(events).tolist() == [1, None, 3]


def test_sorting_along_the_first_axis_is_not_quadratic():
    counts = np.random.default_rng(0).integers(0, 4, 100_000)
    x = ak.unflatten(np.random.default_rng(1).random(counts.sum()), counts)
    assert ak.array_equal(distrag.fuse(lambda x: ak.sort(x, axis=0), fallback="raise")(x), ak.sort(x, axis=0))
