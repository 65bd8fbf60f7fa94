"""`report` tells each caller of its own computation."""

from concurrent.futures import ThreadPoolExecutor

import awkward as ak
import dask_awkward as dak
import numpy as np
import pytest
from distributed import Client

import distrag


@pytest.fixture(autouse=True)
def enabled():
    with distrag.enable(fallback="raise"):
        yield


def total(rows):
    return ak.sum(dak.from_awkward(ak.Array(np.arange(rows)), 2))


def test_threads():
    def events(rows):
        total(rows).compute()
        return distrag.report().events

    assert events(5) == 5
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(events, range(10, 22))) == list(range(10, 22))
    assert distrag.report().events == 5
    with ThreadPoolExecutor(1) as pool:  # this thread has computed nothing
        assert pool.submit(distrag.report).result().events in range(10, 22)


def test_futures():
    with distrag.cluster(gpus=0, workers=1, processes=False) as cluster, Client(cluster) as client:
        small, large = client.compute(total(10)), client.compute(total(100))
        for future, rows in ((small, 10), (large, 100), (small, 10)):
            assert (future.result(), distrag.report().events) == (sum(range(rows)), rows)
        client.gather([small, large])
        assert distrag.report().events == 110
        held = client.compute(lazy := total(30))
        held.result()
        assert (lazy.compute(), distrag.report().events) == (435, 30)
