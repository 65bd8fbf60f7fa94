"""The sample files of coffea's repository, which are not part of the project, against coffea itself."""

import os
from pathlib import Path

import awkward as ak
import dask
import numpy as np
import pytest

import distrag
from tests.helpers.generators.lookups import assert_alike, assert_as_coffea, both_modes, evaluator_of, in_lists, near

pytest.importorskip("coffea")

from coffea.btag_tools import BTagScaleFactor
from coffea.jetmet_tools import CorrectedJetsFactory, CorrectedMETFactory, CorrectionLibJECStack, JECStack
from coffea.lookup_tools import rochester_lookup, txt_converters
from coffea.lumi_tools import LumiMask
from coffea.nanoevents import NanoEventsFactory

pytestmark = pytest.mark.filterwarnings("ignore")
NAMES = {
    **{"JetPt": "pt", "JetMass": "mass", "JetEta": "eta", "JetPhi": "phi", "JetA": "area", "Rho": "density"},
    **{"ptRaw": "raw_pt", "massRaw": "raw_mass", "ptGenJet": "true_pt", "METpt": "pt", "METphi": "phi"},
    **{"UnClusteredEnergyDeltaX": "MetUnclustEnUpDeltaX", "UnClusteredEnergyDeltaY": "MetUnclustEnUpDeltaY"},
}


@pytest.fixture(scope="module")
def samples():
    if not os.environ.get("COFFEA_SAMPLES"):
        pytest.skip("set COFFEA_SAMPLES to the folder tests/samples of coffea's repository")
    return Path(os.environ["COFFEA_SAMPLES"])


def edges_of(tool):
    """Those of each input: its bins, or else the limits that it is clipped to."""
    if not hasattr(tool, "signature"):
        return [tool._axes] if isinstance(tool._axes, np.ndarray) else tool._axes
    limits = {name: [tool._eval_knots] for name in tool._eval_vars if hasattr(tool, "_eval_knots")}
    for name in tool._eval_vars if not limits else ():
        limits[name] = [tool._eval_clamp_mins[name], tool._eval_clamp_maxs[name]]
    return [
        np.concatenate([ak.ravel(x) for x in ([tool._bins[n]] if n in tool._bins else limits[n])])
        for n in tool.signature
    ]


