"""The dimuon mass spectrum, from CMS open data (CERN Open Data record 12341) as an RNTuple or a TTree.

python examples/dimuon.py FILE [PICTURE]
"""

import sys

import awkward as ak
import hist.dask
import uproot
import vector
from matplotlib.figure import Figure

import distrag

vector.register_awkward()
distrag.enable(fallback="raise")

events = uproot.dask({sys.argv[1]: "Events"}, steps_per_file=4)
fields = {name: events[f"Muon_{name}"] for name in ("pt", "eta", "phi", "mass", "charge")}
first, second = ak.unzip(ak.combinations(ak.zip(fields, with_name="Momentum4D"), 2))
mass = (first + second).mass[first.charge != second.charge]

lazy = hist.dask.Hist.new.Log(120, 0.25, 300, label="dimuon mass [GeV]").Int64().fill(ak.flatten(mass))
print(distrag.explain(lazy))
spectrum = lazy.compute()
print(f"{spectrum[81j:101j:sum]:.0f} of {spectrum.sum():.0f} pairs are near the Z boson's mass")

figure = Figure()
axes = figure.subplots(subplot_kw={"xscale": "log", "xlabel": spectrum.axes[0].label, "ylabel": "pairs"})
axes.stairs(spectrum.values(), spectrum.axes[0].edges)
figure.savefig(sys.argv[2] if len(sys.argv) > 2 else "dimuon.png")
