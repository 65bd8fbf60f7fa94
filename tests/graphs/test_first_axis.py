"""Graphs built while distrag is enabled give eager Awkward's answers, wherever the partitions end."""

import itertools
import re

import awkward as ak
import dask
import dask_awkward as dak
import numpy as np
import pytest

import distrag
from distrag.graphs.building import placement
from distrag.trace.table import OPERATIONS
from tests.helpers.cases import CASES
from tests.helpers.compare import assert_same
from tests.helpers.samples import as_dict, eagerly, sample

pytestmark = pytest.mark.timeout(300)
EVENTS = sample()
UNEVEN = (0, 0, 1, 5, 5, 12, 12)

FUSED = {
    "scalars": """
        e.x[e.x > ak.mean(e.x)]; ak.sum(e.x) - e.x; e.x / ak.std(e.x); np.sqrt(ak.sum(e.n)); np.round(ak.mean(e.x), 1)
        2 ** ak.max(e.n) - ak.min(e.y); np.maximum(ak.max(e.n), e.n); -ak.sum(e.n); np.float32(2) * ak.sum(e.n)
        ak.sum(e.n) > 3; ak.fill_none(e.some, ak.mean(e.x)); ak.where(e.n > 1, ak.sum(e.n), e.n)
        ak.full_like(e.x, ak.max(e.n)); e.x[:, :ak.min(e.n) + 1]
    """,
    "operands": """
        ak.Array([0.5, 2, 4, 8, 1, 3, 9])[e.n]; e.n[1:] - e.n[:-1]; e.x + np.arange(12); ak.Array(np.arange(12)) * e.x
        e.grid * np.array([1, 2, 3]); e.grid - ak.mean(e.grid, axis=0)
        e.grid - ak.mean(e.grid, axis=0, keepdims=True); e.n - ak.max(e.n, keepdims=True)
        ak.with_field(e.jets, ak.sum(e.n), 's'); ak.zip({'a': e.n, 'b': np.arange(12), 'c': ak.sum(e.n)})
        ak.with_field(e, np.arange(12), 'k').k; ak.mask(np.arange(12), e.n > 1)
        e.x[ak.argmax(e.x, axis=1, keepdims=True)]
    """,
    "rows": """
        e.n[::-1]; e.n[7:2:-2]; e.n[5:2]; e.n[100:]; e.n[-100:100:5]; e.x[e.n > 0][::-1]; e[::-1].jets.pt
        e.x[2:9, :1]; e.x[[]]; e.x[np.array([11, 0, -1])]; e.x[np.arange(12) % 3 == 0]; e.n[[True, False, True]]
        e[[3, 1]].n; e.n[range(3)]; e.n[0]; e.n[-1]; e.x[2]; e.x[2, 1]; e.x[e.n > 3][0]; e.some[1]; e.words[0, 0]
        e.words[0]; e.jets[0, 1].pt; e[2].n; e.n[np.int64(3)]; e.n[..., 2]
    """,
    "positions": """
        ak.local_index(e.n); ak.local_index(e.x, axis=-2); ak.local_index(e.x[e.n > 1], axis=0) + e.x[e.n > 1]
        ak.run_lengths(e.n > 0); ak.run_lengths(e.n >= 0); ak.run_lengths(ak.flatten(e.words))
        ak.run_lengths(ak.flatten(e.odd)); ak.pad_none(e.n, 3, axis=0); ak.pad_none(e.n, 12, axis=0)
        ak.pad_none(e.x, 15, axis=0); ak.pad_none(e.n, 5, axis=-1, clip=True); ak.pad_none(e.n, 0, axis=0, clip=True)
        ak.firsts(e.x[e.n > 3], axis=0); ak.firsts(e.n[e.n > 30], axis=0); ak.firsts(e.n, axis=-1)
        ak.firsts(e.deep, axis=-1)
    """,
    "structure": """
        ak.to_regular(ak.from_regular(e.grid)); ak.to_regular(e.x[e.n == 2], axis=None); ak.unflatten(e.n, [5, 0, 7])
        ak.unflatten(e.n, 5); ak.unflatten(ak.flatten(e.x), np.array([20, 3]))
        ak.unflatten(e.x, ak.run_lengths(e.n > 0)); ak.unflatten(e.n, [0, 0, 12, 0]); ak.unflatten(e.n, [5, None, 7])
        ak.ravel(e[['n', 'x']]); ak.flatten(e.jets, axis=None); ak.flatten(e[['jets', 'some']], axis=None)
        ak.flatten(e.deep, axis=-1); ak.flatten(e.x, axis=-1); ak.ravel(e.words); ak.drop_none(e.some) + 1
        ak.concatenate([e.n, [1.5]]); ak.concatenate([e.jets, e.jets]).pt; ak.concatenate([e.n, e.x])
        ak.concatenate([e.x, e.y], axis=-1); ak.concatenate([e.n, e.n], axis=-1)
        ak.concatenate([e[['n']], e[['n']]]).n + 1; ak.num(e.n, axis=-1); ak.num(e.x[e.n > 1], axis=-2) + 1
    """,
    "means": """
        ak.mean(e.x); ak.mean(e.x, axis=0); ak.mean(e.deep, axis=0); ak.mean(e.grid, axis=0); ak.mean(e.n, axis=0)
        ak.mean(e.x, keepdims=True); ak.mean(e.x, axis=0, keepdims=True, mask_identity=True)
        ak.mean(e.x[e.n > 9], mask_identity=True); ak.mean(e.x[e.n > 9]); ak.mean(e.x[e.n > 9], axis=0)
        ak.mean(e.odd); ak.nanmean(e.odd, axis=0); ak.linear_fit(e.x, e.jets.pt).slope
        ak.linear_fit(e.x, e.jets.pt, keepdims=True); ak.linear_fit(e.grid, e.grid ** 2, axis=0)
        ak.linear_fit(e.grid, e.grid ** 2, weight=abs(e.grid), axis=0, mask_identity=True, keepdims=True)
    """,
    "spreads": """
        ak.var(e.x, e.jets.q); ak.var(e.x, abs(e.x) + 1, axis=0); ak.std(e.deep, ddof=1); ak.var(e.deep, axis=0)
        ak.nanstd(e.odd); ak.var(e.grid, axis=-2); ak.var(e.some, axis=0, mask_identity=True)
        ak.var(e.n + 1000000000.0); ak.std(e.n, weight=np.arange(12)); ak.var(e.x, weight=e.n); ak.var(e.x[e.n > 9])
        ak.covar(e.x, e.some); ak.covar(e.x, e.jets.pt, axis=0); ak.corr(e.some, e.jets.pt)
        ak.covar(e.x, e.jets.pt, e.jets.q); ak.moment(e.x, 3, axis=0); ak.moment(e.y, 0)
        ak.moment(e.y, 2, keepdims=True); ak.covar(e.n, e.n[::-1], keepdims=True)
    """,
    "extremes": """
        ak.ptp(e.x); ak.ptp(e.odd); ak.ptp(e.some, axis=0); ak.ptp(e.x[e.n > 9])
        ak.ptp(e.x[e.n > 9], mask_identity=False); ak.ptp(e.y, keepdims=True); ak.ptp(e.odd, axis=0); ak.argmax(e.odd)
        ak.argmin(e.odd[3:]); ak.argmax(e.odd[1:]); ak.nanargmax(e.odd); ak.argmax(e.odd, axis=0); ak.argmin(e.some)
        ak.argmax(e.some, axis=0, keepdims=True); ak.argmin(e.grid, axis=0); ak.argmax(e.n > 2)
        ak.argmax(e.x[e.n > 9]); ak.argmax(e.x[e.n > 9], mask_identity=False); ak.argmax(e.deep, keepdims=True)
        ak.argmin(e.n, axis=-1); ak.argmax(e.deep, axis=0)
    """,
    "folds": """
        ak.max(e.x, initial=100); ak.min(e.x, axis=0, initial=-1)
        ak.max(e.x[e.n > 9], initial=3, mask_identity=False); ak.max(e.x[e.n > 9], initial=3); ak.nanmax(e.odd)
        ak.nansum(e.odd, axis=0); ak.max(e.odd, axis=0); ak.max(e.odd); ak.min(e.odd, keepdims=True)
        ak.sum(e.deep, axis=0); ak.sum(e.grid, axis=0)
        ak.sum(e.n, axis=0, keepdims=True); ak.any(e.n[e.n > 9], keepdims=True, mask_identity=True)
        ak.count(e.some, axis=0, mask_identity=True); ak.sum(e.deep, axis=-3, keepdims=True); ak.min(e.n > 0)
        ak.softmax(e.n); ak.softmax(e.n, axis=0); ak.softmax(e.x)
    """,
    "numpy": """
        np.where(e.n > 1, e.n, 0); np.clip(e.n, 1, ak.max(e.n) - 1); np.sum(e.x); np.mean(e.n); np.round(e.x)
        np.nan_to_num(e.odd); np.concatenate([e.n, e.n]); np.isclose(e.n, 2); np.zeros_like(e.x); np.std(e.n)
        np.argmax(e.n); np.divmod(e.n, 2); np.modf(e.x); e.words == 'mu'; 'mu' != e.words
        np.select([e.n > 2, e.n > 0], [e.n, 0.5], e.n * 2); np.polyval([2, 1], e.n); np.searchsorted([1, 2], v=e.n)
    """,
}
GATHERED = [
    *"""
    ak.sort(e.n, ascending=False); e.x[ak.argsort(e.n)]; ak.sort(e.x, axis=0); ak.argsort(e.n) + e.n
    ak.argcombinations(e.n, 2, axis=0); ak.combinations(e.n, 2, axis=-1); ak.cartesian([e.n, e.n[:2]], axis=0)
    ak.argcartesian({'a': e.n, 'b': e.n}, axis=-1); e.n[ak.argmax(e.n)]; e.n[np.newaxis]; e.x[e.n]
    ak.where(e.n > 1)
""".strip()
    .replace("\n    ", "; ")
    .split("; ")
]
WRONG = [
    "e.n[12]",
    "e.n[[12]]",
    "e.n[e.n * 5]",
    "e.x[1:] + e.x",
    "e.x[1:][e.x > 0]",
    "ak.unflatten(e.n, [5, 1])",
    "ak.unflatten(e.n, -1)",
    "ak.softmax(e.x, axis=0)",
    "ak.sum(e.x, axis=5)",
    "ak.mean(e.jets)",
    "ak.to_regular(e.x[[0, 2]][::-1].repartition(one_to_n=2) if isinstance(e, dak.Array) else e.x[[0, 2]])",
]


