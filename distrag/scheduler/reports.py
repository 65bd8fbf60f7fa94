"""`report`: tasks send what they measured to the client, which keeps it for the last computation."""

from __future__ import annotations

import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field
from typing import Any, NamedTuple

import awkward as ak

from distrag import metering
from distrag.columns.spans import Skipped
from distrag.display import markup
from distrag.display.bars import Progress
from distrag.scheduler import worker

_TOPIC = "distrag"
THIS_PROCESS = "this process"


class Stage(NamedTuple):
    """`seconds` add up over tasks and threads. `peak_bytes` is the most that any one task held for the stage."""

    seconds: float = 0.0
    peak_bytes: int = 0


class Stages(dict[str, Stage]):
    def __getattr__(self, name: str) -> Stage:
        if name not in self:
            raise AttributeError(f"there is no stage {name!r}; the stages are {', '.join(metering.STAGES)}")
        return self[name]


@dataclass(frozen=True, repr=False)
class Report:
    """What the last computation did. `workers` has the same for each worker, by its address."""

    events: int
    bytes_read: int
    skipped: list[Skipped]
    stages: Stages
    workers: dict[str, Report] = field(default_factory=dict)

    def _summary(self) -> str:
        skipped = f", {len(self.skipped):,} range{'s' * (len(self.skipped) > 1)} skipped" if self.skipped else ""
        return f"{self.events:,} events, {self.bytes_read / 1e6:,.1f} MB read{skipped}"

    def __repr__(self) -> str:
        rows = [f"{name:12}{seconds:10.3f}{peak / 1e6:10,.1f}" for name, (seconds, peak) in self.stages.items()]
        heading = f"{'stage':12}{'seconds':>10}{'peak MB':>10}"
        return "\n".join([self._summary(), heading, *rows, *[f"skipped {each}" for each in self.skipped]])

    def _repr_html_(self) -> str:
        parts = [markup.heading(self._summary()), self._stage_table()]
        if self.workers:
            parts += [
                markup.heading(f"{markup.counted(len(self.workers), 'worker')}, busiest first"),
                self._worker_table(),
            ]
        if self.skipped:
            parts += [markup.heading(f"{markup.counted(len(self.skipped), 'range')} skipped"), self._skipped_table()]
        return markup.document(*parts)

    def _seconds(self) -> float:
        return sum(stage.seconds for stage in self.stages.values())

    def _stage_table(self) -> str:
        rows = [
            (name, f"{seconds:,.3f}", markup.share(seconds, self._seconds()), f"{peak / 1e6:,.1f}")
            for name, (seconds, peak) in self.stages.items()
        ]
        return markup.table(("stage", "seconds, all tasks", "share", "peak MB in a task"), rows, numeric=(1, 3))

    def _worker_table(self) -> str:
        rows = [
            (
                markup.text(name),
                f"{own.events:,}",
                f"{own.bytes_read / 1e6:,.1f}",
                *[f"{stage.seconds:,.3f}" for stage in own.stages.values()],
                f"{max(stage.peak_bytes for stage in own.stages.values()) / 1e6:,.1f}",
            )
            for name, own in sorted(self.workers.items(), key=lambda item: -item[1]._seconds())
        ]
        titles = ("worker", "events", "MB read", *[f"{name}, s" for name in self.stages], "peak MB")
        return markup.table(titles, rows, numeric=range(1, len(titles)))

    def _skipped_table(self) -> str:
        rows = [
            (
                markup.code(f"{x.file}:{x.tree}" if x.tree else x.file),
                f"{x.start:,} to {'the end' if x.stop is None else format(x.stop, ',')}",
                markup.text(x.reason),
            )
            for x in self.skipped
        ]
        return markup.table(("file", "rows", "reason"), rows, numeric=(1,))


class Expected(NamedTuple):
    """One layer's tasks. If they count events, `source` names the input whose events those are.

    `layer` is where the graph has them, if that is not the name in their records.
    """

    tasks: int
    source: str | None = None
    layer: str | None = None


