"""Finds out whether there is a GPU to use, without making a CUDA context."""

from __future__ import annotations

import ctypes
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec

from distrag.extras import how_to_add

_NEWEST_PYTHON = (3, 12)
# For each CUDA, newest first: its extra, and the oldest compute capability that the kernels are built for. NVRTC 13
# refuses older GPUs, though its driver still runs them; our drivers need `__grid_constant__`, from 7.0 on.
EXTRAS = {13: "gpu", 12: "gpu-cu12"}
_OLDEST = {13: (7, 5), 12: (7, 0)}
_MAJOR, _MINOR = 75, 76  # the driver's numbers for the parts of a compute capability
_COMPUTE_MODE, _ANY_PROCESSES = 20, 0


def suits_python() -> bool:
    """Whether the GPU extras install anything."""
    return sys.version_info[:2] <= _NEWEST_PYTHON


def how_to_install(extra: str = "gpu") -> str:
    if suits_python():
        return how_to_add(extra)
    older = f"make an environment with Python 3.11 or 3.12, and install distrag there with its {extra} extra"
    return f"{older}; or, to do without dask-awkward, install requirements/current-dask-gpu.txt"


@cache
def count() -> int:
    """How many GPUs this process can see."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    found = ctypes.c_int(0)
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(found)) else found.value


def _ask(
    number: int, question: str, answer: ctypes.c_int | ctypes.c_size_t | ctypes.Array[ctypes.c_char], *attribute: int
) -> None:
    """Has the driver's function `question` write into `answer` what it knows of a visible GPU."""
    driver, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    status = driver.cuDeviceGet(ctypes.byref(device), number)
    if status := status or driver[question](ctypes.byref(answer), *attribute, device):
        raise RuntimeError(f"the CUDA driver cannot describe the GPU (error {status})")


def _attribute(number: int, attribute: int) -> int:
    _ask(number, "cuDeviceGetAttribute", value := ctypes.c_int(), attribute)
    return value.value


def total_bytes(number: int) -> int:
    _ask(number, "cuDeviceTotalMem_v2", size := ctypes.c_size_t())
    return size.value


def uuid(number: int) -> str:
    _ask(number, "cuDeviceGetUuid_v2", found := ctypes.create_string_buffer(16))
    return found.raw.hex()


def capability() -> tuple[int, int]:
    """The compute capability of the first visible GPU, which is the one that kernels run on."""
    return _attribute(0, _MAJOR), _attribute(0, _MINOR)


def shareable_bytes(number: int) -> int:
    """The memory of a visible GPU, or 0 if it is set to serve one process at a time."""
    return total_bytes(number) if _attribute(number, _COMPUTE_MODE) == _ANY_PROCESSES else 0


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the NVIDIA driver supports."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int(0)
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def installed_cuda() -> int:
    """The major version of the CUDA that kernels would be compiled with."""
    return int(import_module("cuda.bindings").__version__.partition(".")[0])


def misfit(cuda: int) -> str | None:
    """Why the packages for this CUDA do not suit the driver or the GPU."""
    if (driver_version() or (0, 0))[0] < cuda:
        return f"CUDA {cuda}, which the driver lacks"
    if capability() < _OLDEST.get(cuda, max(_OLDEST.values())):
        return "CUDA {}, which does not compile for this GPU's compute capability, {}.{}".format(cuda, *capability())
    return None


def fitting_cuda() -> int | None:
    return next((cuda for cuda in EXTRAS if not misfit(cuda)), None)


@cache
def obstacle() -> str | None:
    """Why kernels cannot run on a GPU here."""
    if not count():
        return "no GPU was found: there is no NVIDIA driver, or CUDA_VISIBLE_DEVICES hides every GPU"
    if (cuda := fitting_cuda()) is None:
        return f"there is a GPU, but distrag needs at least {misfit(min(EXTRAS))}"
    for module, package in (("cupy", "CuPy"), ("cuda", "cuda-cccl"), ("cuda.compute", "cuda-cccl")):
        if find_spec(module) is None:
            return f"there is a GPU, but {package} is not installed; {how_to_install(EXTRAS[cuda])}"
    if problem := misfit(installed_cuda()):
        return f"there is a GPU, but the packages are for {problem}; in a new environment, {how_to_add(EXTRAS[cuda])}"
    return None