@pytest.mark.parametrize(
    "pattern",
    [
        *["*.jec.txt*", "*.jr.txt*", "*.jersf.txt*", "*.junc.txt*", "*AK4Calo.txt.gz"],
        *["*.ea.txt", "*.histo.json", "*.histo.root", "SFttbar*.root", "*L5Flavor*"],
    ],
)
def test_every_file_that_the_extractor_reads(samples, pattern):
    rng, paths = np.random.default_rng(8), sorted(samples.glob(pattern))
    assert paths
    # This file's formula has a pole, near which NumPy's own results differ by 1e-4 with and without AVX-512.
    tolerances = {"rtol": 1e-3} if "L5Flavor" in pattern else {}
    for path in paths:
        tools = evaluator_of(path)
        names = sorted(dir(tools))[:: len(dir(tools)) // 3 + 1]
        columns = {f"{name} {k}": near(x, rng) for name in names for k, x in enumerate(edges_of(tools[name]))}

        def looked_up(e, tools=tools, names=names):
            return {name: tools[name](*[e[x] for x in e.fields if x.startswith(name + " ")]) for name in names}

        assert_as_coffea("fuse", looked_up, in_lists(columns, rng), atol=1e-6, **tolerances)


@pytest.mark.parametrize(
    ("name", "point", "methods"),
    [
        ("testBTagSF.btag.csv", "medium", "comb,comb,incl"),
        ("DeepJet_102XSF_WP_V1.btag.csv.gz", "tight", "mujets,mujets,incl"),
        ("DeepCSV_102XSF_V1.btag.csv.gz", "reshape", "iterativefit,iterativefit,iterativefit"),
    ],
)
def test_b_tagging(samples, name, point, methods):
    tool, rng = BTagScaleFactor(str(samples / name), point, methods), np.random.default_rng(9)
    _, eta, pt, *tag = tool._corrections["central"]._axes
    columns = {"eta": near(eta, rng), "pt": near(pt, rng), "tag": near(tag or [0, 1], rng)}
    jets = in_lists(columns | {"flavour": rng.choice([0, 4, 5], 2_000)}, rng)
    names = ["central", max(tool._corrections)]
    assert_as_coffea(
        "fuse", lambda e: {x: tool.eval(x, e.flavour, e.eta, e.pt, e.tag, ignore_missing=True) for x in names}, jets
    )


def test_a_golden_file(samples):
    mask = LumiMask(str(samples / "Cert_294927-306462_13TeV_EOY2017ReReco_Collisions17_JSON.txt"))
    pairs = [(run + k, x + j) for run, each in mask._masks.items() for x in each for k in (0, 1) for j in (0, 1)]
    assert_as_coffea("fuse", lambda e: mask(e[:, 0], e[:, 1]), ak.Array(np.array(pairs)))


def simulated(samples, mode):
    return NanoEventsFactory.from_root({str(samples / "nano_dy.root"): "Events"}, mode=mode).events()


def assert_on_events(samples, mode, function, **tolerances):
    if mode == "fuse":
        want = function(simulated(samples, "virtual"))
        got = distrag.fuse(function, fallback="raise")(simulated(samples, "virtual"))
    else:
        (want,) = dask.compute(function(simulated(samples, "dask")), scheduler="sync")
        with distrag.enable(fallback="raise"):
            (got,) = dask.compute(function(simulated(samples, "dask")), scheduler="sync")
    assert_alike(want, got, **tolerances)


@both_modes
def test_rochester_corrections(samples, mode):
    tool = rochester_lookup.rochester_lookup(txt_converters.convert_rochester_file(str(samples / "RoccoR2018.txt.gz")))

    def factors(events):
        m = events.Muon
        more = {"kScaleDT": (), "kSpreadMC": (m.matched_gen.pt,), "kSmearMC": (m.nTrackerLayers, abs(m.phi) / 3.2)}
        found = {name: getattr(tool, name)(m.charge, m.pt, m.eta, m.phi, *x) for name, x in more.items()}
        return found | {"error": tool.kSmearMCerror(m.charge, m.pt, m.eta, m.phi, *more["kSmearMC"])}

    assert_on_events(samples, mode, factors)


@both_modes
@pytest.mark.parametrize("source", ["text", "correctionlib"])
def test_jets_and_missing_energy(samples, mode, source):
    if source == "text":
        tools = evaluator_of(*samples.glob("Summer22_*.txt.gz"))
        names = [name for name in dir(tools) if "Uncertainty" not in name or name.endswith(("Total", "FlavorQCD"))]
        stack = JECStack({name.replace("_22Sep2023", ""): tools[name] for name in names})
    else:
        tags = {"jec_tag": "Summer22_22Sep2023_V3", "jer_tag": "Summer22_22Sep2023_JRV1", "unc_sources": ["Total"]}
        path = str(samples / "jet_jerc_Summer22_V3.json.gz")
        stack = CorrectionLibJECStack.from_file(path, data_type="MC", jet_type="AK4PFPuppi", **tags)
    factory = CorrectedJetsFactory(NAMES, stack)

    def corrected(events):
        events = events[events.MET.pt > 15]
        jets = events.Jet
        jets["raw_pt"], jets["raw_mass"] = (1 - jets.rawFactor) * jets.pt, (1 - jets.rawFactor) * jets.mass
        jets["true_pt"] = ak.values_astype(ak.fill_none(jets.matched_gen.pt, 0), np.float32)
        jets["density"] = events.fixedGridRhoFastjetAll
        jets = factory.build(jets)
        return {"jets": jets, "met": CorrectedMETFactory(NAMES).build(events.MET, jets), "px": jets.JER.up.px}

    assert_on_events(samples, mode, corrected, rtol=1e-5, atol=1e-4)
