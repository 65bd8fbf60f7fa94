"""Builds and launches cuda.compute's algorithms. What is kept here holds no buffer of any caller."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import cuda.compute as cc
import cupy as cp
import numpy as np
from cuda.compute.op import RawOp

from distrag import cache as kernel_cache
from distrag.gpu.codegen import drivers
from distrag.gpu.codegen.kernel import GpuKernel
from distrag.gpu.codegen.segmented.folds import SegmentedFolds
from distrag.gpu.runtime.kernels import on_demand, once


class _Algorithm:
    """A cuda.compute algorithm keeps its arguments while it launches, so launches take turns."""

    def __init__(self, parts: tuple[str | bytes, ...], build: Callable[[], object]) -> None:
        _, serialized = kernel_cache.fetch(parts, ".cccl", lambda: cc.serialize(build()))
        self.launch, self.lock = cc.deserialize(serialized), threading.Lock()

    def __call__(self, **arguments: object) -> Any:
        with self.lock:
            return self.launch(**arguments)


@cache
def _row_iterators() -> dict[str, object]:
    rows = cc.CountingIterator(np.int64(0))
    return {"d_in": rows, "d_out": cc.DiscardIterator(rows)}


def operator_of(kernel: GpuKernel) -> _Algorithm:
    def make(architecture: str, toolchain: str) -> _Algorithm:
        source = drivers.rows_source(kernel)

        def build() -> object:
            ltoir = on_demand("codegen.nvrtc").compile_source(source, architecture, "ltoir")
            linked = [extern.for_gpu(architecture) for extern in kernel.externs]
            op = RawOp(ltoir=ltoir, name="run", state=bytes(kernel.state_bytes), state_alignment=8, extra_ltoirs=linked)
            return cc.make_unary_transform(**_row_iterators(), op=op)

        return _Algorithm((source, architecture, toolchain), build)

    return once(kernel.digest, make)


def launch_operator(kernel: GpuKernel, state: bytes, rows: int, stream: cp.cuda.Stream) -> None:
    op = RawOp(ltoir=b"", name="run", state=state, state_alignment=8)
    operator_of(kernel)(**_row_iterators(), op=op, num_items=rows, stream=stream)


class _Borrowed:
    """An array's address without its memory: an algorithm keeps the last arguments that it was given."""

    def __init__(self, address: int, length: int, dtype: np.dtype[Any]) -> None:
        self.dtype, self.shape, self.data = dtype, (length,), SimpleNamespace(ptr=address)

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        layout = {"shape": self.shape, "typestr": self.dtype.str, "descr": self.dtype.descr, "strides": None}
        return {"version": 3, "data": (self.data.ptr, False), **layout}

    @classmethod
    def of(cls, array: cp.ndarray) -> _Borrowed:
        return cls(array.data.ptr, len(array), array.dtype)


def _built(name: str, make: Callable[..., object], **arguments: object) -> _Algorithm:
    """An algorithm without code of ours. The name tells the types of its arguments."""
    return once(name, lambda *toolchain: _Algorithm((name, *toolchain), lambda: make(**arguments)))


def _with_scratch(algorithm: _Algorithm, **arguments: object) -> None:
    algorithm(temp_storage=cp.ndarray(max(algorithm(temp_storage=None, **arguments), 1), np.uint8), **arguments)


_scan_bytes: dict[int, int] = {}


def scan(counts: cp.ndarray, stream: cp.cuda.Stream) -> cp.ndarray:
    """Zero, then the running totals."""
    totals = cp.ndarray(len(counts) + 1, np.int64)
    totals.data.memset_async(0, 8, stream)
    if not len(counts):
        return totals
    common = {"d_in": _Borrowed.of(counts), "d_out": _Borrowed.of(totals[1:]), "op": cc.OpKind.PLUS, "init_value": None}
    algorithm = _built("int64 scan", cc.make_inclusive_scan, **common)
    # Asking for the size of the scratch costs as much as the launch, so one answer serves up to a power of two.
    bits = len(counts).bit_length()
    if bits not in _scan_bytes:
        _scan_bytes[bits] = algorithm(temp_storage=None, num_items=1 << bits, stream=stream, **common)
    algorithm(temp_storage=cp.ndarray(_scan_bytes[bits], np.uint8), num_items=len(counts), stream=stream, **common)
    return totals


def sorted_with_order(keys: cp.ndarray, stream: cp.cuda.Stream) -> tuple[cp.ndarray, cp.ndarray]:
    """The keys in their stable order, and where each was."""
    ascending, order = cp.ndarray(len(keys), keys.dtype), cp.ndarray(len(keys), np.int64)
    if len(keys):
        places = cp.arange(len(keys), dtype=np.int64)
        arrays = {"d_in_keys": keys, "d_out_keys": ascending, "d_in_values": places, "d_out_values": order}
        common = {name: _Borrowed.of(array) for name, array in arrays.items()}
        algorithm = _built(f"{keys.dtype} sort", cc.make_radix_sort, order=cc.SortOrder.ASCENDING, **common)
        _with_scratch(algorithm, num_items=len(keys), stream=stream, **common)
    return ascending, order


