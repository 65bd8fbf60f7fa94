"""Lists too long for a thread's own memory, or on the GPU for one thread."""

import awkward as ak
import hist
import numpy as np
import pytest

import distrag
from tests.helpers.compare import assert_same
from tests.helpers.queries import on_long_lists
from tests.helpers.samples import eagerly


@pytest.mark.parametrize(
    "counts",
    [
        [30, 60, 0, 9000, 47] + [31] * 900,
        [3] * 900 + [1500],
        [33, 0, 65, 700, 2],
        [5, 1025, 0, 4096, 3001],
        [2, 300_001, 0, 1500, 270_000, 1],
        [40] * 60_000,
    ],
    ids=["middling", "one long among short", "past the local tables", "long", "giant", "more than the first scratch"],
)
def test_lengths(counts):
    x = ak.unflatten(np.random.default_rng(0).integers(-1000, 1000, sum(counts)) / 4, counts)
    want, got = eagerly(on_long_lists, x), distrag.fuse(on_long_lists, fallback="raise")(x)
    for name in ("kept", "centred", "every_third", "order", "runs", "flat"):
        assert want[name].type == got[name].type
        assert ak.array_equal(want.pop(name), got.pop(name), same_content_types=False), name
    assert_same(want, got)


def closest(x, n):
    """Whole numbers, so that many combinations tie."""
    totals = sum(ak.unzip(ak.combinations(x, n)))
    best = ak.argmin(abs(totals - 7), axis=1)
    return {
        "best": best,
        "histogram": hist.Hist.new.Reg(10, 0, 50).Int64().fill(ak.drop_none(best)),
        "any": ak.any(totals == 17, axis=1),
        "kept": totals[totals > 9 * n - 3],
    }


@pytest.mark.parametrize(("n", "length", "heavy_rows"), [(3, 40, 2), (3, 26, 1100), (2, 125, 1100), (4, 13, 1100)])
def test_rows_with_far_more_combinations_than_the_others(n, length, heavy_rows):
    rng = np.random.default_rng(0)
    counts = rng.permutation([length] * heavy_rows + [0, 1, 3, 4] * 5 * heavy_rows)
    x = ak.unflatten(rng.integers(0, 10, sum(counts), np.int32), counts)
    want, got = closest(x, n), distrag.fuse(closest, fallback="raise")(x, n)
    assert ak.array_equal(want.pop("kept"), got.pop("kept"), same_content_types=False)
    assert_same(want, got)


def with_tables(x, n, bins):
    """Square roots are worth a table, and come out the same everywhere."""
    parts = ak.unzip(ak.combinations(ak.zip({"narrow": np.sqrt(x), "wide": np.sqrt(x * np.float64(3))}), n))
    best = ak.argmin(abs(sum(part.narrow + part.wide for part in parts) - 17), axis=1)
    return {"best": best, "histogram": hist.Hist.new.Integer(0, bins).Int64().fill(ak.drop_none(best))}


@pytest.mark.parametrize(("n", "mean", "bins"), [(2, 1.5, 10), (2, 4, 3500), (2, 15, 10), (3, 3, 10), (3, 5, 3500)])
def test_tables_of_every_length(n, mean, bins):
    rng = np.random.default_rng(0)
    counts = rng.permutation([*rng.poisson(mean, 9000), *range(45)])
    x = ak.unflatten(rng.integers(0, 50, sum(counts)).astype(np.float32), counts)
    assert_same(with_tables(x, n, bins), distrag.fuse(with_tables, fallback="raise")(x, n, bins))


def test_a_short_rows_sum_is_rounded_alike_in_any_partition():
    rng = np.random.default_rng(0)
    counts = rng.integers(0, 9, 9000)
    x = ak.unflatten(rng.random(sum(counts), np.float32), counts)
    total = distrag.fuse(lambda x: ak.sum(sum(ak.unzip(ak.combinations(x, 3))), axis=1), fallback="raise")
    assert total(x)[:500].to_list() == total(x[:500]).to_list()


def extremes(x, n):
    totals = sum(ak.unzip(ak.combinations(x, n)))
    return [ak.argmin(totals, axis=1), ak.argmax(totals, axis=1), ak.argmax(totals > 4, axis=1), ak.firsts(totals)]


@pytest.mark.parametrize(("n", "length"), [(1, 40), (1, 3000), (2, 40), (2, 300), (3, 9), (3, 30)])
@pytest.mark.parametrize("rare", [np.nan, np.inf, -np.inf])
def test_a_long_lists_best_item_among_ties_and_nans(n, length, rare):
    values = np.random.default_rng(0).integers(0, 6, (2 * length if length < 99 else 20, length)).astype(np.float32)
    values[np.arange(len(values)), np.arange(len(values)) % length] = rare
    values[-1], values[-2, 1:] = rare, rare
    x = ak.from_regular(ak.Array(values))
    assert_same(extremes(x, n), distrag.fuse(extremes, fallback="raise")(x, n))


@pytest.mark.gpu
def test_more_long_lists_than_the_first_work_list_holds(monkeypatch):
    monkeypatch.setattr("distrag.gpu.codegen.tuning.FIRST_DEFERRED_ROWS", 2)
    counts = [1100, *[1] * 100] * 7
    x = ak.unflatten(np.arange(sum(counts)), counts)

    def highest(x):
        return {"each": ak.max(x, axis=1), "total": ak.sum(ak.max(x, axis=1))}

    assert_same(highest(x), distrag.fuse(highest, fallback="raise")(x))


def test_an_error_in_a_long_list():
    x = ak.unflatten(np.arange(9000), [2, 8000, 998])
    with pytest.raises(IndexError, match=r"index 8000 of a list of length 8000 \(in row 1\)"):
        distrag.fuse(lambda x: x[ak.where(x == 5000, 8000, 0)])(x)
