"""Chooses where kernels run."""

from __future__ import annotations

import multiprocessing
import os
import threading
from functools import cache

from distrag.compiler.device import Device
from distrag.cpu import toolchain
from distrag.cpu.device import Cpu
from distrag.gpu import probe
from distrag.warning import warn


@cache
def _gpu() -> Device:
    from distrag.gpu.runtime.device import Gpu  # noqa: PLC0415 (it loads CUDA)

    return Gpu()


@cache
def _has_gpu() -> bool:
    if probe.count() and probe.obstacle():
        warn(f"distrag runs on the CPU: {probe.obstacle()}")
    return probe.obstacle() is None


def usable_cores() -> int:
    from dask.system import CPU_COUNT  # noqa: PLC0415 (it loads psutil, to find a container's quota)

    return int(min(CPU_COUNT, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else CPU_COUNT)


def _spare_cores() -> int:
    """A thread or process that another has started is one of a pool, as under Dask, and gets one core."""
    if threading.current_thread() is not threading.main_thread() or multiprocessing.parent_process():
        return 1
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return min(usable_cores(), int(asked)) if asked.isdecimal() else usable_cores()


def choose(setting: str, threaded: bool = False) -> Device | None:
    """None where the choice is the CPU, and it has no compiler."""
    if setting == "gpu" and probe.obstacle():
        raise RuntimeError(f'device="gpu", but {probe.obstacle()}')
    if setting != "cpu" and _has_gpu():
        return _gpu()
    return (Cpu(_spare_cores) if threaded else Cpu()) if toolchain.compiler() else None
