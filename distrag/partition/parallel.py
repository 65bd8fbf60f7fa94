"""Waits for several files at once."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from typing import TypeVar

from distrag import metering

T = TypeVar("T")
R = TypeVar("R")
# So many remote files are opened or read side by side.
FILES_IN_FLIGHT = 16


def mapped_ahead(function: Callable[[T], R], items: Iterable[T], ahead: int) -> Generator[R, None, None]:
    """Like `map`. Later results are made in threads while the caller works, but never more than `ahead` of them."""
    waiting, started = iter(items), deque[Future[R]]()
    first = list(itertools.islice(waiting, 2 if ahead else 0))
    waiting = itertools.chain(first, waiting)
    if len(first) < 2:
        yield from map(function, waiting)
        return
    pool = ThreadPoolExecutor(ahead, "distrag-read")
    try:
        while True:
            for item in itertools.islice(waiting, ahead + 1 - len(started)):
                started.append(pool.submit(copy_context().run, function, item))  # type: ignore[arg-type]
            if not started:
                return
            with metering.waiting():
                wait([started[0]])
            yield started.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
