"""Chooses which partitions each task covers: few tasks, but enough to keep every worker busy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import dask.config
import numpy as np
from dask.system import CPU_COUNT

from distrag.columns.spans import BY_CLUSTER, Partition, Span
from distrag.gpu import probe
from distrag.partition.reader import Reader
from distrag.scheduler.members import members
from distrag.settings import Settings

# The bytes of needed columns in a task: about half a second's work, which is also the most that a fault undoes.
_CPU_TASK, _GPU_TASK = 256 << 20, 8 << 30
# With several tasks for each slot, Dask can even out unequal files and workers.
_TASKS_FOR_A_CORE, _TASKS_FOR_A_GPU = 4, 2


class Slot(NamedTuple):
    """Runs one task at a time: a GPU, with all its worker's `threads`, or one thread of a CPU worker."""

    address: str | None
    is_gpu: bool
    threads: int = 1


def slots(client: Any, settings: Settings) -> list[Slot]:
    """The slots of the Client, or of this process. Workers take turns, so any start of the list is spread over them."""
    if client is None:
        is_gpu = settings.device != "cpu" and probe.obstacle() is None
        return [Slot(None, is_gpu)] * (1 if is_gpu else dask.config.get("num_workers", None) or CPU_COUNT)
    workers = [(x, bool(x.gpu_bytes) and settings.device != "cpu") for x in sorted(members(client))]
    turns = range(max((member.threads for member, _ in workers), default=0))
    return [
        Slot(x.address, is_gpu, x.threads if is_gpu else 1)
        for turn in turns
        for x, is_gpu in workers
        if turn < (1 if is_gpu else x.threads)
    ]


def rows_of(reader: Reader, partitions: Sequence[Partition]) -> np.ndarray:
    """The rows of each partition. Where one does not tell, its file is taken to be like the first."""
    typical = reader.forecast.rows if reader.forecast else 1

    def rows(span: Span) -> float:
        if span.shares:
            return typical / (len(partitions) if span.shares == BY_CLUSTER else span.shares)
        return (typical if span.stop is None else span.stop) - span.start

    return np.array([sum(map(rows, partition)) for partition in partitions], float)


def sizes_of(reader: Reader, partitions: Sequence[Partition]) -> np.ndarray:
    """The bytes of the needed columns in each partition."""
    weights = reader.forecast.description.weights if reader.forecast else {}
    return rows_of(reader, partitions) * reader.stored(reader.request).row_bytes(weights)


def even_bounds(sizes: np.ndarray, count: int) -> list[int]:
    """Where `count` runs of about equal size start, and the end. There are fewer if there are fewer items."""
    if count >= len(sizes):
        return list(range(len(sizes) + 1))
    sizes = np.maximum(sizes, 1e-9)
    ends = np.cumsum(sizes)
    starts = np.searchsorted(ends - sizes / 2, np.arange(count) * ends[-1] / count)
    return np.unique(np.append(starts, len(sizes))).tolist()  # type: ignore[no-any-return]


def task_bounds(sizes: np.ndarray, available: Sequence[Slot]) -> list[int]:
    """Where each task's partitions start, and the end. Every slot gets equally many tasks."""
    on_gpus = all(slot.is_gpu for slot in available)
    largest, each = (_GPU_TASK, _TASKS_FOR_A_GPU) if on_gpus else (_CPU_TASK, _TASKS_FOR_A_CORE)
    if not available:  # an adaptive cluster grows with the number of tasks, so with no worker yet it gets many
        return even_bounds(sizes, len(sizes))
    fewest = 1 if len(available) == 1 and on_gpus else each * len(available)
    rounds = -(-max(int(sizes.sum() // largest) + 1, fewest) // len(available))
    return even_bounds(sizes, rounds * len(available))
