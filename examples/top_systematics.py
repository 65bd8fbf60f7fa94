"""The hadronic top mass under twenty shifts of the jet energy scale. The shifts become one loop in one kernel.

python examples/top_systematics.py NANOAOD_FILE
"""

import sys

import awkward as ak
import hist.dask
import numpy as np
import uproot
import vector

import distrag

vector.register_awkward()
distrag.enable(fallback="raise")

events = uproot.dask({sys.argv[1]: "Events"}, steps_per_file=4)
one_lepton = ak.sum(events.Muon_pt > 20, axis=1) + ak.sum(events.Electron_pt > 20, axis=1) == 1
masses = hist.dask.Hist.new.StrCat([], name="shift", growth=True).Reg(50, 0, 1000, name="mass").Weight()

for percent in range(-10, 11):
    scale = 1 + percent / 100
    fields = {
        "pt": events.Jet_pt * scale,
        "eta": events.Jet_eta,
        "phi": events.Jet_phi,
        "mass": events.Jet_mass * scale,
    }
    jets = ak.zip(fields, with_name="Momentum4D")
    jets = jets[jets.pt > 20]
    chosen = one_lepton & (ak.num(jets) >= 3)
    a, b, c = ak.unzip(ak.combinations(jets[chosen], 3))
    tops = a + b + c
    top = tops[ak.argmax(tops.pt, axis=1, keepdims=True)][:, 0]
    masses.fill(shift=f"{percent:+d}%", mass=top.mass, weight=np.sign(events.genWeight[chosen]))

print(distrag.explain(masses))
result = masses.compute()
for shift in ("-10%", "+0%", "+10%"):
    print(f"{shift:>4}: {result[shift, :].sum(flow=True).value:.0f} weighted events")
