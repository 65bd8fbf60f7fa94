"""`Runner`: coffea's, with the work of its private method `_run_impl` done as a job of distrag's."""

from __future__ import annotations

import inspect
import os
from collections.abc import Generator, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import uproot
from coffea import processor
from coffea.nanoevents import BaseSchema
from coffea.processor.executor import WorkItem

from distrag import settings
from distrag.columns.spans import File, Span
from distrag.engine.jobs.functions import PickledFunction
from distrag.engine.jobs.nanoevents_adapter import NanoEventsMaker
from distrag.engine.jobs.portions import DatasetLabel, Portion
from distrag.engine.jobs.processor_adapter import ProcessorJob
from distrag.engine.jobs.totals import Total
from distrag.partition.storage import UnreadableFileError
from distrag.scheduler.jobs.crews import ClusterCrew, Crew, LoneCrew, PoolCrew
from distrag.scheduler.jobs.dividing import first_chunks
from distrag.scheduler.jobs.filesets import is_skipped, skipped_again
from distrag.scheduler.jobs.running import total_of

_EXECUTORS = (processor.IterativeExecutor, processor.FuturesExecutor, processor.DaskExecutor)
# uproot hands its other options to fsspec.
_UPROOTS_OWN = {*uproot.open.defaults, *inspect.signature(uproot.open).parameters}
_ALL_BAD = "If you used skipbadfiles=True or similar, it is possible all your files are bad."


class _DefaultChunksize(int):
    """coffea's default, told apart from the same number given by the user."""


class _Unpickled(PickledFunction):
    """With `processor_compression=None`, coffea's iterative executor calls the processor itself."""

    def __init__(self, function: Any) -> None:
        self._function, self.digest = function, str(id(function)).encode()

    def copy(self) -> Any:
        return self._function


