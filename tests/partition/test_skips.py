"""Skipped rows belong to the collection, not to a column or a computation."""

import warnings

import awkward as ak
import dask
import hist.dask
import numpy as np
import pytest
from distributed import Client

import distrag
from distrag.partition import table
from distrag.partition.storage import UnreadableFileError
from tests.helpers import files
from tests.helpers.columns import total, write

pytestmark = pytest.mark.filterwarnings("ignore:skipped")
ROWS = np.arange(4000.0)
GOOD = ROWS[np.r_[0:1000, 2000:4000]]


@pytest.fixture(autouse=True)
def enabled():
    with distrag.enable(fallback="raise"):
        yield


@pytest.fixture(scope="module")
def one_worker(device):
    with distrag.cluster(gpus=int(device == "gpu"), workers=1) as cluster:
        yield cluster


@pytest.fixture(params=["threads", "cluster"])
def scheduler(request):
    if request.param == "threads":
        yield None
    else:
        with Client(request.getfixturevalue("one_worker")) as client:
            yield client


@pytest.fixture
def damaged(tmp_path):
    """Rows 1,000 to 2,000 of `x` cannot be read. `row` is whole."""
    path = write(tmp_path / "n=1/damaged.root", codec="zlib", row=ROWS, x=ROWS)
    files.overwrite(path, files.basket_payload(path, "x", 1)[0] + 100, bytes(64))
    return path


def ranges():
    return [(each.start, each.stop) for each in distrag.report().skipped]


