"""Every kind of axis, with every option and storage, against boost-histogram, for values on and beside the edges."""

import itertools

import awkward as ak
import boost_histogram as bh
import dask
import dask_histogram.boost
import numpy as np
import pytest
from boost_histogram import axis, storage

import distrag
from tests.helpers.partitions import cut_at, random_divisions

pytestmark = pytest.mark.timeout(300)
COUNT = 120
FLOWS = [{"underflow": under, "overflow": over} for under, over in itertools.product([True, False], repeat=2)]
ORDERED = [*FLOWS, {"circular": True}, {"growth": True}]
TRANSFORMS = [axis.transform.log, axis.transform.sqrt, *map(axis.transform.Pow, [2, -0.5, -1])]
UNORDERED = [{}, {"overflow": False}, {"growth": True}]
KINDS = [
    *[(axis.Regular, options) for options in ORDERED + [{"transform": each} for each in TRANSFORMS]],
    *itertools.product([axis.Variable, axis.Integer], ORDERED),
    *itertools.product([axis.IntCategory, axis.StrCategory], UNORDERED),
    (axis.Boolean, {}),
]
STORAGES = [storage.Double, storage.Int64, storage.AtomicInt64, storage.Weight, storage.Mean, storage.WeightedMean]
WORDS = ["e", "mu", "", "τ", "muon", "e "]


def around(rng, edges, dtype, grows):
    """On the edges, those beyond the ends included, next to them, between them, and no number at all."""
    period = edges[-1] - edges[0]
    on = np.concatenate([edges, edges + period, edges - period, -edges]).astype(dtype)
    beside = [np.nextafter(on, limit) for limit in np.array([-np.inf, np.inf], dtype)]
    odd = [np.nan, np.inf, -np.inf, -0.0, *([] if grows else [1e30, -1e30])]
    pools = [on, np.concatenate(beside), rng.uniform(on.min(), on.max(), 20), odd]
    parts = [rng.choice(pool, size).astype(dtype) for pool, size in zip(pools, [60, 30, 24, 6], strict=True)]
    values = rng.permutation(np.concatenate(parts))
    # Boost counts a NaN or an infinity in a new bin, if the axis grows later in the same block of a fill.
    return values[np.argsort(~np.isfinite(values), kind="stable")] if grows else values


def drawn(rng, kind, options, dtype):
    """An axis, and values for it."""
    size, start = int(rng.integers(1, 12)), int(rng.integers(-4, 4))
    if kind is axis.Regular:
        low = rng.integers(1 if "transform" in options else -20, 20) / 10
        ends = [low, low + rng.integers(1, 40) / 10]
        made = kind(size, *(ends[::-1] if rng.random() < 0.2 else ends), **options)
        return made, around(rng, made.edges, dtype, "growth" in options)
    if kind is axis.Variable:
        edges = start + np.cumsum(rng.integers(1, 30, size + 1)) / 10
        return kind(edges, **options), around(rng, edges, dtype, "growth" in options)
    if kind is axis.StrCategory:
        return kind(rng.permutation(WORDS)[: size % 4].tolist(), **options), rng.choice(WORDS, COUNT).tolist()
    values = rng.integers(-15, 25, COUNT)
    if kind is axis.Boolean:
        return kind(), values % 3
    if kind is axis.Integer:
        return kind(start, start + size, **options), values
    return kind((rng.permutation(12)[: size % 6] - 4).tolist(), **options), values


def assert_equal(want, got, where):
    assert got.storage_type is want.storage_type and (got.variances() is None) == (want.variances() is None), where
    a, b = np.asarray(want.view(flow=True)), np.asarray(got.view(flow=True))
    for k, (x, y) in enumerate(zip(want.axes, got.axes, strict=True)):
        if x.traits.growth and not x.traits.ordered:  # over partitions, labels may arrive in another order
            assert sorted(x) == sorted(y), where
            b = np.take(b, [y.index(label) for label in x], axis=k)
        else:
            assert x == y, where
    for field in a.dtype.names or [...]:
        np.testing.assert_allclose(b[field], a[field], rtol=1e-9, atol=1e-9, err_msg=where)


def check(kinds, seed, dtype, shift, route):
    """The kinds take the storages in turn, from `shift` on. Other seeds need no other kernels."""
    rng = np.random.default_rng(seed)
    axes, columns = zip(*[drawn(rng, *kind, dtype) for kind in kinds], strict=True)
    extras = {"weight": rng.integers(1, 9, COUNT) / 4, "sample": rng.normal(size=COUNT)}
    events = ak.Array({str(k): column for k, column in enumerate(columns)} | extras)

    def filled(events, make=bh.Histogram):
        histograms = []
        for k, each in enumerate(axes):
            kind = STORAGES[(k + shift) % len(STORAGES)]
            names = ["weight"] * ("Int" not in kind.__name__) + ["sample"] * ("Mean" in kind.__name__)
            histograms.append(make(each, storage=kind()).fill(events[str(k)], **{x: events[x] for x in names}))
        return histograms

    if route == "fuse":
        results = distrag.fuse(filled, fallback="raise")(events)
    else:
        with distrag.enable(fallback="raise", fan_in=2):
            lazy = cut_at(events, random_divisions(rng, COUNT, 4))
            results = dask.compute(*filled(lazy, dask_histogram.boost.Histogram), scheduler="sync")
    for want, got, each in zip(filled(events), results, axes, strict=True):
        assert_equal(want, got, f"seed {seed}: {each!r} with {want.storage_type.__name__}")


def test_every_axis_under_fuse():
    for seed in range(4):
        check(KINDS, seed, "float64", 0, "fuse")


def test_axes_over_partitions():
    """Those that grow, and those for which the width of a float matters. Others add up alike."""
    kinds = [(kind, options) for kind, options in KINDS if "growth" in options or kind is axis.Regular]
    for seed in range(4):
        check(kinds, seed, "float32", 4, "graph")
