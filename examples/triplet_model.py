"""A trained model inside the kernel: scores every triplet of jets, and histograms the mass of each event's best one."""

import awkward as ak
import dask_awkward as dak
import hist.dask
import numpy as np
import xgboost

import distrag


def simulated_jets(events, rng):
    """In each event, the first three jets are harder and closer together than the others."""
    counts = rng.integers(3, 9, events)
    is_top = ak.flatten(ak.local_index(ak.unflatten(np.zeros(counts.sum()), counts))).to_numpy() < 3
    pt = 30 + rng.exponential(np.where(is_top, 70, 25))
    eta, phi = rng.normal(0, np.where(is_top, 0.5, 1.6), (2, len(pt)))
    return ak.unflatten(ak.zip({"pt": pt, "eta": eta, "phi": phi, "is_top": is_top}), counts)


def pair_mass_squared(a, b):
    return 2 * a.pt * b.pt * (np.cosh(a.eta - b.eta) - np.cos(a.phi - b.phi))


def triplets_of(jets):
    """The features of each triplet, of which the first is its mass, and whether it is the top quark's."""
    a, b, c = ak.unzip(ak.combinations(jets, 3))
    pairs = pair_mass_squared(a, b), pair_mass_squared(a, c), pair_mass_squared(b, c)
    features = [np.sqrt(pairs[0] + pairs[1] + pairs[2]), a.pt + b.pt + c.pt, *pairs]
    return features, a.is_top & b.is_top & c.is_top


rng = np.random.default_rng(0)
features, is_top = triplets_of(simulated_jets(2_000, rng))
classifier = xgboost.XGBClassifier(n_estimators=30, max_depth=4, n_jobs=1)
classifier.fit(np.column_stack([ak.flatten(x).to_numpy() for x in features]), ak.flatten(is_top).to_numpy())
tagger = distrag.model(classifier)  # or the path of an XGBoost or ONNX file

with distrag.enable(fallback="raise"):
    features, is_top = triplets_of(dak.from_awkward(simulated_jets(50_000, rng), 4))
    best = ak.argmax(tagger(*features), axis=1, keepdims=True)
    masses = hist.dask.Hist.new.Reg(40, 0, 800, name="mass").Bool(name="is_top").Double()
    masses.fill(ak.flatten(features[0][best]), ak.flatten(is_top[best]))
    print(f"{len(distrag.explain(masses).kernels)} kernel")
    masses = masses.compute()

print(f"the best triplet is the right one in {masses[sum, True]:.0f} of {masses.sum(flow=True):.0f} events")
