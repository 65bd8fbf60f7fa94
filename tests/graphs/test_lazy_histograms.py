"""`hist.dask.Hist` gives what `hist.Hist` gives for the same calls."""

import pickle

import awkward as ak
import dask
import dask.array as da
import dask_awkward as dak
import dask_histogram
import hist
import hist.dask
import numpy as np
import pytest

import distrag
from tests.helpers.compare import assert_same

EVENTS = ak.Array(
    {
        "x": np.arange(6.0),
        "pt": [[5.0, 25.0], [], [15.0], [35.0, 5.0, 12.0], [], [1.0]],
        "weight": [0.5, 2.0, -1.0, 3.0, 1.0, 4.0],
    }
)


@pytest.fixture(autouse=True)
def enabled():
    with distrag.enable(fallback="raise"), dask.config.set(scheduler="sync"):
        yield


def assert_as_eager(function):
    """It takes the kind of histogram, and a function that gives the events in that many partitions."""
    (got,) = dask.compute(function(hist.dask.Hist, lambda partitions=3: dak.from_awkward(EVENTS, partitions)))
    want = function(hist.Hist, lambda partitions=3: EVENTS)
    assert_same(want, got)
    return got


def test_one_that_was_never_filled():
    idle = hist.dask.Hist(hist.axis.Regular(3, 0, 3, name="x"), storage="weight", name="idle", label="Idle")
    got = pickle.loads(pickle.dumps(idle.compute()))
    assert type(got) is hist.Hist and (got.name, got.label, got.axes.name) == ("idle", "Idle", ("x",))
    assert got.empty(flow=True) and idle.persist().compute() == got
    assert idle.fill(dak.from_awkward(EVENTS, 2).x).compute().values().tolist() == [1, 1, 1]


def test_each_fill_counts_once_whatever_its_partitions():
    def function(kind, events):
        histogram = kind.new.Reg(6, 0, 6).Double()
        histogram[2] = 7
        for x in (events(3).x, events(1).x, events(2).x, [1, 1, 4], 5.5, ak.mean(events().x)):
            histogram.fill(x)
        return histogram

    assert assert_as_eager(function).values().tolist() == [3, 5, 11, 3, 4, 4]


def test_fills_after_persist_and_in_a_copy():
    x = dak.from_awkward(EVENTS, 3).x
    first = hist.dask.Hist.new.Reg(2, 0, 6).Double().fill(x)
    more, other = first.persist().fill(x), first.copy(deep=False).fill(x[x < 1])
    assert [each.values().tolist() for each in dask.compute(first, more, other)] == [[3, 3], [6, 6], [4, 3]]


def test_a_growing_axis_takes_fills_of_every_kind_in_order():
    def function(kind, events):
        histogram, e = kind(hist.axis.Variable([0, 1], growth=True), hist.axis.Boolean(), storage="weight"), events()
        histogram.fill(e.x[e.x < 3], e.x[e.x >= 3] > 3, weight=ak.sum(e.x)).fill([-2.0, 9.5], True)
        return histogram.fill(events(2).x * 3, False, weight=np.arange(6))

    lazy = function(hist.dask.Hist, lambda partitions=3: dak.from_awkward(EVENTS, partitions))
    assert lazy.compute() == function(hist.Hist, lambda partitions=3: EVENTS)


def test_labels_come_in_the_order_of_the_fills():
    def function(kind, events):
        x, histogram = events().x, kind.new.StrCat(["own"], name="cut", growth=True).Reg(2, 0, 6).Weight()
        return histogram.fill("late", x[x > 3]).fill("none", x[x > 9]).fill("all", x)

    got = assert_as_eager(function)
    assert got == function(hist.Hist, lambda: EVENTS) and list(got.axes["cut"]) == ["own", "late", "all"]


def test_fill_flattened():
    def function(kind, events):
        e, both = events(), kind.new.StrCat([], name="cut", growth=True).Reg(4, 0, 40, name="pt").Weight()
        pairs = kind.new.Reg(4, 0, 40, name="pt").Reg(3, 0, 6, name="x").Double()
        return {
            "weights": both.fill_flattened(cut="all", pt=e.pt, weight=e.weight),
            "records": pairs.fill_flattened(ak.zip({"pt": e.pt, "x": e.x, "unused": e.weight})),
            "in memory first": kind.new.Reg(3, 0, 6).Double().fill_flattened(EVENTS.x, weight=e.pt),
        }

    assert_as_eager(function)


def test_a_factory_takes_its_arguments_as_a_fill_does():
    x, weights, axes = dak.from_awkward(EVENTS, 3).x, np.ones(6), [hist.axis.Regular(2, 0, 6)]
    by_value = dask_histogram.factory(x, weights=weights, axes=axes)
    weights[:] = 5
    uneven = dask_histogram.factory(x[x >= 3], weights=x[x < 3], axes=axes)
    assert [each.values().tolist() for each in dask.compute(by_value, uneven)] == [[3, 3], [0, 3]]


def test_dask_arrays_still_fill():
    x = da.arange(6.0, chunks=2)
    assert hist.dask.Hist.new.Reg(2, 0, 6).Double().fill(x, weight=x).compute().values().tolist() == [3, 12]
