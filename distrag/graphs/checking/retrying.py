"""Computes again, once a failure has shown which operands must be realigned."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import dask
from dask.base import collections_to_dsk, get_scheduler, tokenize, unpack_collections
from dask.highlevelgraph import HighLevelGraph
from distributed import Client

from distrag.graphs import dak_adapter, dask_adapter
from distrag.graphs.building.bodies import bodies_of
from distrag.graphs.checking import realigning
from distrag.graphs.checking.meetings import UnevenPartitions
from distrag.patches import ENABLED, Patch


def _search(collections: Sequence[Any], counts_too: bool = True) -> None:
    if graphs := [x.dask for x in collections if isinstance(x, tuple(dak_adapter.OPTIMISER_KEYS))]:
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
    suffix = f"-{tokenize(sorted(realigning.uneven))}"
    keys = dask_adapter.with_suffix([x.__dask_keys__() for x in collections], suffix)
    results = schedule(dask_adapter.with_own_keys(graph, suffix), keys, **options)
    steps = [x.__dask_postcompute__() for x in collections]
    return [finish(result, *args) for result, (finish, args) in zip(results, steps, strict=True)]


def _retrying(again: Callable[..., Any] | None, own: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, traverse: bool = True, **options: Any) -> Any:
        collections, repack = unpack_collections(*args, traverse=traverse)
        if not collections:
            return args
        attempt = own
        while True:
            known = len(realigning.uneven)
            try:
                return repack(attempt(*collections, **options))
            except Exception as error:
                _learn_from(error, collections)
                if len(realigning.uneven) == known:
                    raise
            attempt = again or own

    return run


def _searching_first(submit: Callable[..., Any]) -> Callable[..., Any]:
    """A future cannot be given another graph, so what is in doubt is counted before it starts."""

    @functools.wraps(submit)
    def search_and_submit(client: Client, collections: Any, *args: Any, **kwargs: Any) -> Any:
        if not client.asynchronous:
            with dask.config.set(scheduler=client):
                _search(unpack_collections(collections)[0], counts_too=False)
        return submit(client, collections, *args, **kwargs)

    return search_and_submit


@ENABLED.wraps("Operands whose partitions turn out not to match are realigned, and the computation runs again.")
def _patches() -> Iterator[Patch]:
    yield bodies_of(dask.base), "compute", functools.partial(_retrying, _compute_anew)
    yield bodies_of(dask.base), "persist", functools.partial(_retrying, None)
    yield Client, "compute", _searching_first
    yield Client, "persist", _searching_first
