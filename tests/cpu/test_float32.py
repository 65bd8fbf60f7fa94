"""The float32 functions that the host does not take from the C library."""

import awkward as ak
import numpy as np

import distrag

FUNCTIONS = (np.sin, np.cos, np.exp, np.log, np.sinh, np.cosh, np.tanh, np.arcsinh, np.arctan2, np.hypot)


def test_within_a_unit_in_the_last_place(device):
    rng = np.random.default_rng(0)
    special = [0.0, -0.0, 1.0, -1.0, 1e-40, 3e38, np.inf, -np.inf, np.nan]
    spread = np.exp(rng.uniform(-40, 40, 20_000)) * rng.choice([-1, 1], 20_000)
    x = np.concatenate([rng.uniform(-7, 7, 50_000), spread, np.arange(-3000, 3000) * np.pi / 2])
    x, y = np.append(x, np.repeat(special, 9)), np.append(rng.permutation(x), np.tile(special, 9))
    narrow = [column.astype(np.float32) for column in (x, y)]
    results = distrag.fuse(lambda *xy: [f(*xy[: f.nin]) for f in FUNCTIONS])(*map(ak.Array, narrow))
    for function, result in zip(FUNCTIONS, results, strict=True):
        with np.errstate(all="ignore"):
            want = function(*narrow[: function.nin], dtype=np.float64).astype(np.float32)
        got, finite = result.to_numpy(), np.isfinite(want)
        np.testing.assert_array_equal(got[~finite], want[~finite])
        np.testing.assert_array_equal(np.signbit(got[finite]), np.signbit(want[finite]))
        np.testing.assert_array_max_ulp(got[finite], want[finite], 1 if device == "cpu" else 4)


def test_the_same_bits_beside_an_extreme_argument_and_in_a_list():
    """One argument that a series cannot take sends its neighbours down another path, as does a list with gaps."""
    x = np.random.default_rng(1).uniform(0.01, 9, 3000).astype(np.float32)
    fused = distrag.fuse(lambda x: [f(*[x, x - 3][: f.nin]) for f in FUNCTIONS])
    beside = x.copy()
    beside[::100] = np.nan
    usual = ~np.isnan(beside)
    lists = ak.unflatten(x, np.full(1000, 3))
    for plain, mixed, nested, gapped in zip(
        *map(fused, (ak.Array(x), ak.Array(beside), lists, lists[::2])), strict=True
    ):
        assert ak.array_equal(plain[usual], mixed[usual])
        assert ak.array_equal(plain, ak.flatten(nested))
        assert ak.array_equal(nested[::2], gapped, same_content_types=False)
