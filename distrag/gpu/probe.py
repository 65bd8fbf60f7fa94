"""Finds out whether there is a GPU to use, without making a CUDA context."""

from __future__ import annotations

import ctypes
import sys
from functools import cache
from importlib.util import find_spec

_NEWEST_PYTHON = (3, 12)


def suits_python() -> bool:
    return sys.version_info[:2] <= _NEWEST_PYTHON


def how_to_install(extra: str = "gpu") -> str:
    if suits_python():
        return f"run pip install 'distrag[{extra}]'"
    return f"make an environment with Python 3.11 or 3.12, and install distrag there with its {extra} extra"


@cache
def count() -> int:
    """How many GPUs this process can see."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    found = ctypes.c_int(0)
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(found)) else found.value


@cache
def obstacle() -> str | None:
    """Why kernels cannot run on a GPU here."""
    if not count():
        return "no GPU was found: there is no NVIDIA driver, or CUDA_VISIBLE_DEVICES hides every GPU"
    if not suits_python():
        return f"there is a GPU, but its packages do not support this Python; {how_to_install()}"
    for module, package in (("cupy", "CuPy"), ("cuda", "cuda-cccl"), ("cuda.compute", "cuda-cccl")):
        if find_spec(module) is None:
            return f"there is a GPU, but {package} is not installed; {how_to_install()}"
    return None
