"""The first result of very large programs, in a new process with an empty kernel cache, against eager Awkward's.

python -m benchmarks.compiling.growth [PROGRAM ...] [--scale 2] [--events 1000] [--device gpu]

Times are CPU times, the compiler's included, so they are those of one core.
"""

import argparse
import json
import os
import random
import tempfile
from functools import partial

import awkward as ak
import hist
import numpy as np

import distrag
from benchmarks.reporting.timing import hardware, header, in_a_new_process, row

# Each keeps its values within a few units of zero, and does not magnify rounding errors.
NUMBER_STEPS = (
    lambda x, c, e: x + c / 8,
    lambda x, c, e: x * (0.5 + c / 2),
    lambda x, c, e: c - x,
    lambda x, c, e: x / (1 + c),
    lambda x, c, e: abs(x),
    lambda x, c, e: np.sin(x),
    lambda x, c, e: np.tanh(x),
    lambda x, c, e: np.hypot(x, c),
    lambda x, c, e: np.minimum(x, 1 + c),
    lambda x, c, e: x + e.jets.eta,
    lambda x, c, e: x - e.weight,
)
LIST_STEPS = (
    lambda x, c, e: x + c,
    lambda x, c, e: np.sin(x),
    lambda x, c, e: x[:, ::-1],
    lambda x, c, e: x[x > -9 - c],
    lambda x, c, e: ak.where(x > c, x, c),
    lambda x, c, e: x - ak.sum(x, axis=1) / 64,
)


def events_of(count):
    rng = np.random.default_rng(0)
    counts = rng.poisson(4, count)
    jets = {"pt": rng.exponential(40, counts.sum()), "eta": rng.normal(0, 2, counts.sum())}
    met, weight = rng.exponential(30, count), rng.normal(1, 0.1, count)
    return ak.Array({"jets": ak.unflatten(ak.zip(jets), counts), "met": met, "weight": weight})


def repeated(count, events):
    x = events.jets.pt
    for k in range(count // 2):
        x = x * 0.999 + k / count
    return ak.sum(x, axis=1)


def chained(steps, count, events):
    rng, x = random.Random(0), events.jets.pt / 40
    for _ in range(count):
        x = rng.choice(steps)(x, rng.random(), events)
    return ak.sum(x, axis=1)


def histograms(count, events):
    jets, made = events.jets, []
    for k in range(count):
        cut, histogram = k / 20, hist.Hist.new.Reg(20 + k % 7, 0, 200 + k % 11).Weight()
        if k % 3 == 0:
            histogram.fill(ak.flatten(jets.pt[jets.pt > cut]))
        elif k % 3 == 1:
            passed = events.met > cut
            histogram.fill(events.met[passed], weight=events.weight[passed])
        else:
            histogram.fill(ak.sum(jets.pt[abs(jets.eta) < cut / 10], axis=1), weight=events.weight)
        made.append(histogram)
    return made


def spectra(count, events):
    """Histograms that cost eager Awkward next to nothing."""
    columns = events.met, events.weight, ak.flatten(events.jets.pt)
    return [hist.Hist.new.Reg(50, 0, 200).Double().fill(columns[k % 3] * (1 + k / count)) for k in range(count)]


PROGRAMS = {
    "spectra": (spectra, 1000),
    "histograms": (histograms, 1000),
    "repeated": (repeated, 5000),
    "differing": (partial(chained, NUMBER_STEPS), 5000),
    "lists": (partial(chained, LIST_STEPS), 2500),
}


def cpu_timed(function, events):
    start = sum(os.times()[:4])
    result = function(events)
    return result, sum(os.times()[:4]) - start


def numbers_in(result):
    return np.concatenate([x.values() for x in result]) if isinstance(result, list) else result.to_numpy()


def measure(name, count, length, device):
    function, events = partial(PROGRAMS[name][0], int(count)), events_of(int(length))
    want, eager = cpu_timed(function, events)
    fused = distrag.fuse(function, device=device, fallback="raise")
    (got, first), (_, second) = cpu_timed(fused, events), cpu_timed(fused, events)
    np.testing.assert_allclose(numbers_in(got), numbers_in(want), rtol=1e-9, atol=1e-9)
    return eager, first, first / eager, second


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("programs", nargs="*", default=list(PROGRAMS), help=", ".join(PROGRAMS))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the programs' lengths")
    parser.add_argument("--events", type=int, default=1000)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--measure", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(*options.measure)))
        return
    print(f"{hardware(options.device)}, {options.events:,} events\n")
    header("program", "steps", "eager, s", "first result, s", "ratio", "second result, s")
    for name in options.programs:
        count = round(PROGRAMS[name][1] * options.scale)
        with tempfile.TemporaryDirectory() as cache:
            figures = in_a_new_process(__spec__.name, cache, "--measure", name, count, options.events, options.device)
        row(name, f"{count:,}", *figures)


if __name__ == "__main__":
    main()
