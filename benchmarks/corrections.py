"""coffea's CorrectedJetsFactory with all its variations, plain and under fuse.

python -m benchmarks.corrections [records] [momenta] [spectra] [missing_energies] [--device gpu] [--events 100000]

The text files of Summer22 are in tests/samples of coffea's repository, which $COFFEA_SAMPLES names. Both sides
get one core, and times are CPU times.
"""

import argparse
import os
from functools import partial
from pathlib import Path

import awkward as ak
import hist
import numpy as np
from coffea.jetmet_tools import CorrectedJetsFactory, CorrectedMETFactory, JECStack
from coffea.lookup_tools import extractor

import distrag
from benchmarks.deferral import cpu_ms
from benchmarks.reporting.timing import hardware, header, row

NAMES = {
    **{"JetPt": "pt", "JetMass": "mass", "JetEta": "eta", "JetPhi": "phi", "JetA": "area", "Rho": "density"},
    **{"ptRaw": "raw_pt", "massRaw": "raw_mass", "ptGenJet": "true_pt", "METpt": "pt", "METphi": "phi"},
    **{"UnClusteredEnergyDeltaX": "dx", "UnClusteredEnergyDeltaY": "dy"},
}


def jet_factory():
    files = extractor()
    files.add_weight_sets([f"* * {path}" for path in Path(os.environ["COFFEA_SAMPLES"]).glob("Summer22_*.txt.gz")])
    files.finalize()
    tools = files.make_evaluator()
    # coffea takes one word for the campaign.
    return CorrectedJetsFactory(NAMES, JECStack({name.replace("_22Sep2023", ""): tools[name] for name in dir(tools)}))


def generated(count):
    rng = np.random.default_rng(0)
    counts = rng.poisson(5, count)
    total = counts.sum()
    pt = 15 + rng.exponential(40, total)
    jets = {"pt": pt, "mass": pt / 8, "raw_pt": pt * rng.uniform(0.8, 1, total), "raw_mass": pt / 9}
    jets |= {"eta": rng.normal(0, 1.8, total), "phi": rng.uniform(-3.14, 3.14, total)}
    jets |= {"area": rng.normal(0.5, 0.03, total), "density": np.repeat(rng.uniform(5, 50, count), counts)}
    jets["true_pt"] = pt * rng.normal(1, 0.15, total) * (rng.random(total) < 0.8)
    met = {name: rng.uniform(0, high, count) for name, high in {"pt": 90, "phi": 3, "dx": 5, "dy": 5}.items()}
    events = ak.zip({"jets": ak.unflatten(ak.zip(jets), counts), "met": ak.zip(met)}, depth_limit=1)
    return ak.values_astype(events, np.float32)


def variations(factory, corrected):
    return [corrected, *[corrected[name][way] for name in factory.uncertainties() for way in ("up", "down")]]


def records(factory, events):
    return factory.build(events.jets)


def momenta(factory, events):
    return [jets.pt for jets in variations(factory, factory.build(events.jets))]


def spectra(factory, events):
    each = variations(factory, factory.build(events.jets))
    return [hist.Hist.new.Reg(50, 0, 1000).Double().fill(ak.sum(x.pt[x.pt > 30], axis=1)) for x in each]


def missing_energies(factory, events):
    met = CorrectedMETFactory(NAMES).build(events.met, factory.build(events.jets))
    return [each.pt for each in variations(factory, met)]


RESULTS = {result.__name__: result for result in (records, momenta, spectra, missing_energies)}


def numbers(factory, result):
    if isinstance(result, ak.Array):
        result = [jets.pt for jets in variations(factory, result)]
    return np.concatenate([x.values() if isinstance(x, hist.Hist) else ak.ravel(x).to_numpy() for x in result])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", nargs="*", default=list(RESULTS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--events", type=int, default=100_000)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    factory, events = jet_factory(), generated(options.events)
    print(f"{hardware(options.device)}, {options.events:,} events, {1 + 2 * len(factory.uncertainties())} variations\n")
    header("result", "plain coffea, ms", "fuse, ms", "ratio")
    for result in map(RESULTS.__getitem__, options.results):
        function = partial(result, factory)
        want, plain = cpu_ms(function, lambda: events, 1)
        fused = distrag.fuse(function, device=options.device, fallback="raise")
        got, ms = cpu_ms(fused, lambda: events, 3)
        # Rounding can move an event to the next bin.
        np.testing.assert_allclose(*[numbers(factory, x) for x in (got, want)], 1e-4, 3 if result is spectra else 1e-2)
        row(result.__name__.replace("_", " "), plain, ms, plain / ms)


if __name__ == "__main__":
    main()