def distinct(keys: cp.ndarray, stream: cp.cuda.Stream) -> tuple[cp.ndarray, cp.ndarray]:
    """The distinct keys, ascending, and where each first occurs."""
    ascending, order = sorted_with_order(keys, stream)
    if not len(keys):
        return ascending, order
    found, firsts, count = cp.ndarray(len(keys), keys.dtype), cp.ndarray(len(keys), np.int64), cp.ndarray(1, np.int64)
    arrays = {"d_in_keys": ascending, "d_in_items": order, "d_out_keys": found, "d_out_items": firsts}
    common = {name: _Borrowed.of(array) for name, array in {**arrays, "d_out_num_selected": count}.items()}
    algorithm = _built(f"{keys.dtype} unique", cc.make_unique_by_key, op=cc.OpKind.EQUAL_TO, **common)
    _with_scratch(algorithm, op=cc.OpKind.EQUAL_TO, num_items=len(keys), stream=stream, **common)
    total = int(count.get()[0])
    return found[:total], firsts[:total]


def segmented_sort(starts: cp.ndarray, stream: cp.cuda.Stream, *arrays: cp.ndarray) -> list[cp.ndarray]:
    """Keys, and perhaps values, with each segment in the stable order of its keys. The arrays are used up."""
    items = len(arrays[0])
    if not items:
        return list(arrays)
    halves = [(array, cp.ndarray(items, array.dtype)) for array in arrays]
    buffers = [cc.DoubleBuffer(*map(_Borrowed.of, pair)) for pair in halves]
    common = {
        **{"d_in_values": None, "d_out_keys": None, "d_out_values": None},
        **dict(zip(("d_in_keys", "d_in_values"), buffers, strict=False)),
        **{"start_offsets_in": _Borrowed.of(starts[:-1]), "end_offsets_in": _Borrowed.of(starts[1:])},
    }
    name = f"{' and '.join(str(array.dtype) for array in arrays)} segmented sort"
    algorithm = _built(name, cc.make_segmented_sort, order=cc.SortOrder.ASCENDING, **common)
    _with_scratch(algorithm, num_items=items, num_segments=len(starts) - 1, stream=stream, **common)
    return [pair[buffer.selector] for pair, buffer in zip(halves, buffers, strict=True)]


@cache
def _counters() -> tuple[object, object]:
    """See `reduce.cuh`."""
    return cc.CountingIterator(np.int64(0)), cc.CountingIterator(np.int64(1 << 32))


@cache
def _type_of(dtype: np.dtype[Any]) -> object:
    return cc.types.from_numpy_dtype(dtype)


_INDEX = np.dtype(np.int64)
_FOLDS_SCRATCH = 256  # it asks for one byte and uses none, and would refuse too little


def segmented_reduce(folds: SegmentedFolds, state: bytes, address: int, rows: int) -> None:
    """Writes each row's totals at the address."""
    kernel, structure = folds.kernel, folds.empty.dtype

    def arguments(ltoir: bytes = b"", linked: Sequence[bytes] = ()) -> dict[str, object]:
        item, edge = (
            RawOp(ltoir=ltoir, name=name, state=state, state_alignment=8, extra_ltoirs=list(linked))
            for name in ("item", "edge")
        )
        from_zero, from_half = _counters()
        return {
            "d_in": cc.TransformIterator(from_zero, item, _type_of(structure)),
            "d_out": _Borrowed(address, rows, structure),
            "start_offsets_in": cc.TransformIterator(from_zero, edge, _type_of(_INDEX)),
            "end_offsets_in": cc.TransformIterator(from_half, edge, _type_of(_INDEX)),
            "op": RawOp(ltoir=ltoir, name="combine"),
            "h_init": folds.empty,
        }

    def make(architecture: str, toolchain: str) -> _Algorithm:
        source = drivers.folds_source(kernel)

        def build() -> object:
            ltoir = on_demand("codegen.nvrtc").compile_source(source, architecture, "ltoir")
            return cc.make_segmented_reduce(**arguments(ltoir, [x.for_gpu(architecture) for x in kernel.externs]))

        return _Algorithm((source, architecture, toolchain), build)

    scratch, stream = cp.ndarray(_FOLDS_SCRATCH, np.uint8), cp.cuda.get_current_stream()
    once(kernel.digest, make)(temp_storage=scratch, num_segments=rows, stream=stream, **arguments())
