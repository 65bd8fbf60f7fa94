"""Costly values that several launches need are computed once."""

import awkward as ak
import numpy as np
import pytest

from distrag.compiler.ir.expr import walk, workspace
from tests.helpers.samples import assert_fuses, program_of

RNG = np.random.default_rng(0)
COUNTS = RNG.poisson(3, 60)
EVENTS = ak.Array({"x": ak.unflatten(RNG.uniform(0, 9, COUNTS.sum()), COUNTS), "met": RNG.uniform(0, 9, 60)})


def costly(x):
    for _ in range(6):
        x = np.arctan(x) + np.sin(x)
    return x


def items(e):
    x = costly(e.x[e.met > 2])
    return x[x > 1.98]


def rows(e):
    total = ak.sum(costly(e.x), axis=1)
    return total - ak.sum(total)


def apart(e):
    """The first launch computes it for other rows than the second needs."""
    total = ak.sum(costly(e.x), axis=1)
    return ak.where(e.met > 3, total, 0) - ak.sum(total[e.met < 6])


def launches_with(op, function, events):
    with workspace():
        launches = program_of(function, events).launches
        return [any(part.op == op for part in walk(launch.body().statements)) for launch in launches]


@pytest.mark.parametrize(("function", "again"), [(items, False), (rows, False), (apart, True)])
def test_a_later_launch_reads_what_the_first_has_computed(function, again):
    assert launches_with("arctan", function, EVENTS) == [True, again]
    assert_fuses(function, EVENTS)
    assert_fuses(function, EVENTS[7:50])


def test_a_rows_total_is_stored_and_not_its_items():
    first = program_of(rows, EVENTS).stages[0]
    assert [each.length for each in first.allocations if each.kind == "set"] == [first.launches[0].rows]


def test_the_items_of_lists_that_may_overlap_are_not_stored():
    twice = ak.Array({"x": EVENTS.x[[3, 3, 4]], "met": [5.0, 6.0, 7.0]})
    assert launches_with("arctan", items, twice) == [True, True]


def test_a_cheap_value_is_computed_again():
    assert launches_with("sin", lambda e: e.x[np.sin(e.x) > 0], EVENTS) == [True, True]
