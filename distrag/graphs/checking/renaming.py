"""New keys for collections that have skipped more rows. A scheduler would answer the old keys from old tasks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph

from distrag.graphs import dak_adapter, dask_adapter
from distrag.graphs.building.recounting import ledgers_of
from distrag.partition import skips


def with_current_keys(items: Sequence[Any]) -> list[Any]:
    """For `compute`. If one of distrag's collections among them has skipped rows, all of those are renamed."""
    own = [x for x in items if isinstance(x, tuple(dak_adapter.OPTIMISER_KEYS))] if skips.has_happened() else []
    tallies = {ledger.name: rows for x in own for ledger in ledgers_of(x) if (rows := ledger.tally().rows)}
    if not tallies:
        return list(items)
    suffix = f"-{tokenize(tallies)}"
    optimise = functools.partial(_optimised, own, suffix)
    return [_Renamed(x, suffix, optimise) if any(x is each for each in own) else x for x in items]


def _optimised(collections: Sequence[Any], suffix: str, graph: HighLevelGraph, _: Any, **options: Any) -> Any:
    keys = [x.__dask_keys__() for x in collections]
    return dask_adapter.with_own_keys(collections[0].__dask_optimize__(graph, keys, **options), suffix)


class _Renamed:
    """A Dask collection whose graph gets its keys once it is optimised."""

    def __init__(self, collection: Any, suffix: str, optimise: Callable[..., Any]) -> None:
        self._keys = dask_adapter.with_suffix(collection.__dask_keys__(), suffix)
        self.__dask_graph__, self.__dask_optimize__ = collection.__dask_graph__, optimise
        self.__dask_postcompute__ = collection.__dask_postcompute__
        self.__dask_scheduler__ = collection.__dask_scheduler__

    def __dask_keys__(self) -> Any:
        return self._keys

    __dask_tokenize__ = __dask_keys__
