"""Every driver, and all that follows up a launch, on a stand-in for the GPU."""

import gc

import awkward as ak
import hist
import numpy as np
import pytest

import distrag
from distrag.compiler.device import Output
from distrag.gpu.codegen import tuning
from tests.helpers.cuda import TOTAL_BYTES, memory, stand_in
from tests.helpers.samples import assert_fuses


@pytest.fixture
def gpu():
    with stand_in() as found:
        yield found


def lists_of(counts, seed=0):
    """Whole numbers, so that sums are exact and extremes tie."""
    return ak.unflatten(np.random.default_rng(seed).integers(0, 100, sum(counts)).astype(np.float64), counts)


SHORT = np.random.default_rng(0).poisson(3, 700).tolist()


def drivers(gpu):
    """What has run since the last question, apart from the kernels that set up and merge outputs."""
    names = []
    for name, macros, *_ in gpu.launched:
        if name == "run_teams":
            names.append(f"teams of {macros['TEAM'] or 'all'}")
        elif name == "run_rows":
            names.append(next((x.lower() for x in ("IS_FLAT", "BY_ITEMS", "QUEUES") if macros[x]), "rows"))
        elif macros:
            names.append(name)
    gpu.launched.clear()
    return names


def highest(x):
    return ak.max(x, axis=1), ak.argmin(x, axis=1)


def totals(x):
    return ak.sum(ak.max(x, axis=1)), hist.Hist.new.Reg(10, 0, 50).Int64().fill(ak.drop_none(ak.min(x, axis=1)))


def of_items(x):
    return ak.min(x, mask_identity=False), ak.sum(ak.values_astype(x, np.int64) * 2**33 - 2**39)


def closest(x, n=2):
    roots = sum(ak.unzip(ak.combinations(np.sqrt(x), n)))
    return ak.argmin(abs(roots - 11), axis=1)


@pytest.mark.parametrize(
    ("function", "counts", "wanted"),
    [
        (highest, SHORT, ["rows"]),
        (totals, SHORT, ["rows"]),
        (of_items, SHORT, ["is_flat"]),
        (lambda x: ak.sum(x * ak.num(x)), SHORT, ["by_items"]),
        (closest, [*SHORT * 3, 40], ["queues"]),
        (highest, [30, 0, 70] * 20, ["teams of 8"]),
        (highest, [3000, 2500], ["teams of 256"]),
        (highest, [*SHORT, 1500, 1025], ["rows", "teams of 256"]),
        (lambda x: x[x > 50], SHORT, ["rows", "sum_stretches", "scan_stretches", "rows"]),
    ],
)
def test_drivers(gpu, function, counts, wanted):
    assert_fuses(function, lists_of(counts))
    assert drivers(gpu) == wanted


def test_many_long_rows_get_a_warp_each(gpu, monkeypatch):
    monkeypatch.setattr(tuning, "ROWS_FOR_WARPS", 10)
    assert_fuses(highest, lists_of([0] * 11 + [300, 30_000]))
    assert drivers(gpu) == ["teams of 32", "teams of 256"]


def test_few_rows_of_deep_loops_get_a_warp_each(gpu):
    assert_fuses(lambda x: closest(x, 3), lists_of(SHORT[:40]))
    assert drivers(gpu) == ["teams of 32"]


def test_a_giant_row_gets_the_whole_grid(gpu, monkeypatch):
    monkeypatch.setattr(tuning, "GIANT_LIST", 2000)
    assert_fuses(highest, lists_of([*SHORT, 2001, 2000]))
    assert drivers(gpu) == ["rows", "teams of 256", "teams of all"]


def test_too_many_deferred_rows_repeat_the_launch_but_only_the_first_time(gpu, monkeypatch):
    monkeypatch.setattr(tuning, "FIRST_DEFERRED_ROWS", 2)
    x = lists_of([1100, *[1] * 100] * 5)
    assert_fuses(totals, x)
    assert drivers(gpu) == ["rows", "rows", "teams of 256"]
    assert_fuses(totals, x)
    assert drivers(gpu) == ["rows", "teams of 256"]


def test_too_little_scratch_repeats_the_launch_but_only_the_first_time(gpu, monkeypatch):
    monkeypatch.setattr(tuning, "FIRST_SCRATCH", 64)
    x = lists_of([*SHORT, 90, 80, 99])
    assert_fuses(closest, x)
    assert drivers(gpu) == ["queues", "queues"]
    assert_fuses(closest, x)
    assert drivers(gpu) == ["queues"]


def test_tables_in_shared_memory_may_take_more_than_48_kb(gpu):
    assert_fuses(closest, lists_of([9, 12, 7, 10] * 80 + [30, 60]))
    ((*_, shared_bytes),) = [each for each in gpu.launched if each.name == "run_rows"]
    assert shared_bytes > 48 * 1024


