"""Builds and launches cuda.compute's algorithms. What is kept here holds no buffer of any caller."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import Any

import cuda.compute as cc
import cupy as cp
import numpy as np
from cuda.compute.op import RawOp

from distrag import cache as kernel_cache
from distrag.gpu.codegen import drivers, tuning
from distrag.gpu.codegen.segmented.folds import SegmentedFolds
from distrag.gpu.runtime.kernels import on_demand, once
from distrag.gpu.runtime.spans import DeviceSpan


class _Algorithm:
    """A cuda.compute algorithm keeps its arguments while it launches, so launches take turns."""

    def __init__(self, parts: tuple[str | bytes, ...], build: Callable[[], object]) -> None:
        _, serialized = kernel_cache.fetch(parts, ".cccl", lambda: cc.serialize(build()))
        self.launch, self.lock = cc.deserialize(serialized), threading.Lock()

    def __call__(self, **arguments: object) -> Any:
        with self.lock:
            return self.launch(**arguments)


def _built(name: str, make: Callable[..., object], **arguments: object) -> _Algorithm:
    """An algorithm without code of ours. The name tells the types of its arguments."""
    return once(name, lambda *toolchain: _Algorithm((name, *toolchain), lambda: make(**arguments)))


def _with_scratch(algorithm: _Algorithm, **arguments: object) -> None:
    arguments["stream"] = cp.cuda.get_current_stream()
    algorithm(temp_storage=cp.ndarray(max(algorithm(temp_storage=None, **arguments), 1), np.uint8), **arguments)


def sorted_with_order(keys: cp.ndarray) -> tuple[cp.ndarray, cp.ndarray]:
    """The keys in their stable order, and where each was."""
    ascending, order = cp.ndarray(len(keys), keys.dtype), cp.ndarray(len(keys), np.int64)
    if len(keys):
        places = cp.arange(len(keys), dtype=np.int64)
        arrays = {"d_in_keys": keys, "d_out_keys": ascending, "d_in_values": places, "d_out_values": order}
        common = {name: DeviceSpan.of(array) for name, array in arrays.items()}
        algorithm = _built(f"{keys.dtype} sort", cc.make_radix_sort, order=cc.SortOrder.ASCENDING, **common)
        _with_scratch(algorithm, num_items=len(keys), **common)
    return ascending, order


def distinct(keys: cp.ndarray) -> tuple[cp.ndarray, cp.ndarray]:
    """The distinct keys, ascending, and where each first occurs."""
    ascending, order = sorted_with_order(keys)
    if not len(keys):
        return ascending, order
    found, firsts, count = cp.ndarray(len(keys), keys.dtype), cp.ndarray(len(keys), np.int64), cp.ndarray(1, np.int64)
    arrays = {"d_in_keys": ascending, "d_in_items": order, "d_out_keys": found, "d_out_items": firsts}
    common = {name: DeviceSpan.of(array) for name, array in {**arrays, "d_out_num_selected": count}.items()}
    algorithm = _built(f"{keys.dtype} unique", cc.make_unique_by_key, op=cc.OpKind.EQUAL_TO, **common)
    _with_scratch(algorithm, op=cc.OpKind.EQUAL_TO, num_items=len(keys), **common)
    total = int(count.get()[0])
    return found[:total], firsts[:total]


def segmented_sort(
    starts: DeviceSpan, unsorted: Sequence[DeviceSpan], ordered: Sequence[DeviceSpan], is_ascending: bool
) -> None:
    """Puts keys, and perhaps values, in the stable order of each segment's keys, none of which may be NaN."""
    items, segments = unsorted[0].length, starts.length - 1
    if not items:
        return
    common = {
        **dict(zip_longest(("d_in_keys", "d_in_values"), unsorted)),
        **dict(zip_longest(("d_out_keys", "d_out_values"), ordered)),
        "start_offsets_in": starts.part(0, segments),
        "end_offsets_in": starts.part(1, segments),
    }
    order = cc.SortOrder.ASCENDING if is_ascending else cc.SortOrder.DESCENDING
    name = f"segmented sort {[x.dtype.str for x in unsorted]} {is_ascending}"
    algorithm = _built(name, cc.make_segmented_sort, order=order, **common)
    _with_scratch(algorithm, num_items=items, num_segments=segments, **common)


def _operators(state: bytes, totals: np.dtype[Any], ltoir: bytes = b"", *linked: bytes) -> dict[str, object]:
    """See `reduce.cuh`."""

    def counted(start: int, name: str, dtype: np.dtype[Any]) -> object:
        op = RawOp(ltoir=ltoir, name=name, state=state, state_alignment=8, extra_ltoirs=list(linked))
        return cc.TransformIterator(cc.CountingIterator(np.int64(start)), op, cc.types.from_numpy_dtype(dtype))

    return {
        "d_in": counted(0, "item", totals),
        "start_offsets_in": counted(0, "edge", np.dtype(np.int64)),
        "end_offsets_in": counted(1 << 32, "edge", np.dtype(np.int64)),
        "op": RawOp(ltoir=ltoir, name="combine"),
    }


# Making them takes as long as the launch, and the chunks of a job come back to the same addresses.
_recent_operators = lru_cache(maxsize=256)(_operators)
_FOLDS_SCRATCH = 256  # it asks for one byte and uses none, and would refuse too little
# The size of the largest segment only chooses a kernel, and each loops to any length. This gives a warp to a segment.
_FOR_WARPS = 48


def segmented_reduce(folds: SegmentedFolds, state: bytes, address: int, rows: int) -> None:
    """Writes each row's totals at the address."""
    kernel, empty = folds.kernel, folds.empty
    if empty.itemsize in (1, 2, 4, 8):  # threads pass a number to each other faster than a structure
        empty = empty.view(f"u{empty.itemsize}")
    common = {"d_out": DeviceSpan(address, rows, empty.dtype), "h_init": empty}

    def make(architecture: str, toolchain: str) -> _Algorithm:
        source = drivers.folds_source(kernel)

        def build() -> object:
            ltoir = on_demand("codegen.nvrtc").compile_source(source, architecture, "ltoir")
            linked = [extern.for_gpu(architecture) for extern in kernel.externs]
            return cc.make_segmented_reduce(**_operators(state, empty.dtype, ltoir, *linked), **common)

        return _Algorithm((source, architecture, toolchain), build)

    once(kernel.digest, make)(
        temp_storage=cp.ndarray(_FOLDS_SCRATCH, np.uint8),
        num_segments=rows,
        max_segment_size=_FOR_WARPS if rows >= tuning.ROWS_FOR_WARPS else None,
        stream=cp.cuda.get_current_stream(),
        **_recent_operators(state, empty.dtype),
        **common,
    )
