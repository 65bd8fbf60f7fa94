"""Whole analyses, unchanged, against their eager results."""

import re
from itertools import combinations

import dask_awkward as dak
import pytest

import distrag
from benchmarks.analyses import ANALYSES, systematics
from distrag.demo import adl
from tests.helpers.compare import assert_same


@pytest.mark.parametrize("name", ANALYSES)
def test_analysis(name, data):
    if name.startswith("coffea"):
        pytest.importorskip("coffea")
    with distrag.enable(fallback="raise"):
        lazy = ANALYSES[name](data, lazy=True)
        kernels = distrag.explain(lazy).kernels
        (got,) = distrag.compute(lazy)
    assert_same(ANALYSES[name](data, lazy=False), got)
    datasets = 2 if name == "coffea_dimuon" else 1
    assert len(kernels) <= datasets * {"ttbar": 1, "systematics": 1, "nested_records": 5}.get(name, 2)


def test_variations_become_one_loop():
    events = adl.events(2000)
    few, many = (systematics(None, True, count, dak.from_awkward(events, 4)) for count in (16, 50))
    plans = [distrag.explain(lazy) for lazy in (few, many)]
    assert [len(plan.kernels) for plan in plans] == [1, 1]
    assert len(plans[1].kernels[0].source) < 1.1 * len(plans[0].kernels[0].source)
    assert plans[1].tasks <= 3 * 4
    assert_same(systematics(None, False, 50, events), distrag.compute(many, fallback="raise")[0])


def test_tables_share_a_slot_only_with_their_own_item_size():
    """Else one GPU thread's table would cover its neighbours', when they are at different lines."""
    lazy = systematics(None, True, 16, dak.from_awkward(adl.events(100), 1))
    (kernel,) = distrag.explain(lazy, device="gpu").kernels
    tables = re.findall(r"\bTABLE\([a-z]+(\d*), \w+, [^,]+, (\d+),", kernel.source)
    slots = {range(int(before), int(before) + int(bits or 8) // 8) for bits, before in tables}
    assert len(tables) > len(slots) > len(set(map(len, slots))) > 1
    assert all(set(one).isdisjoint(other) for one, other in combinations(slots, 2))
