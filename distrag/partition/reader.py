"""Reads partitions of files, as a dask-awkward input or straight into a device's buffers."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import awkward as ak

from distrag.columns import rows, spans
from distrag.columns.buffers import Buffers, Column, Path
from distrag.columns.schema import Schema, name_of
from distrag.columns.spans import Extent, Partition, Skipped, Span
from distrag.partition import hive, table
from distrag.partition.catalogue import resolved, side_by_side
from distrag.partition.decoding.targets import Target, reading_threads
from distrag.partition.skips import Ledger, Skipper
from distrag.partition.storage import ReadError
from distrag.partition.table import Description, Request


class Forecast(NamedTuple):
    """What only planning needs: one file's description and rows, and what was skipped before any task."""

    description: Description
    rows: int
    skipped: tuple[Skipped, ...] = ()


class Reader:
    """Called with a partition, it gives an array on the host. It reads only `columns`, unless that is None.

    With a `ledger`, it skips what cannot be read. `keys` are the top-level fields that folders' names give.
    """

    # Whether any column of a row is the same wherever its partition starts.
    may_recut_all = True
    # Stands for the versions of the files, where the collection's name does not.
    versions = ""

    def __init__(
        self,
        form: Any,
        forecast: Forecast | None,
        ledger: Ledger | None = None,
        behavior: Any = None,
        attrs: Any = None,
        keys: Iterable[str] = (),
    ) -> None:
        self.schema, self.forecast, self.behavior, self.attrs = Schema(form), forecast, behavior, attrs
        self.skipper, self.keys = Skipper(ledger) if ledger else None, frozenset(keys)
        self.columns: frozenset[Column] | None = None
        self.aliases: dict[Path, Path] = forecast.description.aliases if forecast else {}
        self.spreads = forecast is None or forecast.description.spreads

    @property
    def skips(self) -> bool:
        return self.skipper is not None

    @property
    def state(self) -> str:
        """What its rows depend on, beside the collection's name."""
        return f"{self.versions} {self.skipper.ledger.tally().rows if self.skipper else 0}"

    def __getstate__(self) -> dict[str, Any]:
        """As in Awkward, attrs that start with @ stay in their process."""
        attrs = {key: value for key, value in (self.attrs or {}).items() if not key.startswith("@")}
        return {**self._state(), "forecast": None, "attrs": attrs or None}

    def _state(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("request", "_keys")}

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(self._state())
        return other

    # dask-awkward's protocols for mocking and projection.

    def mock(self) -> ak.Array:
        return self.schema.blank(self.behavior, self.attrs)

    def prepare_for_projection(self) -> tuple[ak.Array, Any, None]:
        return *self.schema.tracked(self.behavior, self.attrs), None

    def project(self, report: Any, state: None) -> Self:
        return self.narrowed(self.schema.touched(report))

    def project_manually(self, columns: frozenset[str]) -> Self:
        def is_named(name: str) -> bool:
            return any(name == given or name.startswith(f"{given}.") for given in columns)

        return self.narrowed(column for column in self.schema.columns() if is_named(name_of(column.path)))

    def necessary_columns(self, report: Any, state: None) -> frozenset[str]:
        return self.names(Request(self.schema, self.schema.touched(report)))

    def narrowed(self, columns: Iterable[Column]) -> Self:
        """The reader of one computation."""
        other = copy.copy(self)
        other.columns = frozenset(columns)
        other.skipper = self.skipper and self.skipper.ledger.begin(other.columns)
        return other

    def of_versions(self, versions: str) -> Self:
        other = copy.copy(self)
        other.versions = versions
        return other

    @cached_property
    def request(self) -> Request:
        if self.columns is None:
            return Request(self.schema, self.schema.columns())
        return Request(self.schema, self.columns.union(self.skipper.columns) if self.skipper else self.columns)

    def stored(self, request: Request) -> Request:
        """What the files must give for it."""
        return request if self.keys.isdisjoint(request.fields) else request.only(set(request.fields) - self.keys)

    def names(self, request: Request) -> frozenset[str]:
        """The dotted names of the columns that it asks for."""
        in_files = frozenset(filter(None, map(name_of, self.stored(request).types)))
        return in_files | self.keys.intersection(request.fields)

    def libraries(self) -> list[str]:
        """Which of the columns another library decodes."""
        unfused = self.forecast.description.unfused if self.forecast else {}
        found: dict[str, list[str]] = {}
        for name in self.stored(self.request).fields or [""]:
            if name in unfused:
                found.setdefault(unfused[name], []).append(name or "everything")
        return [f"{library} decodes {', '.join(names)}" for library, names in found.items()]

    def may_recut(self, request: Request) -> bool:
        return True

    def __call__(self, partition: Partition) -> ak.Array:
        return self.array(self.load(partition, self.request, Target(reading_threads())))

    def array(self, buffers: Buffers) -> ak.Array:
        return ak.Array(self.schema.layout(rows.host_copy(buffers)), behavior=self.behavior, attrs=self.attrs)

    def chunks(self, given: Sequence[Span], request: Request, size: float) -> Iterator[Partition]:
        """The same rows, in chunks that need about `size` bytes each. The first comes before all files are open."""
        # Loads that use one thread each run side by side, so they are smaller.
        return spans.cut(self._extents(given, request), size if self.spreads else size / 4)

    def size_of(self, given: Sequence[Span], request: Request) -> float:
        return sum((extent.stop - extent.start) * extent.row_bytes for extent in self._extents(given, request))

    def _extents(self, given: Sequence[Span], request: Request) -> Iterator[Extent]:
        stored = self.stored(request)

        def extent_of(span: Span) -> Extent | None:
            try:
                found, start, stop = resolved(span)
                weight = stored.row_bytes(found.weights(stored.fields))
            except ReadError as error:
                self._skip(span, error)
                return None
            file = span.file._replace(version=span.file.version or found.storage.version)
            return Extent(file, start, stop, found.borders, weight, found.cuts_anywhere, self.spreads)

        return spans.joined(filter(None, side_by_side(extent_of, self._kept(given))))

    def _kept(self, given: Sequence[Span]) -> Sequence[Span]:
        return self.skipper.kept(given) if self.skipper else given

    def load(self, given: Sequence[Span], request: Request, target: Target) -> Buffers:
        given = self._kept(given)
        with target.loading():
            try:
                buffers = self._load(given, request, target)
            except ReadError as error:
                if not self.skips or getattr(error, "names_cause", False):
                    raise
                good = [part for span in given for part in self._salvaged(span, request)]
                buffers = rows.join(self.schema.form, good or [self._load((), request, target)])
            return rows.moved(buffers, target.adopt)

    def _load(self, given: Sequence[Span], request: Request, target: Target) -> Buffers:
        parts, stored = list(side_by_side(resolved, given)), self.stored(request)
        buffers = table.load(parts, stored, target)
        if stored is not request:
            files, lengths = [span.file for span in given], [stop - start for _, start, stop in parts]
            buffers = Buffers(
                buffers.length, {**buffers.arrays, **hive.columns(request.only(self.keys), files, lengths)}
            )
        if self.skipper:
            self.skipper.served(given)
        return buffers

    def _salvaged(self, span: Span, request: Request) -> list[Buffers]:
        """The span's clusters that can be read. Halving finds them in few attempts."""
        stored = self.stored(request)
        try:
            found, start, stop = resolved(span)
            span = Span(span.file, start, stop)
            found.check(stored)
        except ReadError as error:
            self._skip(span, error)
            return []
        try:
            return [self._load((span,), request, Target(reading_threads()))]
        except ReadError as error:
            inside = _joints_inside(found, stored, start, stop)
            if not inside:
                self._skip(span, error)
                return []
        middle = inside[len(inside) // 2]
        halves = span._replace(stop=middle), span._replace(start=middle)
        return [part for half in halves for part in self._salvaged(half, request)]

    def _skip(self, span: Span, error: ReadError) -> None:
        if self.skipper is None:
            raise error
        self.skipper.skip(span, str(error))


def _joints_inside(found: table.Table, request: Request, start: int, stop: int) -> list[int]:
    """Where to cut rows that cannot be read. Nowhere, if the whole file or the list of its blocks cannot."""
    try:
        joints = found.joints(request)
    except ReadError:
        return []
    inside = joints[(start < joints) & (joints < stop)]
    return inside.tolist() if len(inside) and found.storage.is_reachable() else []
