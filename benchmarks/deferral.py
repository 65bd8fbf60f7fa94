"""What deferring costs: a repeated call of whole processors on few events, and many pauses on many.

python -m benchmarks.deferral [processors] [pauses] [--device gpu]

The processors and their files' generator are in the folder workloads under $DISTRAG_SHARED. Times are CPU times.
"""

import argparse
import importlib
import os
import statistics
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import awkward as ak
import correctionlib
import numpy as np
from coffea.nanoevents import NanoEventsFactory

import distrag
from benchmarks.reporting.timing import hardware, header, row

SHARED = Path(os.environ.get("DISTRAG_SHARED") or Path(__file__).parents[2] / "shared")
FEW, MANY, PAUSES = 1_000, 1_000_000, 40


def cpu_ms(function, make_argument, repeats=5):
    """The result, and the median of the calls after the first. Each gets a new argument, which is not timed."""
    times = []
    for _ in range(1 + repeats):
        argument, start = make_argument(), time.process_time()
        result = function(argument)
        times.append(time.process_time() - start)
    return result, 1e3 * statistics.median(times[1:])


def assert_same(want, got):
    if isinstance(want, dict):
        assert want.keys() == got.keys()
        for key in want:
            assert_same(want[key], got[key])
    else:
        np.testing.assert_allclose(*[x.values() if hasattr(x, "axes") else x for x in (got, want)], rtol=1e-4)


def processors(device):
    sys.path.insert(0, str(SHARED / "workloads"))
    workloads, nanoaod = map(importlib.import_module, ("processors", "nanoaod"))
    header(f"{FEW:,} events", "plain coffea, ms", "fuse, ms", "ratio", "pauses")
    with tempfile.TemporaryDirectory() as folder:
        (path,) = nanoaod.write_files(folder, 1, "zstd", FEW)
        about = {"dataset": "sample", "xsec": 1.5, "is_data": False}

        def events():
            return NanoEventsFactory.from_root({path: "Events"}, mode="virtual", metadata=about).events()

        for processor in (workloads.TopPairs(), workloads.Dileptons()):
            want, plain = cpu_ms(processor.process, events)
            got, fused = cpu_ms(distrag.fuse(processor.process, device=device, fallback="ignore"), events)
            assert_same(want, got)
            row(type(processor).__name__, plain, fused, fused / plain, len(distrag.report().pauses))


def counts_after(correction, cuts, jets):
    corrected = jets.pt * correction.evaluate(jets.area, jets.eta, jets.pt, jets.rho)
    return [int(ak.sum(corrected > cut)) for cut in cuts]


def pauses(device):
    tables = correctionlib.CorrectionSet.from_file(str(SHARED / "data" / "jet_jerc_Summer22_V3.json.gz"))
    correction, rng = tables.compound["Summer22_22Sep2023_V3_MC_L1L2L3Res_AK4PFPuppi"], np.random.default_rng(0)
    counts = rng.poisson(4, MANY)
    ranges = {"pt": (15, 200), "eta": (-4, 4), "area": (0.4, 0.6), "rho": (5, 40)}
    columns = {name: rng.uniform(*limits, counts.sum()).astype(np.float32) for name, limits in ranges.items()}
    jets = ak.unflatten(ak.zip(columns), counts)
    header(f"{MANY:,} events", "1 pause, ms", f"{PAUSES} pauses, ms", "ratio")
    times = []
    for count in (1, PAUSES):
        function = partial(counts_after, correction, np.linspace(20, 150, count).tolist())
        got, ms = cpu_ms(distrag.fuse(function, device=device, fallback="raise"), lambda: jets, 3)
        np.testing.assert_allclose(got, function(jets), rtol=1e-5)
        times.append(ms)
    row("jet corrections", *times, times[1] / times[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["processors", "pauses"])
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    warnings.simplefilter("ignore", RuntimeWarning)  # coffea's, about cross-references that these files lack
    print(hardware(options.device))
    for part in options.parts:
        print()
        {"processors": processors, "pauses": pauses}[part](options.device)


if __name__ == "__main__":
    main()