@dataclass
class Runner(processor.Runner):  # type: ignore[misc]
    """coffea's `processor.Runner`, with the same arguments, methods and results, on distrag's reader and kernels.

    With a `chunksize`, `maxchunks` or a `checkpointer`, the chunks are coffea's. Otherwise they suit the device, and
    may hold several files of a dataset. It also takes `report().skipped` in place of a fileset.
    """

    chunksize: int = _DefaultChunksize(processor.Runner.chunksize)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.executor, _EXECUTORS):
            raise TypeError(
                "distrag.Runner takes an IterativeExecutor, a FuturesExecutor or a DaskExecutor, not a "
                f"{type(self.executor).__name__}; on a batch system, give a DaskExecutor a Client of distrag.cluster()"
            )
        if self.use_dataframes:
            raise ValueError("distrag.Runner merges results, so it cannot give a Dask DataFrame (use_dataframes=True)")

    def _run_impl(
        self,
        fileset: Any,
        processor_instance: Any,
        *,
        treename: str | None = None,
        uproot_options: Mapping[str, Any] | None = None,
        iteritems_options: Mapping[str, Any] | None = None,
        trace: Any = None,
    ) -> dict[str, Any]:
        """`trace` and a fileset's `preload` are not needed: each chunk shows which columns the next will use."""
        job = self._job(processor_instance, uproot_options or {}, iteritems_options or {})
        portions, total = self._portions(fileset, treename, job.uproot_options), job.new_total()
        with ExitStack() as stack:
            crew = self._crew(job, stack)
            if self.maxchunks is not None and isinstance(fileset, (Mapping, str)):
                portions = first_chunks(portions, self.maxchunks, crew)
            if portions:
                total = total_of(portions, crew)
        return self._wrapped(total, processor_instance)

    def _job(
        self, instance: Any, uproot_options: Mapping[str, Any], iteritems_options: Mapping[str, Any]
    ) -> ProcessorJob:
        if self.format == "parquet" and (uproot_options or iteritems_options):
            raise ValueError("uproot_options/iteritems_options have no effect with format='parquet'")
        if not isinstance(instance, processor.ProcessorABC) and not callable(instance):
            raise ValueError("Expected processor_instance to derive from ProcessorABC or be a single-argument callable")
        if not (isinstance(self.schema, type) and issubclass(self.schema, BaseSchema)):
            raise ValueError(f"Expected schema to derive from nanoevents.BaseSchema, instead got {self.schema!r}")
        if self.checkpointer is not None and not isinstance(self.checkpointer, processor.CheckpointerABC):
            raise TypeError("Expected checkpointer to derive from CheckpointerABC")
        is_free = type(self.chunksize) is _DefaultChunksize and self.maxchunks is None and self.checkpointer is None
        is_itself = self.processor_compression is None and isinstance(self.executor, processor.IterativeExecutor)
        skipped_types = () if self.use_result_type else self._allowed_exceptions
        return ProcessorJob(
            _Unpickled(instance) if is_itself else PickledFunction(instance),
            settings.current(),
            NanoEventsMaker(self.schema, {"timeout": self.xrootdtimeout, **uproot_options}, iteritems_options),
            step=None if is_free else +self.chunksize,
            skips_damage=is_free and issubclass(UnreadableFileError, skipped_types),
            retries=self.retries,
            format=self.format,
            align_clusters=self.align_clusters,
            savemetrics=self.savemetrics,
            checkpointer=self.checkpointer,
            skipped_types=skipped_types,
            timeout=self.xrootdtimeout,
            uproot_options=uproot_options,
        )

    def _portions(self, fileset: Any, treename: str | None, uproot_options: Mapping[str, Any]) -> list[Portion]:
        options = {name: x for name, x in uproot_options.items() if name not in _UPROOTS_OWN}
        timeout = uproot_options.get("timeout", self.xrootdtimeout)
        if is_skipped(fileset):
            return skipped_again(fileset, options)
        labels: dict[str, DatasetLabel] = {}

        def label(name: str, metadata: Any) -> DatasetLabel:
            if name not in labels or (metadata is not None and labels[name].metadata is not metadata):
                labels[name] = DatasetLabel(name, {} if metadata is None else metadata)
            return labels[name]

        def file(name: Any, tree: str) -> File:
            is_xrootd = str(name).startswith("root://") and timeout is not None
            return File(os.fspath(name), tree, {**options, "timeout": timeout} if is_xrootd else options or None)

        if isinstance(fileset, (Mapping, str)):
            listed = self._normalize_fileset(fileset, treename)
            return [Portion(label(x.dataset, x.metadata), Span(file(x.filename, x.treename))) for x in listed]
        items = list(fileset) if isinstance(fileset, (Generator, list, tuple)) else [fileset]
        if not all(isinstance(item, WorkItem) for item in items):
            raise ValueError("Expected fileset to be a mapping dataset: list(files) or filename")
        spans = [Span(file(x.filename, x.treename), int(x.entrystart), int(x.entrystop)) for x in items]
        return [Portion(label(x.dataset, x.usermeta), span, True) for x, span in zip(items, spans, strict=True)]

    def _crew(self, job: ProcessorJob, stack: ExitStack) -> Crew:
        executor = self.executor
        if isinstance(executor, processor.DaskExecutor):
            fan_in = max(min(executor.treereduction, job.settings.fan_in), 2)
            return stack.enter_context(closing(ClusterCrew(job, executor.client, fan_in, executor.priority)))
        if isinstance(executor, processor.IterativeExecutor):
            return LoneCrew(job)
        pool = executor.pool
        if not isinstance(pool, Executor):
            pool = stack.enter_context(pool(max_workers=executor.workers))
        return stack.enter_context(closing(PoolCrew(job, pool, getattr(pool, "_max_workers", executor.workers))))

    def _wrapped(self, total: Total, instance: Any) -> dict[str, Any]:
        """As coffea's `run` gives it."""
        wrapped: dict[str, Any] | None = total.value()
        if total.error is not None and (wrapped is None or not getattr(self.executor, "recoverable", False)):
            raise total.error
        if wrapped is None:
            raise ValueError(f"No chunks returned results, verify ``processor`` instance structure.\n{_ALL_BAD}")
        wrapped["exception"] = total.error or 0
        if (
            callable(getattr(instance, "postprocess", None))
            and (out := instance.postprocess(wrapped["out"])) is not None
        ):
            wrapped["out"] = out
        if "metrics" in wrapped:
            metrics = {name: list(x) if isinstance(x, set) else x for name, x in wrapped["metrics"].items()}
            wrapped["metrics"] = {**metrics, "chunks": total.chunks}
        return wrapped
