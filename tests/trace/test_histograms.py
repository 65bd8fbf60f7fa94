"""Histograms against `hist` itself."""

import pickle

import awkward as ak
import dask_awkward as dak
import hist
import hist.dask
import numpy as np
import pytest
from dask.sizeof import sizeof
from hist import axis

import distrag
from distrag.trace.sinks import sums as histograms
from tests.helpers.compare import assert_same
from tests.helpers.samples import assert_fuses

RNG = np.random.default_rng(0)
COUNT = 600
EVENTS = ak.Array(
    {
        "x": RNG.normal(3, 3, COUNT),
        "k": RNG.integers(-3, 9, COUNT),
        "w": RNG.uniform(0.1, 2, COUNT).astype(np.float32),
        "label": RNG.choice(["e", "mu", "", "τ", "muon"], COUNT).tolist(),
    }
)
CONTINUOUS = [
    axis.Regular(100, 0, 200),
    axis.Regular(7, -0.3, 1.1, underflow=False),
    axis.Regular(3, 1, 2, overflow=False),
    axis.Regular(10, 0, 1, flow=False),
    axis.Regular(5, 3, -2),
    axis.Regular(50, 1e7, 1e7 + 1),
    axis.Regular(70_000, 0, 7),
    axis.Regular(6, -np.pi, np.pi, circular=True),
    axis.Regular(4, 1, 25, transform=axis.transform.sqrt),
    axis.Variable([0, 0.1, 0.7, 5]),
    axis.Variable([-1, 0, 2], flow=False),
    axis.Variable([0, 1, 4], circular=True),
]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_values_on_and_beside_every_edge(dtype):
    def around(edges):
        edges = edges.astype(dtype)
        beside = [np.nextafter(edges, limit) for limit in np.array([-np.inf, np.inf], dtype)]
        return ak.Array(np.concatenate([edges, *beside, np.array([np.nan, np.inf, -np.inf, -0.0, 1e30], dtype)]))

    def function(*columns):
        return [hist.Hist(each, storage="int64").fill(x) for each, x in zip(CONTINUOUS, columns, strict=True)]

    columns = [around(each.edges) for each in CONTINUOUS]
    columns = [ak.pad_none(x, 210_008, axis=0, clip=True) for x in columns]
    assert_fuses(function, *[ak.values_astype(ak.fill_none(x, 0.5), dtype) for x in columns])


