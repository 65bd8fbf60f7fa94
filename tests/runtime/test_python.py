"""A function's Python means the same with and without `fuse`."""

import collections
import contextlib
import copy
import gc
import json
import pickle
import sys
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import awkward as ak
import dask
import dask_awkward as dak
import hist
import numpy as np
import pytest

import distrag
from tests.helpers.generators.functions import mismatch
from tests.helpers.scenarios import assert_same_call, assert_same_scenario, flat, lists


def spectrum():
    return hist.Hist.new.Reg(2, 0, 60).Double()


@pytest.mark.parametrize("seed", range(8))
def test_random_functions(seed, device):
    assert mismatch(seed, device=device) is None


def test_side_effects_happen_once_for_each_call():
    def scenario(fuse):
        by_dataset, rng = collections.defaultdict(spectrum), np.random.default_rng(1)
        output = {"events": 0, "total": 0.0, "drawn": []}

        def process(x, output):
            output["events"] += len(x)
            output["total"] += ak.sum(x)
            output["drawn"].append(rng.random())
            by_dataset["DY"].fill(ak.flatten(x))
            return output

        return [fuse(process)(lists(), output) is output for _ in range(3)], output, dict(by_dataset)

    assert_same_scenario(scenario)


def test_a_file_is_read_at_each_call(tmp_path):
    def scenario(fuse):
        count = fuse(lambda x: ak.sum(x > json.loads((tmp_path / "cut").read_text())))
        return [(tmp_path / "cut").write_text(cut) and count(lists()) for cut in ("10.0", "30.0")]

    assert_same_scenario(scenario)


def test_what_is_left_on_self_or_in_a_closure_holds_its_value():
    class Analysis:
        def process(self, x):
            self.array, self.total, self.histogram = x * 2, ak.sum(x), spectrum().fill(ak.flatten(x))
            total = ak.sum(x)
            return lambda: total

    def scenario(fuse):
        analysis, x = Analysis(), lists()
        closure = fuse(analysis.process)(x)
        x.layout.content.data[:] = 0
        return vars(analysis), closure() + 1, f"{closure():.1f}", pickle.loads(pickle.dumps(closure()))

    assert_same_scenario(scenario)


def test_numbers_inside_returned_objects_are_real():
    result = distrag.fuse(lambda x: types.SimpleNamespace(totals=[ak.sum(x)]))(lists())
    assert [(type(x), x) for x in result.totals] == [(np.float64, 111)]


def test_an_argument_is_the_callers_own():
    def assign(arrays):
        arrays["events"]["y"] = arrays["events"].x * 2
        del arrays["events"]["x"]
        arrays["events"].attrs["done"] = True
        arrays["more"] = arrays["events"].y
        return arrays["events"]

    def scenario(fuse):
        arrays = {"events": (events := ak.Array({"x": lists()}))}
        return (
            fuse(assign)(arrays) is events is arrays["events"],
            arrays,
            dict(events.attrs),
            dict(arrays["more"].attrs),
        )

    assert_same_scenario(scenario)


def test_threads_may_share_a_dict_of_arrays_and_a_histogram():
    arrays, histogram = {"x": (x := lists())}, spectrum()

    @distrag.fuse(fallback="raise")
    def fill(given, number):
        given[number] = len(given["x"])
        histogram.fill(ak.flatten(given["x"])).fill(ak.flatten(given["x"]))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fill, [arrays] * 40, range(40)))
    assert (histogram.sum(), arrays.pop("x") is x, arrays) == (400, True, dict.fromkeys(range(40), 3))


def test_a_nested_call_shares_its_callers_dict():
    def scenario(fuse):
        inner = fuse(lambda given: given.update(inner=given["outer"] + ak.sum(given["x"])))
        arrays = {"x": lists()}
        fuse(lambda given: (given.update(outer=1), inner(given)))(arrays)
        return arrays

    assert_same_scenario(scenario)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: [isinstance(ak.sum(x), kind) for kind in (float, np.floating, int, np.ndarray, ak.Array)],
        lambda x: (isinstance(x.layout, ak.contents.ListOffsetArray), ak.Array(x.layout.content), str(x.type)),
        lambda x: (f"{ak.sum(x):.2f} {x}", round(ak.sum(x)), {ak.sum(x): 1}[111], [0] * ak.sum(x > 30.0)),
        lambda x: (list(x), x.to_list(), [x[k] for k in range(-3, 3)], np.array([ak.sum(x), 1])),
        lambda x: (pickle.loads(pickle.dumps(x)), copy.copy(x), type(x)(x), json.dumps(ak.sum(x))),
        lambda x: (ak.max(x[x > 1000]) is None, ak.max(x[x > 10]) is None),
        lambda x: ThreadPoolExecutor(1).submit(lambda y: (y + 1, len(y)), x).result(),
        lambda x: distrag.fuse(lambda other: ak.sum(other) + ak.sum(x))(lists()),
    ],
    ids=["isinstance", "layout", "number", "items", "copies", "None", "another thread", "another fused call"],
)
def test_a_stand_in_passes_for_its_value(use):
    assert_same_call(lambda x: use(x * 2 / 2), lists)


