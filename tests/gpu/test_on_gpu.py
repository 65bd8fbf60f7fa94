"""What only a GPU can show: CUDA inputs, streams, transfers and threads."""

from concurrent.futures import ThreadPoolExecutor

import awkward as ak
import numpy as np
import pytest

import distrag
from distrag.demo import adl
from tests.helpers.compare import assert_same
from tests.helpers.samples import assert_fuses, filled, sample

pytestmark = pytest.mark.gpu


def mixed(e):
    return {"kept": e.jets[e.jets.pt > 20], "best": ak.max(e.some, axis=1), "total": ak.sum(e.x), "same": e.y}


@pytest.mark.parametrize("device", ["gpu", "cpu"])
def test_arrays_stay_on_the_inputs_back_end(device):
    events = sample()
    got = distrag.fuse(mixed, device=device, fallback="raise")(ak.to_backend(events, "cuda"))
    assert {ak.backend(got[name]) for name in ("kept", "best", "same")} == {"cuda"}
    assert_same(mixed(events), {k: ak.to_backend(x, "cpu") if isinstance(x, ak.Array) else x for k, x in got.items()})


def test_pinned_memory_is_sent_as_it_is(monkeypatch):
    import cupyx

    monkeypatch.setattr("distrag.gpu.runtime.transfer._copiers", None)
    values = cupyx.empty_pinned(3_000_000, np.int64)
    values[:] = np.arange(len(values))
    assert distrag.fuse(lambda x: ak.sum(x * 2), fallback="raise")(ak.from_numpy(values[5:])) == 2 * values[5:].sum()


def test_a_fallback_between_kernels_on_cuda_arrays():
    def function(e):
        return ak.str.length(ak.str.upper(e.words[e.x > 0])) + e.n

    with pytest.warns(distrag.FallbackWarning, match="ak.str.upper"):
        got = distrag.fuse(function)(ak.to_backend(sample(), "cuda"))
    assert_same(function(sample()), ak.to_backend(got, "cpu"))


def test_work_follows_the_callers_stream():
    import cupy as cp

    total = distrag.fuse(lambda x: ak.sum(x))
    data = cp.zeros(1 << 26, np.int64)
    array = ak.from_cupy(data)
    assert total(array) == 0
    cp.cuda.Device().synchronize()
    with cp.cuda.Stream(non_blocking=True):
        for _ in range(50):
            data += 1
        assert total(array) == 50 << 26


def test_large_host_arrays_arrive_whole():
    values = np.random.default_rng(0).integers(0, 1000, 5_000_001)
    assert distrag.fuse(lambda x: ak.sum(x))(ak.Array(values)) == values.sum()


@pytest.mark.parametrize(
    ("dtype", "low", "high"), [("int64", -(2**40), 2**40), ("int32", -3, 2), ("uint32", 2**31, 2**32)]
)
def test_integer_sums_carry_between_their_halves(dtype, low, high):
    x = ak.unflatten(np.random.default_rng(0).integers(low, high, 3_000_000, dtype), np.full(1_000_000, 3))
    assert_fuses(lambda x: (ak.sum(x), ak.sum(x, axis=0), ak.sum(x[:, 0])), x)


def test_an_interrupted_call_leaves_the_next_one_right(monkeypatch):
    import cupy as cp

    def interrupt(*_):
        raise KeyboardInterrupt

    call = distrag.fuse(lambda e: filled(adl.q6(e)), fallback="raise")
    many, few = adl.events(200_000), adl.events(50)
    wanted = call(few)
    with monkeypatch.context() as patch, cp.cuda.Stream(non_blocking=True), pytest.raises(KeyboardInterrupt):
        patch.setattr("distrag.trace.sinks.bins.Blank.make", interrupt)
        call(many)
    assert call(few) == wanted


def test_no_buffer_is_kept():
    import cupy as cp

    function, pool = distrag.fuse(lambda e: (filled(adl.q6(e)), adl.q3(e))), cp.cuda.MemoryPool()
    with cp.cuda.using_allocator(pool.malloc):
        function(ak.to_backend(adl.events(50_000), "cuda"))
    assert pool.total_bytes() > 0
    assert pool.used_bytes() == 0


def test_threads_with_their_own_streams():
    import cupy as cp

    def function(events):
        return {"histogram": filled(adl.q4(events)), "jets": adl.q3(events)}

    def run(seed):
        events = adl.events(30_000, seed)
        with cp.cuda.Stream(non_blocking=True):
            assert_same(function(events), distrag.fuse(function)(events))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run, range(24)))


def test_more_than_two_billion_items():
    import cupy as cp

    total = 2**31 + 1000
    values = cp.zeros(total, np.int8)
    values[-3] = 7
    offsets = ak.index.Index64(cp.asarray([0, 5, total - 10, total]))
    x = ak.Array(ak.contents.ListOffsetArray(offsets, ak.contents.NumpyArray(values)))
    lengths, last, place = distrag.fuse(lambda x: (ak.num(x), x[:, -3], ak.argmax(x, axis=1)))(x)
    assert (lengths.to_list(), last.to_list(), place.to_list()) == ([5, total - 15, 10], [0, 0, 7], [0, 0, 7])
    assert distrag.fuse(lambda flat: ak.argmax(flat))(ak.from_cupy(values)) == total - 3