def partitioned(array, how):
    if isinstance(how, int):
        return dak.from_awkward(array, how)
    meta = ak.Array(array.layout.to_typetracer(forget_length=True))
    spans = [slice(*span) for span in itertools.pairwise(UNEVEN)]
    return dak.from_map(lambda span: array[span], spans, meta=meta, divisions=UNEVEN if how == "uneven" else None)


def function_of(text):
    return eval(f"lambda e: {text}", {"ak": ak, "dak": dak, "np": np})


def assert_as_eager(texts, how, fallback):
    """In one computation, so that few kernels are compiled."""
    functions = {text: function_of(text) for text in texts}
    with distrag.enable(fallback=fallback):
        events = partitioned(EVENTS, how)
        lazy = {text: function(events) for text, function in functions.items()}
        (got,) = dask.compute(lazy)
    for text, function in functions.items():
        want = eagerly(function, EVENTS)
        assert_same(as_dict(want), as_dict(got[text]), text)
        if isinstance(want, ak.Array) and lazy[text].known_divisions:
            assert len(lazy[text]) == len(want), text


@pytest.mark.parametrize("name", CASES)
def test_corner_case(name):
    case = CASES[name]
    with distrag.enable(fallback="raise"):
        lazy = case.query(dak.from_awkward(case.data(), 3))
        if case.raises:
            with pytest.raises(case.raises):
                lazy.compute()
        else:
            assert_same(eagerly(case.query, case.data()), lazy.compute())


