"""Answers the little that dask-cuda asks NVIDIA's driver, so that its real worker starts where there is no GPU."""

from types import SimpleNamespace


class NVMLError(Exception):
    pass


NVMLError_LibraryNotFound = NVMLError_DriverNotLoaded = NVMLError_NotSupported = NVMLError_Unknown = NVMLError


def nvmlInit():
    pass


def nvmlSystemGetDriverVersion():
    return "580.0"


def nvmlDeviceGetCount():
    return 0  # so Dask monitors no GPU


def nvmlDeviceGetHandleByIndex(index):
    return index


def nvmlDeviceGetCpuAffinity(handle, words):
    return [2**64 - 1] * words


def nvmlDeviceGetMemoryInfo(handle):
    return SimpleNamespace(total=80 * 2**30)
