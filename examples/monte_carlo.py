"""How often does jet resolution carry an event over a cut? The answer is the same for any partitioning."""

import awkward as ak
import dask_awkward as dak
import numpy as np

import distrag
from distrag.demo import adl

distrag.enable(fallback="raise")
generated = adl.events(200_000)

for partitions in (1, 7):
    true_pt = dak.from_awkward(generated, partitions).Jet_pt
    measured_pt = distrag.random(true_pt, "normal", seed=1, loc=true_pt, scale=np.sqrt(true_pt))
    truly, seemingly = (ak.sum(pt > 60, axis=1) >= 2 for pt in (true_pt, measured_pt))
    passed, gained, lost = distrag.compute(ak.sum(truly), ak.sum(seemingly & ~truly), ak.sum(truly & ~seemingly))
    print(f"{partitions} partition(s): {passed} events pass; smearing adds {gained} and removes {lost}")
