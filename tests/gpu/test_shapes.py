"""The arithmetic of a launch: its driver, its shape, its memory and its room."""

import itertools
import subprocess
import sys
from dataclasses import replace

import pytest

from distrag.compiler.abi import STATUS
from distrag.compiler.device import Output
from distrag.demo import adl
from distrag.gpu.codegen import drivers, tuning
from distrag.gpu.codegen.kernel import GpuKernel
from distrag.gpu.codegen.tuning import BLOCK, WARP
from distrag.gpu.runtime import shapes
from distrag.gpu.runtime.appetite import Appetite
from distrag.gpu.runtime.layout import layout_for
from tests.helpers.cuda import Hopper
from tests.helpers.samples import filled, kernels_of

PLAIN = GpuKernel("", (), (), size=20, accumulates=False, table_bytes=0)
LOOP = replace(PLAIN, team_source="...", loop_depth=1, is_exact_in_teams=True)
PAIRS = replace(LOOP, loop_depth=2, table_bytes=16)
TRIPLES = replace(PAIRS, loop_depth=3)
FLAT = replace(PLAIN, is_flat=True)


def test_it_imports_without_cuda():
    modules = "codegen.drivers runtime.shapes runtime.layout runtime.appetite".split()
    script = "import sys; sys.modules.update(cupy=None, cuda=None); import " + ", ".join(
        f"distrag.gpu.{name}" for name in modules
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_adl_queries_get_the_drivers_that_were_measured():
    """Whether it is flat, its queues, and the blocks that must be resident."""
    got = {}
    for name, query in adl.QUERIES.items():
        (kernel,) = kernels_of(lambda events, query=query: filled(query(events)), adl.events(5))
        got[name] = kernel.is_flat, drivers.queues(kernel), drivers.fewest_blocks(kernel)
    assert got == {
        **dict.fromkeys(["q1", "q2", "q3"], (True, 0, 8)),
        **dict.fromkeys(["q5", "q8"], (False, 16, 4)),
        "q4": (False, 0, 8),
        "q6": (False, 32, 4),
        "q7": (False, 0, 5),
    }


def test_the_driver_goes_by_the_size_and_not_by_the_text():
    assert drivers.fewest_blocks(replace(PLAIN, source="\n" * 9999)) == drivers.fewest_blocks(PLAIN)
    assert [drivers.fewest_blocks(replace(PLAIN, size=size)) for size in (20, 200, 400, 1000)] == [8, 5, 4, 1]


@pytest.mark.parametrize(
    ("kernel", "rows", "mean", "threads", "long_list"),
    [
        (PLAIN, 1000, 5000, 1, 2**63 - 1),
        (LOOP, 1000, 23, 1, 1024),
        (LOOP, 1000, 24, 8, 8192),
        (LOOP, 1000, 2048, BLOCK, tuning.GIANT_LIST),
        (PAIRS, 10**6, 3, 1, 100),
        (PAIRS, 10**8, 3, 1, 221),
        (TRIPLES, 8192, 3, WARP, 68),
        (TRIPLES, 8193, 3, 1, 11),
        (TRIPLES, 10**8, 3, 1, 17),
        (replace(TRIPLES, is_exact_in_teams=False), 8192, 3, 1, 22),
    ],
)
def test_teams(kernel, rows, mean, threads, long_list):
    assert shapes.team_for(kernel, rows, rows * mean) == (threads, long_list)


@pytest.mark.parametrize("kernel", [PLAIN, LOOP, PAIRS, TRIPLES, FLAT, replace(PAIRS, table_bytes=400)])
def test_every_grid_covers_its_rows_and_fits_the_gpu(kernel):
    sizes = (1, 31, 257, 8193, 10**6 + 1, 2**31 + 5, 2**39)
    for rows, mean, output_bytes in itertools.product(sizes, (0, 3, 20, 3000), (0, 8 * tuning.SHARED_WORDS)):
        grid = shapes.grid_for(kernel, Hopper(), rows, rows * mean, output_bytes)
        assert 0 < grid.blocks < 2**31
        assert grid.blocks * (BLOCK // WARP) * grid.stretch >= rows
        assert grid.stretch % WARP == 0 and grid.stretch <= 2**16
        assert grid.shared_items == 0 or (grid.shared_items > 0 and grid.shared_items % 2 == 1)
        tables = grid.shared_items * BLOCK * kernel.table_bytes
        assert output_bytes + tables <= grid.shared_bytes <= max(Hopper().shared_rooms())


def test_blocks_give_way_to_longer_tables():
    grids = [shapes.grid_for(PAIRS, Hopper(), 10**7, mean * 10**7, 0) for mean in (1, 4, 7, 20)]
    assert [(grid.blocks // 132, grid.shared_items) for grid in grids] == [(4, 11), (3, 15), (2, 23), (8, 0)]


def test_teams_and_operators_do_not_compile_the_function_for_rows():
    assert shapes.grid_for(PAIRS, None, 1000, 30_000, 0).blocks == 32
    assert shapes.grid_for(PLAIN, None, 1000, 0, 0).blocks == 4


def test_deferred_rows_get_warps_only_if_they_are_many_and_short():
    assert shapes.for_deferred(shapes.Team(1, 17), 1025) == (WARP, 129)
    assert shapes.for_deferred(shapes.Team(1, 17), 1023) == (BLOCK, 1023)
    assert shapes.for_deferred(shapes.Team(1, 1024), 1025) == (BLOCK, 1025)


OUTPUTS = [
    Output("float64", "add", 102),
    Output("int64", "set", 50),
    Output("int64", "maximum", 1),
    Output("float64", "add", 5000),
    Output("float64", "add", 0),
    Output("float64", "minimum", 4000),
    Output("int64", "add", 40_000),
]


def are_disjoint(ranges):
    ranges = sorted(filter(len, ranges), key=lambda each: each.start)
    return all(a.stop <= b.start for a, b in itertools.pairwise(ranges))


@pytest.mark.parametrize(("writers", "share"), list(itertools.product((1, 20_000, 10**9), (True, False))))
def test_outputs_do_not_overlap(writers, share):
    layout = layout_for(OUTPUTS, 3, writers, share)
    assert set(layout.cells) == {0, 2, 3, 4, 5}
    shared = {k: cells for k, cells in layout.cells.items() if cells.place >= 0}
    assert set(shared) >= {0, 2} if share else not any(cells.size for cells in shared.values())
    in_block = [range(8 * x.place, 8 * (x.place + (x.size << x.lanes))) for x in shared.values()]
    assert are_disjoint(in_block) and all(each.stop <= layout.shared_bytes for each in in_block)

    assert layout.copies == {1: 0, 20_000: 64, 10**9: 64}[writers]
    written = [range(3 * STATUS.size)]
    for k, cells in layout.cells.items():
        starts = {cells.data + 8 * cells.stride * copy for copy in range(cells.copy_mask + 1)} | {8 * layout.places[k]}
        written += [range(start, start + 8 * cells.size) for start in starts]
        assert layout.places[k] + cells.size <= layout.header
    assert are_disjoint(written) and all(each.stop <= layout.total_bytes for each in written)


def test_room_follows_the_last_launch():
    appetite = Appetite(PAIRS)
    assert (appetite.deferred_rows(10), appetite.scratch_bytes(10, 30)) == (10, 1280)
    assert (appetite.deferred_rows(10**7), appetite.scratch_bytes(10**7, 0)) == (1 << 18, 16 << 20)
    appetite.deferred_share, appetite.scratch_for_each_row = 0.5, 16
    assert (appetite.deferred_rows(10**7), appetite.scratch_bytes(10**7, 0)) == (6_250_000, 200_000_000)
    assert appetite.scratch_bytes(10**9, 0) == tuning.MOST_GUESSED_SCRATCH
    assert (Appetite(PLAIN).deferred_rows(10), Appetite(PLAIN).scratch_bytes(10, 30)) == (0, 0)
