"""coffea's factories of corrected jets and missing energy, against coffea itself."""

import gc

import awkward as ak
import dask
import dask_awkward as dak
import numpy as np
import pytest

import distrag
from distrag.trace.deferred import evaluation
from distrag.trace.deferred.keeping import worth_keeping
from distrag.trace.libraries.lookups.jet_records import JetRecord
from distrag.trace.libraries.lookups.jet_tables import JetFunction
from tests.helpers.generators import lookups
from tests.helpers.generators.lookups import assert_alike, assert_as_coffea, both_modes, computed, in_lists, near

pytest.importorskip("coffea")

from coffea import processor
from coffea.jetmet_tools import CorrectedJetsFactory, CorrectedMETFactory, FactorizedJetCorrector, JECStack
from coffea.nanoevents import NanoAODSchema

NAMES = {
    **{"JetPt": "pt", "JetMass": "mass", "JetEta": "eta", "JetPhi": "phi", "JetA": "area", "Rho": "density"},
    **{"ptRaw": "raw_pt", "massRaw": "raw_mass", "ptGenJet": "true_pt", "METpt": "pt", "METphi": "phi"},
    **{"UnClusteredEnergyDeltaX": "dx", "UnClusteredEnergyDeltaY": "dy", "RawMETpt": "pt", "RawMETphi": "phi"},
    **{"JetMuonSubtrFactor": "share", "JetMuonSubtrDeltaPhi": "share", "JetChEmEF": "share", "JetNeEmEF": "area"},
}


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    paths = lookups.write_jet_files(tmp_path_factory.mktemp("jets"), np.random.default_rng(4), sources=1)
    found = lookups.evaluator_of(*paths)
    return {name: found[name] for name in dir(found)}


@pytest.fixture(scope="module")
def events():
    rng, count = np.random.default_rng(5), 600
    pt = 10 + rng.exponential(40, count)
    columns = {"pt": pt, "raw_pt": pt * rng.uniform(0.8, 1, count), "mass": pt / 9, "raw_mass": pt / 10}
    columns["true_pt"] = pt * rng.normal(1, 0.2, count) * (rng.random(count) < 0.7)
    columns["eta"] = np.clip(np.nan_to_num(near(lookups.ETA, rng, count)), -6, 6)
    for name, high in {"phi": 3, "area": 0.6, "density": 60, "share": 0.5}.items():
        columns[name] = rng.uniform(0, high, count)
    jets = ak.with_name(in_lists({name: x.astype(np.float32) for name, x in columns.items()}, rng), "Jet")
    met = {name: rng.uniform(0, high, len(jets)) for name, high in {"pt": 90, "phi": 3, "dx": 5, "dy": 5}.items()}
    return ak.zip({"jets": jets, "met": ak.values_astype(ak.zip(met, with_name="MET"), np.float32)}, depth_limit=1)


@both_modes
def test_jets_and_missing_energy_with_all_variations(mode, tools, events):
    factory = CorrectedJetsFactory(NAMES, JECStack(tools))
    levels = {name: tool for name, tool in tools.items() if "_MC_L" in name}
    offset = FactorizedJetCorrector(**{name: tool for name, tool in levels.items() if "L1" in name})
    type_one = CorrectedMETFactory(NAMES, FactorizedJetCorrector(**levels), offset, is_t1_smeared_met=True)

    def corrected(e):
        jets = factory.build(e.jets)
        return {
            "jets": jets,
            "met": CorrectedMETFactory(NAMES).build(e.met, jets),
            "type 1": type_one.build(e.met, jets, e.met),
        }

    assert_as_coffea(mode, corrected, events, rtol=1e-5, atol=1e-4)


@both_modes
def test_jets_that_were_selected_get_the_numbers_of_their_places(mode, tools, events):
    factory = CorrectedJetsFactory(NAMES, JECStack(tools))

    def smeared(e):
        e = e[e.met.pt > 30]
        jets = e.jets[ak.argsort(e.jets.eta)]
        jets = jets[jets.pt > 25]
        jets["raw_pt"] = jets.pt * 0.9
        jets = factory.build(jets)
        return {"pt": jets.pt, "eta": jets.JER.up.eta, "drawn": jets.jet_resolution_rand_gauss}

    assert_as_coffea(mode, smeared, events, pauses=1)
    assert ak.count(computed(mode, smeared, events[events.met.pt < 30])["pt"]) == 0


@pytest.mark.parametrize("made", [lambda pt: pt * 2, lambda pt: pt], ids=["computed", "copied"])
def test_momenta_that_were_made_between_cuts_keep_their_numbers(made, tools, events):
    factory = CorrectedJetsFactory(NAMES, JECStack(tools))

    def drawn(e):
        e = e[e.met.pt > 20]
        e["jets"] = ak.with_field(e.jets, made(e.jets.pt), "pt")
        e["unused"] = ak.sum(e.jets.mass, axis=1)
        jets = e[e.met.phi > 1].jets
        return factory.build(ak.with_field(jets, jets.pt, "raw_pt")).jet_resolution_rand_gauss

    assert_as_coffea("fuse", drawn, events, pauses=1)
    with distrag.enable(), pytest.warns(distrag.FallbackWarning, match="computed or copied"):
        got = drawn(dak.from_awkward(events, 1)).compute(scheduler="sync")
    assert_alike(drawn(events), got)


