"""Divides a job into tasks by the number of its files, so that none need be opened before the work starts."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from distrag.engine.jobs.portions import DatasetLabel, Portion
from distrag.scheduler.jobs.crews import Crew


class _Sizes(NamedTuple):
    """The most `files` in a task, which is what a fault undoes, and the `tasks` for a slot that let Dask even them
    out. A file is shared among tasks only in parts of `least_rows`."""

    files: int
    tasks: int
    least_rows: int


_ON_CPUS, _ON_GPUS = _Sizes(8, 4, 100_000), _Sizes(128, 2, 4_000_000)
# Each part costs a call and the file's metadata. So where every slot has a file anyway, parts are this much larger.
_SPARING = 5
# An adaptive cluster grows with the number of tasks, so with no worker yet it is taken to have so many.
_SLOTS_TO_COME = 32


def divided(portions: Sequence[Portion], crew: Crew) -> Iterable[Sequence[Portion]]:
    """In order. Where files are too few for the workers, each is opened first, and cut."""
    sizes = _ON_GPUS if crew.slots and all(slot.is_gpu for slot in crew.slots) else _ON_CPUS
    slots = len(crew.slots) or _SLOTS_TO_COME
    fewest = sizes.tasks * slots if slots > 1 else 1
    if len(portions) < fewest and not any(portion.is_chunk for portion in portions):
        least_rows = sizes.least_rows * (_SPARING if len(portions) >= slots else 1)
        return chain.from_iterable(crew.survey(portions, -(-fewest // len(portions)), least_rows))
    files = len({(portion.dataset, portion.span.file.url) for portion in portions})
    count = min(-(-max(-(-files // sizes.files), fewest) // slots) * slots, len(portions))
    return [portions[k * len(portions) // count : (k + 1) * len(portions) // count] for k in range(count)]


def first_chunks(portions: Sequence[Portion], most: int, crew: Crew) -> list[Portion]:
    """So many fixed chunks of each dataset, and the files among them that cannot be opened."""
    waiting, chosen = defaultdict[DatasetLabel, deque[Portion]](deque), defaultdict[DatasetLabel, list[Portion]](list)
    for portion in portions:
        waiting[portion.dataset].append(portion)
    found = Counter[DatasetLabel]()
    # A file that opens has one chunk at least.
    while asked := [own.popleft() for name, own in waiting.items() for _ in range(min(most - found[name], len(own)))]:
        for portion, (chunks,) in zip(asked, crew.survey(asked, 1, 0), strict=True):
            taken = chunks[: most - found[portion.dataset]]
            chosen[portion.dataset] += [chunk._replace(dataset=portion.dataset) for chunk in taken]
            found[portion.dataset] += sum(chunk.is_chunk for chunk in taken)
    return [portion for name in waiting for portion in chosen[name]]
