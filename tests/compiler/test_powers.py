"""Powers with a constant exponent, which are written without `pow`."""

import awkward as ak
import numpy as np

import distrag
from tests.helpers.samples import eagerly


def powers(x):
    return [power(x, exponent) for power in (np.power, np.float_power) for exponent in (0.5, -1, 0, 2, 3)]


def test_they_are_numpys_at_the_infinities_and_at_both_zeros():
    x = ak.Array(np.array([-np.inf, -1, -0.0, 0, 4, np.inf, np.nan], np.float32))
    got = distrag.fuse(powers, fallback="raise")(x)
    # As text, NaN equals itself and the zeros differ.
    assert [str(each.to_list()) for each in got] == [str(each.to_list()) for each in eagerly(powers, x)]