def kinds(events, make):
    """Every kind of axis and storage."""
    x, k, w, label = (events[name] for name in ("x", "k", "w", "label"))
    several = make(axis.StrCategory([], growth=True, name="cut"), axis.Regular(4, 0, 8, name="x"), storage="weight")
    several.fill(cut="all", x=x).fill(cut="none", x=x[k > 99]).fill(cut="high", x=x[k > 3], weight=w[k > 3])
    several.fill(cut="all", x=x * 2, weight=0.5)
    return {
        "log": make(axis.Regular(9, 0.1, 20, transform=axis.transform.log)).fill(x),
        "power": make(axis.Regular(9, 0, 9, transform=axis.transform.Pow(2))).fill(abs(x), weight=w),
        "integers": make(axis.Integer(0, 5), axis.Integer(-1, 3, flow=False), storage="int64").fill(k, k // 2),
        "circular": make(axis.Integer(1, 4, circular=True), axis.Boolean()).fill(k, x > 0),
        "categories": make(axis.IntCategory([7, -2, 3]), axis.StrCategory(["mu", "τ"]), storage="weight").fill(
            k, label, weight=w
        ),
        "constant": make(axis.StrCategory(["a", "b"]), axis.Regular(2, 0, 1), axis.Integer(0, 3)).fill("b", 0.7, k),
        "sum of weights": make(axis.Regular(2, 0, 2)).fill(ak.ones_like(x), weight=w),
        "grown": make(axis.StrCategory(["first"], growth=True), axis.IntCategory([], growth=True)).fill(label, k),
        "grown twice": make(axis.StrCategory([], growth=True), axis.Boolean())
        .fill(label[k > 7], k[k > 7])
        .fill("x", k),
        "grown integers": make(axis.Integer(0, 2, growth=True), axis.Boolean()).fill(k, x > 0),
        "mean": make(axis.Integer(0, 5), storage="mean").fill(k, sample=x + 1e6),
        "weighted mean": make(axis.StrCategory([], growth=True), storage="weightedmean").fill(
            label, weight=w, sample=x
        ),
        "several": several,
    }


def test_kinds():
    got = assert_fuses(lambda events: kinds(events, hist.Hist), EVENTS)
    assert list(got["several"].axes[0]) == ["all", "high"]
    assert list(got["grown"].axes[0]) == ["first", *dict.fromkeys(EVENTS.label.to_list())]
    assert got["power"].variances() is None


@pytest.fixture(params=["whole", "bare"])
def either_way_of_travelling(request, monkeypatch):
    if request.param == "bare":
        monkeypatch.setattr(histograms, "_FEWEST_BYTES_PACKED", 0)


def test_kinds_in_a_graph(either_way_of_travelling):
    with distrag.enable(fallback="raise"):
        (got,) = distrag.compute(kinds(dak.from_awkward(EVENTS, 3), hist.dask.Hist))
    assert {type(histogram) for histogram in got.values()} == {hist.Hist}
    assert_same(kinds(EVENTS, hist.Hist), got)


def test_growing_continuous_axes():
    def function(x):
        return [
            hist.Hist(each).fill(x) for each in (axis.Regular(4, 0, 2, growth=True), axis.Variable([0, 1], growth=True))
        ]

    assert distrag.fuse(function, fallback="raise")(EVENTS.x) == function(EVENTS.x)


def test_a_regular_axis_that_grows_differently_in_each_partition(either_way_of_travelling):
    def function(events, make):
        return make(axis.Boolean(), axis.Regular(4, 0, 2, growth=True), storage="weight").fill(events.k > 2, events.x)

    events = EVENTS[ak.argsort(EVENTS.x)]
    (got,) = distrag.compute(function(dak.from_awkward(events, 5), hist.dask.Hist), fallback="raise", fan_in=2)
    assert got == function(events, hist.Hist)
    parts = [histograms.packed(function(events[start : start + 200], hist.Hist)) for start in (200, 0, 400)]
    assert histograms.unpacked(histograms.add(parts)) == got


@pytest.mark.parametrize("bins", [1500, 20_000, 3_000_000])
def test_sizes_with_different_kinds_of_private_copies(bins):
    x = ak.Array(RNG.random(300_000))
    assert_fuses(lambda x: hist.Hist.new.Reg(bins, 0, 1).Weight().fill(x, weight=x), x)


@pytest.mark.parametrize("times", [2, 5])
def test_the_same_fill_counts_each_time(times):
    def function(events):
        histogram = hist.Hist.new.Int(0, 5).Int64()
        for _ in range(times):
            histogram.fill(events.k).fill(events.k[events.x > 2])
        return histogram

    assert_fuses(function, EVENTS)


@pytest.mark.parametrize(("storage", "weight"), [("weight", 3), ("double", 3), ("double", None)])
def test_earlier_contents_stay(storage, weight):
    assert_fuses(
        lambda k: hist.Hist(axis.Integer(0, 5), storage=storage).fill([1, 1, 4], weight=weight).fill(k), EVENTS.k
    )


def test_a_large_partial_result_travels_without_a_copy_and_adds_up():
    def large(**weight):
        return hist.Hist.new.Reg(500, 0, 9, label="x").Reg(500, 0, 2).Double().fill(EVENTS.x, EVENTS.w, **weight)

    sent, buffers = histograms.packed(large()), []
    stream = pickle.dumps(sent, protocol=5, buffer_callback=buffers.append)
    received = pickle.loads(stream, buffers=buffers)
    assert len(stream) < 5000 and np.shares_memory(sent.bins, received.bins) and sizeof((received,)) > 2_000_000

    counts = histograms.unpacked(histograms.add([sent, received]))
    assert counts == large() * 2 and counts.axes[0].label == "x" and (counts.variances() == counts.values()).all()
    assert histograms.unpacked(sent) == large()
    for weighted in (large(weight=2), histograms.packed(large(weight=2))):
        total = histograms.unpacked(histograms.add([sent, weighted]))
        assert total == large() * 3 and total.variances() is None


@pytest.mark.parametrize(
    ("fill", "error", "message"),
    [
        (lambda h, e: h.fill(e.k, weight=e.w[e.k > 0]), ValueError, "compatible lengths"),
        (lambda h, e: h.fill(ak.mask(e.k, e.k > 0)), ValueError, "None"),
        (lambda h, e: h.fill(e.k * 2**40), ValueError, "32-bit"),
        (lambda h, e: h.fill(e.x), TypeError, "integer"),
    ],
)
def test_wrong_fills_raise_as_in_hist(fill, error, message):
    def function(events):
        return fill(hist.Hist.new.Int(0, 5).Double(), events)

    for variant in (function, distrag.fuse(function, fallback="raise")):
        with pytest.raises(error, match=message):
            variant(EVENTS)


def test_weights_beside_no_column_are_refused_as_in_hist():
    def function(events):
        return hist.Hist.new.Int(0, 5).Double().fill(1, weight=events.w)

    for variant in (function, distrag.fuse(function, fallback="ignore")):
        with pytest.raises(ValueError, match="compatible lengths"):
            variant(EVENTS)


@pytest.mark.parametrize("note", ["plain", ["mutable"]])
def test_results_of_repeated_calls_share_nothing(note):
    fused = distrag.fuse(
        lambda x: hist.Hist(hist.axis.Regular(4, 0, 4, name="x", metadata=note), metadata=note).fill(x), pure=True
    )
    x = ak.Array([0.5, 2.5])
    first = fused(x)
    first.axes[0].label, first.name, first[0] = "changed", "changed", 9
    second = fused(x)
    assert (second.axes["x"].label, second.name, second.values().tolist()) == ("x", None, [1, 0, 1, 0])
    assert second.metadata == second.axes[0].metadata == note
    assert (second.axes[0].metadata is first.axes[0].metadata) == (note == "plain")
    assert first.copy().axes[0].label == "changed"
