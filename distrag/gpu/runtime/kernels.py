"""Builds and loads modules of our own. What is kept here serves all threads."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from importlib.metadata import version
from types import ModuleType
from typing import Any, TypeVar

import cupy as cp

from distrag import cache as kernel_cache
from distrag import metering
from distrag.compiler.kernel import Extern
from distrag.gpu.codegen import drivers
from distrag.gpu.codegen.kernel import GpuKernel
from distrag.gpu.codegen.tuning import BLOCK

_Built = TypeVar("_Built")
_built: dict[object, Any] = {}
_importing = threading.RLock()
_Parameters = ctypes.c_char_p * 3


@cache
def on_demand(module: str) -> ModuleType:
    """`algorithms` and `nvrtc` take longer to import than a cached kernel takes to give its first result."""
    with _importing:  # cuda.core replaces its own module while it is imported, and another thread would see half of it
        return import_module(f"distrag.gpu.{module}")


@cache
def _toolchain(device: int) -> tuple[str, str]:
    architecture = f"sm_{cp.cuda.Device(device).compute_capability}"
    return architecture, f"cuda-cccl {version('cuda-cccl')}, NVRTC {cp.cuda.nvrtc.getVersion()}"


def once(name: object, make: Callable[[str, str], _Built]) -> _Built:
    """What `make` builds for the current GPU, given its architecture and the compilers' versions."""
    device = cp.cuda.runtime.getDevice()
    found = _built.get((device, name))
    if found is None:
        with metering.stage("compile"):
            found = _built.setdefault((device, name), make(*_toolchain(device)))
    return found


def module_function(
    module: object, source: Callable[[], str], name: str, cooperative: bool = False, externs: Sequence[Extern] = ()
) -> cp.RawKernel:
    def make(architecture: str, toolchain: str) -> cp.RawKernel:
        text = source()
        metering.held("compile", len(text))
        path, _ = kernel_cache.fetch(
            (text, architecture, toolchain),
            ".cubin",
            lambda: on_demand("codegen.nvrtc").compile_module(text, architecture, externs),
        )
        return cp.RawModule(path=str(path), enable_cooperative_groups=cooperative).get_function(name)

    return once((module, name), make)


def rows_function(kernel: GpuKernel) -> cp.RawKernel:
    return module_function(kernel.digest, lambda: drivers.rows_source(kernel), "run_rows", externs=kernel.externs)


def launch(
    function: cp.cuda.Function, blocks: int, shared_bytes: int, stream: cp.cuda.Stream, *parameters: bytes
) -> None:
    """For up to three parameters. CuPy's own call takes several times as long."""
    pointers = _Parameters(*parameters)
    shape = blocks, 1, 1, BLOCK, 1, 1
    cp.cuda.driver.launchKernel(function.ptr, *shape, shared_bytes, stream.ptr, ctypes.addressof(pointers), 0)


def team_function(kernel: GpuKernel, team: int) -> cp.RawKernel:
    return module_function(
        (kernel.digest, team), lambda: drivers.teams_source(kernel, team), "run_teams", team == drivers.GRID
    )


@cache
def resident_blocks(function: cp.cuda.Function, shared_bytes: int) -> int:
    """How many of the function's blocks the current GPU holds at once."""
    each = cp.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(function.ptr, BLOCK, shared_bytes)
    return int(each * _multiprocessors(cp.cuda.runtime.getDevice()))


@cache
def _multiprocessors(device: int) -> int:
    return int(cp.cuda.Device(device).attributes["MultiProcessorCount"])


def cells_function(name: str) -> cp.RawKernel:
    return module_function("cells", drivers.cells_source, name)
