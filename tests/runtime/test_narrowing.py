"""Records that differ in fields that a function never uses share its routine, and no others do."""

import copy

import awkward as ak
import numpy as np
import pytest

import distrag
from distrag.trace.deferred.evaluation import Evaluator
from tests.helpers.compare import assert_same

PT = ak.Array([[30.0, 50.0], [], [70.0], [10.0, 45.0]])
FLAGS = np.array([True, True, False, True])


def events_with(triggers=(), first=None, pt=PT, eta=PT / 20):
    flags = ak.zip({**dict.fromkeys(triggers, ~FLAGS), "wanted": FLAGS})
    return ak.zip({**(first or {}), "trigger": flags, "pt": pt, "eta": eta}, depth_limit=1)


def selected(events):
    events = events[events.trigger.wanted]
    events["hard"] = events.pt[events.eta > 1]
    return ak.sum(events[1:].hard), ak.num(events, axis=0)


@pytest.fixture
def lowerings(monkeypatch):
    """How many routines a call lowers. It also checks the result."""
    found, schedule = [], Evaluator.schedule
    monkeypatch.setattr(Evaluator, "schedule", lambda *given: found.append(1) or schedule(*given))

    def count(function, events):
        found.clear()
        assert_same(function(copy.copy(events)), distrag.fuse(function, fallback="raise")(events))
        return len(found)

    return count


def test_unused_fields_do_not_count(lowerings):
    lowerings(selected, events_with(first={"first_with_these_offsets": -PT}))
    assert not lowerings(selected, events_with(["other", "another"]))
    assert not lowerings(selected, events_with(first={"run": np.arange(4), "hard": PT * 2}))


def test_what_is_used_counts(lowerings):
    lowerings(selected, events_with())
    assert lowerings(selected, events_with(pt=ak.values_astype(PT, np.float32)))
    assert lowerings(selected, events_with(eta=ak.Array((PT / 20).tolist()))), "with offsets of its own"


def test_a_call_that_reaches_every_field_sees_every_field(lowerings):
    def passed(events):
        return ak.count_nonzero(ak.ravel(events[events.trigger.wanted].trigger))

    for triggers in ([], ["other"]):
        assert lowerings(passed, events_with(triggers))


def test_records_whose_behaviour_requires_an_unused_field(lowerings):
    class Charged(ak.Array):
        def __awkward_validation__(self):
            assert "charge" in self.fields

    leptons = ak.zip({"pt": [1.0, 2.0], "charge": [1, -1]}, with_name="Charged", behavior={("*", "Charged"): Charged})
    assert lowerings(lambda x: x.pt * 2, leptons)
