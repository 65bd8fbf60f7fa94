"""Kernels are specialised for tidy rows, and any other row must still get the right answer or error."""

import pickle

import awkward as ak
import hist
import numpy as np
import pytest
from awkward import contents, index

import distrag
from distrag.compiler.launch import Launch
from distrag.cpu import blocks
from tests.helpers.samples import as_on_gpu, assert_fuses, kernels_of, program_of

RNG = np.random.default_rng(5)
COUNTS = np.concatenate([RNG.poisson(3, 3000), [0, 31, 32, 33, 64, 65, 700, 0]])
OFFSETS = np.concatenate([[0], np.cumsum(COUNTS)])
X, Y = RNG.uniform(-20, 220, (2, OFFSETS[-1] + 9)).astype(np.float32)


def ragged(offsets, values):
    return ak.Array(contents.ListOffsetArray(index.Index(np.array(offsets)), contents.NumpyArray(values)))


def gapped(values):
    starts, stops = index.Index(OFFSETS[:-1] + (COUNTS > 0)), index.Index(OFFSETS[1:].copy())
    return ak.Array(contents.ListArray(starts, stops, contents.NumpyArray(values)))


def histogram(values, weight=None):
    return hist.Hist.new.Reg(37, 0, 200).Weight().fill(values, weight=weight)


