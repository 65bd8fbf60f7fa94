"""From dask-awkward to `dask.array`, with every length that the type and the divisions tell."""

from __future__ import annotations

import functools
from typing import Any

import awkward as ak
import dask.array as da
import dask_awkward as dak
import numpy as np
from awkward.types import ListType, NumpyType, OptionType, RegularType
from awkward.types.numpytype import primitive_to_dtype
from awkward.typetracer import unknown_length
from dask.base import tokenize
from dask.blockwise import blockwise
from dask.highlevelgraph import HighLevelGraph

from distrag.graphs import dak_adapter, dask_adapter
from distrag.graphs.building import graphs, placement


def _block(dtype: np.dtype[Any], partition: ak.Array) -> np.ndarray:
    block: np.ndarray = ak.to_numpy(partition).astype(dtype, copy=False)
    return block


def to_dask_array(array: dak.Array, *, dtype: Any = None, optimize_graph: bool = True) -> da.Array:
    """dask-awkward's own leaves all lengths of a matrix unknown, which rules out stencils and products."""
    if dak_adapter.meta_of(array) is None:
        raise ValueError("metadata required: a Dask array needs its dtype, so give the collection a meta")
    item, inner = array.form.type, []
    while isinstance(item, (ListType, RegularType, OptionType)) and item.parameter("__array__") is None:
        if not isinstance(item, OptionType):
            size = getattr(item, "size", unknown_length)
            inner.append((np.nan if size is unknown_length else size,))
        item = item.content
    if not isinstance(item, NumpyType) and dtype is None:
        raise TypeError(f"a Dask array holds numbers, not {item}; select a field, or give a dtype")
    dtype = np.dtype(primitive_to_dtype(item.primitive) if dtype is None else dtype)
    if isinstance(array.divisions, graphs.Presumed):
        placement.measure(array)
    rows = tuple(np.diff(array.divisions).tolist()) if array.known_divisions else (np.nan,) * array.npartitions

    graph, source, token = array.__dask_graph__(), array.name, tokenize(array, dtype, optimize_graph)
    if optimize_graph:  # dask.array's optimiser neither fuses kernels nor chooses columns
        # Another result of the same files reads other columns under the same keys, and may meet this one.
        graph = dask_adapter.with_own_keys(array.__dask_optimize__(graph, array.__dask_keys__()), f"-{token}")
        source = f"{source}-{token}"
    name, axes = f"to-dask-array-{token}", tuple(range(1 + len(inner)))
    layer = blockwise(
        functools.partial(_block, dtype),
        name,
        axes,
        source,
        axes[:1],
        numblocks={source: (array.npartitions,)},
        new_axes=dict.fromkeys(axes[1:], 1),
    )
    graph = HighLevelGraph({**graph.layers, name: layer}, {**graph.dependencies, name: {source}})
    return da.Array(graph, name, (rows, *inner), meta=np.empty((0,) * len(axes), dtype))
