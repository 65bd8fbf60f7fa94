"""A job with the chunks, results, checkpoints and errors of coffea's `Runner`, through its private names."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from coffea.nanoevents.util import key_to_tuple
from coffea.processor import ProcessorABC, Runner
from coffea.processor.executor import FileMeta, WorkItem
from coffea.util import _exception_chain

from distrag.engine.jobs.chunks import Chunk
from distrag.engine.jobs.job import Job
from distrag.engine.jobs.portions import OpenPortion, Portion
from distrag.engine.jobs.totals import Total
from distrag.partition.storage import MissingFileError, one_line

_NO_RESULT = (
    "Output of process() should not be None. Make sure your processor's process() function returns an accumulator."
)


@dataclass(eq=False)
class ProcessorJob(Job):
    """`skipped_types` are the errors that leave a chunk out, wherever they stand among an error's causes."""

    format: str = "root"
    align_clusters: bool = False
    savemetrics: bool = False
    checkpointer: Any = None
    skipped_types: tuple[type[BaseException], ...] = ()
    timeout: int | None = None
    uproot_options: Mapping[str, Any] = field(default_factory=dict)

    def new_total(self) -> Total:
        return Total(joins_arrays=False)

    def _file_meta(self, portion: Portion, clusters: bool) -> Any:
        """As coffea finds it."""
        asked = FileMeta(portion.dataset.name, portion.span.file.url, portion.span.file.tree)
        if self.format == "parquet":
            return Runner.metadata_fetcher_parquet(asked).pop()
        return Runner.metadata_fetcher_root(self.timeout, clusters, self.uproot_options, asked).pop()

    def fixed_chunks(self, whole: OpenPortion) -> list[OpenPortion] | None:
        if self.step is None:
            return None
        aligns = self.align_clusters and whole.rows == whole.table.entries
        file = (
            self._file_meta(whole.portion, True)
            if aligns
            else FileMeta("", "", "", {"numentries": whole.rows, "uuid": b""})
        )
        items = file.chunks(self.step, aligns)
        return [whole.cut(whole.start + int(x.entrystart), whole.start + int(x.entrystop), True) for x in items]

    def metadata(self, each: OpenPortion) -> dict[str, Any]:
        return {**super().metadata(each), "treename": each.portion.span.file.tree}

    def _item(self, each: OpenPortion, filename: str) -> Any:
        dataset, tree = each.portion.dataset, each.portion.span.file.tree
        return WorkItem(dataset.name, filename, tree, each.start, each.stop, each.file_uuid, dataset.metadata)

    def recalled(self, each: OpenPortion) -> Any:
        return None if self.checkpointer is None else self.checkpointer.load(self.metadata(each), self.function.copy())

    def call(self, chunk: Chunk) -> Any:
        processor, events = self.function.copy(), self.events_of(chunk)
        accessed, started = events.attrs["@events_factory"].access_log, time.time()
        out = self.fused(processor.process if isinstance(processor, ProcessorABC) else processor, events, chunk)
        if out is None:
            raise _NoResult(_NO_RESULT)
        result = {"out": out, "processed": {self._item(each, each.portion.span.file.url) for each in chunk.portions}}
        if self.savemetrics:
            result["metrics"] = {
                **({"bytesread": chunk.unclaimed_bytes()} if self.format == "root" else {}),
                "columns": {f"{x.branch}-{key_to_tuple(x.buffer_key)[3]}" for x in accessed},
                "entries": chunk.columns.length,
                "processtime": time.time() - started,
            }
        if self.checkpointer is not None:
            self.checkpointer.save(result, self.metadata(chunk.portions[0]), processor)
        return result

    def reason_to_skip(self, error: Exception, portion: Portion, each: OpenPortion | None) -> str:
        if isinstance(error, _NoResult):
            raise ValueError(_NO_RESULT) from None
        raised = error if each is not None else self._as_coffea_raises(error, portion)
        if any(isinstance(cause, self.skipped_types) for cause in _exception_chain(raised)):
            return one_line(error)
        if each is None:
            raise raised
        item = self._item(each, portion.span.file.name)
        raise Exception(f"Failed processing file: {item!r}. The error was: {error!r}.") from error

    def _as_coffea_raises(self, error: Exception, portion: Portion) -> Exception:
        """`skipbadfiles` names the types that uproot and pyarrow raise for a file that does not open."""
        if not isinstance(error, MissingFileError):
            try:
                self._file_meta(portion, False)
            except Exception as theirs:
                theirs.add_note(str(error))
                return theirs
        return error


class _NoResult(ValueError):
    """coffea does not wrap this one."""
