"""The GPU's source compiles. NVRTC needs no GPU."""

import awkward as ak
import pytest

import distrag
from distrag.demo import adl
from distrag.gpu.codegen import drivers
from distrag.partition.decoding import blocks
from tests.helpers.queries import on_long_lists
from tests.helpers.samples import filled, kernels_of, sample

nvrtc = pytest.importorskip("distrag.gpu.codegen.nvrtc", reason="NVRTC is not installed", exc_type=ImportError)


@pytest.mark.parametrize(
    ("function", "events"),
    [(lambda e: [filled(query(e)) for query in adl.QUERIES.values()], adl.events(5)), (on_long_lists, sample().x)],
    ids=["adl", "long lists"],
)
def test_kernels_compile(function, events):
    kernels = kernels_of(function, events)
    assert any(kernel.team_source for kernel in kernels)
    for kernel in kernels:
        assert nvrtc.compile_source(drivers.rows_source(kernel), "sm_90", "ltoir")
        for team in (8, drivers.GRID) if kernel.team_source else ():
            assert nvrtc.compile_source(drivers.teams_source(kernel, team), "sm_90", "ltoir")


def test_scanning_and_merging_compile():
    assert b"scan_stretches" in nvrtc.compile_source(drivers.scan_source(), "sm_80", "cubin")
    assert b"merge_add_float64" in nvrtc.compile_source(drivers.cells_source(), "sm_80", "cubin")


def test_a_constant_is_not_in_the_source():
    sources = [kernels_of(lambda x, cut=cut: ak.sum(x > cut), sample().x)[0].source for cut in (0.125, 77.5)]
    assert sources[0] == sources[1]
    assert distrag.fuse(lambda x: ak.sum(x > 77.5))(sample().x) == 0


def test_the_decoders_compile():
    assert b"decode_blocks" in nvrtc.compile_source(blocks.source("zstd.h", "device.cuh"), "sm_80", "cubin")
