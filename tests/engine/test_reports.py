"""Which stage a report names as the limit, on a clock that only the test moves."""

import threading
from contextvars import copy_context
from types import SimpleNamespace

import pytest

from distrag import metering
from distrag.engine.reports import Computation, Expected, record_of


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(metering, "time", clock)
    return clock


def report_of(meter, offered_seconds=0):
    computation = Computation({"layer": Expected(1)})
    computation.hear(record_of(meter, "layer", 0))
    computation.offered_seconds = offered_seconds
    return computation.report()


def test_threads_in_one_stage_add_seconds_but_are_busy_once(clock):
    meeting = threading.Barrier(4)

    def decompress():
        with metering.stage("decompress"):
            meeting.wait()
            meeting.wait()

    with metering.measuring() as meter, metering.stage("python"):
        threads = [threading.Thread(target=copy_context().run, args=(decompress,)) for _ in range(3)]
        for thread in threads:
            thread.start()
        meeting.wait()
        clock.now += 3
        meeting.wait()
        for thread in threads:
            thread.join()
        with metering.stage("compute"):
            clock.now += 2
            with metering.waiting():
                clock.now += 4
        clock.now += 1
    report = report_of(meter)
    assert {name: x.seconds for name, x in report.stages.items() if x.seconds} == {
        "decompress": 9,
        "compute": 2,
        "python": 4,
    }
    assert report.limit[:2] == ("python", 0.4)
    assert "limited by python (40% of the workers' time): larger chunks" in repr(report)
    assert report_of(meter, offered_seconds=40).limit[:2] == ("idle", 0.75)


def test_a_stage_that_hardly_ran_is_not_the_limit(clock):
    with metering.measuring() as meter:
        clock.now += 9
        with metering.stage("decompress"):
            clock.now += 1
    assert report_of(meter).limit[:2] == ("waiting", 0.9)


def test_nothing_limits_a_computation_with_no_task_yet():
    assert Computation({"layer": Expected(1)}).report().limit is None
