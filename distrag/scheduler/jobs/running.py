"""`run`, and what it shares with `Runner`: a job from its portions to its total and its report."""

from __future__ import annotations

import dataclasses
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

import awkward as ak

from distrag import settings as configuration
from distrag.display.bars import showing
from distrag.engine.jobs.functions import PickledFunction
from distrag.engine.jobs.job import Job
from distrag.engine.jobs.portions import Portion, SkippedPortion
from distrag.engine.jobs.totals import Total
from distrag.engine.reports import Computation, Expected, Report
from distrag.partition import hive, listing
from distrag.partition.dataset import step_of
from distrag.partition.storage import UnreadableFileError
from distrag.scheduler.jobs.crews import ClusterCrew, Crew, LoneCrew
from distrag.scheduler.jobs.dividing import divided
from distrag.scheduler.jobs.filesets import portions_of
from distrag.scheduler.measuring import follow
from distrag.scheduler.members import current_client
from distrag.warning import warn


class _JobComputation(Computation):
    def report(self) -> Report:
        """Rows are skipped as often as they were listed, in one dataset or in several."""
        return dataclasses.replace(super().report(), skipped=self.skipped)


def total_of(portions: Sequence[Portion], crew: Crew) -> Total:
    """Runs the crew's job under a progress bar. `report` then tells of it."""
    name = uuid.uuid4().hex
    computation, tasks = _JobComputation({name: Expected(1, "files")}), divided(portions, crew)

    def counted() -> Iterator[Sequence[Portion]]:
        """A list's tasks are all counted at once, though they are handed over by and by."""
        for count, task in enumerate(tasks, 1):
            computation.layers[name] = Expected(len(tasks) if isinstance(tasks, list) else count, "files")
            yield task

    follow(computation, crew.client)
    with showing(computation.progress):
        total = crew.total(counted(), computation, name)
    computation.offered_seconds = len(crew.slots) * (time.perf_counter() - computation.started)
    listing.remember(portion.span for portion, _ in total.skipped)
    computation.skipped = [SkippedPortion.of_portion(*each) for each in total.skipped]
    if total.skipped:
        count, (portion, reason) = len(total.skipped), total.skipped[0]
        warn(f"skipped {count:,} file(s) or ranges of rows, which report().skipped lists; first {portion}: {reason}")
    return total


def run(
    function: Callable[[ak.Array], Any],
    files: Any,
    tree: str | None = None,
    *,
    schema: Any = None,
    step_size: int | str | None = None,
    on_error: str = "raise",
    storage_options: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Any:
    """Call `function(events)` on each chunk of the files, as under `fuse`, and merge what it returns.

    It runs on the current Client, or else in this process. `files` is what `read` takes, or a coffea fileset, which
    gives `{dataset: result}`. With a NanoEvents `schema`, the events are NanoEvents. `step_size` fixes the most rows
    or bytes in a chunk. With `on_error="skip"`, rows that cannot be read are left out, and `report()` lists them.

    Numbers, histograms and NumPy arrays add, dicts merge key by key, and lists and Awkward arrays join in file order.
    """
    if not callable(function):
        raise TypeError(f"run takes a function, not {type(function).__name__}")
    if on_error not in ("raise", "skip"):
        raise ValueError(f"on_error must be 'raise' or 'skip', not {on_error!r}")
    chosen, step = configuration.current(configuration.validated(settings)), step_of(step_size)
    portions, datasets = portions_of(files, tree, storage_options)
    if not portions:
        raise ValueError("distrag.run was given no files")
    step_size = step_size if isinstance(step_size, str) else step
    job = Job(PickledFunction(function), chosen, step=step_size, skips_damage=on_error == "skip")
    if schema is None:
        job.keys = hive.forms_of([portion.span.file for portion in portions])
    else:
        from distrag.engine.jobs.nanoevents_adapter import NanoEventsMaker  # noqa: PLC0415 (it needs coffea)

        job.events_of = NanoEventsMaker(schema, {})
    with ExitStack() as stack:
        client = current_client()
        crew = (
            LoneCrew(job) if client is None else stack.enter_context(closing(ClusterCrew(job, client, chosen.fan_in)))
        )
        total = total_of(portions, crew)
    if total.error is not None:
        raise total.error
    if not total.chunks:
        raise UnreadableFileError(f"all was skipped, so there is no result; first {total.skipped[0][1]}")
    result = total.value()
    return result if datasets is None else {name: (result or {}).get(name) for name in datasets}
