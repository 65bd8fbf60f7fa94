"""Reads partitions of files, as a dask-awkward input or straight into a device's buffers."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import awkward as ak
import numpy as np

from distrag import metering
from distrag.columns import rows, spans
from distrag.columns.buffers import Buffers, Column, Path
from distrag.columns.schema import Schema, name_of
from distrag.columns.spans import BY_CLUSTER, Extent, Partition, Skipped, Span
from distrag.errors import warn
from distrag.partition import table
from distrag.partition.catalogue import table_of
from distrag.partition.decoding.targets import Target, reading_threads
from distrag.partition.storage import ReadError, UnsuitableFileError
from distrag.partition.table import Description, Request, Table


class Forecast(NamedTuple):
    """What only planning needs: one file's description and rows, and what was skipped before any task."""

    description: Description
    rows: int
    skipped: tuple[Skipped, ...] = ()


def resolved(span: Span) -> tuple[Table, int, int]:
    found = table_of(span.file)
    start, stop = span.start, found.entries if span.stop is None else span.stop
    if span.shares == BY_CLUSTER and start < len(found.borders):
        start, stop = np.append(found.borders, found.entries)[start : start + 2].tolist()
    elif span.shares > 0:
        share = -(-found.entries // span.shares)
        start, stop = min(start * share, stop), min((start + 1) * share, stop)
    if not 0 <= start <= stop <= found.entries:
        raise UnsuitableFileError(f"{span.file.url} has {found.entries:,} rows, so not rows {start:,} to {stop:,}")
    return found, start, stop


class Reader:
    """Called with a partition, it gives an array on the host. It reads only `columns`, unless that is None."""

    # Whether any column of a row is the same wherever its partition starts.
    may_recut_all = True

    def __init__(
        self, form: Any, forecast: Forecast | None, skips: bool = False, behavior: Any = None, attrs: Any = None
    ) -> None:
        self.schema, self.forecast, self.skips, self.behavior, self.attrs = (
            Schema(form),
            forecast,
            skips,
            behavior,
            attrs,
        )
        self.columns: frozenset[Column] | None = None
        self.aliases: dict[Path, Path] = forecast.description.aliases if forecast else {}
        self.spreads = forecast is None or forecast.description.spreads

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
        return ak.typetracer.typetracer_from_form(self.schema.form, behavior=self.behavior, attrs=self.attrs)

    def prepare_for_projection(self) -> tuple[ak.Array, Any, None]:
        return *self.schema.tracked(self.behavior, self.attrs), None

    def project(self, report: Any, state: None) -> Self:
        return self.narrowed(self.schema.touched(report))

    def project_manually(self, columns: frozenset[str]) -> Self:
        def is_named(name: str) -> bool:
            return any(name == given or name.startswith(f"{given}.") for given in columns)

        return self.narrowed(column for column in self.schema.columns() if is_named(name_of(column.path)))

    def necessary_columns(self, report: Any, state: None) -> frozenset[str]:
        return self.names(self.project(report, state).request)

    def narrowed(self, columns: Iterable[Column]) -> Self:
        other = copy.copy(self)
        other.columns = frozenset(columns)
        return other

    @cached_property
    def request(self) -> Request:
        return Request(self.schema, self.schema.columns() if self.columns is None else self.columns)

    def stored(self, request: Request) -> Request:
        """What the files must give for it."""
        return request

    def names(self, request: Request) -> frozenset[str]:
        return frozenset(filter(None, map(name_of, self.stored(request).types)))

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

    def chunks(self, given: Sequence[Span], request: Request, size: float) -> list[Partition]:
        """The same rows, in chunks that need about `size` bytes each."""
        # Loads that use one thread each run side by side, so they are smaller.
        return list(spans.cut(self._extents(given, request), size if self.spreads else size / 4))

    def size_of(self, given: Sequence[Span], request: Request) -> float:
        return sum((extent.stop - extent.start) * extent.row_bytes for extent in self._extents(given, request))

    def _extents(self, given: Sequence[Span], request: Request) -> list[Extent]:
        extents, stored = list[Extent](), self.stored(request)
        for span in given:
            try:
                found, start, stop = resolved(span)
                weight = stored.row_bytes(found.weights(stored.fields))
            except ReadError as error:
                self._skip(span, error)
                continue
            if extents and (extents[-1].file, extents[-1].stop) == (span.file, start):
                start = extents.pop().start
            extents.append(Extent(span.file, start, stop, found.borders, weight, found.cuts_anywhere, self.spreads))
        return extents

    def load(self, given: Sequence[Span], request: Request, target: Target) -> Buffers:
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
        return table.load([resolved(span) for span in given], request, target)

    def _salvaged(self, span: Span, request: Request) -> list[Buffers]:
        """The span's clusters that can be read. Halving finds them in few attempts."""
        try:
            found, start, stop = resolved(span)
            span = Span(span.file, start, stop)
            found.check(request)
        except ReadError as error:
            self._skip(span, error)
            return []
        try:
            return [self._load((span,), request, Target(reading_threads()))]
        except ReadError as error:
            borders = found.joints(request)
            inside = borders[(start < borders) & (borders < stop)]
            if not len(inside) or not found.storage.is_reachable():
                self._skip(span, error)
                return []
        middle = int(inside[len(inside) // 2])
        return self._salvaged(span._replace(stop=middle), request) + self._salvaged(
            span._replace(start=middle), request
        )

    def _skip(self, span: Span, error: ReadError) -> None:
        if not self.skips:
            raise error
        skipped = Skipped(span.file.url, span.start, span.stop, str(error), span.file.tree)
        if (noted := metering.skips()) is not None:
            noted.append(skipped)
        warn(f"skipped {skipped}", UserWarning)
