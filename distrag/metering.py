"""Measures a task's stages, for `report` and the progress bar. Outside a task, nothing is recorded."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

STAGES = ("read", "decompress", "copy", "compile", "compute", "merge", "python")
_NO_SECONDS, _NO_BYTES = dict.fromkeys(STAGES, 0.0), dict.fromkeys(STAGES, 0)


class Pause(NamedTuple):
    """A line of the user's where Python needed a value, so that kernels had to run."""

    file: str
    line: int
    reason: str


class Meter:
    """A task's threads share one. `seconds` add up over the threads, and a stage is `busy` while any is in it."""

    def __init__(self) -> None:
        self.events = self.bytes_read = 0
        self.seconds, self.peaks = _NO_SECONDS.copy(), _NO_BYTES.copy()
        self.held, self.busy = _NO_BYTES.copy(), _NO_SECONDS.copy()
        self.started, self.ended = time.perf_counter(), 0.0
        self._threads, self._since = _NO_BYTES.copy(), _NO_SECONDS.copy()
        self.skipped: list[Any] = []
        self.pauses: list[Pause] = []
        self.lock = threading.Lock()

    def hold(self, name: str, size: int) -> None:
        with self.lock:
            self.held[name] += size
            self.peaks[name] = max(self.peaks[name], self.held[name])

    def switch(self, left: str | None, entered: str | None) -> None:
        """A thread goes from one stage to another. None is no stage."""
        with self.lock:
            now = time.perf_counter()
            for name, step in (left, -1), (entered, 1):
                if name is not None:
                    if threads := self._threads[name]:
                        self.seconds[name] += threads * (now - self._since[name])
                        self.busy[name] += now - self._since[name]
                    self._threads[name], self._since[name] = threads + step, now


_meter: ContextVar[Meter | None] = ContextVar("meter", default=None)
# A thread that is given a copy of another's context is not in that one's stage.
_inside: ContextVar[tuple[Meter | None, int, str | None]] = ContextVar("stage", default=(None, 0, None))
_noted: ContextVar[list[Any] | None] = ContextVar("noted", default=None)


# What `report` tells of, in each thread and in the process: a fused call's meter, or one or several computations.
_own, _anyones = threading.local(), None


def set_latest(measured: object) -> None:
    global _anyones
    _own.latest = _anyones = measured


def own_latest() -> object:
    return getattr(_own, "latest", None)


def latest() -> object:
    """A thread that has computed nothing itself has left that to others."""
    return own_latest() or _anyones


def current() -> Meter | None:
    return _meter.get()


@contextmanager
def measuring() -> Iterator[Meter]:
    meter = Meter()
    token = _meter.set(meter)
    try:
        yield meter
    finally:
        _meter.reset(token)
        meter.ended = time.perf_counter()


class for_call:
    """Measures a fused call, for `report`. Inside a task or another such call, it adds its pauses to that one's."""

    def __init__(self, events: int, pauses: list[Pause]) -> None:
        self._events, self._pauses = events, pauses

    def __enter__(self) -> None:
        self._outer = _meter.get()
        self._meter = self._outer or Meter()
        self._token, self._stage = _meter.set(self._meter), stage("python")
        self._stage.__enter__()

    def __exit__(self, *_: object) -> None:
        self._stage.__exit__()
        _meter.reset(self._token)
        self._meter.pauses += self._pauses
        if self._outer is None:
            self._meter.events, self._meter.ended = self._events, time.perf_counter()
            set_latest(self._meter)


class stage:
    """`size` is the memory that the stage holds meanwhile. An inner stage's time is not the outer one's.

    It is a class because a small fused call would spend a tenth of its time on a generator's block.
    """

    def __init__(self, name: str | None, size: int = 0) -> None:
        self._name, self._size = name, size

    def __enter__(self) -> None:
        self._meter = meter = _meter.get()
        if meter is not None:
            if self._size and self._name:
                meter.hold(self._name, self._size)
            thread, (outers, outer_thread, outer) = threading.get_ident(), _inside.get()
            self._outer = outer if outers is meter and outer_thread == thread else None
            self._token = _inside.set((meter, thread, self._name))
            meter.switch(self._outer, self._name)

    def __exit__(self, *_: object) -> None:
        if (meter := self._meter) is not None:
            meter.switch(self._name, self._outer)
            _inside.reset(self._token)
            if self._size and self._name:
                meter.hold(self._name, -self._size)


def waiting() -> stage:
    """Around a wait for another thread, which counts the time itself."""
    return stage(None)


@contextmanager
def holding(lock: threading.Lock) -> Iterator[None]:
    """The wait for the lock is in no stage."""
    with waiting():
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def held(name: str, size: int) -> None:
    """For memory whose size is known only once it is taken."""
    if meter := _meter.get():
        with meter.lock:
            meter.peaks[name] = max(meter.peaks[name], meter.held[name] + size)


@contextmanager
def noting_skips() -> Iterator[list[Any]]:
    """What this thread skips meanwhile goes to the list, and not to the task's meter."""
    noted: list[Any] = []
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)


def skips() -> list[Any] | None:
    """Where skipped rows are recorded, if anywhere."""
    noted, meter = _noted.get(), _meter.get()
    return noted if noted is not None or meter is None else meter.skipped


def count_bytes(size: int) -> None:
    if meter := _meter.get():
        with meter.lock:
            meter.bytes_read += size
