"""The demo's queries, and eager Awkward's answers to them."""

from functools import cache
from pathlib import Path

import hist
import numpy as np

import distrag
from deploy import demo
from distrag.demo import adl

RECIPES = Path(demo.__file__).parent
EVENTS, PARTITIONS = 500, 4
# Text that a shell, sbatch or Kubernetes would each change if they took it for code.
AWKWARD_TEXT = """it's "$HOME" `id` $(HOME) $$ 100%j; # a b"""


def lazy():
    return demo.histograms(EVENTS * PARTITIONS, EVENTS)


@cache
def eager(events=EVENTS, partitions=PARTITIONS):
    histograms = {name: hist.Hist.new.Reg(100, 0, 200).Double() for name in adl.QUERIES}
    for seed in range(partitions):
        for name, query in adl.QUERIES.items():
            histograms[name].fill(query(adl.events(events, seed)))
    return histograms


def assert_right(histograms):
    assert histograms.keys() == eager().keys()
    for name, wanted in eager().items():
        np.testing.assert_array_equal(histograms[name].values(flow=True), wanted.values(flow=True), name)


def assert_computes(client):
    assert_right(distrag.compute(lazy(), fallback="raise", scheduler=client)[0])


def assert_printed(text, events):
    for name, histogram in eager(events, 1).items():
        assert f"{name}: {histogram.sum(flow=True):.0f} entries" in text, text