@pytest.mark.parametrize(("group", "how"), [*((group, "unknown") for group in FUSED), ("positions", "uneven")])
def test_without_gathering(group, how):
    assert_as_eager(re.split(r"; |\n +", FUSED[group].strip()), how, "raise")


def _raises(text):
    try:
        eagerly(function_of(text), EVENTS)
    except (IndexError, ValueError):
        return True
    return False


@pytest.mark.parametrize("how", ["unknown", 1])
@pytest.mark.parametrize("group", sorted({entry.group for entry in OPERATIONS.values()}))
def test_table_of_operations(group, how):
    texts = [text for entry in OPERATIONS.values() if entry.group == group for text in entry.examples]
    # No protocol lets the constructor of ak.Array return a lazy array.
    texts = [text for text in texts if not re.match(r"ak\.Array\([{e]", text) and not _raises(text)]
    assert_as_eager(texts, how, "ignore")


@pytest.mark.parametrize("how", [3, "unknown", 1])
def test_with_gathering(how):
    assert_as_eager(GATHERED, how, "ignore")


@pytest.mark.parametrize("text", GATHERED)
def test_gathering_is_reported(text):
    with distrag.enable(fallback="raise"):
        lazy = function_of(text)(partitioned(EVENTS, 3))
        assert any("2 GiB" in fallback.reason for fallback in distrag.explain(lazy).fallbacks)
        with pytest.raises(distrag.FallbackError, match="whole array"):
            dask.compute(lazy)


