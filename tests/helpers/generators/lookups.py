"""Seeded tables in the formats that coffea's tools read, inputs that try their edges, and a strict comparison."""

import itertools

import awkward as ak
import dask
import dask_awkward as dak
import numpy as np
import pytest

import distrag

ETA = [-5.191, -2.5, -1.305, 0, 0.087, 1.305, 2.5, 5.191]
ODD = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1e30, -1e30]


def near(edges, rng, count=2_000, dtype=np.float32):
    """Values on and beside the edges, between and beyond them, and those that are no ordinary numbers."""
    edges = np.unique(np.asarray(edges, float))
    own, reach = edges.astype(dtype), max(np.ptp(edges), 1) / 10
    special = np.concatenate([own, np.nextafter(own, np.inf), np.nextafter(own, -np.inf), ODD])
    wider = np.concatenate([[edges[0] - reach], edges, [edges[-1] + reach]])
    between = np.interp(rng.uniform(0, len(wider) - 1, count), np.arange(len(wider)), wider)
    return np.where(rng.random(count) < 0.3, rng.choice(special, count), between).astype(dtype)


def in_lists(columns, rng):
    """Lists of records, of which some are empty."""
    total = len(next(iter(columns.values())))
    return ak.unflatten(ak.zip(columns), np.diff([0, *np.sort(rng.integers(0, total, total // 3)), total]))


def evaluator_of(*paths):
    from coffea.lookup_tools import extractor

    files = extractor()
    files.add_weight_sets([f"* * {path}" for path in paths])
    files.finalize()
    return files.make_evaluator()


def _lines(rng, inner, numbers):
    """A line for each bin in eta, or for each of a few bins within it."""
    for eta in itertools.pairwise(ETA):
        edges = np.sort(rng.choice(inner, rng.integers(2, 6), replace=False)) if inner else None
        for bounds in itertools.pairwise(edges) if inner else [()]:
            given = numbers()
            yield " ".join(f"{x:.6g}" for x in (*eta, *bounds, len(given), *given))


def write_jet_files(folder, rng, sources=2):
    """Two levels of correction and a constant one, a resolution, its scale factors, and uncertainties."""
    u, pts, rhos = rng.uniform, [8, 15, 27.3, 50, 120, 400, 6500], [0, 7.3, 15, 22.1, 40, 90]
    knots = [9, 15, 32.5, 80, 300, 2000]

    def curves():
        return [x for knot in knots for x in (knot, u(0, 0.05), u(0, 0.05))]

    files = {
        "L1FastJet_AK4PFchs.jec": [
            "{1 JetEta 3 Rho JetPt JetA max(0.0001,1-(z/y)*([0]+[1]*x*(1+[2]*log(y)))) Correction L1FastJet}",
            *_lines(rng, None, lambda: [0, u(50, 70), u(1, 9), 6500, 0, 10, u(-1, 1), u(0.1, 0.3), u(0, 0.1)]),
        ],
        "L2Relative_AK4PFchs.jec": [
            "{2 JetEta JetPt 1 JetPt (x<[3])*[0]+(x>=[3])*([1]+[2]*TMath::Erf(log10(x))*exp(-x/500)) Correction L2}",
            *_lines(rng, pts, lambda: [u(5, 12), u(900, 3000), u(1, 1.2), u(1, 1.1), u(0, 0.1), rng.choice(pts)]),
        ],
        "L3Absolute_AK4PFchs.jec": ["{1 JetEta 1 JetPt 1.0123456789 Correction L3Absolute}", "-5.191 5.191 2 4 5000"],
        "PtResolution_AK4PFchs.jr": [
            "{2 JetEta Rho 1 JetPt sqrt([0]*abs([0])/(x*x)+[1]*[1]*pow(x,[3])+[2]*[2]) Resolution}",
            *_lines(rng, rhos, lambda: [15, 3000, u(1, 3), u(0.5, 1), u(0.02, 0.05), u(-1, -0.7)]),
        ],
        "SF_AK4PFchs.jersf": [
            "{2 JetEta JetPt 0 None ScaleFactor}",
            *_lines(rng, pts, lambda: [u(1.05, 1.2), u(0.9, 1.05), u(1.2, 1.4)]),
        ],
        "UncertaintySources_AK4PFchs.junc": [
            line
            for k in range(sources)
            for line in (f"[Source{k}]", '{1 JetEta 1 JetPt "" Correction JECSource}', *_lines(rng, None, curves))
        ],
    }
    paths = [folder / f"Toy_V1_MC_{name}.txt" for name in files]
    for path, lines in zip(paths, files.values(), strict=True):
        path.write_text("\n".join(lines) + "\n")
    return paths


def assert_alike(want, got, rtol=1e-5, atol=0.0, where="result"):
    """The same types, lists and missing values, and numbers that differ by rounding at most."""
    if isinstance(want, dict):
        assert want.keys() == got.keys()
        for key in want:
            assert_alike(want[key], got[key], rtol, atol, f"{where}[{key!r}]")
        return
    assert got.type == want.type, f"{where}: {got.type}, not {want.type}"
    if want.fields:
        assert got.fields == want.fields, where
        assert_alike(*[{name: x[name] for name in x.fields} for x in (want, got)], rtol, atol, where)
        return
    assert ak.array_equal(*[ak.zeros_like(ak.materialize(x)) for x in (want, got)], same_content_types=False), where
    np.testing.assert_allclose(*[ak.flatten(x, None).to_numpy() for x in (got, want)], rtol, atol, err_msg=where)


def computed(mode, function, array):
    """Without a fallback, under `fuse` or as a graph of one partition."""
    if mode == "fuse":
        return distrag.fuse(function, fallback="raise")(array)
    with distrag.enable(fallback="raise"):
        return dask.compute(function(dak.from_awkward(array, 1)), scheduler="sync")[0]


def assert_as_coffea(mode, function, array, pauses=0, **tolerances):
    with np.errstate(all="ignore"):
        want = function(array)
    assert_alike(want, computed(mode, function, array), **tolerances)
    assert mode != "fuse" or len(distrag.report().pauses) == pauses, distrag.report().pauses


both_modes = pytest.mark.parametrize("mode", ["fuse", "graph"])
