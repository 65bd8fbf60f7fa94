"""Chooses where kernels run."""

from __future__ import annotations

import warnings
from functools import cache

from distrag.compiler.state import Device
from distrag.cpu import toolchain
from distrag.cpu.device import Cpu
from distrag.gpu import probe


@cache
def _gpu() -> Device:
    from distrag.gpu.device import Gpu  # noqa: PLC0415 (it loads CUDA)

    return Gpu()


@cache
def _has_gpu() -> bool:
    if probe.count() and probe.obstacle():
        warnings.warn(f"distrag runs on the CPU: {probe.obstacle()}", stacklevel=2)
    return probe.obstacle() is None


def choose(setting: str) -> Device | None:
    """None where the choice is the CPU, and it has no compiler."""
    if setting == "gpu" and probe.obstacle():
        raise RuntimeError(f'device="gpu", but {probe.obstacle()}')
    if setting != "cpu" and _has_gpu():
        return _gpu()
    return Cpu() if toolchain.compiler() else None