def test_each_partition_of_a_graph_has_its_own_seed(tools, events):
    smeared = CorrectedJetsFactory(NAMES, JECStack(tools)).build(dak.from_awkward(events.jets, 3)).pt
    want = smeared.compute(scheduler="sync")
    with distrag.enable(fallback="raise"):
        assert_alike(want, smeared.compute(scheduler="sync"))


def test_pauses_keep_only_what_they_read_and_variations_share_the_other_columns(tools, events, monkeypatch):
    factory, kept = CorrectedJetsFactory(NAMES, JECStack(tools)), []
    monkeypatch.setattr(evaluation, "worth_keeping", lambda *x: kept.append(worth_keeping(*x)) or kept[-1])

    def counted(e):
        jets = factory.build(e.jets)
        met = CorrectedMETFactory(NAMES).build(e.met, jets)
        return jets, [int(ak.sum(each.pt > 30)) for each in (met, jets.JES_Source0.up)]

    (jets, counts), (want, wanted_counts) = distrag.fuse(counted, fallback="raise")(events), counted(events)
    assert counts == wanted_counts
    assert_alike(want, jets, atol=1e-4)
    assert np.shares_memory(*[ak.flatten(x.eta).to_numpy() for x in (jets.JER.up, events.jets)])
    # First the costly steps to the nominal jets and missing energy, then one uncertainty and its variation.
    assert list(map(len, kept)) == [8, 2]


def test_only_the_variations_that_are_used_are_computed(tools, events, monkeypatch):
    factory, written = CorrectedJetsFactory(NAMES, JECStack(tools)), []
    divide = evaluation.Evaluator.divide
    monkeypatch.setattr(evaluation.Evaluator, "divide", lambda *x: written.append(len(x[1])) or divide(*x))

    def lowered(e):
        with np.errstate(all="ignore"):  # under a handler, each call that could raise would be a pause
            return CorrectedMETFactory(NAMES).build(e.met, factory.build(e.jets)).JES_Source0.down.pt

    gc.disable()  # a stand-in that is left in a cycle counts as a result
    try:
        assert_as_coffea("fuse", lowered, events, pauses=1, atol=1e-4)  # to check how many were drawn
    finally:
        gc.enable()
    assert max(written) == 1


class Smearing(processor.ProcessorABC):
    def __init__(self, tools):
        self.factory = CorrectedJetsFactory(NAMES, JECStack(tools))

    def process(self, events):
        events = events[events.MET.pt > 15]
        events = events[events.Flag.goodVertices]
        jets = events.Jet
        jets["raw_pt"], jets["raw_mass"] = (1 - jets.rawFactor) * jets.pt, jets.mass
        jets["true_pt"], jets["density"] = ak.zeros_like(jets.pt), events.fixedGridRhoFastjetAll
        events["Jet"] = self.factory.build(jets)
        jets = events.Jet
        return {events.metadata["entrystart"]: float(ak.sum(jets.JER.up.pt - jets.matched_gen.pt))}


@pytest.mark.filterwarnings("ignore:Missing cross-reference")
def test_a_runner_smears_as_coffeas_and_reads_the_tables_of_its_copies_once(tools, data, monkeypatch):
    job = {"sample": [str(data / "nano_dy.root")]}, Smearing(tools)
    options = {"executor": processor.IterativeExecutor(status=False), "schema": NanoAODSchema, "chunksize": 20}
    want = processor.Runner(**options)(*job, treename="Events")
    with dask.config.set({"distrag.fallback": "raise"}):
        assert len(want) == 2 and distrag.Runner(**options)(*job, treename="Events") == pytest.approx(want, rel=1e-4)
        monkeypatch.delattr(JetFunction, "value")
        monkeypatch.setattr(JetRecord, "__call__", None)  # nothing needs the jets that were assigned to the events
        assert distrag.Runner(**options)(*job, treename="Events") == pytest.approx(want, rel=1e-4)


def test_a_factory_that_does_not_smear_takes_no_pause(tools, events):
    names = {name: x for name, x in NAMES.items() if name not in ("ptRaw", "massRaw")}
    with pytest.warns(UserWarning, match="no name mapping"):
        factory = CorrectedJetsFactory(names, JECStack({name: x for name, x in tools.items() if "Source" in name}))
    assert_as_coffea("fuse", lambda e: factory.build(factory.build(e.jets)), events)


def test_jets_whose_numbers_may_be_missing_fall_back(tools, events):
    build = CorrectedJetsFactory(NAMES, JECStack({name: x for name, x in tools.items() if "Source" not in name})).build

    def smeared(jets, least):
        return build(ak.with_field(jets, ak.mask(jets.true_pt, jets.true_pt >= least), "true_pt")).pt

    with pytest.warns(distrag.FallbackWarning):
        assert_alike(smeared(events.jets, -99), distrag.fuse(smeared, fallback="warn")(events.jets, -99))
    for function in (smeared, distrag.fuse(smeared, fallback="ignore")):
        with pytest.raises(ValueError, match="None"):
            function(events.jets, 1)


@pytest.mark.gpu
def test_jets_that_are_on_the_gpu_stay_there(tools, events):
    build = CorrectedJetsFactory(NAMES, JECStack(tools)).build
    got = distrag.fuse(lambda jets: build(jets), fallback="raise")(ak.to_backend(events.jets, "cuda"))
    assert ak.backend(got) == "cuda"
    assert_alike(build(events.jets), ak.to_backend(got, "cpu"), atol=1e-4)
