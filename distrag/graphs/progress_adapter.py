"""Shows a progress bar for as long as `dask.compute` waits for a graph that distrag has optimised.

Dask tells an optimiser neither that its graph runs nor how the run ends, and its callbacks do not reach a cluster.
But under every scheduler, `compute` first calls `collections_to_dsk`, and then waits inside `shorten_traceback`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

import dask.base
from dask.base import collections_to_dsk
from dask.utils import shorten_traceback

from distrag.callers import current_worker
from distrag.display import bars
from distrag.engine.reports import Computation
from distrag.patches import ENABLED, Replacement

_optimised: ContextVar[Computation | None] = ContextVar("the graph that this thread may run next", default=None)


def expect(computation: Computation) -> None:
    _optimised.set(computation)


def _optimise(*args: Any, **kwargs: Any) -> Any:
    _optimised.set(None)  # an earlier graph may never have been run
    return collections_to_dsk(*args, **kwargs)


class _Waiting(shorten_traceback):
    def __enter__(self) -> None:
        computation, self._bar = _optimised.get(), ExitStack()
        _optimised.set(None)
        if computation is not None and computation.layers and current_worker() is None:
            self._bar.enter_context(bars.showing(computation.progress))

    def __exit__(self, *outcome: Any) -> None:
        self._bar.__exit__(*outcome)
        super().__exit__(*outcome)


@ENABLED.replaces("`compute` shows a progress bar while it waits.")
def _replacements() -> Iterator[Replacement]:
    yield dask.base, "collections_to_dsk", _optimise
    yield dask.base, "shorten_traceback", _Waiting
