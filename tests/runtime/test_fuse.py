"""`distrag.fuse`: what it takes and returns, when it traces again, and when it falls back."""

import collections
import pickle
import sys
import sysconfig
import types
from concurrent.futures import ThreadPoolExecutor

import awkward as ak
import hist
import numpy as np
import pytest

import distrag
from tests.helpers.compare import assert_same
from tests.helpers.samples import assert_fuses, kernels_of, sample

CUT = 0.0
SETTINGS = {"cut": 0.0}
Pair = collections.namedtuple("Pair", "low high")


def above_the_cut(x):
    return ak.sum(x > CUT) + ak.sum(x > SETTINGS["cut"])


def test_arguments_and_results_in_containers():
    @distrag.fuse(fallback="raise")
    def function(arrays, scale, *, shift):
        return {"pair": Pair(ak.min(arrays["x"]) * scale, [arrays["x"] + shift]), "label": "text"}

    events = sample()
    got = function({"x": events.x}, 2, shift=events.n)
    assert (got["label"], got["pair"].low) == ("text", 2 * ak.min(events.x))
    assert_same(events.x + events.n, got["pair"].high[0])


def test_a_changed_global_closure_or_table_is_noticed(monkeypatch):
    x, table, offset = sample().x, np.arange(12.0), 0

    def function(x):
        return above_the_cut(x) + offset + ak.sum(x * (table * 2))

    fused, answers = distrag.fuse(function, fallback="raise"), set()
    for step in range(5):
        if step == 1:
            monkeypatch.setitem(globals(), "CUT", 1.0)
        elif step == 2:
            monkeypatch.setitem(SETTINGS, "cut", -3.0)
        elif step == 3:
            offset = 1000
        elif step == 4:
            table[2] = 77
        assert fused(x) == function(x)
        answers.add(function(x))
    assert len(answers) == 5


def test_a_changed_global_of_an_installed_package_is_noticed(monkeypatch):
    module = types.ModuleType("installed_analysis")
    module.__file__ = f"{sysconfig.get_path('purelib')}/installed_analysis.py"
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec("import awkward as ak\ndef count(n): return ak.sum(n > CUT)", vars(module))
    for module.CUT in (0, 4):
        assert distrag.fuse(module.count)(sample().n) == module.count(sample().n)


def test_a_repeated_call_is_not_lowered_again(monkeypatch):
    x = sample().x
    first = distrag.fuse(above_the_cut)(x)
    monkeypatch.setattr("distrag.trace.deferred.evaluation.tracing", None)
    assert distrag.fuse(above_the_cut)(sample().x) == first


def test_data_changed_in_place_is_read_anew():
    data = np.zeros((4, 6))
    arrays, total = (ak.Array(data.ravel()), ak.Array(data[:, 0])), distrag.fuse(lambda x: ak.sum(x))
    for value in range(4):
        data[...] = value
        assert [total(x) for x in arrays] == [24 * value, 4 * value]


def test_numpys_random_numbers_are_drawn_at_each_call():
    fused = distrag.fuse(lambda x: ak.sum(x) + np.random.random())
    assert fused(sample().x) != fused(sample().x)


def test_len_follows_the_input():
    fused = distrag.fuse(lambda x: ak.sum(x) / len(x), fallback="raise")
    assert [fused(ak.Array(np.full(n, 2.0))) for n in (3, 8)] == [2, 2]


def test_a_histogram_from_outside_is_filled_at_each_call():
    histogram, x = hist.Hist.new.Reg(4, -4, 4).Int64(), sample().x
    fill = distrag.fuse(lambda x: histogram.fill(ak.flatten(x)), fallback="raise")
    assert fill(x) is histogram
    fill(x)
    assert histogram.sum() == 2 * ak.count(x)


def test_results_of_two_calls_are_separate():
    fused = distrag.fuse(lambda n: hist.Hist.new.Int(0, 9, label="first").Int64().fill(n))
    first = fused(sample().n)
    first.reset().axes[0].label = "changed"
    second = fused(sample().n)
    assert (second.sum(), second.axes[0].label) == (12, "first")


@pytest.mark.parametrize("sign", [1, -1])
def test_python_branches_on_a_value(sign):
    assert_fuses(lambda x: x if ak.sum(x) > 0 else -x, sign * sample().x)


def test_a_missing_field_is_awkwards_error():
    with pytest.raises(AttributeError, match="no field named 'Jet_pt'"):
        distrag.fuse(lambda e: e.Jet_pt)(sample())
    with pytest.raises(ak.errors.FieldNotFoundError, match="Jet_pt"):
        distrag.fuse(lambda e: e["Jet_pt"])(sample())


def shouting(e):
    return ak.str.length(ak.str.upper(e.words[e.x > 0])) * e.n


def test_the_parts_around_a_fallback_are_fused():
    events = sample()
    with pytest.warns(distrag.FallbackWarning, match="ak.str.upper: it has no fused form; of the string functions"):
        assert_same(shouting(events), distrag.fuse(shouting)(events))
    assert_same(shouting(events), distrag.fuse(shouting, fallback="ignore")(events))
    with pytest.raises(distrag.FallbackError, match=r"ak\.str\.upper"):
        distrag.fuse(shouting, fallback="raise")(events)
    assert len(kernels_of(shouting, events)) >= 4


@pytest.mark.parametrize(
    "function",
    [lambda n: np.asarray(n).cumsum()[-1], lambda n: hist.Hist.new.Int(0, 9).Int64().fill(n).sum()],
    ids=["values in Python", "a filled histogram is read"],
)
def test_a_function_that_needs_values_gets_them(function):
    assert distrag.fuse(function, fallback="raise")(sample().n) == function(sample().n)


@pytest.mark.parametrize("name", ['a"b', "line\nbreak", "*/ }; int main() { /*", "{0}", "π\\"])
def test_a_field_name_is_only_a_name(name):
    def function(events):
        return ak.with_field(events, ak.sum(events[name], axis=1), name + "!")

    events = ak.Array({name: sample().x})
    assert_fuses(function, events)
    assert all(name not in kernel.source for kernel in kernels_of(function, events))


def test_only_the_virtual_columns_that_are_used_are_loaded():
    form, length, buffers = ak.to_buffers(sample()[["x", "y", "n"]])
    loaded = []

    def loader(key):
        return lambda: loaded.append(key) or buffers[key]

    virtual = ak.from_buffers(form, length, {key: loader(key) for key in buffers})
    assert distrag.fuse(lambda e: ak.sum(e[e.n > 1].y), fallback="raise")(virtual) == ak.sum(sample().y[sample().n > 1])
    assert len(loaded) == 3


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"device": "tpu"}, ValueError, "device must be one of 'auto', 'gpu', 'cpu', not 'tpu'"),
        ({"fallback": True}, ValueError, "fallback must be one of"),
        ({"fan_in": 1}, ValueError, "fan_in must be an integer of at least 2"),
        ({"devise": "cpu"}, TypeError, "no setting 'devise'"),
    ],
)
def test_wrong_settings(settings, error, message):
    with pytest.raises(error, match=message):
        distrag.fuse(ak.sum, **settings)


def test_from_many_threads():
    def run(cut):
        x = sample().x
        return distrag.fuse(lambda x: ak.sum(x[x > cut]), fallback="raise")(x) == ak.sum(x[x > cut])

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(run, np.linspace(-3, 3, 30)))


def test_it_pickles():
    assert pickle.loads(pickle.dumps(distrag.fuse(above_the_cut)))(sample().x) == above_the_cut(sample().x)
