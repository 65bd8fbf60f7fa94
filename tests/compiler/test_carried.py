"""Columns that a selection only carries along are gathered, so they add nothing to the kernels."""

import gc
import weakref

import awkward as ak
import dask_awkward as dak
import numpy as np
import pytest

import distrag
from distrag.cpu import device as cpu
from distrag.runtime.gathering import Gatherer
from tests.helpers.compare import assert_same
from tests.helpers.samples import assert_fuses

LISTS = ak.Array([[1.0, 20.0, 35.0], [], [50.0, 5.0], [3.0], [4.0, 2.0]])


@pytest.fixture
def gathers(monkeypatch):
    """How many buffers and lengths each gather has made."""
    made, gather = [], Gatherer.gather

    def counted(self, needs, positions, depth=0):
        made.extend([len(needs)] * (depth == 0))
        gather(self, needs, positions, depth)

    monkeypatch.setattr(Gatherer, "gather", counted)
    return made


def wide(columns):
    n = np.arange(len(LISTS))
    fields = {f"c{k}": LISTS + k if k % 2 else ak.mask(n * k, n != k) for k in range(columns)}
    jets = ak.zip({"pt": LISTS, **{f"f{k}": LISTS * k for k in range(columns)}})
    return ak.Array({"n": n, "jets": jets, **fields}, with_name="Event")


SKIMS = {
    "two masks": lambda e: (kept := e[e.n > 0])[ak.num(kept.jets) != 1],
    "no rows": lambda e: e[e.n > 9],
    "a new field": lambda e: ak.with_field(e, e.n * 3, "c0")[e.n != 1],
    "objects": lambda e: ak.with_field(e, e.jets[e.jets.pt > 3], "jets")[e.n != 1],
    "sorted objects": lambda e: e.jets[ak.argsort(e.jets.pt)][:, :2],
}


@pytest.mark.parametrize("name", SKIMS)
def test_carried_columns_need_no_code(name, tmp_path):
    sources = []
    for columns in (10, 30):
        ak.to_parquet(wide(columns), path := tmp_path / f"{columns}.parquet", extensionarray=False)
        with distrag.enable(fallback="raise"):
            for events in (dak.from_awkward(ak.from_parquet(path), 2), distrag.read(path)):
                skim = SKIMS[name](events)
                assert_same(SKIMS[name](ak.from_parquet(path)), skim.compute(scheduler="sync"))
            sources.append([kernel.source for kernel in distrag.explain(skim).kernels])
    assert sources[0] == sources[1] != []


def every_layout():
    rng, contents, index = np.random.default_rng(0), ak.contents, ak.index
    numbers = contents.NumpyArray(np.arange(40.0))
    bits = index.IndexU8(rng.integers(0, 256, 5).astype(np.uint8))
    starts = np.array([7, 99, 0, 7, 2, 30, 1, 1, 4, 0])
    stops = starts + np.array([3, 0, 20, 3, 1, 10, 0, 2, 9, 1])
    deep = contents.ListOffsetArray(index.IndexU32(np.arange(0, 41).astype(np.uint32) // 2), numbers)
    fields = {
        **{str(x): ak.Array(rng.integers(0, 100, 10).astype(x)) for x in ("i1", "u2", "f4", "i8")},
        "flags": ak.Array(np.arange(10, dtype=np.uint8) % 3).layout.data.view(bool),
        "text": ak.Array(["", "jet", "μ"] * 3 + ["x"]),
        "ranges": contents.ListArray(index.Index32(starts.astype("i4")), index.Index32(stops.astype("i4")), deep),
        "low": contents.BitMaskedArray(bits, numbers, True, 10, True),
        "high": contents.BitMaskedArray(bits, deep, False, 10, False),
        "bytes": contents.ByteMaskedArray(index.Index8(np.arange(10, dtype=np.int8) % 2), numbers[:10], False),
        "all": contents.UnmaskedArray(numbers[5:15]),
        "indexed": ak.Array([1, None] * 5),
        "grid": ak.Array(np.arange(20).reshape(10, 2)),
    }
    return ak.Array({name: ak.Array(x)[:10] for name, x in fields.items()})


def test_every_layout_at_any_positions(gathers):
    def takes(e, rows, maybe):
        return e[rows], e[maybe], e[rows[:0]]

    assert_fuses(takes, every_layout(), ak.Array([9, 2, 2, -1, 0, 1, 5, 8]), ak.Array([3, None, 2]))
    assert len(gathers) == 3


def test_separate_results_share_a_gather_but_no_memory(gathers):
    def columns(e):
        kept = e.n != 1
        return e.n[kept], ak.copy(e.n[kept]), *[e.jets[kept][name] for name in e.jets.fields]

    first, second, *_ = assert_fuses(columns, wide(5))
    assert len(gathers) == 1 and not np.shares_memory(first.to_numpy(), second.to_numpy())


def test_a_few_columns_are_written_by_the_kernel(gathers):
    assert_fuses(lambda e: e.jets[e.jets.pt > 3], wide(3))
    assert not gathers


def test_threads_divide_a_gather(gathers, monkeypatch):
    monkeypatch.setattr(cpu, "_GATHERED_BY_A_THREAD", 1)
    monkeypatch.setattr("distrag.runtime.devices.choose", lambda *_, **__: cpu.Cpu(lambda: 3))
    assert_fuses(lambda e, rows: e[rows], every_layout(), ak.Array([9, 2, 2, -1, 0, 1, 5, 8]))
    assert gathers


def test_a_carried_list_that_is_not_valid_is_an_error():
    events = wide(7)[["n", "jets"]]
    broken = ak.contents.ListOffsetArray(ak.index.Index64([0, 3, 2, 5, 6, 8]), events.jets.layout.content)
    with pytest.raises(ValueError, match="invalid layout in jets: a list runs from 3 to 2"):
        distrag.fuse(lambda e: e[e.n > 0])(ak.Array({"n": events.n, "jets": ak.Array(broken)}))


def test_a_gather_keeps_no_input_alive(gathers):
    skim = distrag.fuse(lambda e: e.jets[e.n > 0])
    skim(wide(7)[["n", "jets"]])
    gc.disable()
    try:
        events = wide(7)[["n", "jets"]]
        column, kept = weakref.ref(events.layout["jets"].content["f3"].data), skim(events)
        del events
        assert column() is None and len(kept) == 4 and len(gathers) == 2
    finally:
        gc.enable()
