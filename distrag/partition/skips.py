"""The rows that a collection leaves out. They are the collection's, whichever column or computation found them."""

from __future__ import annotations

import threading
import uuid
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import astuple, dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from distrag import metering
from distrag.columns.buffers import Column
from distrag.columns.spans import Skipped, Span, count_of, without_overlaps
from distrag.partition.storage import UnreadableFileError
from distrag.warning import warn

# The ledger's name, the computation's number, the (handle, start, stop) that were read, and the fields of what was not.
Message = tuple[str, int, Sequence[Sequence[Any]], Sequence[Sequence[Any]]]
_originals: weakref.WeakValueDictionary[str, Ledger] = weakref.WeakValueDictionary()
_counting = ContextVar("counting", default=False)


@contextmanager
def counting() -> Iterator[None]:
    """Around a computation that only counts rows for another, or is only planned, and so gives the user no result."""
    token = _counting.set(True)
    try:
        yield
    finally:
        _counting.reset(token)


class Channel(Protocol):
    """Takes messages from other processes to `deliver`, ahead of the results of the tasks that send them."""

    def listen(self) -> None: ...

    def send(self, message: Message) -> None: ...


def has_happened() -> bool:
    """Whether any collection of this process has skipped rows while it was computed."""
    return any(ledger.skipped for ledger in list(_originals.values()))


def deliver(message: Message) -> bool:
    """False if the ledger is not in this process."""
    name, number, served, skipped = message
    if (ledger := _originals.get(name)) is not None:
        ledger.hear(number, served, [Skipped(*each) for each in skipped])
    return ledger is not None


class OutdatedRowsError(UnreadableFileError):
    """Rows were skipped when a computation had already used or counted them. Computing again leaves them out."""


class Ledger:
    """What one collection has skipped so far, by each file's handle. A pickle is a copy, which tells the original.

    Its computations are numbered, and those that only count rows for another have negative numbers. `splits` has, by
    that number, rows that a computation read in one pass over the files and skipped in another.
    """

    def __init__(self, channel: Channel | None = None) -> None:
        self._start(uuid.uuid4().hex, channel, {})
        _originals[self.name] = self

    def _start(self, name: str, channel: Channel | None, skipped: Mapping[str, list[Skipped]]) -> None:
        self.name, self.channel, self.skipped, self._computations = name, channel, dict(skipped), 0
        self.splits: dict[int, Skipped] = {}
        self.latest: Skipped | None = None
        self._planned: Skipper | None = None
        self._found_in: dict[int, list[Skipped]] = {}
        # For the rows that were read: the first computation that made results of them, and the latest to read them.
        self._served: dict[str, dict[tuple[int, int], tuple[int, int]]] = {}
        self._lock = threading.Lock()

    def __getstate__(self) -> tuple[Any, ...]:
        with self._lock:
            if not _counting.get():
                self._planned = None
            return self.name, self.channel, self.skipped.copy()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._start(*state)

    def tally(self) -> Tally:
        with self._lock:
            return Tally(self, sum(map(count_of, self.skipped.values())))

    def begin(self, columns: Iterable[Column]) -> Skipper:
        """For a computation that is being planned, and that reads these columns.

        Dask plans apart the arguments of a delayed call, and without distrag's optimiser also histograms and arrays.
        So all that is planned before anything is sent or read is one computation.
        """
        if self.channel is not None:
            self.channel.listen()
        with self._lock:
            self._computations += 1
            if _counting.get():
                return Skipper(self, -self._computations, set(columns))
            self._planned = self._planned or Skipper(self, self._computations)
            self._planned.columns.update(columns)
            return self._planned

    def tell(self, number: int, served: Sequence[Sequence[Any]], skipped: Sequence[Skipped]) -> None:
        message = self.name, number, served, [astuple(each) for each in skipped]
        if not deliver(message) and self.channel is not None:
            self.channel.send(message)

    def hear(self, number: int, served: Iterable[Sequence[Any]], skipped: Iterable[Skipped]) -> None:
        with self._lock:
            if self._planned and self._planned.number == number:
                self._planned = None
            for handle, start, stop in served:
                self._add_served(number, handle, start, stop)
            late = [each for each in skipped if self._add_skipped(number, each)]
        for each in late:
            rows = f"rows {each.start:,} to {each.stop:,} of {each.file}"
            advice = "results that were computed earlier from this collection include them, so compute those again"
            warn(f"skipped {rows} only now: {advice}")

    def _add_served(self, number: int, handle: str, start: int, stop: int) -> None:
        readers = self._served.setdefault(handle, {})
        readers[start, stop] = readers.get((start, stop), (0, 0))[0] or max(number, 0), number
        for each in self._found_in.get(number, ()):
            if each.handle == handle and _overlap(each, start, stop):
                self.splits[number] = each

    def _add_skipped(self, number: int, skipped: Skipped) -> bool:
        """True if they are new, and another computation has made results of them."""
        known = self.skipped.get(skipped.handle, [])
        self.skipped[skipped.handle] = without_overlaps([*known, skipped])
        self._found_in.setdefault(number, []).append(skipped)
        readers = [pair for rows, pair in self._served.get(skipped.handle, {}).items() if _overlap(skipped, *rows)]
        if any(number in pair for pair in readers):
            self.splits[number] = skipped
        if is_new := count_of(self.skipped[skipped.handle]) > count_of(known):
            self.latest = skipped
        return is_new and any(first not in (0, number) for first, _ in readers)


