"""Builds and launches kernels: cuda.compute algorithms, and modules of our own where threads work together.

What is kept here holds no buffer of any caller, and serves all threads.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import cache
from importlib.metadata import version
from types import SimpleNamespace
from typing import Any

import cuda.compute as cc
import cupy as cp
import numpy as np
from cuda.bindings import nvrtc as nvrtc_api
from cuda.compute.op import RawOp

from distrag import cache as kernel_cache
from distrag import metering
from distrag.compiler.program import Extern, Kernel
from distrag.gpu import nvrtc

_built: dict[object, Any] = {}


@cache
def _toolchain(device: int) -> tuple[str, str]:
    architecture = f"sm_{cp.cuda.Device(device).compute_capability}"
    return architecture, f"cuda-cccl {version('cuda-cccl')}, NVRTC {nvrtc_api.nvrtcVersion()[1:]}"


def _once(name: object, make: Callable[[str, str], Any]) -> Any:
    device = cp.cuda.runtime.getDevice()
    found = _built.get((device, name))
    if found is None:
        with metering.stage("compile"):
            found = _built.setdefault((device, name), make(*_toolchain(device)))
    return found


class _Algorithm:
    """A cuda.compute algorithm keeps its arguments while it launches, so launches take turns."""

    def __init__(self, parts: tuple[str | bytes, ...], build: Callable[[], Any]) -> None:
        _, serialized = kernel_cache.fetch(parts, ".cccl", lambda: cc.serialize(build()))
        self.launch, self.lock = cc.deserialize(serialized), threading.Lock()

    def __call__(self, **arguments: Any) -> Any:
        with self.lock:
            return self.launch(**arguments)


@cache
def _row_iterators() -> dict[str, Any]:
    rows = cc.CountingIterator(np.int64(0))
    return {"d_in": rows, "d_out": cc.DiscardIterator(rows)}


def launch_operator(kernel: Kernel, state: bytes, rows: int, stream: Any) -> None:
    def make(architecture: str, toolchain: str) -> _Algorithm:
        source = nvrtc.rows_source(kernel)

        def build() -> Any:
            ltoir = nvrtc.compile_source(source, architecture, "ltoir")
            linked = [extern.for_gpu(architecture) for extern in kernel.externs]
            op = RawOp(ltoir=ltoir, name="run", state=bytes(len(state)), state_alignment=8, extra_ltoirs=linked)
            return cc.make_unary_transform(**_row_iterators(), op=op)

        return _Algorithm((source, architecture, toolchain), build)

    op = RawOp(ltoir=b"", name="run", state=state, state_alignment=8)
    _once(kernel.digest, make)(**_row_iterators(), op=op, num_items=rows, stream=stream)


class _Borrowed:
    """An array's address without its memory: an algorithm keeps the last arguments that it was given."""

    def __init__(self, array: Any) -> None:
        self.dtype, self.data = array.dtype, SimpleNamespace(ptr=array.data.ptr)
        layout = {"shape": array.shape, "typestr": array.dtype.str, "strides": None}
        self.__cuda_array_interface__ = {"version": 3, "data": (self.data.ptr, False), **layout}


_scan_bytes: dict[int, int] = {}


def inclusive_scan(values: Any, totals: Any, stream: Any) -> None:
    common = {"d_in": _Borrowed(values), "d_out": _Borrowed(totals), "op": cc.OpKind.PLUS, "init_value": None}
    scan = _once(
        "scan", lambda *toolchain: _Algorithm(("int64 scan", *toolchain), lambda: cc.make_inclusive_scan(**common))
    )
    # Asking for the size of the scratch costs as much as the launch, so one answer serves up to a power of two.
    bits = len(values).bit_length()
    if bits not in _scan_bytes:
        _scan_bytes[bits] = scan(temp_storage=None, num_items=1 << bits, stream=stream, **common)
    scan(temp_storage=cp.ndarray(_scan_bytes[bits], np.uint8), num_items=len(values), stream=stream, **common)


def module_function(
    module: object, source: Callable[[], str], name: str, cooperative: bool = False, externs: Sequence[Extern] = ()
) -> Any:
    def make(architecture: str, toolchain: str) -> Any:
        text = source()
        metering.held("compile", len(text))
        path, _ = kernel_cache.fetch(
            (text, architecture, toolchain), ".cubin", lambda: nvrtc.compile_module(text, architecture, externs)
        )
        return cp.RawModule(path=str(path), enable_cooperative_groups=cooperative).get_function(name)

    return _once((module, name), make)


def rows_function(kernel: Kernel) -> Any:
    return module_function(kernel.digest, lambda: nvrtc.rows_source(kernel), "run_rows", externs=kernel.externs)


def team_function(kernel: Kernel, team: int) -> Any:
    return module_function(
        (kernel.digest, team), lambda: nvrtc.teams_source(kernel, team), "run_teams", team == nvrtc.GRID
    )


@cache
def multiprocessors(device: int) -> int:
    return int(cp.cuda.Device(device).attributes["MultiProcessorCount"])


def cells_function(name: str) -> Any:
    return module_function("cells", nvrtc.cells_source, name)
