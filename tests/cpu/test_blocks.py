"""The CPU takes a block of rows at a time, on several threads. These arrays span many blocks."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import awkward as ak
import hist
import numpy as np
import pytest

import distrag
from distrag.cpu import device as cpu
from distrag.runtime import devices
from tests.helpers.samples import assert_fuses

RNG = np.random.default_rng(8)


def lists_of(counts):
    items = int(np.sum(counts))
    fields = {"x": RNG.uniform(0.1, 3, items).astype(np.float32), "n": RNG.integers(-(2**62), 2**62, items)}
    return ak.unflatten(ak.zip(fields), counts)


SHORT = RNG.poisson(3, 9000)
ARRAYS = {
    "short": lists_of(SHORT),
    "one giant": lists_of(np.insert(SHORT, 5000, 40_000)),
    "long": lists_of(RNG.poisson(300, 70)),
    "a slice": lists_of(SHORT)[2047:6200],
    "gaps": lists_of(SHORT)[::2],
    "empty blocks": lists_of(np.concatenate([np.zeros(4100, int), SHORT[:50]])),
}


def totals(e):
    counts = ak.sum(e.x > 2, axis=1), ak.num(e.x[e.n > 0]), ak.sum(e.n[e.x < 1], axis=1)
    return *counts, ak.any(e.x > 2.99, axis=1), ak.all(e.x[e.n > 0] > 0.2, axis=1)


def series(e):
    wave = np.sin(e.x) * np.exp(e.x) + 30
    joined = ak.concatenate([wave, np.log(e.x + 1)], axis=1)
    return ak.max(wave, axis=1), wave[ak.argmax(e.n, axis=1, keepdims=True)], joined[:, 1::2], ak.firsts(wave)


def fills(e):
    counts = ak.num(e)
    kept = e[e.n % 3 == 0]
    each = [hist.Hist.new.Reg(7 + k, 0, 3).Int64().fill(ak.flatten(kept.x * 1.5**k)) for k in range(2)]
    on_edges = hist.Hist.new.Reg(100, 0, 10, flow=False).Weight().fill(counts[counts != 2], weight=0.5)
    return *each, on_edges, ak.min(e.x), ak.sum(kept.n), ak.max(counts), ak.sum(ak.num(e[e.x > 3]))


def writes(e):
    first = ak.firsts(e.x)
    return e.x * 2, ak.flatten(e), e[e.x > 2], ak.flatten(e.x[e.n > 0]), ak.num(e)[ak.num(e) > 2], first[ak.num(e) > 3]


def pairs(e):
    a, b = ak.unzip(ak.combinations(e[:, :40], 2))
    return ak.any((a.n > b.n) & (np.sqrt(a.x * b.x) > 2.9), axis=1), ak.all((a.x - b.x) % 0.3 > 1e-3, axis=1)


@pytest.fixture
def threads(monkeypatch, device):
    """The threads that ran kernels, of three that even small launches may take."""
    if device != "cpu":
        pytest.skip("only the CPU has threads")
    seen, run = set(), cpu._run
    monkeypatch.setattr(cpu, "_WORK_FOR_A_THREAD", 100)
    monkeypatch.setattr(cpu, "_run", lambda *args: seen.add(threading.get_ident()) or run(*args))
    monkeypatch.setattr("dask.system.CPU_COUNT", 3)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2}, raising=False)
    monkeypatch.setattr("multiprocessing.parent_process", lambda: None)
    caller = threading.current_thread()
    monkeypatch.setattr(threading, "main_thread", lambda: caller)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    return seen


@pytest.mark.parametrize("function", [totals, series, fills, writes, pairs])
@pytest.mark.parametrize("name", ARRAYS)
def test_across_blocks(function, name):
    assert_fuses(function, ARRAYS[name])


@pytest.mark.parametrize("function", [totals, series, fills, writes, pairs])
def test_across_threads(function, threads):
    assert_fuses(function, ARRAYS["one giant"])
    assert len(threads) > 1


def test_the_earliest_error_wins_across_threads(threads):
    counts = np.full(9000, 2)
    counts[[100, 5000, 8000]] = 1, 0, 0
    with pytest.raises(IndexError, match=r"index 0 of a list of length 0 \(in row 5000\)"):
        distrag.fuse(lambda x: (x[:, 0], x[:, 1]))(lists_of(counts).x)
    assert len(threads) > 1


def test_one_thread_meets_an_untidy_row(threads):
    counts = SHORT.copy()
    counts[8000] += 1
    with pytest.raises(ValueError, match=r"in row 8000"):
        distrag.fuse(lambda a, b: ak.sum(a.x * b.x))(ARRAYS["short"], lists_of(counts))


def test_a_thread_of_a_pool_starts_no_others(threads):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(distrag.fuse(totals), ARRAYS["short"]).result()
    assert len(threads) == 1


def test_the_process_limits_the_threads(threads, monkeypatch):
    assert devices._spare_cores() == 3
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert devices._spare_cores() == 2
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {5})
    assert devices._spare_cores() == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("axis", [(100, 0, 200), (37, -1.3, 0.7), (1000, 1e3, 1.1e3)])
def test_values_ever_nearer_to_the_edges(axis, dtype):
    """Each run of values is longer than a strip, and so decides alone whether the quick estimate will do."""
    edges = np.resize(np.linspace(*axis[1:], axis[0] + 1), 1024)
    gaps = (axis[2] - axis[1]) * 0.7 ** np.arange(12, 110)
    x = (edges + np.concatenate([gaps, -gaps, [0]])[:, None]).astype(dtype).ravel()
    got = distrag.fuse(lambda x: hist.Hist.new.Reg(*axis).Int64().fill(x))(ak.Array(x))
    assert got == hist.Hist.new.Reg(*axis).Int64().fill(x)
