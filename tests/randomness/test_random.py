"""Random numbers: their distributions, and that only the seed and an item's place decide them."""

import awkward as ak
import dask
import dask_awkward as dak
import numpy as np
import pytest
import uproot

import distrag
from distrag import random
from distrag.engine.query import Query
from distrag.gpu.codegen import drivers
from tests.helpers.compare import assert_same
from tests.helpers.samples import TTBAR, assert_fuses, kernels_of, sample

stats = pytest.importorskip("scipy.stats")

MANY = np.zeros(400_000)
SMALLEST_P = 1e-4  # the seeds are fixed, so a test that passes always does


def events(rows=60):
    counts = np.random.default_rng(0).poisson(2, rows)
    return ak.Array({"n": counts, "x": ak.unflatten(np.arange(counts.sum()) * 7.0 % 5, counts)})


def both_ways(collection):
    plain, (fused,) = collection.compute(), distrag.compute(collection, fallback="raise")
    assert_same(plain, fused)
    return fused


def test_the_generator_is_philox():
    # The first two words of Philox4x32-10 for a key and counter of zeros, as its authors publish them.
    assert random(np.zeros(1), "uniform", seed=0)[0] == (0x6627E8D5E169C58D >> 11) / 2**53


@pytest.mark.parametrize(
    ("name", "parameters", "reference"),
    [
        ("uniform", {"low": -2, "high": 3}, stats.uniform(-2, 5)),
        ("normal", {"loc": 1, "scale": 0.25}, stats.norm(1, 0.25)),
        ("exponential", {"scale": 4}, stats.expon(0, 4)),
    ],
)
def test_continuous_distributions(name, parameters, reference):
    x = random(MANY, name, seed=1, **parameters)
    assert x.dtype == np.float64 and stats.kstest(x, reference.cdf).pvalue > SMALLEST_P
    in_tail = int(np.sum(x > reference.isf(1e-3)))
    assert stats.binomtest(in_tail, len(x), 1e-3).pvalue > SMALLEST_P


@pytest.mark.parametrize("lam", [0.01, 0.7, 9.99, 10, 13.5, 47.3, 2500, 1e9 + 0.5, 1e17])
def test_poisson(lam):
    k = random(MANY, "poisson", seed=2, lam=lam)
    reference = stats.poisson(lam) if lam < 1e6 else stats.norm(lam - 0.5, lam**0.5)
    edges = np.unique(np.floor(reference.ppf([1e-4, 1e-3, *np.linspace(0.01, 0.99, 60), 0.999, 0.9999])))
    expected = np.diff([0, *reference.cdf(edges), 1]) * len(k)
    observed = np.bincount(np.searchsorted(edges.astype(np.int64), k), minlength=len(expected))
    assert k.dtype == np.int64 and stats.chisquare(observed, expected).pvalue > SMALLEST_P


def test_rows_places_seeds_and_distributions_are_independent():
    like = np.zeros((50_000, 2, 2))
    u = random(like, "uniform", seed=5).reshape(-1, 4)
    others = [random(like, name, seed=seed)[:, 0, 0] for name, seed in [("uniform", 5 + 2**32), ("exponential", 5)]]
    columns = [*u.T, np.roll(u[:, 0], 1), random(like, "uniform", seed=6)[:, 0, 0], *others]
    assert abs(np.corrcoef(columns) - np.eye(len(columns))).max() < 4.5 / len(u) ** 0.5


def test_shapes_and_parameters():
    def draws(e):
        return {
            "records": random(e.jets, "normal", seed=1, loc=e.x, scale=e.n),
            "missing": random(e.some, "uniform", seed=1, high=ak.sum(e.n)),
            "cut": random(e.deep[e.deep > 0], "poisson", seed=1, lam=e.n),
            "regular": random(e.grid, "exponential", seed=1, scale=np.array([0.0, 1.0, 2.0])),
            "strings": random(e.words, "uniform", seed=1),
        }

    e = sample()
    got = assert_fuses(draws, e)
    assert [str(x.type.content) for x in got.values()] == [
        "var * float64",
        "option[var * ?float64]" if "?" in e.some.typestr else "option[var * float64]",
        "var * var * int64",
        "3 * float64",
        "var * float64",
    ]
    assert_same(e.x + e.n * random(e.x, "normal", seed=1), got["records"])
    assert ak.all(got["regular"][:, 0] == 0) and ak.is_none(got["missing"]).tolist() == ak.is_none(e.some).tolist()