def test_numba_is_given_real_values():
    numba = pytest.importorskip("numba")
    scaled = numba.njit(lambda number: number * 2)
    assert_same_call(lambda x: scaled(ak.sum(x)), lists)


def first_items(x):
    return x[:, 0]


def test_a_handler_catches_the_errors_of_its_own_block():
    def function(x):
        caught = []
        try:
            caught.append(first_items(x))
        except IndexError:
            caught.append("IndexError")
        with contextlib.suppress(IndexError):
            caught.append(first_items(x))
        with contextlib.suppress(Exception):
            caught.append(float(ak.sum(x)))
        return caught

    assert_same_call(function, lists)


def test_a_handler_does_not_swallow_an_earlier_error():
    def function(x):
        first = first_items(x)
        try:
            return first.to_list()
        except IndexError:
            return "swallowed"

    with pytest.raises(IndexError, match="row 1"):
        distrag.fuse(function)(lists())


def test_a_length_does_not_hide_an_error():
    with pytest.raises(IndexError, match="row 1"):
        distrag.fuse(lambda x: len(first_items(x)))(lists())


def test_a_handler_does_not_swallow_the_refusal_to_fall_back():
    def function(x):
        with contextlib.suppress(Exception):
            return ak.enforce_type(x, "var * float32")

    with pytest.raises(distrag.FallbackError, match=r"ak\.enforce_type.*test_python\.py:\d+"):
        distrag.fuse(function, fallback="raise")(lists())


def test_numpys_error_state_is_obeyed():
    def function(x):
        with np.errstate(divide="raise"):
            return 1 / x

    with pytest.raises(FloatingPointError):
        distrag.fuse(function, fallback="ignore")(flat())


@pytest.mark.parametrize("fail", [first_items, lambda x: [][0]], ids=["in the data", "in Python"])
def test_fills_before_an_error_stay(fail):
    def scenario(fuse):
        histogram = spectrum()
        with pytest.raises(IndexError):
            fuse(lambda x: histogram.fill(ak.flatten(x)).fill(fail(x)))(lists())
        return histogram

    assert_same_scenario(scenario)


def test_a_users_override_and_a_new_behaviour_are_noticed():
    behavior, settings = {}, {"factor": 2.0}

    def scenario(fuse):
        behavior.clear()
        behavior[np.absolute, "Point"] = lambda points: points.x * settings["factor"]
        points, found = ak.zip({"x": flat()}, with_name="Point", behavior=behavior), []
        for settings["factor"] in (2.0, 3.0):
            behavior["*", "Point"] = type("Points", (ak.Array,), {"factor": settings["factor"]})
            found.append(fuse(lambda p: (abs(p), p[1:].factor))(points))
        return found

    assert_same_scenario(scenario)


def test_nothing_of_a_finished_call_is_kept():
    weighted, watched = distrag.fuse(lambda x, weights: ak.sum(x * weights)), []
    gc.disable()
    try:
        for k in range(3):
            data, weights = np.arange(6.0), np.arange(6.0) + k
            watched += [weakref.ref(data), weakref.ref(weights)]
            total = weighted(ak.Array(data), weights)
        del data, weights
        assert (total, [ref() is None for ref in watched[2:]]) == (85, [True] * 4)
    finally:
        gc.enable()


def test_map_partitions_runs_it_for_each_partition():
    rng = np.random.default_rng(0)
    drawn = dak.from_awkward(ak.Array(np.ones(6)), 3).map_partitions(distrag.fuse(lambda x: x * rng.random()))
    with dask.config.set(scheduler="sync"):
        (result,) = distrag.compute(drawn, fallback="raise")
    assert len(set(result.to_list())) == 3


def test_a_profiler_that_holds_the_frame_for_a_moment_makes_no_local_outlive_the_call(monkeypatch):
    sampled = []

    def function(x):
        _never_used = x[:, 5]
        sampled.append(sys._getframe())
        return x

    monkeypatch.setattr(time, "sleep", lambda _: sampled.clear())
    assert distrag.fuse(function)(ak.Array([[1], []])).tolist() == [[1], []]