class Computation:
    """A task that ran twice is kept once."""

    def __init__(self, layers: Mapping[str, Expected], skipped: Iterable[Skipped] = ()) -> None:
        self.layers, self.skipped, self.started = dict(layers), list(skipped), time.perf_counter()
        self.records: dict[tuple[str, Any], dict[str, Any]] = {}
        self._events: Counter[str] = Counter()
        self._lock = threading.Lock()

    def hear(self, record: dict[str, Any]) -> None:
        if record["layer"] in self.layers:
            with self._lock:
                is_new = (record["layer"], record["task"]) not in self.records
                self.records[record["layer"], record["task"]] = record
                self._events[record["layer"]] += record["events"] if is_new else 0

    def progress(self) -> Progress:
        with self._lock:
            tasks = sum(expected.tasks for expected in self.layers.values())
            return Progress(len(self.records), tasks, self._distinct(self._events))

    def _distinct(self, events_by_layer: Mapping[str, int]) -> int:
        """An input that is passed over twice still has its events once."""
        by_source: Counter[str] = Counter()
        for layer, events in events_by_layer.items():
            if source := self.layers[layer].source:
                by_source[source] = max(by_source[source], events)
        return by_source.total()

    def report(self) -> Report:
        with self._lock:
            records = list(self.records.values())
        by_worker: dict[str, list[dict[str, Any]]] = {}
        for record in records:
            by_worker.setdefault(record["worker"], []).append(record)
        workers = {name: self._summed(own, [], {}) for name, own in sorted(by_worker.items())}
        return self._summed(records, self.skipped, workers)

    def _summed(self, records: list[dict[str, Any]], skipped: list[Skipped], workers: dict[str, Report]) -> Report:
        by_layer: Counter[str] = Counter()
        for record in records:
            by_layer[record["layer"]] += record["events"]
        stages = Stages()
        for k, name in enumerate(metering.STAGES):
            peak = max((record["peaks"][k] for record in records), default=0)
            stages[name] = Stage(sum(record["seconds"][k] for record in records), peak)
        found = [*skipped, *[Skipped(*each) for record in records for each in record["skipped"]]]
        distinct = {(each.file, each.tree, each.start, each.stop): each for each in found}
        ordered = sorted(distinct.values(), key=lambda each: (each.file, each.start))
        return Report(self._distinct(by_layer), sum(record["bytes"] for record in records), ordered, stages, workers)


_last: Computation | None = None
# The last one, and any that another thread's progress bar still follows.
_followed: weakref.WeakSet[Computation] = weakref.WeakSet()
_followed_lock = threading.Lock()
_subscribed: weakref.WeakSet[Any] = weakref.WeakSet()


def begin(computation: Computation, client: Any) -> None:
    global _last
    with _followed_lock:
        _last = computation
        _followed.add(computation)
    if client is not None and client not in _subscribed:
        client.subscribe_topic(_TOPIC, lambda event: _hear(event[1]))
        _subscribed.add(client)


def _hear(record: dict[str, Any]) -> None:
    with _followed_lock:
        computations = list(_followed)
    for computation in computations:
        computation.hear(record)


def report() -> Report:
    """Events, bytes, skipped rows, and time and memory by stage, for the last computation under distrag."""
    if _last is None:
        raise RuntimeError("nothing has been computed with distrag enabled, so there is nothing to report")
    return _last.report()


@contextmanager
def measured(layer: str, task: Any) -> Iterator[metering.Meter]:
    """Around a task. Its record travels ahead of its result, so the client has it when `compute` returns."""
    with metering.measuring() as meter:
        yield meter
    here = worker.current_worker()
    record = {
        "layer": layer,
        "task": task,
        "worker": here.address if here else THIS_PROCESS,
        "events": meter.events,
        "bytes": meter.bytes_read,
        "seconds": list(meter.seconds.values()),
        "peaks": list(meter.peaks.values()),
        "skipped": [astuple(each) for each in meter.skipped],
    }
    if here:
        here.log_event(_TOPIC, record)
    else:
        _hear(record)


@dataclass(frozen=True, eq=False)
class MeasuredInput:
    """An input layer's function, given each partition's number with its argument."""

    layer: str
    function: Callable[..., Any]

    def __call__(self, numbered: tuple[int, Any], *rest: Any) -> Any:
        with worker.running(), measured(self.layer, numbered[0]) as meter:
            with metering.stage("read"):
                result = self.function(numbered[1], *rest)
            array = result[0] if isinstance(result, tuple) else result
            meter.events = len(array) if isinstance(array, ak.Array) else 0
        return result