class Tally(NamedTuple):
    """How many rows a ledger had at some moment, as when a collection's other rows were counted."""

    ledger: Ledger
    rows: int

    def is_current(self) -> bool:
        return self.ledger.tally().rows == self.rows

    def loss(self) -> str:
        return f"more were skipped ({self.ledger.latest})"

    def require_current(self) -> None:
        if not self.is_current():
            raise OutdatedRowsError(f"this computation relies on a count of rows, but {self.loss()}; compute again")


def _overlap(skipped: Skipped, start: int, stop: int | None) -> Skipped | None:
    assert skipped.stop is not None and stop is not None
    start, stop = max(skipped.start, start), min(skipped.stop, stop)
    return replace(skipped, start=start, stop=stop) if start < stop else None


@dataclass(frozen=True)
class Skipper:
    """One computation's use of a ledger. All its readers read these `columns`. Its spans all have a stop."""

    ledger: Ledger
    number: int = 0
    columns: set[Column] = field(default_factory=set)

    def known(self, span: Span) -> list[Skipped]:
        """The span's rows that were skipped before."""
        skipped = self.ledger.skipped.get(span.file.handle, ())
        return [part for each in skipped if (part := _overlap(each, span.start, span.stop))]

    def kept(self, spans: Iterable[Span]) -> list[Span]:
        """The other rows. Those that are left out go to the report again."""
        found, left_out = [], []
        for span in spans:
            for each in self.known(span):
                left_out.append(each)
                found.append(span._replace(stop=each.start))
                span = span._replace(start=each.stop or 0)
            found.append(span)
        if left_out:
            self._leave_out(left_out)
        return [span for span in found if span.start != span.stop]

    def served(self, spans: Sequence[Span]) -> None:
        if spans:
            self.ledger.tell(self.number, [(span.file.handle, span.start, span.stop) for span in spans], [])

    def skip(self, span: Span, reason: str) -> None:
        skipped = Skipped.of(span, reason)
        self._leave_out([skipped])
        warn(f"skipped {skipped}")

    def _leave_out(self, skipped: list[Skipped]) -> None:
        if (noted := metering.skips()) is not None:
            noted += skipped
        self.ledger.tell(self.number, [], skipped)

    def require_same_rows(self) -> None:
        """For a computation that has ended. Its passes agree on damage, but a server may have failed in just one."""
        if self.number and (split := self.ledger.splits.get(self.number)):
            raise OutdatedRowsError(
                f"only some results of this computation leave out {split}; compute again, and all will leave them out"
            )