@pytest.mark.parametrize("keep", [lambda events: events, distrag.persist], ids=["files", "persisted"])
def test_later_computations_leave_them_out(damaged, scheduler, keep):
    events = keep(distrag.read(damaged, on_error="skip"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert total(events) == ak.sum(events.row).compute() == GOOD.sum()
    assert not any("earlier" in str(each.message) for each in caught)
    assert ranges() == [(1000, 2000)]
    assert ak.num(events, axis=0).compute() == 3000
    assert ak.sum(distrag.read(damaged, on_error="skip").row).compute() == ROWS.sum()


@pytest.mark.parametrize("keep", [lambda events: events, distrag.persist], ids=["files", "persisted"])
def test_damage_that_is_found_after_results_were_returned(damaged, scheduler, keep):
    events = keep(distrag.read(damaged, on_error="skip"))
    weights = ak.sum(events.row)
    assert weights.compute() == ROWS.sum()
    with pytest.warns(UserWarning, match=r"rows 1,000 to 2,000 of .*damaged\.root only now: .*earlier"):
        total(events)
    assert weights.compute() == GOOD.sum()


def test_results_that_dask_plans_apart(damaged, scheduler):
    events = distrag.read(damaged, on_error="skip")
    both = {"weights": ak.sum(events.row), "total": ak.sum(events.x)}
    found = scheduler.compute(both).result() if scheduler else dask.delayed(both).compute()
    assert found == dict.fromkeys(both, GOOD.sum())


def test_a_plan_that_is_only_explained_skips_nothing(damaged):
    events = distrag.read(damaged, on_error="skip")
    distrag.explain(ak.sum(events.x))
    assert ak.sum(events.row).compute() == ROWS.sum()


def test_with_distrag_disabled(damaged, scheduler):
    events = distrag.read(damaged, on_error="skip")
    kept = distrag.persist(events)
    assert ak.sum(kept.row).compute() == ROWS.sum()
    distrag.disable()
    weights, filled = dask.compute(ak.sum(events.row), hist.dask.Hist.new.Reg(1, 0, 4000).Double().fill(events.x))
    assert (weights, filled.sum()) == (GOOD.sum(), 3000)
    assert ak.sum(events.row).compute() == GOOD.sum()
    assert distrag.compute(ak.sum(kept.row)) == (GOOD.sum(),)


@pytest.mark.parametrize("step", [None, 700])
def test_one_computation_leaves_the_same_rows_out_of_all_its_results(damaged, small_chunks, step):
    events = distrag.read(damaged, on_error="skip", step_size=step)
    filled = hist.dask.Hist.new.Reg(4, 0, 4000).Double().fill(events.x)
    above = events.row[events.row > ak.mean(events.row)]
    results = dask.compute(filled, ak.sum(events.row), above, ak.local_index(events.row, axis=0))
    assert results[0].values().tolist() == [1000, 0, 1000, 1000]
    assert [results[1], results[2].tolist(), len(results[3])] == [GOOD.sum(), GOOD[GOOD.mean() < GOOD].tolist(), 3000]
    assert total(distrag.read(distrag.report().skipped, on_error="skip")) == 0
    assert sum(stop - start for start, stop in ranges()) == 1000


@pytest.mark.parametrize("step", [None, 700])
@pytest.mark.parametrize(
    "where",
    [np.s_[1:], np.s_[:1500], np.s_[500:2500:7], np.s_[-2500:], np.s_[::-3], 1500, -2500, [5, 1500, -1]],
    ids=str,
)
def test_slices_count_only_the_rows_that_are_kept(damaged, step, where):
    events = distrag.read(damaged, on_error="skip", step_size=step)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*earlier")
        taken, summed = dask.compute(events.row[where], ak.sum(events.x))
    assert (np.asarray(taken).tolist(), summed) == (GOOD[where].tolist(), GOOD.sum())


def test_slices_of_slices_and_single_rows(damaged, scheduler):
    events = distrag.read(damaged, on_error="skip", step_size=500)
    part = events[100:][:-100]
    lazy = [ak.sum(part.row * part.x), ak.num(part, axis=0), part[1200], (events.row[1:] - events.row[:-1])[999]]
    good = GOOD[100:-100]
    for _ in range(2):
        summed, count, row, step = dask.compute(*lazy)
        assert (summed, count, row.tolist(), step) == ((good**2).sum(), 2800, {"row": 2300, "x": 2300}, 1001)


@pytest.mark.parametrize("how", ["divisions", "repartition"])
def test_divisions_that_were_counted_earlier_do_not_give_the_count(damaged, how):
    events = distrag.read(damaged, on_error="skip", step_size=1000)
    events = events.repartition(rows_per_partition=1500) if how == "repartition" else events
    events.eager_compute_divisions()
    assert dask.compute(ak.num(events, axis=0), ak.sum(events.x)) == (3000, GOOD.sum())


def test_a_future_cannot_start_again(damaged, one_worker):
    with Client(one_worker) as client:
        events = distrag.read(damaged, on_error="skip", step_size=500)
        lazy = ak.sum(events.x[500:])
        with pytest.raises(OSError, match=r"count of rows.*damaged\.root.*compute again"):
            client.compute(lazy).result()
        assert client.compute(lazy).result() == GOOD[500:].sum()


def test_a_future_that_is_still_held_does_not_answer_for_later_computations(damaged, one_worker):
    with Client(one_worker) as client:
        events = distrag.read(damaged, on_error="skip", step_size=500)
        weights, filled = ak.sum(events.row), hist.dask.Hist.new.Reg(1, 0, 4000).Double().fill(events.row)
        held = client.compute([weights, filled])
        assert held[0].result() == ROWS.sum()
        total(events)
        for results in (dask.compute(weights, filled), client.gather(client.compute([weights, filled]))):
            assert (results[0], results[1].sum(), distrag.report().events) == (GOOD.sum(), 3000, 3000)


def test_what_was_built_on_an_outdated_count_says_so(damaged):
    events = distrag.read(damaged, on_error="skip", step_size=1000)
    with pytest.raises(ValueError, match="build it again"):
        dask.compute(events.row * ROWS, ak.sum(events.x))
    assert (events.row * GOOD).compute().tolist() == (GOOD * GOOD).tolist()


def test_a_server_that_fails_in_the_second_pass_only(tmp_path, monkeypatch):
    events = distrag.read(write(tmp_path / "a.root", x=ROWS), on_error="skip", step_size=1000)
    seen, load = set(), table.load

    def failing(parts, *rest):
        rows = {row for _, start, stop in parts for row in range(start, stop, 1000)}
        if 1000 in rows & seen:
            raise UnreadableFileError("a.root timed out")
        seen.update(rows)
        return load(parts, *rest)

    monkeypatch.setattr(table, "load", failing)
    mean, centred = dask.compute(mean := ak.mean(events.x), ak.sum(events.x - mean))
    assert (mean, centred) == pytest.approx((GOOD.mean(), 0), abs=1e-6)
    assert ranges() == [(1000, 2000)]


def test_a_second_try_keeps_the_folders_keys(tmp_path, damaged):
    total(distrag.read(tmp_path, on_error="skip"))
    again = distrag.read(distrag.report().skipped)
    assert ak.sum(again.n).compute() == 1000