def test_gathering_has_a_limit(monkeypatch):
    monkeypatch.setattr(placement, "GATHER_LIMIT", 90)
    with distrag.enable(fallback="ignore"):
        numbers = partitioned(EVENTS, 3).n
        assert ak.sort(numbers[:11]).compute().to_list() == sorted(EVENTS.n[:11])
        with pytest.raises(MemoryError, match=r"ak\.sort needs the whole array in one place"):
            ak.sort(numbers).compute()


@pytest.mark.parametrize("text", WRONG)
def test_errors(text):
    with pytest.raises((IndexError, ValueError, TypeError, NotImplementedError)) as eager:
        function_of(text)(EVENTS)
    with distrag.enable(fallback="ignore"), pytest.raises(eager.type):
        function_of(text)(partitioned(EVENTS, 3)).compute()


def test_variance_is_stable_and_weights_may_cancel():
    x = ak.Array(1e9 + np.arange(12.0) ** 2)
    weight = ak.Array(np.array([1, -1, 2, -2, 1, 1, 1, 1, 0, 0, 0, 0.0]))
    with distrag.enable(fallback="raise"):
        lazy, lazy_weight = partitioned(x, 3), partitioned(weight, 3)
        got = dask.compute(ak.var(lazy), ak.var(lazy, weight=lazy_weight))
    np.testing.assert_allclose(got, [ak.var(x - 1e9), ak.var(x - 1e9, weight=weight)], rtol=1e-7)


def test_dask_awkwards_own_names_and_assignment():
    with distrag.enable(fallback="raise"):
        e = partitioned(EVENTS[["n", "x"]], 3)
        e["share"], e["place"] = e.n / dak.sum(e.n), np.arange(12)
        got = dask.compute(dak.local_index(e.x, 0), dak.std(x=e.n), dak.argmax(e.n, None, True), e.share, e.place)
    n = EVENTS.n
    want = ak.local_index(n), ak.std(n), ak.argmax(n, keepdims=True), n / ak.sum(n), ak.local_index(n)
    assert_same(as_dict(want), as_dict(got))


def test_unflatten_with_counts_from_another_source():
    counts = ak.Array([10, 0, 1, 2, 4, 6])
    with distrag.enable(fallback="raise"):
        got = ak.unflatten(ak.flatten(partitioned(EVENTS, 3).x), partitioned(counts, 3)).compute()
    assert_same(ak.unflatten(ak.flatten(EVENTS.x), counts), got)
