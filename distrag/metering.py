"""Measures a task's stages, for `report` and the progress bar. Outside a task, nothing is recorded."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

STAGES = ("read", "decompress", "copy", "compile", "compute", "merge")
_NO_SECONDS, _NO_BYTES = dict.fromkeys(STAGES, 0.0), dict.fromkeys(STAGES, 0)


class Pause(NamedTuple):
    """A line of the user's where Python needed a value, so that kernels had to run."""

    file: str
    line: int
    reason: str


class Meter:
    """A task's threads share one. So stages that overlap each count their own time."""

    def __init__(self) -> None:
        self.events = self.bytes_read = 0
        self.seconds, self.peaks = _NO_SECONDS.copy(), _NO_BYTES.copy()
        self.held = _NO_BYTES.copy()
        self.skipped: list[Any] = []
        self.pauses: list[Pause] = []
        self.lock = threading.Lock()

    def hold(self, name: str, size: int) -> None:
        with self.lock:
            self.held[name] += size
            self.peaks[name] = max(self.peaks[name], self.held[name])


_meter: ContextVar[Meter | None] = ContextVar("meter", default=None)
# The time that stages inside the current one have taken.
_nested: ContextVar[list[float] | None] = ContextVar("nested", default=None)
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


class for_call:
    """Measures a fused call, for `report`. Inside a task or another such call, it adds its pauses to that one's."""

    def __init__(self, events: int, pauses: list[Pause]) -> None:
        self._events, self._pauses = events, pauses

    def __enter__(self) -> None:
        self._outer = _meter.get()
        self._meter = self._outer or Meter()
        self._token = _meter.set(self._meter)

    def __exit__(self, *_: object) -> None:
        _meter.reset(self._token)
        self._meter.pauses += self._pauses
        if self._outer is None:
            self._meter.events = self._events
            set_latest(self._meter)


class stage:
    """`size` is the memory that the stage holds meanwhile. An inner stage's time is not the outer one's.

    It is a class because a small fused call would spend a tenth of its time on a generator's block.
    """

    def __init__(self, name: str, size: int = 0) -> None:
        self._name, self._size = name, size

    def __enter__(self) -> None:
        self._meter = meter = _meter.get()
        if meter is not None:
            if self._size:
                meter.hold(self._name, self._size)
            self._outer, self._inner = _nested.get(), [0.0]
            self._token, self._start = _nested.set(self._inner), time.perf_counter()

    def __exit__(self, *_: object) -> None:
        if (meter := self._meter) is not None:
            seconds = time.perf_counter() - self._start
            _nested.reset(self._token)
            if self._outer is not None:
                self._outer[0] += seconds
            with meter.lock:
                meter.held[self._name] -= self._size
                meter.seconds[self._name] += seconds - self._inner[0]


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
