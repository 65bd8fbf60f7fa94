"""`report`: what a computation read, skipped and spent, summed from the records of its tasks."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import astuple, dataclass, field
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

from distrag import metering
from distrag.columns.spans import Skipped, without_overlaps
from distrag.display import markup
from distrag.display.bars import Progress
from distrag.metering import Pause

THIS_PROCESS = "this process"
# What one task measured, in plain values that travel between processes.
Record = dict[str, Any]
_ADVICE = {
    "read": "faster or nearer storage would help, or reading fewer columns",
    "decompress": "reading fewer columns would help, or more cores or GPUs; of the codecs, LZMA is by far the slowest",
    "copy": "fewer pauses would help, or smaller arrays at them, since those cross between the host and the GPU",
    "compile": "the kernels are kept, so the next run is faster if its workers see the same DISTRAG_CACHE_DIR",
    "compute": "more cores or GPUs would help, or cutting events and objects before combining them",
    "merge": "smaller results would help, or larger chunks",
    "python": "larger chunks would help, or fewer pauses and fallbacks, or more workers, which can share a GPU",
    "waiting": "new workers import libraries and wait for each other's kernels, so their next run is usually faster",
    "idle": "unless the workers were still starting, fewer would do, or the job needs more files of like size",
}


class Cost(NamedTuple):
    """What one stage took. `seconds` add up over tasks and threads. `peak_bytes` is the most that one task held."""

    seconds: float = 0.0
    peak_bytes: int = 0


class Limit(NamedTuple):
    """The `stage` that was under way for the largest `share` of the workers' time, and what would help.

    It is "waiting" if their tasks were in no stage for longer than that, and "idle" if they had no task.
    """

    stage: str
    share: float
    advice: str

    def __str__(self) -> str:
        return f"limited by {self.stage} ({self.share:.0%} of the workers' time): {self.advice}"


class Stages(dict[str, Cost]):
    def __getattr__(self, name: str) -> Cost:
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
    pauses: list[Pause] = field(default_factory=list)
    limit: Limit | None = None

    def _summary(self) -> str:
        skipped = f", {len(self.skipped):,} range{'s' * (len(self.skipped) > 1)} skipped" if self.skipped else ""
        return f"{self.events:,} events, {self.bytes_read / 1e6:,.1f} MB read{skipped}"

    def __repr__(self) -> str:
        rows = [f"{name:12}{seconds:10.3f}{peak / 1e6:10,.1f}" for name, (seconds, peak) in self.stages.items()]
        heading = f"{'stage':12}{'seconds':>10}{'peak MB':>10}"
        pauses = [
            f"paused{f' {count:,} times' * (count > 1)} at {x.file}:{x.line}: {x.reason}"
            for x, count in Counter(self.pauses).items()
        ]
        limit, skipped = [str(self.limit)] if self.limit else [], [f"skipped {each}" for each in self.skipped]
        return "\n".join([self._summary(), heading, *rows, *limit, *pauses, *skipped])

    def _repr_html_(self) -> str:
        parts = [markup.heading(self._summary()), self._stage_table()]
        if self.limit:
            parts.append(markup.paragraph(str(self.limit)))
        if self.workers:
            parts += [
                markup.heading(f"{markup.counted(len(self.workers), 'worker')}, busiest first"),
                self._worker_table(),
            ]
        if self.pauses:
            parts += [markup.heading(markup.counted(len(self.pauses), "pause")), self._pause_table()]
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
        used = [name for name, stage in self.stages.items() if stage.seconds]
        rows = [
            (
                markup.text(name),
                f"{own.events:,}",
                f"{own.bytes_read / 1e6:,.1f}",
                *[f"{own.stages[stage].seconds:,.3f}" for stage in used],
                f"{max(stage.peak_bytes for stage in own.stages.values()) / 1e6:,.1f}",
            )
            for name, own in sorted(self.workers.items(), key=lambda item: -item[1]._seconds())
        ]
        titles = ("worker", "events", "MB read", *[f"{name}, s" for name in used], "peak MB")
        return markup.table(titles, rows, numeric=range(1, len(titles)))

    def _pause_table(self) -> str:
        rows = [
            (markup.code(f"{x.file}:{x.line}"), f"{count:,}", markup.text(x.reason))
            for x, count in Counter(self.pauses).items()
        ]
        return markup.table(("line", "times", "reason"), rows, numeric=(1,))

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
    """The records of one computation's tasks. A task that ran twice is kept once."""

    def __init__(
        self, layers: Mapping[str, Expected], skipped: Iterable[Skipped] = (), checks: Iterable[Callable[[], None]] = ()
    ) -> None:
        self._checks = list(checks)
        self.layers, self.skipped, self.started = dict(layers), list(skipped), time.perf_counter()
        self.records: dict[tuple[str, Any], Record] = {}
        # The wall time for which the workers were its own, summed over them, where that is known.
        self.offered_seconds = 0.0
        self._events: Counter[str] = Counter()
        self._lock = threading.Lock()

    def hear(self, record: Record) -> None:
        if record["layer"] in self.layers:
            with self._lock:
                is_new = (record["layer"], record["task"]) not in self.records
                self.records[record["layer"], record["task"]] = record
                self._events[record["layer"]] += record["events"] if is_new else 0

    def hear_all_of(self, other: Computation) -> None:
        with other._lock:
            records = list(other.records.values())
        for record in records:
            self.hear(record)

    def require_same_rows(self) -> None:
        """Once it has ended, this raises if its results do not all leave out the same rows."""
        for check in self._checks:
            check()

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
        by_worker: dict[str, list[Record]] = {}
        for record in records:
            by_worker.setdefault(record["worker"], []).append(record)
        workers = {name: self._summed(own, [], {}, 0) for name, own in sorted(by_worker.items())}
        return self._summed(records, self.skipped, workers, self.offered_seconds)

    def _summed(
        self, records: list[Record], skipped: list[Skipped], workers: dict[str, Report], offered: float
    ) -> Report:
        by_layer: Counter[str] = Counter()
        for record in records:
            by_layer[record["layer"]] += record["events"]
        stages = Stages()
        for k, name in enumerate(metering.STAGES):
            peak = max((record["peaks"][k] for record in records), default=0)
            stages[name] = Cost(sum(record["seconds"][k] for record in records), peak)
        found = [*skipped, *[Skipped(*each) for record in records for each in record["skipped"]]]
        # Every task pauses at the same lines, so each is listed as often as one task paused there.
        pauses = reduce(
            or_, [Counter(Pause(*each) for each in record["pauses"]) for record in records], Counter[Pause]()
        )
        events, size = self._distinct(by_layer), sum(record["bytes"] for record in records)
        limit = _limit(records, offered)
        return Report(events, size, without_overlaps(found), stages, workers, list(pauses.elements()), limit)


