"""Rochester corrections, against coffea itself."""

import awkward as ak
import numpy as np
import pytest

import distrag
from tests.helpers.generators.lookups import assert_as_coffea, both_modes, in_lists, near

pytest.importorskip("coffea")

from coffea.lookup_tools.doublecrystalball import doublecrystalball
from coffea.lookup_tools.rochester_lookup import rochester_lookup

ETA, PHI, ABS_ETA, LAYERS = map(np.array, ([-2.4, -0.8, 0, 2.4], [-np.pi, 0, np.pi], [0, 0.9, 2.4], [0, 6.5, 9.5, 20]))


def seeded_corrections(rng, members=(1, 2)):
    def tables(shape, low, high, kinds=0):
        def member():
            return {k: rng.uniform(low, high, shape) for k in range(kinds)} if kinds else rng.uniform(low, high, shape)

        return {group: {k: member() for k in range(count)} for group, count in enumerate(members)}

    values = {"M": tables((3, 2), 0.99, 1.01, 2), "A": tables((3, 2), -1e-4, 1e-4, 2), "kRes": tables(2, 0.9, 1.1, 2)}
    values |= {"rsPars": tables((2, 3), 0, 1e-4, 3), "cbS": tables((2, 3), 0.9, 1.1)}
    values |= {"cbA": tables((2, 3), 1, 2.5), "cbN": tables((2, 3), 2, 9)}
    edges = {"scales": (ETA, PHI), "res": ABS_ETA, "cb": (ABS_ETA, LAYERS)}
    return rochester_lookup({"nsets": len(members), "members": members, "edges": edges, "values": values})


@both_modes
def test_scales_spreads_smearing_and_their_errors(mode):
    rng, count = np.random.default_rng(6), 1_000
    tool, pt = seeded_corrections(rng), rng.uniform(5, 200, count).astype(np.float32)
    columns = {"charge": rng.choice([-1, 1], count), "pt": pt, "eta": near(ETA, rng, count)}
    columns |= {"phi": near(PHI, rng, count), "true_pt": pt * rng.normal(1, 0.02, count)}
    columns |= {"layers": rng.integers(3, 22, count), "u": near([0, 1], rng, count)}

    def factors(e):
        muon = e.charge, e.pt, e.eta, e.phi
        more = {"kScaleDT": (), "kSpreadMC": (e.true_pt,), "kSmearMC": (e.layers, e.u)}
        return {name + end: getattr(tool, name + end)(*muon, *x) for name, x in more.items() for end in ("", "error")}

    assert_as_coffea(mode, factors, in_lists(columns, rng), rtol=1e-6, atol=1e-12)


def test_quantiles_of_the_crystal_ball():
    rng, count = np.random.default_rng(7), 3_000
    small = 10 ** rng.uniform(-9, 0, count)
    p = np.choose(rng.integers(0, 3, count), [near([0, 1], rng, count, np.float64), small, 1 - small])
    p[abs(p) < 1e-300] = 0  # a subnormal number has too few digits
    shapes = [rng.uniform(*limits, count) for limits in [(-0.2, 7)] * 2 + [(0.8, 12)] * 2 + [(-1, 1), (-0.1, 2)]]
    got = distrag.fuse(lambda *x: doublecrystalball.ppf(*x), fallback="raise")(*map(ak.Array, (p, *shapes)))
    assert type(got) is np.ndarray and not distrag.report().pauses
    np.testing.assert_allclose(got, doublecrystalball.ppf(p, *shapes), rtol=1e-6, atol=1e-12)
