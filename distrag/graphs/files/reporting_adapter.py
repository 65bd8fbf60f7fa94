"""Reads for `uproot.dask(allow_read_errors_with_report=...)`, and writes its report with uproot's private functions."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from typing import Any, Self

import awkward as ak
from uproot import _dask
from uproot.source.chunk import SourcePerformanceCounters

from distrag import metering, settings
from distrag.columns.spans import Partition
from distrag.partition.reader import Reader
from distrag.partition.storage import MissingFileError, ReadError
from distrag.scheduler import worker


@dataclass(frozen=True, eq=False)
class ReportingReader:
    """Called with a partition and the arguments that uproot's own `function` has for it, it gives the rows and a row
    of the report. A partition that cannot be read gives no rows."""

    reader: Reader
    function: Any
    return_report = True

    def __call__(self, given: tuple[Partition, Any]) -> tuple[ak.Array, ak.Array]:
        (partition, arguments), meter = given, metering.current() or metering.Meter()
        called, started, before = time.time_ns(), time.monotonic(), meter.bytes_read
        trees = getattr(self.function, "ttrees", None)
        named = arguments if trees is None else (trees[arguments[0]], *arguments[1:])
        try:
            target = worker.place(settings.current({"device": "cpu"})).host()
            array = self.reader.array(self.reader.load(partition, self.reader.request, target))
        except ReadError as error:
            if self.function.is_allowed_exception(error):
                plain = FileNotFoundError if isinstance(error, MissingFileError) else OSError
                return self.function.mock_empty("cpu"), _dask._report_failure(plain(str(error)), called, *named)
            # The user has named the types that uproot raises.
            array, report = self.function.project_keys(self.reader.names(self.reader.request))(arguments)
            if report.exception[0] is None:
                raise
            return array, report
        counters = SourcePerformanceCounters(meter.bytes_read - before, 1, 1)
        return array, _dask._report_success(time.monotonic() - started, *named, counters=counters)

    # dask-awkward's protocols for mocking and projection.

    def mock(self) -> ak.Array:
        return self.reader.mock()

    def prepare_for_projection(self) -> tuple[ak.Array, Any, None]:
        return self.reader.prepare_for_projection()

    def project(self, report: Any, state: None) -> Self:
        return replace(self, reader=self.reader.project(report, state))

    def project_manually(self, columns: frozenset[str]) -> Self:
        return replace(self, reader=self.reader.project_manually(columns))

    def necessary_columns(self, report: Any, state: None) -> frozenset[str]:
        return self.reader.necessary_columns(report, state)