def selected(e):
    e = e[e.n > 1]
    e = e[e.x[:, 0] > 0]
    return random(e.x, "normal", seed=3, loc=e.n)


def selected_afterwards(e):
    keep = (e.n > 1) & ak.fill_none(ak.firsts(e.x) > 0, False)
    return random(e.x, "normal", seed=3, loc=e.n)[keep]


def test_a_mask_does_not_move_rows():
    assert_same(selected_afterwards(events()), distrag.fuse(selected, fallback="raise")(events()))


@pytest.mark.parametrize("partitions", [1, 7])
def test_any_partitioning_whether_enabled_or_not(partitions):
    lazy = dak.from_awkward(events(), partitions)
    assert_same(selected_afterwards(events()), both_ways(selected(lazy)))
    flat, x = random(ak.flatten(lazy.x[lazy.x > 1]), "uniform", seed=4), events().x
    assert_same(ak.flatten(random(x[x > 1], "uniform", seed=4)), both_ways(flat))


def test_several_files_and_joined_partitions(tmp_path):
    e = events()
    for k, (start, stop) in enumerate([(0, 11), (11, 11), (11, 13), (13, 60)]):
        ak.to_parquet(e[start:stop], tmp_path / f"{k}.parquet", extensionarray=False)
    lazy = dak.from_parquet(str(tmp_path / "*.parquet"))
    assert not lazy.known_divisions
    joined = dak.concatenate([dak.from_awkward(e[:25], 2), dak.from_awkward(e[25:], 3)])
    for source in (lazy, joined, dak.from_awkward(e, 5).repartition(npartitions=2), lazy.persist()):
        assert_same(selected_afterwards(e), both_ways(selected(source)))


def test_a_root_file_is_not_read_for_more_than_the_shape(data):
    lazy = uproot.dask({data / TTBAR: "Events"}, steps_per_file=3, filter_name=["Jet_*", "MET_pt"])
    result = random(lazy.Jet_pt[lazy.MET_pt > 30], "normal", seed=8)
    e = uproot.open({data / TTBAR: "Events"}).arrays(["Jet_pt", "MET_pt"])
    assert_same(random(e.Jet_pt, "normal", seed=8)[e.MET_pt > 30], both_ways(result))
    assert distrag.explain(result).columns == {"Jet_pt", "MET_pt"}


def test_draws_that_build_on_each_other_fuse_and_are_not_traced_for_each_partition(monkeypatch):
    def total(e):
        smeared = e.x * random(e.x, "normal", seed=1, loc=1, scale=0.1)
        return ak.sum(random(smeared[smeared > 2], "poisson", seed=2, lam=e.n))

    lazy, traces, original = total(dak.from_awkward(events(), 12)), [], Query.compile
    assert len(distrag.explain(lazy).kernels) == 1
    monkeypatch.setattr(Query, "compile", lambda *args, **kwargs: traces.append(1) or original(*args, **kwargs))
    assert distrag.compute(lazy, fallback="raise", scheduler="sync")[0] == total(events())
    assert len(traces) <= 2


def test_rows_whose_place_is_lost_are_not_numbered_silently():
    lazy = dak.from_awkward(events(), 3)
    kept, dropped = (lazy.map_partitions(f) for f in (lambda e: e, lambda e: e[e.n > 1]))
    for compute in (dask.compute, lambda x: distrag.compute(x, fallback="ignore")):
        assert_same(selected_afterwards(events()), compute(selected(kept))[0])
        with pytest.raises(ValueError, match="cannot tell where these rows are"):
            compute(random(dropped.x, "normal", seed=1))
    with pytest.warns(UserWarning, match="numbers these 20 rows from zero"):
        random(lazy.partitions[1].x, "normal", seed=1)


