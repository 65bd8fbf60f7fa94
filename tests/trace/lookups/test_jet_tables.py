"""The lookups of text files for jets, and the classes that stack them, against coffea itself."""

import numpy as np
import pytest

from tests.helpers.generators import lookups
from tests.helpers.generators.lookups import assert_as_coffea, both_modes, in_lists, near

pytest.importorskip("coffea")

from coffea.jetmet_tools import FactorizedJetCorrector


@both_modes
def test_corrections_resolutions_scale_factors_and_uncertainties(mode, tmp_path):
    rng = np.random.default_rng(3)
    tools = lookups.evaluator_of(*lookups.write_jet_files(tmp_path, rng))
    pts = [8, 9, 15, 27.3, 32.5, 50, 80, 120, 300, 400, 2000, 6500]
    edges = {"JetEta": lookups.ETA, "JetPt": pts, "Rho": [0, 7.3, 15, 22.1, 40, 90], "JetA": [0, 1]}
    dtype = np.float32 if mode == "fuse" else np.float64
    jets = in_lists({name: near(each, rng, dtype=dtype) for name, each in edges.items()}, rng)
    levels = FactorizedJetCorrector(**{name: tools[name] for name in dir(tools) if "_MC_L" in name})

    def looked_up(e):
        found = {name: tools[name](*[e[x] for x in tools[name].signature]) for name in dir(tools)}
        found["one area"] = tools["Toy_V1_MC_L1FastJet_AK4PFchs"](e.JetEta, e.Rho, e.JetPt, 0.5)
        return found | {"stacked": levels.getCorrection(**{name: e[name] for name in levels.signature})}

    assert_as_coffea(mode, looked_up, jets, atol=1e-6)
