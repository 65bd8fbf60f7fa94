"""What coffea's processors do, under `fuse`. Plain coffea gives the answers."""

import awkward as ak
import hist
import numpy as np
import pytest

import distrag
from tests.helpers.scenarios import assert_same_call, flat, reasons_for_pauses

tools = pytest.importorskip("coffea.analysis_tools")
processor = pytest.importorskip("coffea.processor")
nanoevents = pytest.importorskip("coffea.nanoevents")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture
def load(data):
    def events(name="nano_dy.root", **options):
        # Describing all 1,500 branches would take most of each test's time.
        few = {"filter_name": ["run", "luminosityBlock", "event", "MET_p*", "nJet", "Jet_*", "nMuon", "Muon_*"]}
        read = nanoevents.NanoEventsFactory.from_root
        return read({str(data / name): "Events"}, mode="virtual", iteritems_options=few, **options).events()

    return events


def two_cuts(x):
    cuts = tools.PackedSelection()
    cuts.add("constant", np.arange(6) > 0)
    cuts.add("computed", ak.mask(x > 2.0, x != 4.0))
    return cuts


def weights_of(x):
    weights = tools.Weights(len(x))
    weights.add("computed", x)
    return weights.weight()


def test_a_selection_gives_numpy_arrays():
    def function(x):
        cuts = two_cuts(x)
        mask = cuts.all("constant")
        mask &= ~cuts.all("computed")
        return mask, mask.sum(), mask.astype(int), cuts.all("constant"), isinstance(mask, np.ndarray), mask.shape

    assert_same_call(function, flat)
    assert reasons_for_pauses() == []


@pytest.mark.parametrize("kind", ["cutflow", "nminusone"])
def test_the_yields_of_a_selection(kind):
    assert_same_call(lambda x: getattr(two_cuts(x), kind)("constant", "computed").yieldhist(), flat)
    assert len(reasons_for_pauses()) == {"cutflow": 2, "nminusone": 1}[kind]  # one for each histogram


def test_a_cut_of_the_wrong_length_is_refused():
    with pytest.raises(ValueError, match="lengths 5 and 6"):
        distrag.fuse(lambda x: (cuts := two_cuts(x)).add("short", x[1:] > 0) or cuts.all())(flat())


@pytest.mark.parametrize("combine", [np.logical_and, lambda mask, other: np.where(mask, other, False)])
def test_a_mask_does_not_broadcast_with_an_empty_array(combine):
    with pytest.raises(ValueError, match="broadcast"):
        distrag.fuse(lambda x: combine(two_cuts(x).all(), np.zeros(0, bool)), fallback="raise")(flat())


def test_an_empty_mask_selects_nothing_of_a_numpy_array():
    def function(x):
        values = weights_of(x)
        taken = values[np.zeros(0, bool)], values[x[x > 9] > 0], values[x > 3]
        values[x[x > 9] > 0] = -1
        return taken, values

    assert_same_call(function, flat)
    with pytest.raises(IndexError, match="lengths 2 and 6"):
        distrag.fuse(lambda x: weights_of(x)[x[x > 3] > 0])(flat())


def test_numpys_functions_of_weights_wait():
    def function(x):
        w = weights_of(x)
        return [
            *(np.clip(w, 1, 3), w.clip(max=2), np.round(w / 4, 1), w.flatten(), w.ravel(), w.astype("f4").mean()),
            *(np.full_like(w, 2.5, int), np.ones_like(w, dtype=bool), np.repeat(w, ak.values_astype(x, int))),
            *(np.digitize(w, np.array([1, 4])), np.isin(w, [2, 5]), np.interp(w, [0, 4], [1, 2])),
            *(np.searchsorted([1, 1], w), np.polyval([2, 1], w), np.select([w > 3, w > 1], [w, 7])),
        ]

    assert_same_call(function, flat)
    assert reasons_for_pauses() == []


def test_to_numpy_waits_only_on_its_way_into_fill_or_add():
    def padded(x):
        values = ak.to_numpy(ak.fill_none(x, np.nan))
        return values  # noqa: RET504 (as analyses write it)

    def function(x):
        cuts, histogram = tools.PackedSelection(), hist.Hist.new.Reg(6, 0, 6).Weight()
        cuts.add("low", (x < 4).to_numpy())
        histogram.fill(
            padded(ak.mask(x, x > 1)[cuts.all()]),
            weight=ak.to_numpy(x + 1)[cuts.all()],
        )
        kinds = set()
        kinds.add(type(ak.to_numpy(x * 2)))
        return histogram, kinds

    assert_same_call(function, flat)
    assert reasons_for_pauses() == ["ak.to_numpy"]


def test_weights_made_after_a_cut():
    def function(x):
        x = x[x > 0.0]
        weights, up = tools.Weights(len(x)), x * 4
        weights.add("constant", np.full(len(x), 0.5))
        weights.add("computed", x, weightUp=up)
        return weights.weight(), weights.weight("computedDown"), vars(weights.weightStatistics["computed"]), up

    assert_same_call(function, flat)
    assert reasons_for_pauses() == ["len()"]


def test_weights_divide_the_callers_variation_in_place():
    def function(events):
        before, weights = events.up + 1, tools.Weights(len(events))
        weights.add("given", events.nominal, weightUp=events.up)
        return before, events.up + 1, weights.weight("givenUp")

    assert_same_call(function, lambda: ak.Array({"nominal": flat(), "up": flat() * 4}))


def test_accumulators():
    def function(x):
        each = {"total": ak.sum(x), "mask": processor.column_accumulator(two_cuts(x).all())}
        merged = processor.accumulate([each, each])
        return merged["total"], merged["mask"].value

    assert_same_call(function, flat)


def test_cross_references_and_the_caller_see_an_assigned_field(load):
    def function(events):
        events["Jet", "pt"] = events.Jet.pt * 2
        return events.Muon.matched_jet.pt

    plain, fused = load(), load()
    assert distrag.fuse(function, fallback="raise")(fused).to_list() == function(plain).to_list()
    assert fused.Jet.pt.to_list() == plain.Jet.pt.to_list()


def test_a_systematic_variation(load):
    def function(events):
        muons = events.Muon
        muons.add_systematic("scale", "UpDownSystematic", "pt", lambda pt: pt[:, None] * np.float32([1.5, 0.5]))
        return muons.systematics.scale.up.pt.to_list()

    assert distrag.fuse(function, fallback="ignore")(load()) == function(load())


def test_selected_events_stay_virtual_and_keep_their_metadata(load, monkeypatch):
    def branches(wrap, dataset):
        log = []
        selected = wrap(lambda events: events[ak.num(events.Jet) > 3])(load(access_log=log, metadata={"name": dataset}))
        return selected.MET.pt.to_list(), selected.metadata, {entry.branch for entry in log}

    assert branches(distrag.fuse, "first") == branches(lambda function: function, "first")
    # Another chunk, with other metadata, has the same routine.
    monkeypatch.setattr("distrag.trace.deferred.evaluation.tracing", None)
    assert branches(distrag.fuse, "second") == branches(lambda function: function, "second")


def test_random_numbers_follow_the_file_and_the_entry(load):
    @distrag.fuse
    def drawn(events):
        return distrag.random(events[events.MET.pt > 20].MET.pt, "uniform", seed=1).to_list()

    whole = drawn(load())
    assert drawn(load(entry_stop=15)) + drawn(load(entry_start=15)) == whole
    other = drawn(load("nano_dimuon.root"))
    assert len({*whole, *other}) == len(whole) + len(other) > 20
