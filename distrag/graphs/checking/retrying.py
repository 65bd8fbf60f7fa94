"""Computes again, once a failure has shown which operands must be realigned, or which rows left out."""

from __future__ import annotations

import functools
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import dask
from dask.base import collections_to_dsk, get_scheduler, unpack_collections
from dask.highlevelgraph import HighLevelGraph
from distributed import Client

from distrag import metering
from distrag.engine.reports import Computation
from distrag.graphs import dak_adapter, dask_adapter
from distrag.graphs.building.bodies import bodies_of
from distrag.graphs.checking import realigning
from distrag.graphs.checking.meetings import UnevenPartitions
from distrag.graphs.checking.renaming import with_current_keys
from distrag.partition.skips import OutdatedRowsError
from distrag.patches import ENABLED, Patch
from distrag.scheduler.members import current_client

# A server that fails now and then would otherwise start a long computation again and again.
_RERUNS_FOR_SKIPS = 3


def _search(collections: Sequence[Any], counts_too: bool = True) -> None:
    if graphs := [x.dask for x in collections if issubclass(type(x), tuple(dak_adapter.OPTIMISER_KEYS))]:
        realigning.search(HighLevelGraph.merge(*graphs), counts_too)


def _learn_from(error: Exception, collections: Sequence[Any]) -> None:
    if isinstance(error, UnevenPartitions):
        realigning.uneven.add(error.meeting)
    elif isinstance(error, (ValueError, IndexError)):
        # A partition whose lengths match by chance pairs the wrong rows, and may fail before any check does.
        _search(collections, counts_too="counts" in str(error))


def _compute_anew(*collections: Any, optimize_graph: bool = True, scheduler: Any = None, **options: Any) -> list[Any]:
    """As `dask.compute`, under other keys: a worker would reuse a task of the first attempt that still runs."""
    schedule = get_scheduler(scheduler=scheduler, collections=collections, get=options.pop("get", None))
    graph = collections_to_dsk(collections, optimize_graph, **options)
    suffix = f"-{uuid.uuid4().hex}"
    keys = dask_adapter.with_suffix([x.__dask_keys__() for x in collections], suffix)
    results = schedule(dask_adapter.with_own_keys(graph, suffix), keys, **options)
    steps = [x.__dask_postcompute__() for x in collections]
    return [finish(result, *args) for result, (finish, args) in zip(results, steps, strict=True)]


@contextmanager
def _same_rows() -> Iterator[None]:
    """Around a computation. Rows that it counted and then skipped may also be why it fails."""
    before = metering.own_latest()

    def check() -> None:
        if isinstance(latest := metering.own_latest(), Computation) and latest is not before:
            latest.require_same_rows()

    try:
        yield
    except Exception:
        check()
        raise
    check()


def _retrying(again: Callable[..., Any] | None, own: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, traverse: bool = True, **options: Any) -> Any:
        collections, repack = unpack_collections(*args, traverse=traverse)
        if not collections:
            return args
        is_renamed = again is not None and options.get("optimize_graph", True) and current_client() is not None
        given = with_current_keys(collections) if is_renamed else collections
        attempt, reruns = own, _RERUNS_FOR_SKIPS
        while True:
            known = len(realigning.uneven)
            try:
                with _same_rows():
                    return repack(attempt(*given, **options))
            except OutdatedRowsError:
                if (reruns := reruns - 1) < 0:
                    raise
            except Exception as error:
                _learn_from(error, collections)
                if len(realigning.uneven) == known:
                    raise
            attempt, given = again or own, collections

    return run


def _searching_first(submit: Callable[..., Any]) -> Callable[..., Any]:
    """A future cannot be given another graph, so what is in doubt is counted before it starts."""

    @functools.wraps(submit)
    def search_and_submit(client: Client, collections: Any, *args: Any, **kwargs: Any) -> Any:
        if not client.asynchronous:
            # Dask's configuration is shared by all threads, so it is changed only if it must be.
            with nullcontext() if client is current_client() else dask.config.set(scheduler=client):
                _search(unpack_collections(collections)[0], counts_too=False)
        return submit(client, collections, *args, **kwargs)

    return search_and_submit


def _renaming(submit: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(submit)
    def rename_and_submit(client: Client, collections: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("optimize_graph", True):
            is_several = isinstance(collections, (list, tuple))
            collections = with_current_keys(collections) if is_several else with_current_keys([collections])[0]
        return submit(client, collections, *args, **kwargs)

    return rename_and_submit


@ENABLED.wraps(
    "A computation runs again if its operands had to be realigned, or if rows that it had used were skipped."
)
def _patches() -> Iterator[Patch]:
    yield bodies_of(dask.base), "compute", functools.partial(_retrying, _compute_anew)
    yield bodies_of(dask.base), "persist", functools.partial(_retrying, None)
    yield Client, "compute", lambda submit: _searching_first(_renaming(submit))
    yield Client, "persist", _searching_first
