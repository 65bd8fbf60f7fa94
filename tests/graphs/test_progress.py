"""The progress bar. Jobs here are long because they wait until the bar has been seen."""

import io
import os
import pty
import re
import signal
import subprocess
import sys
import termios
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stderr, redirect_stdout

import awkward as ak
import dask
import dask_awkward as dak
import numpy as np
import pytest
from distributed import Client

import distrag
from distrag import metering
from distrag.display import bars

DONE = r"100%\|.*\| 800 events, [\d.]+k? events/s, done in \d\d:\d\d *\n"
drawn = threading.Event()


class Screen(io.StringIO):
    def __init__(self, is_terminal=True):
        super().__init__()
        self.isatty = lambda: is_terminal

    def write(self, text):
        if "events/s" in text:
            drawn.set()
        return super().write(text)

    def last_line(self):
        return self.getvalue().rpartition("\r")[2]


@pytest.fixture(autouse=True)
def enabled(monkeypatch):
    monkeypatch.setattr(bars, "QUIET_SECONDS", 0)
    drawn.clear()
    with distrag.enable(fallback="ignore"):
        yield
    assert not painters()


@contextmanager
def terminal(out=True, errors=True):
    with redirect_stdout(Screen(out)), redirect_stderr(Screen(errors)) as screen:
        yield screen


def painters():
    return [thread for thread in threading.enumerate() if thread.name == "distrag progress"]


def numbers():
    return dak.from_awkward(ak.Array(np.arange(800)), 8)


def is_planning(part):
    return ak.backend(part) == "typetracer"


def wait_for_the_bar(part):
    assert is_planning(part) or drawn.wait(60)
    return part


def then(function, array):
    return dak.map_partitions(function, array, meta=ak.to_backend(ak.Array([1]), "typetracer"))


def long_job():
    return ak.sum(then(wait_for_the_bar, numbers() + 1))


@pytest.mark.parametrize("scheduler", ["sync", "threads"])
def test_a_long_job_ends_with_its_rate(scheduler):
    with terminal() as screen:
        assert long_job().compute(scheduler=scheduler) == 800 * 801 // 2
        assert re.fullmatch(DONE, screen.last_line())
    done, tasks, _ = metering.latest().progress()
    assert done == tasks


def test_on_a_cluster():
    with distrag.cluster(gpus=0, workers=1, processes=False) as cluster, Client(cluster), terminal() as screen:
        long_job().compute()
        assert re.fullmatch(DONE, screen.last_line())


def test_jobs_in_two_threads_each_count_their_own():
    both = threading.Barrier(2)

    def run(shift):
        def meet(part):
            if not is_planning(part) and part[0] == shift:
                both.wait(60)
            return wait_for_the_bar(part)

        return ak.sum(then(meet, numbers() + shift)).compute(scheduler="sync")

    followed = []
    with pytest.MonkeyPatch.context() as patch, terminal(), ThreadPoolExecutor(2) as pool:
        patch.setattr(bars, "showing", lambda progress, show=bars.showing: followed.append(progress) or show(progress))
        list(pool.map(run, (1, 2)))
    assert [(done == tasks, events) for done, tasks, events in (progress() for progress in followed)] == [
        (True, 800)
    ] * 2


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_job_that_fails_says_where_it_stopped(error):
    def fail(part):
        if is_planning(wait_for_the_bar(part)):
            return part
        raise error

    with terminal() as screen, pytest.raises(error):
        ak.sum(then(fail, numbers() + 1)).compute(scheduler="sync")
    assert re.search(r"stopped at \d/\d+ tasks after \d\d:\d\d *\n$", screen.last_line())


def test_a_short_job_shows_nothing(monkeypatch):
    monkeypatch.setattr(bars, "QUIET_SECONDS", 3600)
    with terminal() as screen:
        ak.sum(numbers()).compute()
    assert screen.getvalue() == ""


def count_painters(part):
    return ak.Array([len(painters())])


@pytest.mark.parametrize(("out", "errors"), [(True, True), (False, True), (True, False), (False, False)])
def test_nothing_is_drawn_into_a_pipe(out, errors):
    with terminal(out, errors):
        assert ak.max(then(count_painters, numbers())).compute() == (out and errors)


def test_a_graph_that_is_never_run_shows_nothing():
    with terminal() as screen:
        dask.optimize(long_job())
        assert dask.delayed(painters)().compute() == []
    assert screen.getvalue() == ""


def test_only_the_partitions_that_run_are_expected():
    with terminal() as screen:
        then(wait_for_the_bar, numbers() + 1).partitions[2:4].compute()
    assert metering.latest().progress() == (4, 4, 200)
    assert "200 events" in screen.last_line()


def test_disabling_gives_dask_its_functions_back():
    distrag.disable()
    assert dask.base.shorten_traceback is dask.utils.shorten_traceback
    assert dask.base.collections_to_dsk.__module__ == "dask.base"


ENDLESS = """
import signal, time, awkward as ak, dask_awkward as dak, distrag
from distributed import Client

def wait(part):
    time.sleep(600 if ak.backend(part) == "cpu" and list(part) == [2] else 0)
    return part

signal.signal(signal.SIGINT, signal.default_int_handler)
client = Client(distrag.cluster(gpus=0, workers=1, threads_per_worker=2))
distrag.enable("cpu", fallback="ignore")
numbers = dak.from_awkward(ak.Array([1, 2]), 2)
try:
    ak.sum(dak.map_partitions(wait, numbers, meta=ak.to_backend(ak.Array([1]), "typetracer"))).compute()
except KeyboardInterrupt:
    print("interrupted", flush=True)
client.shutdown()
"""


def test_ctrl_c_in_a_real_terminal():
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    process, seen = subprocess.Popen([sys.executable, "-c", ENDLESS], stdout=theirs, stderr=theirs), b""
    os.close(theirs)
    try:
        while b"| 2 events" not in seen:
            seen += os.read(ours, 4096)
        process.send_signal(signal.SIGINT)
        while b"interrupted" not in seen:
            seen += os.read(ours, 4096)
        process.wait(60)
    except OSError:
        pytest.fail(f"it ended early: {seen.decode(errors='replace')}")
    finally:
        process.kill()
        os.close(ours)
    # Dask's thread may log the cancelled wait in between, even before the bar's line ends.
    ending = rb"stopped at [23]/5 tasks after \d\d:\d\d *(?=\r\n|Task exception)(?s:.*)\r\ninterrupted"
    assert re.search(ending, seen), seen.decode(errors="replace")
