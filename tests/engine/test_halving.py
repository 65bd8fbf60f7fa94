"""Partitions that do not fit in memory are run in chunks, where the analysis allows it."""

import random
from functools import partial

import awkward as ak
import dask
import dask_awkward as dak
import hist.dask
import numpy as np
import pytest

import distrag
from distrag.columns import rows
from distrag.columns.schema import Schema
from distrag.engine.halving import run_chunk
from distrag.engine.place import Place
from distrag.graphs.dask_adapter import LayerCall, LayerInput
from distrag.graphs.layer_query import LayerQuery, Subgraph
from distrag.runtime import executor
from distrag.settings import current
from tests.helpers import files
from tests.helpers.compare import assert_same
from tests.helpers.generators.layouts import random_inputs
from tests.helpers.generators.programs import quietly, random_program, run_steps
from tests.helpers.generators.verdicts import difference
from tests.helpers.samples import filled


@pytest.fixture
def room(monkeypatch):
    """Memory for `room.rows` rows at a time. `room.runs` has the rows of each run that fitted."""
    real = executor.run

    def run(routine, inputs, *rest):
        length = max(x.length if hasattr(x, "arrays") else len(x) for x in inputs.values())
        if length > run.rows:
            raise MemoryError
        run.runs.append(length)
        return real(routine, inputs, *rest)

    run.rows, run.runs = 10**9, []
    monkeypatch.setattr(executor, "run", run)
    return run


def analysis(events):
    hard = events.Jet_pt[events.Jet_pt > 40]
    return {
        "histogram": filled(ak.flatten(hard), isinstance(events, dak.Array)),
        "mean": ak.mean(events.Jet_eta),
        "where": ak.argmax(events.met),
        "skim": ak.zip({"row": events.row, "pairs": ak.combinations(hard, 2), "first": ak.firsts(hard)}, depth_limit=1),
    }


@pytest.mark.parametrize("source", ["memory", "files", "persisted"])
def test_halves_give_the_same_results(tmp_path, room, source):
    paths, expected = files.write_several(tmp_path, [700])
    room.rows = 100
    with distrag.enable(fallback="raise"):
        events = dak.from_awkward(expected, 2) if source == "memory" else distrag.read(paths, step_size=400)
        events = distrag.persist(events) if source == "persisted" else events
        assert_same(analysis(expected), dask.compute(analysis(events))[0])
    assert sum(room.runs) == distrag.report().events == 700


def test_fields_that_nothing_reads_stay_unwritten_in_chunks(room):
    expected, room.rows = files.events(300), 50
    with distrag.enable(fallback="ignore"):
        events = dak.from_awkward(expected, 1)
        got = events[events.passed].map_partitions(lambda kept: kept.Jet_pt * 1).compute()
    assert got.tolist() == expected.Jet_pt[expected.passed].tolist()


def test_the_earliest_operations_error_wins_over_chunks(room):
    x, room.rows = ak.Array([[1, 2]] * 10 + [[1]] + [[1, 2]] * 70 + [[]] + [[1, 2]] * 18), 8
    with distrag.enable(fallback="raise"), pytest.raises(IndexError, match=r"index 0.*row 81 of partition 0"):
        lazy = dak.from_awkward(x, 1)
        (lazy[:, 0] + lazy[:, 1]).compute()


def test_what_cannot_be_split_or_cannot_fit_says_so(room):
    lazy, room.rows = dak.from_awkward(ak.Array([[1.0, 2.0]] * 40), 1), 10
    with distrag.enable(fallback="raise"):
        with pytest.raises(
            MemoryError, match=r"partition 0 does not fit.*works across its rows; use smaller partitions"
        ):
            lazy.map_partitions(distrag.fuse(lambda x: x - x[::-1], pure=True)).compute()
        room.rows = 0
        with pytest.raises(MemoryError, match=r"one event \(row 0 of partition 0\)"):
            (lazy * 2).compute()


def test_partitions_are_not_joined_where_the_work_spans_their_rows(tmp_path):
    paths, expected = files.write_several(tmp_path, [1000])
    events = distrag.read(paths, step_size=100)
    with distrag.enable(fallback="raise"), dask.config.set(num_workers=1):
        for each in (lambda x: x[:3], lambda x: x - ak.min(x), lambda x: ak.local_index(x, axis=0), lambda x: x[x % 2]):
            wanted = sum(ak.sum(each(expected.row[start : start + 100])) for start in range(0, 1000, 100))
            assert ak.sum(events.row.map_partitions(distrag.fuse(each, pure=True))).compute() == wanted


