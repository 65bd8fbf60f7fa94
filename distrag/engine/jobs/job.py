"""A job's function and rules, as `run` has them. `Runner` has coffea's in a subclass."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import awkward as ak

from distrag.columns import spans
from distrag.columns.spans import Extent, Span
from distrag.engine.jobs.chunks import Chunk, detached, plain_events
from distrag.engine.jobs.functions import PickledFunction
from distrag.engine.jobs.kinds import kind_of_table
from distrag.engine.jobs.portions import OpenPortion, Portion
from distrag.engine.jobs.totals import Total
from distrag.partition.catalogue import resolved
from distrag.partition.storage import ReadError
from distrag.runtime.chunks import for_a_chunk
from distrag.runtime.fused import fuse_for_result
from distrag.settings import Settings, size_in_bytes


def cut_at_clusters(whole: OpenPortion, size: float, in_rows: bool, is_chunk: bool) -> list[OpenPortion]:
    """Into parts of about this size, or at most this size if they are chunks. No rows are still one part."""
    table = whole.table
    extent = Extent(
        whole.portion.span.file, whole.start, whole.stop, table.borders, table.row_bytes, table.cuts_anywhere
    )
    parts = [span for (span,) in spans.cut([extent], size, in_rows=in_rows, strict=is_chunk)] or [whole.portion.span]
    return [whole.cut(span.start, span.stop or 0, is_chunk) for span in parts]


@dataclass(eq=False)
class Job:
    """`step` is the size of a chunk, in rows or as a size such as "500MB", if the user has fixed it.

    `keys` has the forms of the columns that folders' names give.
    """

    function: PickledFunction
    settings: Settings
    events_of: Callable[[Chunk], ak.Array] = plain_events
    step: int | str | None = None
    skips_damage: bool = False
    keys: Mapping[str, Any] = field(default_factory=dict)
    # How often a call that has raised is made again.
    retries: int = 0

    def new_total(self) -> Total:
        return Total(joins_arrays=True)

    def opened(self, portion: Portion) -> OpenPortion:
        table, start, stop = resolved(portion.span)
        span = Span(portion.span.file._replace(version=table.storage.version), start, stop)
        return OpenPortion(portion._replace(span=span), table, kind_of_table(table, self.keys))

    def fixed_chunks(self, whole: OpenPortion) -> list[OpenPortion] | None:
        """None if the chunks are ours to choose."""
        if self.step is None:
            return None
        size = size_in_bytes(self.step, "step_size") if isinstance(self.step, str) else self.step
        return cut_at_clusters(whole, size, not isinstance(self.step, str), is_chunk=True)

    def metadata(self, each: OpenPortion) -> dict[str, Any]:
        dataset, file = each.portion.dataset, each.portion.span.file
        return {
            "dataset": dataset.name,
            "filename": file.url,
            "treename": file.tree or each.table.name,
            "entrystart": each.start,
            "entrystop": each.stop,
            "fileuuid": str(uuid.UUID(bytes=each.file_uuid)),
            **dataset.metadata,
        }

    def recalled(self, each: OpenPortion) -> Any:
        """The result that an earlier job has kept for this chunk, if any."""
        return None

    def call(self, chunk: Chunk) -> Any:
        result = self.fused(self.function.copy(), self.events_of(chunk), chunk)
        name = chunk.portions[0].portion.dataset.name
        return result if name is None or result is None else {name: result}

    def fused(self, function: Callable[[ak.Array], Any], events: ak.Array, chunk: Chunk) -> Any:
        with for_a_chunk():
            result = detached(fuse_for_result(function, self.settings._asdict())(events))
        if chunk.columns.failure is not None:
            raise chunk.columns.failure
        return result

    def reason_to_skip(self, error: Exception, portion: Portion, each: OpenPortion | None) -> str:
        """Raises unless the portion is to be left out. `each` is None if its file did not open."""
        if not isinstance(error, ReadError):
            error.add_note(f"while processing {portion}")
        elif self.skips_damage:
            return str(error)
        raise error