def over_items(x, y):
    kept = y > 90
    return histogram(ak.flatten(x[kept]), ak.flatten(y[kept] // 8)), ak.max(x - y), ak.sum(x < y)


def item_by_item(x, y):
    return x * y, ak.flatten(y)


def over_rows(x, y):
    a, b = ak.unzip(ak.cartesian([x, y], nested=True))
    lonely = (x > 100) & ak.all(abs(a - b) % 50 > 1, axis=2)
    counts = ak.sum(y > 40, axis=1)
    return x[lonely], x - y, histogram(counts[ak.any(x > 30, axis=1)]), ak.argmax(x * y, axis=1), ak.all(x > 0, axis=1)


@pytest.fixture(autouse=True, params=["own source", "the GPU's source"])
def source(request, monkeypatch):
    """The host's compiler can also run what a GPU gives to one thread for each row."""
    if request.param != "own source":
        monkeypatch.setattr(blocks, "builder", lambda *_: as_on_gpu)


@pytest.fixture
def repeats(monkeypatch):
    """The launches that were made with the kernel that assumes nothing."""
    seen, kernel = [], Launch.kernel

    def noting(launch, build, assumes_tidy):
        seen.extend([] if assumes_tidy else [launch])
        return kernel(launch, build, assumes_tidy)

    monkeypatch.setattr(Launch, "kernel", noting)
    return seen


TIDY = {
    "own offsets": lambda values: ragged(OFFSETS, values),
    "32-bit offsets": lambda values: ragged(OFFSETS.astype(np.int32), values),
    "not from zero": lambda values: ragged(OFFSETS + 9, values),
    "a slice": lambda values: ragged(OFFSETS, values)[1500:-3],
    "gaps": gapped,
    "out of order": lambda values: ragged(OFFSETS, values)[::-3],
    "only empty lists": lambda values: ragged([4, 4, 4], values),
    "one list": lambda values: ragged([2, 900], values),
}


@pytest.mark.parametrize("function", [over_items, item_by_item, over_rows])
@pytest.mark.parametrize("layout", TIDY)
def test_equal_offsets_need_one_launch(layout, function, repeats):
    assert_fuses(function, TIDY[layout](X), TIDY[layout](Y))
    assert not repeats


@pytest.mark.parametrize("function", [over_items, item_by_item, over_rows])
def test_equal_lengths_at_other_places(function, repeats):
    assert_fuses(function, ragged(OFFSETS, X), ragged(OFFSETS + 9, Y))
    assert repeats


def test_only_the_first_start_differs():
    with pytest.raises(ValueError, match=r"lengths 3 and 2 differ \(in row 0\)"):
        distrag.fuse(lambda x, y: ak.sum(x + y))(ragged([0, 3, 5], X), ragged([1, 3, 5], Y))


def test_lengths_that_agree_only_where_they_must():
    def function(x, y):
        same = ak.num(x) == ak.num(y)
        return ak.sum(x[same] > y[same]), x[same] + y[same]

    assert_fuses(function, ragged(OFFSETS, X), ak.unflatten(Y[: OFFSETS[-1]], COUNTS[::-1]))


@pytest.mark.parametrize("function", [over_items, item_by_item, over_rows])
@pytest.mark.parametrize(("place", "offset"), [(2000, 0), (2000, 2**32 + 6000), (2000, -(2**62)), (-1, len(X) + 1)])
def test_invalid_offsets_that_are_equal(function, place, offset):
    offsets = OFFSETS.copy()
    offsets[place] = offset
    with pytest.raises(ValueError, match=rf"invalid layout.*\(in row {place % len(offsets) - 1}\)") as raised:
        distrag.fuse(function)(ragged(offsets, X), ragged(offsets, Y))
    assert raised.value.__context__ is None


def test_one_content_is_too_short():
    with pytest.raises(ValueError, match="invalid layout"):
        distrag.fuse(over_items)(ragged(OFFSETS, X), ragged(OFFSETS, Y[:5000]))


def test_offsets_that_change_between_calls(repeats):
    x, y = ragged(OFFSETS, X), ragged(OFFSETS, Y)
    for _ in range(3):
        assert_fuses(over_items, x, y)
    assert not repeats
    y.layout.offsets.data[:] += 1
    assert_fuses(over_items, x, y)
    assert len(repeats) == 2  # `ak.max` may give None, and so is a pause with its own launch


def test_loops_over_items_are_flat_unless_they_need_the_row():
    x, y = ragged(OFFSETS, X), ragged(OFFSETS, Y)
    needing = [
        lambda x, y: ak.sum(x * ak.num(y)),
        lambda x, y: ak.sum(ak.local_index(x) * y),
        lambda x, y: ak.sum(x[:, 1:] > 9),
    ]
    assert [kernel.is_flat for kernel in kernels_of(over_items, x, y)] == [True]
    assert not any(kernel.is_flat for function in needing for kernel in kernels_of(function, x, y))
    assert not kernels_of(over_items, gapped(X), gapped(Y))[0].is_flat


def test_an_error_beside_a_flat_loop():
    with pytest.raises(IndexError, match=rf"in row {np.argmin(COUNTS)}\)"):
        distrag.fuse(lambda x: (ak.sum(x), x[:, 0]))(ragged(OFFSETS, X))


def test_checks_and_writes_stay_with_their_rows():
    x = ak.Array([[1, 2, 3], [], [4, -1]])
    assert_fuses(lambda x: ak.ravel(ak.full_like(x, 7)), x)
    with pytest.raises(ValueError, match=r"negative integer powers.*in row 2\)"):
        distrag.fuse(lambda x: ak.sum(x**x))(x)


def test_a_function_of_concatenated_lists_is_written_once():
    def function(x, y):
        return ak.max(ak.concatenate([np.sin(x) * 2 + 9, np.sin(y) * 3 + 9], axis=1), axis=1)

    arrays = ragged(OFFSETS, X), ragged(OFFSETS, Y)[::-1]
    assert_fuses(function, *arrays)
    assert [kernel.source.count("op::sin(") for kernel in kernels_of(function, *arrays)] == [1]


def test_the_general_kernel_can_be_built_in_another_process():
    arrays = ragged(OFFSETS, X), ragged(OFFSETS, Y)
    program = program_of(over_items, *arrays)
    (here,), (there,) = (each.stages[0].launches for each in (program, pickle.loads(pickle.dumps(program))))
    general = there.kernel(as_on_gpu, assumes_tidy=False).source
    assert general == here.kernel(as_on_gpu, assumes_tidy=False).source != here.kernel(as_on_gpu).source