def _limit(records: list[Record], offered: float) -> Limit | None:
    """Stages overlap, so the one that is under way for the longest sets the pace."""
    in_tasks = sum(record["elapsed"] for record in records)
    busy = {name: sum(record["busy"][k] for record in records) for k, name in enumerate(metering.STAGES)}
    busy["waiting"] = sum(max(record["elapsed"] - sum(record["busy"]), 0) for record in records)
    busy["idle"] = offered - in_tasks
    name = max(busy, key=busy.__getitem__)
    return Limit(name, busy[name] / max(offered, in_tasks), _ADVICE[name]) if busy[name] > 0 else None


def record_of(meter: metering.Meter, layer: str, task: object, worker: str = THIS_PROCESS) -> Record:
    return {
        "layer": layer,
        "task": task,
        "worker": worker,
        "events": meter.events,
        "bytes": meter.bytes_read,
        "seconds": list(meter.seconds.values()),
        "busy": list(meter.busy.values()),
        "elapsed": meter.ended - meter.started,
        "peaks": list(meter.peaks.values()),
        "skipped": [astuple(each) for each in meter.skipped],
        "pauses": list(map(tuple, meter.pauses)),
    }


def report() -> Report:
    """Events, bytes, skipped rows, and time and memory by stage, for this thread's last computation under distrag."""
    latest = metering.latest()
    if isinstance(latest, metering.Meter):
        record, latest = record_of(latest, "call", 0), Computation({"call": Expected(1, "arguments")})
        latest.hear(record)
    elif isinstance(latest, frozenset):  # of futures that were gathered together
        parts, layers = latest, {name: tasks for part in latest for name, tasks in part.layers.items()}
        latest = Computation(layers, [skipped for part in parts for skipped in part.skipped])
        for part in parts:
            latest.hear_all_of(part)
    if not isinstance(latest, Computation):
        raise RuntimeError("nothing has been computed with distrag, so there is nothing to report")
    return latest.report()
