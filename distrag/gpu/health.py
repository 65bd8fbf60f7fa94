"""Which GPU this process has, and whether its CUDA context still works. Neither question makes a context."""

from __future__ import annotations

import ctypes
import sys
from typing import NamedTuple

from distrag.gpu import probe

# After one of these, every CUDA call fails until the process ends. The driver and the runtime number them alike.
_STICKY = {
    214: "an uncorrectable memory error",
    220: "an uncorrectable NVLink error",
    226: "a contained hardware error",
    700: "an illegal memory access",
    702: "a kernel that timed out",
    710: "a failed assertion in a kernel",
    714: "a stack error in a kernel",
    715: "an illegal instruction",
    716: "a misaligned address",
    717: "an invalid address space",
    718: "an invalid program counter",
    719: "a failed launch",
    721: "a leak of tensor memory",
    810: "the MPS server ending its client",
    911: "an error in an external device",
}


class Identity(NamedTuple):
    uuid: str
    total_bytes: int


def identity() -> Identity | None:
    """That of the first visible GPU, which is a worker's own. None if kernels cannot run on one."""
    return None if probe.obstacle() else Identity(probe.uuid(0), probe.total_bytes(0))


def sticky_error() -> str | None:
    """What has made the CUDA context unusable, if anything has. It waits for the GPU's work to end."""
    cupy = sys.modules.get("cupy")
    if cupy is None or not probe.count():
        return None
    runtime, flags, active = cupy.cuda.runtime, ctypes.c_uint(), ctypes.c_int()
    try:
        status = ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState(
            runtime.getDevice(), ctypes.byref(flags), ctypes.byref(active)
        )
        if active.value:
            runtime.deviceSynchronize()
    except runtime.CUDARuntimeError as error:
        status = error.status
    return f"{_STICKY[status]} (CUDA error {status})" if status in _STICKY else None
