"""Compares what a scenario does with and without `fuse`."""

from functools import partial

import awkward as ak
import boost_histogram as bh
import numpy as np

import distrag


def lists():
    return ak.Array([[1.0, 20.0, 35.0], [], [50.0, 5.0]])


def flat():
    return ak.Array(np.arange(6.0))


def plain(x):
    """The value in Python's own types, with the class of each array and number."""
    if isinstance(x, dict):
        return {key: plain(item) for key, item in x.items()}
    if isinstance(x, (list, tuple)):
        return [plain(item) for item in x]
    if isinstance(x, bh.Histogram):
        return type(x), repr(x.axes), x.view(flow=True).tolist(), x.variances() is None
    if isinstance(x, (ak.Array, np.ndarray, np.generic)):
        return type(x), str(x.type if isinstance(x, ak.Array) else x.dtype), x.tolist()
    return x


def assert_same_scenario(scenario, **settings):
    """`scenario` takes a decorator: first one that does nothing, then `fuse`."""
    want = plain(scenario(lambda function: function))
    got = plain(scenario(partial(distrag.fuse, **{"fallback": "raise", **settings})))
    assert got == want, f"{got}, and not {want}"


def assert_same_call(function, *makers, **settings):
    """The result, and the arguments afterwards. Each call gets new ones from the `makers`."""

    def scenario(fuse):
        args = [make() for make in makers]
        return fuse(function)(*args), args

    assert_same_scenario(scenario, **settings)


def reasons_for_pauses():
    return [pause.reason for pause in distrag.report().pauses]
