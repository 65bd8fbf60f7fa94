"""`read`: files as a dask-awkward collection."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import dask_awkward as dak
from dask.highlevelgraph import HighLevelGraph

from distrag.graphs import dak_adapter
from distrag.partition.dataset import dataset_of
from distrag.scheduler.inspecting import inspectors


def read(
    files: Any,
    tree: str | None = None,
    *,
    step_size: int | str | None = None,
    on_error: str = "raise",
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """ROOT (TTree or RNTuple) or Parquet files as a dask-awkward collection.

    `files` is a path, a glob, a folder or a URL, a list of those, `{file: tree}`, or `report().skipped`. `tree` is
    needed where a file has several. `step_size` is the most rows in a partition, or bytes as in "500MB". With
    `on_error="skip"`, what cannot be read is left out, and listed in `report().skipped`. `storage_options` are
    passed to fsspec.
    """
    reader, partitions, token = dataset_of(files, tree, step_size, on_error, storage_options, inspectors)
    lengths = [sum((span.stop or 0) - span.start for span in partition) for partition in partitions]
    divisions = (None,) * (len(partitions) + 1) if reader.skips else (0, *itertools.accumulate(lengths))
    name = f"read-{token}"
    graph = HighLevelGraph.from_collections(name, dak_adapter.input_layer(name, reader, partitions))
    return dak.Array(graph, name, reader.mock(), divisions)