@pytest.mark.parametrize(("bins", "merges"), [(50, []), (5000, ["merge_add_int64"]), (50_000, [])])
def test_outputs_in_shared_memory_in_copies_and_alone(gpu, monkeypatch, bins, merges):
    monkeypatch.setattr(tuning, "WRITERS_FOR_EACH_COPY", 32)
    x = ak.Array(np.random.default_rng(0).integers(0, bins, 1000))
    assert_fuses(lambda x: hist.Hist.new.Integer(0, bins).Int64().fill(x), x)
    assert [each.name for each in gpu.launched if each.name.startswith("merge")] == merges


def test_extremes_start_from_their_identity_in_every_copy(gpu, monkeypatch):
    monkeypatch.setattr(tuning, "WRITERS_FOR_EACH_COPY", 32)
    assert_fuses(lambda x: ak.min(ak.max(x, axis=1)), lists_of([40] * 50))
    assert [each.name for each in gpu.launched if "float64" in each.name] == ["merge_minimum_float64"]


def test_a_large_state_is_passed_in_memory(gpu, monkeypatch):
    monkeypatch.setattr(tuning, "LARGEST_STATE", 100)
    assert_fuses(highest, lists_of([*SHORT, 1500]))
    assert [(x.name, x.macros["STATE_IN_MEMORY"]) for x in gpu.launched if x.macros] == [
        ("run_rows", 1),
        ("run_teams", 1),
    ]


def test_the_earliest_error_comes_with_its_details(gpu):
    with pytest.raises(IndexError, match=r"index -3 of a list of length 2 \(in row 300\)"):
        distrag.fuse(lambda x: x[:, -3])(lists_of([3] * 300 + [2, 1, 0] * 100))


def test_an_untidy_row_repeats_the_launch_with_another_kernel(gpu):
    x = lists_of(SHORT)
    assert_fuses(lambda x, y: ak.sum(x * y), x, lists_of([5, *SHORT], seed=1)[1:])
    assert drivers(gpu) == ["is_flat", "by_items"]


def test_a_cached_call_waits_once_and_keeps_no_memory(gpu):
    call, x = distrag.fuse(lambda x: ak.sum(ak.max(x, axis=1))), lists_of(SHORT)
    call(x)
    gc.collect()
    waits, in_use = gpu.stream.waits, set(memory.in_use)
    assert call(x) == ak.sum(ak.max(x, axis=1))
    assert gpu.stream.waits == waits + 1
    assert set(memory.in_use) <= in_use


def test_stages_that_overlap_each_get_their_own_outputs(gpu):
    device = gpu.device.Gpu()
    first, second = (device.execute([Output("int64", kind, 3)], []) for kind in ("multiply", "add"))
    assert first.wait() == second.wait() == []
    assert first.on_host(0).tolist() == device.download(first.array(0)).tolist() == [1, 1, 1]
    assert second.on_host(0).tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("op", "wanted"),
    [("scan", [0, 5, 7, 12, 13]), ("argsort", [3, 1, 0, 2]), ("unique", [1, 2, 5]), ("firsts", [3, 1, 0])],
)
def test_primitives(gpu, op, wanted):
    device = gpu.device.Gpu()
    assert device.download(device.primitive(op, device.upload(np.array([5, 2, 5, 1])))).tolist() == wanted


@pytest.mark.parametrize("length", [0, 1, 127, 128, 1023, 1024, 3072, 7001])
def test_a_scan_carries_its_totals_across_warps_and_blocks(gpu, monkeypatch, length):
    monkeypatch.setattr("distrag.gpu.runtime.scans.MOST_SCANNING_BLOCKS", 3)
    device, counts = gpu.device.Gpu(), np.random.default_rng(0).integers(0, 2**40, length)
    assert device.download(device.primitive("scan", device.upload(counts))).tolist() == [0, *counts.cumsum()]


@pytest.mark.parametrize("pinned", [False, True])
def test_large_arrays_arrive_whole(gpu, pinned):
    count = 2 * tuning.TRANSFER_BYTES // 8 + 3
    values = np.frombuffer(memory.Pinned(8 * count), np.int64) if pinned else np.empty(count, np.int64)
    values[:] = np.arange(count)
    assert np.array_equal(gpu.transfer.to_device(values).get(), values)
    assert gpu.transfer._copiers.cache_info().currsize == (not pinned)


def test_the_pool_is_emptied_only_when_its_budget_changes(gpu):
    assert gpu.memory.default_budget() == 0.8 * TOTAL_BYTES
    for budget in (1000, 1000, 500):
        gpu.memory.within(budget)
    assert (gpu.memory.pool().limit, gpu.memory.pool().emptied) == (500, 2)
