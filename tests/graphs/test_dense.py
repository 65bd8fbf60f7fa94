"""Regular results as Dask arrays, and through DLPack."""

import awkward as ak
import dask
import dask_awkward as dak
import numpy as np
import pytest
from distributed import Client

import distrag
from distrag.demo import adl

EVENTS = adl.events(90)


@pytest.fixture(autouse=True)
def enabled():
    with distrag.enable(fallback="raise"):
        yield


def padded(events):
    return ak.fill_none(ak.pad_none(events.Jet_pt * 2, 4, clip=True), np.float32(0))


def test_a_regular_result_has_a_known_shape():
    matrix, want = dak.to_dask_array(padded(dak.from_awkward(EVENTS, 3))), padded(EVENTS).to_numpy()
    assert (matrix.chunks, matrix.dtype) == (((30, 30, 30), (4,)), want.dtype)
    assert not any("pad-none" in name for name in matrix.dask.layers)
    np.testing.assert_array_equal(matrix[25:65, 1:].compute(), want[25:65, 1:])
    np.testing.assert_allclose((matrix.T @ matrix).compute(), want.T @ want, rtol=1e-5)


@pytest.mark.parametrize("optimize_graph", [True, False])
@pytest.mark.parametrize(
    ("function", "chunks"),
    [
        (lambda e: e.MET_pt[e.MET_pt > 20], "((nan, nan, nan),)"),
        (lambda e: padded(e)[e.MET_pt > 110], "((nan, nan, nan), (4,))"),
        (lambda e: ak.from_regular(padded(e)), "((30, 30, 30), (nan,))"),
        (lambda e: padded(e)[:, np.newaxis, :2], "((30, 30, 30), (1,), (2,))"),
        (lambda e: ak.firsts(e.Jet_pt), "((30, 30, 30),)"),
    ],
)
def test_shapes(function, chunks, optimize_graph):
    array = function(dak.from_awkward(EVENTS, 3)).to_dask_array(dtype=np.float64, optimize_graph=optimize_graph)
    got = array.compute()
    assert (str(array.chunks), got.dtype) == (chunks, np.float64)
    assert got.tolist() == function(EVENTS).to_list()


def test_what_is_not_a_block_of_numbers():
    events = dak.from_awkward(EVENTS, 3)
    with pytest.raises(TypeError, match="a Dask array holds numbers"):
        events.to_dask_array()
    with pytest.raises(ValueError, match="lengths are not regular"):
        events.Jet_pt.to_dask_array().compute()


def test_results_that_read_other_columns_of_the_same_file(tmp_path):
    ak.to_parquet(EVENTS, tmp_path / "events.parquet")
    events = dak.from_parquet(tmp_path / "events.parquet")
    pt, phi = ((x - ak.max(x)).to_dask_array() for x in (events.MET_pt, events.MET_phi))
    for got, x in zip(dask.compute(pt, phi), (EVENTS.MET_pt, EVENTS.MET_phi), strict=True):
        np.testing.assert_array_equal(got, (x - ak.max(x)).to_numpy())


def test_on_a_cluster_and_back():
    with Client(processes=False, n_workers=2, host="tcp://127.0.0.1", dashboard_address="127.0.0.1:0"):
        for events in (dak.from_awkward(EVENTS, 3), dak.from_awkward(EVENTS, 3).persist()):
            totals = dak.from_dask_array(padded(events).to_dask_array().max(axis=1))
            assert (totals + events.MET_pt).compute().to_list() == (ak.max(padded(EVENTS), 1) + EVENTS.MET_pt).to_list()


def test_dlpack():
    result = distrag.fuse(padded)(EVENTS)
    exported = np.from_dlpack(result)
    np.testing.assert_array_equal(exported, padded(EVENTS).to_numpy())
    assert np.shares_memory(exported, result.to_numpy())
    for irregular in (lambda e: e.Jet_pt * 2, lambda e: ak.firsts(e.Jet_pt)):
        with pytest.raises(BufferError, match="lists of equal length with none missing"):
            np.from_dlpack(distrag.fuse(irregular)(EVENTS))


@pytest.mark.gpu
def test_dlpack_on_a_gpu():
    import cupy as cp

    result = distrag.fuse(padded)(ak.to_backend(EVENTS, "cuda"))
    exported = cp.from_dlpack(result)
    assert result.__dlpack_device__() == (2, 0)
    assert exported.data.ptr == ak.to_cupy(result).data.ptr
    np.testing.assert_array_equal(exported.get(), padded(EVENTS).to_numpy())


@pytest.mark.gpu
def test_on_to_cupy():
    import cupy as cp

    got = padded(dak.from_awkward(EVENTS, 3)).to_dask_array().to_backend("cupy").max(axis=0).compute()
    assert isinstance(got, cp.ndarray)
    np.testing.assert_array_equal(got.get(), padded(EVENTS).to_numpy().max(axis=0))
