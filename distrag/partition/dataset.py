"""Inspects the files of a dataset, holds each to the version that it found, and cuts them into partitions."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import awkward as ak
from tlz import concat, partition_all

from distrag.columns import spans
from distrag.columns.spans import Extent, File, Partition, Skipped, Span, Version
from distrag.partition import hive, listing
from distrag.partition.catalogue import resolved, side_by_side, table_of
from distrag.partition.reader import Forecast, Reader
from distrag.partition.skips import Channel, Ledger
from distrag.partition.storage import LocalStorage, ReadError, UnsuitableFileError, storage_of
from distrag.partition.table import Description
from distrag.settings import size_in_bytes
from distrag.warning import warn

# A partition's bytes, counting every column: few enough for eager Awkward, and enough to be worth a task.
_SMALLEST, _LARGEST = 16 << 20, 256 << 20
_PARTITIONS_FOR_A_THREAD = 4
_FILES_FOR_A_JOB = 64
# The bytes of a ROOT file's header.
_HEAD = 100


class Inspectors(NamedTuple):
    """Where files are looked at. `run` calls each of some functions there, and gives their results."""

    threads: int
    run: Callable[[Sequence[Callable[[], Any]]], list[Any]] | None = None
    channel: Channel | None = None

    def batches(self, given: Sequence[Span]) -> list[Sequence[Span]]:
        size = min(-(-len(given) // (2 * max(self.threads, 1))), _FILES_FOR_A_JOB) if self.run else len(given)
        return list(partition_all(size, given))

    def results(self, jobs: Sequence[Callable[[], Any]]) -> list[Any]:
        return self.run(jobs) if self.run else [job() for job in jobs]


class Dataset(NamedTuple):
    """Partitions and their reader. Two datasets have the same `token` only if they give the same rows alike."""

    reader: Reader
    partitions: list[Partition]
    token: str


class Sight(NamedTuple):
    """A file at one moment, with its first bytes."""

    version: Version
    stamp: object
    head: bytes


class _Inspected(NamedTuple):
    """What was found of one span. Every name of a file has the same `identity`. Only the first file is described."""

    extent: Extent
    stamp: object
    identity: object
    tree: str
    description: Description | None = None


def dataset_of(
    files: Any,
    tree: str | None,
    step_size: int | str | None,
    on_error: str,
    options: Mapping[str, Any] | None,
    inspectors: Callable[[], Inspectors],
) -> Dataset:
    """The dataset that `read` is given these arguments for. The inspectors are asked for once those are found sound."""
    if on_error not in ("raise", "skip"):
        raise ValueError(f"on_error must be 'raise' or 'skip', not {on_error!r}")
    step, skips = step_of(step_size), on_error == "skip"
    given, where = listing.listed(files, tree, options), inspectors()
    jobs = [partial(_inspect, batch, k == 0) for k, batch in enumerate(where.batches(given))]
    results = list(concat(where.results(jobs)))
    found = [result for result in results if isinstance(result, _Inspected)]
    failures = [(span, result) for span, result in zip(given, results, strict=True) if isinstance(result, ReadError)]
    if failures and not skips:
        raise failures[0][1]
    if skips:
        listing.remember(given)
    skipped = tuple(Skipped.of(span, str(error)) for span, error in failures)
    _require_one_tree(found)
    description, first = _first_description(found, [error for _, error in failures], skips, where)
    description, keys = _with_keys(description, [span.file for span in given])
    for message in filter(None, [_repeats(found), _skips(skipped), _left_out(description, first.file)]):
        warn(message)

    extents = [each.extent for each in found]
    total = sum((extent.stop - extent.start) * extent.row_bytes for extent in extents)
    size = step or min(max(total / (_PARTITIONS_FOR_A_THREAD * max(where.threads, 1)), _SMALLEST), _LARGEST)
    in_rows = step is not None and not isinstance(step_size, str)
    partitions = list(spans.cut(extents, size, in_rows=in_rows, strict=step is not None)) or [()]
    ledger = Ledger(where.channel) if skips else None
    forecast = Forecast(description, first.stop, skipped)
    reader = Reader(description.form, forecast, ledger, attrs=description.attrs, keys=keys)
    facts = [(x.extent.file.handle, x.extent.file.version, x.stamp, x.extent.start, x.extent.stop) for x in found]
    return Dataset(
        reader, partitions, digest((facts, [[x[1:] for x in p] for p in partitions], ledger and ledger.name))
    )


def digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def step_of(given: Any) -> int | None:
    if isinstance(given, str):
        return size_in_bytes(given, "step_size")
    if given is not None and (isinstance(given, bool) or not hasattr(given, "__index__") or given < 1):
        raise ValueError(f'step_size must be a positive number of rows, or a size such as "500MB", not {given!r}')
    return given and int(given)


def sighted(files: Sequence[File], where: Inspectors | None) -> list[Sight | None]:
    """Each file as it is now, without its metadata. None for one that cannot be read."""
    where = where if where and where.threads else Inspectors(1)
    return list(concat(where.results([partial(_sights, batch) for batch in where.batches(list(map(Span, files)))])))


def _sights(batch: Sequence[Span]) -> list[Sight | None]:
    def one(span: Span) -> Sight | None:
        try:
            storage = storage_of(span.file)
        except ReadError:
            return None  # the task that needs it names the cause
        return Sight(storage.version, storage.stamp, storage.read(0, _HEAD))

    return list(side_by_side(one, batch))


def _inspect(batch: Sequence[Span], describes: bool) -> list[_Inspected | ReadError]:
    def one(span: Span) -> _Inspected | ReadError:
        try:
            table, start, stop = resolved(span)
            description = table.description if describes and span is batch[0] and stop else None
        except ReadError as error:
            return error
        storage = table.storage
        file = span.file._replace(version=storage.version)
        # A ROOT file has a UUID. Two Parquet files may well have the same bytes.
        place = None if table.name else storage.inode if isinstance(storage, LocalStorage) else storage.url
        extent = Extent(file, start, stop, table.borders, table.row_bytes, table.cuts_anywhere)
        return _Inspected(extent, storage.stamp, (place, storage.version[:2]), table.name, description)

    return list(side_by_side(one, batch))


def _describe(file: File) -> Description | ReadError:
    try:
        return table_of(file).description
    except ReadError as error:
        return error


def _first_description(
    found: list[_Inspected], errors: list[ReadError], skips: bool, where: Inspectors
) -> tuple[Description, Extent]:
    """The collection has the columns of the first file that has rows."""
    for each in sorted(found, key=lambda each: not each.extent.stop):
        result = each.description or where.results([partial(_describe, each.extent.file)])[0]
        if not isinstance(result, ReadError):
            return result, each.extent
        if not skips:
            raise result
        errors.append(result)
    raise type(errors[0])(f"no file can be read, so the columns are not known; the first: {errors[0]}")


def _with_keys(description: Description, files: Sequence[File]) -> tuple[Description, list[str]]:
    """With the columns that folders' names give, and their names. A column of the files' own wins."""
    form, keys = description.form, hive.forms_of(files)
    if keys and not (form.is_record and not form.is_tuple):
        reasons = dict.fromkeys(keys, "a folder's name gives it, but the rows have no named fields")
        return description._replace(left_out={**(description.left_out or {}), **reasons}), []
    if keys := {name: each for name, each in keys.items() if not form.has_field(name)}:
        form = ak.forms.RecordForm([*form.contents, *keys.values()], [*form.fields, *keys], parameters=form.parameters)
    return description._replace(form=form), list(keys)


def _require_one_tree(found: list[_Inspected]) -> None:
    unnamed = {each.tree: each.extent.file for each in found[::-1] if each.tree and each.extent.file.tree is None}
    if len(unnamed) > 1:
        held = ", ".join(f"{tree!r} in {file.name}" for tree, file in unnamed.items())
        raise UnsuitableFileError(f"the files' only trees have different names, so name the one to read: {held}")


def _repeats(found: list[_Inspected]) -> str | None:
    by_file = defaultdict(list)
    for each in found:
        by_file[each.identity, each.tree].append(each.extent)
    repeated = [
        " = ".join(list(dict.fromkeys(extent.file.name for extent in extents))[:3])
        for extents in by_file.values()
        if any(a.stop > b.start for a, b in pairwise(sorted(extents, key=lambda extent: (extent.start, extent.stop))))
    ]
    names = ", ".join(repeated[:5]) + (f" and {len(repeated) - 5} more" if len(repeated) > 5 else "")
    return f"listed more than once, so its rows count more than once: {names}" if repeated else None


def _skips(skipped: Sequence[Skipped]) -> str | None:
    return f"skipped {len(skipped)} file(s), which report().skipped lists; first {skipped[0]}" if skipped else None


def _left_out(description: Description, file: File) -> str | None:
    left_out = description.left_out or {}
    reasons = "".join(f"\n  {name}: {reason}" for name, reason in list(left_out.items())[:5])
    return f"{len(left_out)} column(s) of {file.name} are left out:{reasons}" if left_out else None
