"""How do the momenta of the four leading jets vary together? A covariance matrix, as one product.

python examples/matrix_product.py                              # NumPy
DASK_ARRAY__BACKEND=cupy python examples/matrix_product.py     # CuPy
"""

import awkward as ak
import dask_awkward as dak
import numpy as np

import distrag
from distrag.demo import adl

distrag.enable(fallback="raise")
events = dak.from_awkward(adl.events(100_000), 4)

# One kernel selects and sorts the jets, and gives each event a row of four numbers.
central = ak.sort(events.Jet_pt[abs(events.Jet_eta) < 2.4], ascending=False)
features = ak.fill_none(ak.pad_none(central, 4, clip=True), 0).to_dask_array(dtype=np.float64).to_backend()

centred = features - features.mean(axis=0)
covariance = (centred.T @ centred / (len(features) - 1)).to_backend("numpy").compute()
print(f"covariance of {features.shape[1]} features in {len(features)} events, in GeV^2:\n{covariance.round(1)}")