def test_it_refuses_to_number_a_partition_from_zero():
    def noise(x):
        return random(x, "normal", seed=1)

    x = dak.from_awkward(events().x, 3)
    for function in (noise, distrag.fuse(noise)):
        for compute in (dask.compute, lambda x: distrag.compute(x, fallback="ignore")):
            with pytest.raises(RuntimeError, match="inside map_partitions"):
                compute(x.map_partitions(function, meta=ak.Array(x.layout)))


@pytest.mark.timeout(60)
def test_a_long_masked_list():
    x = ak.unflatten(np.arange(1_000_005) % 3, [5, 1_000_000])
    got = distrag.fuse(lambda x: random(x[x > 0], "uniform", seed=1), fallback="raise")(x)
    assert ak.array_equal(got, random(x[x > 0], "uniform", seed=1))


@pytest.mark.filterwarnings("ignore:Missing cross-reference")
def test_coffeas_events(data):
    nanoevents = pytest.importorskip("coffea.nanoevents")

    def read(**options):
        return nanoevents.NanoEventsFactory.from_root({str(data / "nano_dy.root"): "Events"}, **options).events()

    # Describing all 1,500 branches would take most of the test's time.
    few = {"filter_name": ["run", "luminosityBlock", "event", "MET_p*", "nJet", "Jet_*"]}
    lazy, e = read(mode="dask", steps_per_file=2, uproot_options=few), read(mode="virtual", iteritems_options=few)
    jets = lazy[lazy.MET.pt > 30].Jet
    # Without its attrs the array has no file, and so is numbered from zero as the graph's rows are.
    want = random(ak.Array(e.Jet[e.Jet.pt > 25].pt.layout), "normal", seed=1)[e.MET.pt > 30]
    assert want.tolist() == both_ways(random(jets[jets.pt > 25], "normal", seed=1)).tolist()


def test_a_seed_or_parameter_is_not_in_the_source():
    def source(seed, low, high):
        return kernels_of(lambda x: ak.sum(random(x, "uniform", seed=seed, low=low, high=high) > 1), events().x)[
            0
        ].source

    assert source(0, 0, 0) == source(2**64 - 1, 1, 2.5)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"distribution": "gauss"}, ValueError, "one of 'uniform'"),
        ({"sigma": 1}, TypeError, "no parameter 'sigma'; it takes loc and scale"),
        ({"seed": 1.5}, TypeError, "seed must be an integer"),
        ({"seed": -1}, ValueError, "seed must be from 0"),
        ({"like": 3}, TypeError, "`like` must be"),
        ({"like": ak.Array([1, [2]])}, TypeError, "union"),
        ({"like": np.zeros(2, "M8[s]")}, TypeError, "datetime64"),
        ({"loc": "1"}, TypeError, "loc must be a real number"),
        ({"loc": events().x}, ValueError, "does not broadcast"),
        ({"loc": np.zeros(7)}, ValueError, "cannot broadcast"),
        ({"scale": -1}, ValueError, "scale must not be negative"),
        ({"scale": events().n - 1}, ValueError, "scale must not be negative .*row"),
        ({"distribution": "uniform", "low": 2}, ValueError, "less than low"),
        ({"distribution": "uniform", "high": np.inf}, OverflowError, "finite"),
        ({"distribution": "poisson", "lam": events().n * np.nan}, ValueError, "negative or NaN"),
        ({"distribution": "poisson", "lam": 1e19}, ValueError, "too large"),
    ],
)
def test_bad_input(arguments, error, text):
    with pytest.raises(error, match=text):
        random(**{"like": events().n, "distribution": "normal", "seed": 1, **arguments})


def every_distribution(x):
    names = ("uniform", "normal", "exponential", "poisson")
    return {"large": random(x, "poisson", seed=9, lam=x * 30), **{name: random(x, name, seed=9) for name in names}}


def test_the_gpus_source_compiles():
    nvrtc = pytest.importorskip("distrag.gpu.codegen.nvrtc", exc_type=ImportError)
    kernel = kernels_of(every_distribution, events().x)[-1]
    assert "op::random(" in kernel.source and nvrtc.compile_source(drivers.rows_source(kernel), "sm_90", "ltoir")


@pytest.mark.gpu
def test_both_devices_agree():
    assert_same(*[distrag.fuse(every_distribution, device=device)(events(2000).x) for device in ("cpu", "gpu")])