@pytest.mark.parametrize("seed", range(30))
def test_any_layout_is_cut_and_joined(seed):
    rng = random.Random(seed)
    for array in random_inputs(rng).values():
        schema, cuts = Schema(array.layout.form), sorted([0, len(array), *(rng.randint(0, len(array)) for _ in "ab")])
        parts = [rows.cut(schema.form, schema.buffers(array.layout), *cuts[k : k + 2]) for k in range(3)]
        assert difference(array[cuts[1] : cuts[2]], ak.Array(schema.layout(parts[1]))) is None
        assert difference(array, ak.Array(schema.layout(rows.join(schema.form, parts)))) is None


def run_program(program, names, *arrays):
    return run_steps(program.steps, dict(zip(names, arrays, strict=True)))


def outcome(function):
    try:
        with quietly():
            return function()[0]
    except (ValueError, IndexError) as error:
        return error


def test_random_programs_that_are_rowwise_give_the_same_in_chunks(room):
    split = spanning = 0
    for seed in range(8):
        rng = random.Random(seed)
        inputs = random_inputs(rng)
        inputs = {name: array for name, array in inputs.items() if len(array) == len(inputs["x"])}
        for program in (random_program(rng, inputs) for _ in range(12 * (len(inputs) > 3))):
            function = partial(run_program, program, tuple(inputs))
            subgraph = Subgraph(
                list(inputs), {"out": LayerCall(function, tuple(map(LayerInput, inputs)), {}, {})}, [("out", None)]
            )
            try:
                with quietly():
                    routine = LayerQuery(subgraph, [], current()).compile(list(inputs.values()), (0,) * len(inputs), [])
            except Exception:
                continue  # the other property tests judge these
            spanning += not routine.is_rowwise
            if routine.is_rowwise:
                results = []
                for room.rows in (10**9, 2):
                    run = partial(run_chunk, routine, [], Place(current()), 0)
                    results.append(outcome(partial(run, dict(enumerate(inputs.values())), {})))
                assert difference(*results) is None, f"seed {seed}: {program}"
                split += 1
    assert split > 15 and spanning > 5


@pytest.mark.parametrize("size", [0, -1, "lots", "GB", True, 0.5])
def test_the_budget_must_be_a_size(size):
    with pytest.raises(ValueError, match="gpu_memory must be a positive size"):
        distrag.enable(gpu_memory=size)


@pytest.mark.gpu
@pytest.mark.parametrize("source", ["memory", "files", "persisted"])
def test_the_budget_holds_on_a_gpu(tmp_path, source):
    from distrag.gpu.runtime import memory

    paths, expected = files.write_several(tmp_path, [200_000] * 4, cluster=10_000)
    with distrag.enable(fallback="raise", gpu_memory="12MB"):
        events = dak.from_awkward(expected, 1) if source == "memory" else distrag.read(paths, step_size=100_000)
        events = distrag.persist(events) if source == "persisted" else events
        want = analysis(expected)
        skim = want.pop("skim")
        for _ in range(2):
            (got,) = dask.compute(analysis(events))
            assert ak.array_equal(skim, got.pop("skim"), same_content_types=False)
            assert_same(want, got)
            assert 0 < memory.pool().total_bytes() <= 12e6 < expected.nbytes / 4


@pytest.mark.gpu
def test_one_event_that_cannot_fit_on_a_gpu():
    lengths = np.array([3] * 50 + [3000] + [3] * 49)
    lazy = dak.from_awkward(ak.unflatten(np.ones(lengths.sum()), lengths), 1)
    with distrag.enable(fallback="raise", gpu_memory="30MB"):
        with pytest.raises(MemoryError, match=r"one event \(row 50 of partition 0\).*gpu_memory"):
            ak.combinations(lazy, 2).compute()
        assert hist.dask.Hist.new.Reg(2, 0, 2).Double().fill(ak.flatten(lazy)).compute().sum() == lengths.sum()
