"""Loads a chunk's columns: for several chunks at once, and ahead of the function where earlier chunks tell which."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

from cachetools import LRUCache

from distrag import metering
from distrag.columns import rows
from distrag.columns.buffers import Buffers, Column, on_host
from distrag.columns.spans import Span
from distrag.engine.jobs.kinds import FileKind
from distrag.engine.jobs.portions import OpenPortion
from distrag.engine.place import Place
from distrag.partition.storage import ReadError
from distrag.partition.table import Request

# The columns that each function has used in this process, in files of any kind.
_used: LRUCache[bytes, frozenset[Column]] = LRUCache(64)
_used_lock = threading.Lock()


class Interruption(BaseException):
    """Ends a call that must be made again in another way. Handlers for errors let it pass."""


class UnequalLists(Interruption):
    """Lists that the file declares to have the same lengths do not."""


def _may_spare_a_part(error: Exception) -> bool:
    """Whether fewer rows or columns may still load. An error that `names_cause` has cost the GPU's context."""
    return isinstance(error, (ReadError, MemoryError, OverflowError)) and not getattr(error, "names_cause", False)


class LoadedRows:
    """The columns of some portions that have been loaded so far, on the task's device."""

    def __init__(self, portions: Sequence[OpenPortion], place: Place) -> None:
        self.portions, self.kind, self.place = portions, portions[0].kind, place
        self.length = sum(portion.rows for portion in portions)
        self.arrays: dict[Column, Any] = {}
        self.has_unequal_lists = self.is_dropped = False
        self._guesses, self._lock = True, threading.Lock()
        self._target = place.target()  # here, where the task's GPU is the current one
        self._shared_offsets: dict[object, Any] = {}

    def _spans(self) -> list[Span]:
        """Neighbours are read as one, since they may share baskets."""
        spans: list[Span] = []
        for span in (each.portion.span for each in self.portions):
            follows = spans and (spans[-1].file, spans[-1].stop) == (span.file, span.start)
            spans.append(span._replace(start=spans.pop().start) if follows else span)
        return spans

    def load(self, columns: Collection[Column], on_the_host: bool = False) -> None:
        with metering.holding(self._lock), metering.stage("read"):
            missing = [column for column in columns if column not in self.arrays]
            if missing:
                target = self.place.host() if on_the_host else self._target
                loaded = self.kind.load(self._spans(), self.kind.request(missing), target)
                with target.loading():
                    self._compare_lists(loaded)
                self.arrays = {**loaded.arrays, **self.arrays}

    def guess(self, columns: Collection[Column]) -> None:
        """Load columns that may never be needed. If they fail and are needed, they fail again then."""
        try:
            if self._guesses and not self.is_dropped:
                self.load(columns)
        except Exception as error:
            if not _may_spare_a_part(error):
                raise
            self._guesses = False

    def _compare_lists(self, loaded: Buffers) -> None:
        aliases = self.kind.description.aliases
        for column, offsets in loaded.arrays.items():
            if column.role == "offsets":
                first = self._shared_offsets.setdefault(aliases.get(column.path, column.path), offsets)
                pair = (first, offsets) if type(first) is type(offsets) else (on_host(first), on_host(offsets))
                if first is not offsets and not (pair[0] == pair[1]).all():
                    self.has_unequal_lists = True

    def drop(self) -> None:
        """From now on each chunk loads its own rows."""
        self.is_dropped = True
        with self._lock:
            self.arrays, self._shared_offsets = {}, {}


class Lookahead:
    """Gives a task's loads in turn, while threads fill the next ones with the columns that the function has used."""

    def __init__(self, loads: Iterator[LoadedRows], function: bytes, depth: int) -> None:
        self._loads, self._function, self._depth = loads, function, depth
        self._waiting: deque[tuple[LoadedRows, list[Future[None]]]] = deque()
        self._pool = ThreadPoolExecutor(depth, "distrag-ahead")

    def foreseen(self, kind: FileKind) -> list[Column]:
        with _used_lock:
            used = _used.get(self._function, frozenset())
        return list(filter(kind.has, used))

    def note(self, used: Collection[Column]) -> None:
        with _used_lock:
            before = _used.get(self._function, frozenset())
            _used[self._function] = before.union(used)
        if not before.issuperset(used):
            for load, guesses in self._waiting:
                guesses.append(self._start(load))

    def _start(self, load: LoadedRows) -> Future[None]:
        return self._pool.submit(copy_context().run, lambda: load.guess(self.foreseen(load.kind)))

    def __iter__(self) -> Iterator[LoadedRows]:
        while True:
            for load in itertools.islice(self._loads, self._depth + 1 - len(self._waiting)):
                self._waiting.append((load, [self._start(load)]))
            if not self._waiting:
                return
            load, guesses = self._waiting.popleft()
            for guess in guesses:
                guess.result()
            yield load
            load.drop()

    def drop(self) -> None:
        for load, _ in self._waiting:
            load.drop()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self.drop()


class ChunkColumns:
    """One call's columns. They are cut from a `load` of which the chunk's first row is `first`.

    `failure` is what a load or the chunk's metadata raised into the function, which may have caught it.
    """

    def __init__(
        self,
        portions: Sequence[OpenPortion],
        load: LoadedRows,
        first: int,
        note: Callable[[Collection[Column]], None],
        trusts_counters: bool,
    ) -> None:
        self.portions, self.kind = portions, load.kind
        self.length = sum(portion.rows for portion in portions)
        self.failure: BaseException | None = None
        self.failed_request: Request | None = None
        self._load, self._first, self._note = load, first, note
        self._aliases = self.kind.description.aliases if trusts_counters else {}
        self._arrays: dict[Column, Any] = {}
        self._lock, self._is_closed = threading.Lock(), False

    def identity(self, column: Column) -> Column:
        return Column(self._aliases.get(column.path, column.path), "offsets") if column.role == "offsets" else column

    def buffers(self, columns: Collection[Column]) -> Buffers:
        """These at least, on either device."""
        with self._lock:
            if self._is_closed:
                raise RuntimeError("a chunk's columns can be read only during its call; return ak.materialize(array)")
            if missing := [column for column in columns if column not in self._arrays]:
                request = self.kind.request(missing)
                try:
                    self._take(request)
                except BaseException as error:
                    if self.failure is None:
                        self.failure, self.failed_request = error, request
                    raise
            return Buffers(self.length, self._arrays)

    def _take(self, request: Request) -> None:
        self._fill(request.columns)
        self._note(request.columns)
        load = self._load
        if self._aliases and load.has_unequal_lists:
            raise UnequalLists
        buffers = Buffers(load.length, {column: load.arrays[column] for column in request.columns})
        if self.length < load.length:
            buffers = rows.cut(request.schema.form, buffers, self._first, self._first + self.length)
        self._arrays = {**buffers.arrays, **self._arrays}

    def _fill(self, columns: Collection[Column]) -> None:
        if self.length < self._load.length:
            try:
                self._load.load(columns)
                return
            except Exception as error:
                if not _may_spare_a_part(error):
                    raise
            self._load.drop()
            self._load, self._first = LoadedRows(self.portions, self._load.place), 0
        try:
            self._load.load(columns)
            return
        except MemoryError:
            # Decoding takes several times the room that the columns do.
            if self._load.place.budget is None:
                raise
        self._load.load(columns, on_the_host=True)

    def close(self) -> None:
        """Whatever the function has kept of its events no longer keeps the columns."""
        self._is_closed, self._arrays, self.failure = True, {}, None
        del self._load, self._note
