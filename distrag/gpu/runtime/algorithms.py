"""Builds and launches cuda.compute's algorithms. What is kept here holds no buffer of any caller."""

from __future__ import annotations

import threading
from collections.abc import Callable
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

    def __init__(self, array: cp.ndarray) -> None:
        self.dtype, self.data = array.dtype, SimpleNamespace(ptr=array.data.ptr)
        layout = {"shape": array.shape, "typestr": array.dtype.str, "strides": None}
        self.__cuda_array_interface__ = {"version": 3, "data": (self.data.ptr, False), **layout}


_scan_bytes: dict[int, int] = {}


def inclusive_scan(values: cp.ndarray, totals: cp.ndarray, stream: cp.cuda.Stream) -> None:
    common = {"d_in": _Borrowed(values), "d_out": _Borrowed(totals), "op": cc.OpKind.PLUS, "init_value": None}
    scan = once(
        "scan", lambda *toolchain: _Algorithm(("int64 scan", *toolchain), lambda: cc.make_inclusive_scan(**common))
    )
    # Asking for the size of the scratch costs as much as the launch, so one answer serves up to a power of two.
    bits = len(values).bit_length()
    if bits not in _scan_bytes:
        _scan_bytes[bits] = scan(temp_storage=None, num_items=1 << bits, stream=stream, **common)
    scan(temp_storage=cp.ndarray(_scan_bytes[bits], np.uint8), num_items=len(values), stream=stream, **common)
