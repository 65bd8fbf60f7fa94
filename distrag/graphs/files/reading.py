"""`read`: files as a dask-awkward collection."""

from __future__ import annotations

import itertools
import uuid
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import dask_awkward as dak
from dask.base import tokenize
from dask.system import CPU_COUNT
from tlz import concat, partition_all

from distrag.columns import spans
from distrag.columns.spans import Extent, Partition, Skipped, Span
from distrag.partition.catalogue import table_of
from distrag.partition.listing import listed
from distrag.partition.reader import Forecast, Reader, resolved
from distrag.partition.storage import ReadError
from distrag.partition.table import Description
from distrag.scheduler.members import current_client, members
from distrag.settings import size_in_bytes

# A partition's bytes, counting every column: few enough for eager Awkward, and enough to be worth a task.
_SMALLEST, _LARGEST = 16 << 20, 256 << 20
_PARTITIONS_FOR_A_THREAD = 4
_FILES_FOR_A_TASK, _REMOTE_THREADS = 32, 16


def read(files: Any, tree: str | None = None, *, step_size: int | str | None = None, on_error: str = "raise") -> Any:
    """ROOT (TTree or RNTuple) or Parquet files as a dask-awkward collection.

    `files` is a path, a glob, a folder or a URL, a list of those, `{file: tree}`, or `report().skipped`. `tree` is
    needed where a file has several. `step_size` is the most rows in a partition, or bytes as in "500MB". With
    `on_error="skip"`, what cannot be read is left out, and listed in `report().skipped`.
    """
    if on_error not in ("raise", "skip"):
        raise ValueError(f"on_error must be 'raise' or 'skip', not {on_error!r}")
    step = _step(step_size)
    given, client = listed(files, tree), current_client()
    threads = sum(member.threads for member in members(client)) if client else CPU_COUNT
    found = list(concat(_spread(_inspect, _batches(given, threads), client)))
    extents, stamps, skipped = [], [], []
    for span, result in zip(given, found, strict=True):
        if not isinstance(result, ReadError):
            extents.append(result[0])
            stamps.append(result[1])
        elif on_error == "raise":
            raise result
        else:
            skipped.append(Skipped(span.file.url, span.start, span.stop, str(result), span.file.tree))
    description, first = _first_description(extents, found, on_error == "skip", client)
    _warn(skipped, description, first)

    total = sum((extent.stop - extent.start) * extent.row_bytes for extent in extents)
    size = step or min(max(total / (_PARTITIONS_FOR_A_THREAD * max(threads, 1)), _SMALLEST), _LARGEST)
    in_rows = step is not None and not isinstance(step_size, str)
    partitions: list[Partition] = list(spans.cut(extents, size, in_rows=in_rows, strict=step is not None)) or [()]
    lengths = [sum((span.stop or 0) - span.start for span in partition) for partition in partitions]
    divisions = None if on_error == "skip" else (0, *itertools.accumulate(lengths))
    forecast = Forecast(description, first.stop, tuple(skipped))
    reader = Reader(description.form, forecast, on_error == "skip", attrs=description.attrs)
    token = tokenize(repr((partitions, stamps, on_error, skipped)))
    return dak.from_map(reader, partitions, label="read", token=token, divisions=divisions)


def _step(given: Any) -> int | None:
    if isinstance(given, str):
        return size_in_bytes(given, "step_size")
    if given is not None and (isinstance(given, bool) or not hasattr(given, "__index__") or given < 1):
        raise ValueError(f'step_size must be a positive number of rows, or a size such as "500MB", not {given!r}')
    return given and int(given)


def _batches(given: list[Span], threads: int) -> list[Sequence[Span]]:
    return list(partition_all(min(-(-len(given) // (2 * max(threads, 1))), _FILES_FOR_A_TASK), given))


def _spread(function: Callable[[Any], Any], items: Sequence[Any], client: Any) -> list[Any]:
    """On the workers if there are any: they may see files that the client does not, and they keep the metadata."""
    if client is not None:
        jobs = [client.submit(partial(function, item), key=f"read-metadata-{uuid.uuid4().hex}") for item in items]
        return list(client.gather(jobs))
    with ThreadPoolExecutor(min(len(items), _REMOTE_THREADS)) as pool:
        return list(pool.map(function, items))


def _inspect(batch: Sequence[Span]) -> list[Any]:
    def one(span: Span) -> Any:
        try:
            table, start, stop = resolved(span)
        except ReadError as error:
            return error
        extent = Extent(span.file, start, stop, table.borders, table.row_bytes, table.cuts_anywhere)
        return extent, (table.storage.size, table.storage.stamp)

    if not any("://" in span.file.url for span in batch):
        return list(map(one, batch))
    with ThreadPoolExecutor(_REMOTE_THREADS) as pool:
        return list(pool.map(one, batch))


def _describe(extent: Extent) -> Description | ReadError:
    try:
        return table_of(extent.file).description
    except ReadError as error:
        return error


def _first_description(extents: list[Extent], found: list[Any], skips: bool, client: Any) -> tuple[Description, Extent]:
    """The collection has the columns of the first file that has rows."""
    errors = [result for result in found if isinstance(result, ReadError)]
    for extent in sorted(extents, key=lambda extent: not extent.stop):
        (result,) = _spread(_describe, [extent], client)
        if not isinstance(result, ReadError):
            return result, extent
        if not skips:
            raise result
        errors.append(result)
    raise type(errors[0])(f"no file can be read, so the columns are not known; the first: {errors[0]}")


def _warn(skipped: list[Skipped], description: Description, first: Extent) -> None:
    if skipped:
        warnings.warn(f"skipped {len(skipped)} file(s), which report().skipped lists; first {skipped[0]}", stacklevel=3)
    if description.left_out:
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in list(description.left_out.items())[:5])
        count = len(description.left_out)
        warnings.warn(f"{count} branch(es) of {first.file.url} are left out:{reasons}", stacklevel=3)
