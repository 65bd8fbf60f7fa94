"""When `fuse` pauses, what a pause computes, and what `pure=True` skips."""

import inspect
import itertools
from functools import partial

import awkward as ak
import hist
import numpy as np
import pytest

import distrag
from distrag.gpu.codegen.kernel import build_kernel
from distrag.runtime import executor
from distrag.runtime.fused import fuse_for_result
from tests.helpers.scenarios import assert_same_call, assert_same_scenario, flat, lists, reasons_for_pauses


@pytest.fixture
def sources(monkeypatch):
    """The source of each routine that has run."""
    found, run = [], executor.run

    def spy(routine, *args, **kwargs):
        found.append("".join(launch.kernel(build_kernel).source for launch in routine.program.launches))
        return run(routine, *args, **kwargs)

    monkeypatch.setattr(executor, "run", spy)
    return found


def spectrum(values):
    return hist.Hist.new.StrCat([], growth=True).Reg(2, 0, 60, name="x").Weight().fill("all", values)


def test_the_report_lists_the_pauses_with_their_lines():
    def function(x):
        passing = x[x > 2.0]
        return len(x), len(passing), len(passing + 1), len(x[x > 2.0])

    assert_same_call(function, flat)
    line = inspect.getsourcelines(function)[1] + 2
    assert (distrag.report().pauses, distrag.report().events) == ([(__file__, line, "len()")], 6)


@pytest.mark.parametrize(("names", "file"), [({"__file__": "analysis.py"}, "analysis.py"), ({}, "<<lambda>>")])
def test_a_function_that_was_pickled_by_value_pauses_at_its_own_lines(names, file):
    function = eval("lambda x: len(x[x > 2.0])", {"__name__": "__main__", **names})
    function.__code__ = function.__code__.replace(co_filename="<dynamic-code>")
    distrag.fuse(function)(flat())
    assert distrag.report().pauses == [(file, 1, "len()")]


def test_the_built_in_sum_of_a_mask_is_counted_by_a_kernel():
    def function(x):
        mask = x > 2.0
        flags = ak.to_numpy(x) > 2.0
        return sum(mask), sum(flags), sum(abs(x) > 2.0), sum(~mask), sum(mask & (x > 2.0))

    assert_same_call(function, flat)
    assert not reasons_for_pauses()


def test_whatever_else_iterates_over_a_mask_gets_its_flags():
    def function(x):
        mask = x > 2.0
        lazy = map(np.logical_not, itertools.chain(mask))
        lazily = sum(lazy), sum(map(np.logical_not, itertools.chain(mask)))
        return lazily, sum(mask, 0.5), sum([*mask]), sum(x + 1), (list if len(x) else sum)(mask), sum(x[:0] > 2.0)

    assert_same_call(function, flat)
    assert_same_call(eval("lambda x: sum(x > 2.0)", {"sum": list}), flat)


def test_what_can_wait_does():
    def function(x):
        one = spectrum(x)
        looked_up = ak.Array([3.0, 4.0])[ak.values_astype(x > 2.0, int)]
        other = spectrum(looked_up).fill_flattened("flattened", x)
        try:
            safe = x * np.ones(len(x))
        finally:
            one += other * 2
        return one, (one + other) / ak.sum(x), safe

    assert_same_call(function, flat)
    assert reasons_for_pauses() == []


@pytest.mark.parametrize(
    "read",
    [lambda h: list(h.axes[0]), lambda h: h.fill("real", [1.0]), lambda h: h == spectrum(flat()), lambda h: h[0, :]],
    ids=["grown labels", "a real fill", "comparison", "indexing"],
)
def test_reading_a_histogram_is_a_pause(read):
    assert_same_call(lambda x: read(spectrum(x)), flat)
    assert reasons_for_pauses() == ["a histogram is read"]


def test_pauses_share_a_costly_value_and_a_kernel(sources):
    def function(x):
        corrected = np.tanh(x / 40)
        return [int(ak.sum(corrected > cut)) for cut in (0.1, 0.3, 0.5, 0.75)]

    assert_same_call(function, lists)
    assert ["tanh" in source for source in sources] == [True, False, False, False]
    assert len(set(sources)) == 2


def test_numbers_and_labels_that_change_are_soon_given_to_one_routine(monkeypatch):
    def function(x, scale, cut):
        passing = x[x > cut]
        filled = spectrum([1.0]).fill(f"scaled by {scale}", passing * 2.0, weight=scale).fill("all", x)
        return filled, len(passing), len(x[x > 2.0]), ak.sum(x) * scale / int(cut + 7)

    for k, (scale, cut) in enumerate([(0.5, 1.0), (0.25, 3.0), (1.5, -0.0), (8.0, 4.0)]):
        if k == 2:
            monkeypatch.setattr("distrag.trace.deferred.evaluation.tracing", None)
        assert_same_call(partial(function, scale=scale, cut=cut), lambda: ak.values_astype(flat(), "float32"))


def test_the_routine_does_not_depend_on_where_numpy_puts_its_arrays(monkeypatch):
    def function(x, keep):
        return sum(x * keep(np.arange(6.0)) for _ in range(3))

    kept = []
    assert_same_call(partial(function, keep=lambda array: kept.append(array) or array), flat)
    monkeypatch.setattr("distrag.trace.deferred.evaluation.tracing", None)
    assert_same_call(partial(function, keep=lambda array: array), flat)


def test_an_operation_that_is_not_fused_gets_only_the_columns_that_it_touches():
    form, length, buffers = ak.to_buffers(ak.Array({"a": flat(), "b": flat(), "c": flat()}))
    loaded = []
    virtual = ak.from_buffers(
        form, length, {key: lambda key=key: loaded.append(key) or buffers[key] for key in buffers}
    )
    function = distrag.fuse(lambda e: ak.transform(lambda *_, **__: None, e[e.a > 2.0]).b, fallback="ignore")
    assert (function(virtual).to_list(), len(loaded)) == ([3, 4, 5], 2)


def counted(function):
    calls = []
    return calls, distrag.fuse(lambda *args: calls.append(1) or function(*args), pure=True, fallback="raise")


def test_fields_of_an_argument_that_is_thrown_away_are_computed_only_if_it_is_kept():
    def assign(kept, index, events):
        events["picked"] = events.x[:, index]
        kept.append(events if index == 0 else None)

    kept, events = [], ak.Array({"x": [[1, 2], [3]]})
    for index in (0, 5):  # the second would raise
        fuse_for_result(partial(assign, kept, index), {})(events)
    assert kept[0].picked.tolist() == [1, 3] and events.fields == ["x"]


def test_a_pure_function_runs_again_only_for_other_arguments():
    def function(x, factor):
        return {"total": ak.sum(x * factor), "spectrum": spectrum(x), "label": ["text"]}

    calls, fused = counted(function)
    given = [(flat(), 2.0), (flat()[1:] + 7, 2.0), (flat(), 3.0), (flat(), np.arange(6.0)), (flat(), np.arange(6.0))]
    assert_same_scenario(lambda fuse: [(function if fuse(len) is len else fused)(*args) for args in given])
    assert len(calls) == 3


@pytest.mark.parametrize(
    "function", [lambda x: ak.sum(x) / len(x), lambda x: float(ak.sum(x)), lambda x: x.attrs["name"], ak.to_list]
)
def test_a_pure_function_is_not_replayed_with_what_it_learned_of_other_arrays(function):
    _, fused = counted(function)
    for length in (2, 5):
        x = ak.Array(np.arange(length) + 1.0, attrs={"name": length})
        assert fused(x) == function(x)
