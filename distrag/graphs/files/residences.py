"""The client's record of where a persisted collection is.

Each worker holds a few shards, which are ordinary Dask results. So Dask sends tasks to them, makes a lost one again,
and drops them with the collection. A shard starts empty, and a task loads into it the columns that it lacks.
"""

from __future__ import annotations

import bisect
import uuid
import weakref
from collections.abc import Sequence
from typing import Any

from dask.highlevelgraph import HighLevelGraph, Layer

from distrag.graphs import dask_adapter
from distrag.graphs.files.inputs_adapter import FileInput

# By the input layer's name and its files' versions. Any graph with those uses the columns.
_residences: weakref.WeakValueDictionary[tuple[str, str], Residence] = weakref.WeakValueDictionary()


class Residence:
    """`shards[k]`, a shard or its future, holds the partitions from `bounds[k]` to `bounds[k + 1]`.

    `source` has the versions that it holds, or no spans if the partitions come from no file.
    Whatever keeps it keeps the memory.
    """

    def __init__(
        self, input_name: str, source: FileInput, bounds: Sequence[int], shards: Sequence[Any], client: Any
    ) -> None:
        self.name, self.bounds, self.shards, self.client = uuid.uuid4().hex, bounds, shards, client
        self.layer, self.input_name, self.source = f"shards-{self.name}", input_name, source
        self.keys = [shard.key if client else (self.layer, k) for k, shard in enumerate(shards)]
        _residences[input_name, source.reader.versions] = self

    def __reduce__(self) -> tuple[Any, ...]:
        """A layer that is pickled leaves its residence behind."""
        return type(None), ()

    def _shard_of(self, partition: int) -> int:
        return bisect.bisect_right(self.bounds, partition) - 1

    def key_of(self, partition: int) -> Any:
        return self.keys[self._shard_of(partition)]

    def held_with(self, partition: int) -> range:
        return range(*self.bounds[self._shard_of(partition) :][:2])

    def as_layer(self) -> Layer:
        return dask_adapter.data_layer(dict(zip(self.keys, self.shards, strict=True)))


def held_by(graph: HighLevelGraph) -> dict[str, Residence]:
    """The residences of the persisted collections in a graph, by their inputs' names."""
    found = [each for layer in graph.layers.values() for each in getattr(layer, "residences", ())]
    return {each.input_name: each for each in found if each is not None}


def residence_of(input_name: str, source: FileInput, client: Any) -> Residence | None:
    """Under another scheduler, or once the cluster has been restarted, the files are read as if never persisted."""
    found = _residences.get((input_name, source.reader.versions))
    is_usable = found and found.client is client and not (client and any(shard.cancelled() for shard in found.shards))
    return found if is_usable else None
