"""coffea's mixed collections and PHYSLITE's links, under `fuse` and in graphs. Plain coffea gives the answers."""

from fnmatch import fnmatch

import awkward as ak
import dask
import pytest

import distrag
from tests.helpers.compare import assert_same
from tests.helpers.scenarios import reasons_for_pauses

nanoevents = pytest.importorskip("coffea.nanoevents")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Skipping", "ignore:Missing")
both_modes = pytest.mark.parametrize("mode", ["virtual", "dask"])


def loader(path, tree, schema, patterns):
    if not path.exists():
        pytest.skip(f"there is no {path}")

    def is_wanted(name):
        return any(fnmatch(name, pattern) for pattern in patterns.split())

    def load(mode):
        only = {"uproot_options" if mode == "dask" else "iteritems_options": {"filter_name": is_wanted}}
        return nanoevents.NanoEventsFactory.from_root({str(path): tree}, mode=mode, schemaclass=schema, **only).events()

    return load


def assert_fused(mode, function, load):
    want = function(load("virtual"))
    if mode == "virtual":
        got = distrag.fuse(function, fallback="raise")(load(mode))
        assert reasons_for_pauses() == []
    else:
        with distrag.enable(fallback="raise"):
            got = dask.compute(*function(load(mode)), scheduler="sync")
    for wanted, found in zip(want, got, strict=True):
        assert ak.count(wanted) > 0
        assert_same(ak.without_parameters(wanted), ak.without_parameters(found))


@pytest.fixture
def physlite(faults):
    patterns = "AnalysisElectronsAuxDyn.* AnalysisMuonsAuxDyn.* GSFTrackParticlesAuxDyn.* CombinedMuonTrack*AuxDyn.*"
    return loader(faults / "PHYSLITE_example.root", "CollectionTree", nanoevents.PHYSLITESchema, patterns)


@both_modes
def test_links_to_tracks(mode, physlite):
    def function(events):
        hard = events.Electrons[events.Electrons.pt > 20_000]
        leading = hard[ak.num(hard) > 0][:, 0]
        return events.Electrons.trackParticles.d0, leading.trackParticle.z0, ak.firsts(events.Muons).trackParticle.d0

    assert_fused(mode, function, physlite)


@both_modes
def test_electrons_and_muons_in_one_list(mode, data):
    def function(events):
        mixed = ak.concatenate([events.Electron, events.Muon], axis=1)
        leptons = ak.with_name(mixed, "PtEtaPhiMCandidate")
        first, second = ak.unzip(ak.combinations(leptons[ak.argsort(leptons.pt, ascending=False)], 2))
        opposite = first.charge != second.charge
        unnamed = ak.pad_none(mixed, 2)
        return (first + second)[opposite].mass, first.delta_r(second), (unnamed[:, 0] + unnamed[:, 1]).pt

    patterns = "run luminosityBlock event nMuon Muon_* nElectron Electron_*"
    assert_fused(mode, function, loader(data / "nano_dy.root", "Events", nanoevents.NanoAODSchema, patterns))
