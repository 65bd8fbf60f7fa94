"""What `distrag doctor` looks at in one process."""

from __future__ import annotations

import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any, NamedTuple

import awkward as ak
import numpy as np
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

import distrag
from distrag import cache, settings
from distrag.cpu import toolchain
from distrag.doctor import kept_kernels
from distrag.gpu import probe

_GPU_PYTHON = {"python_version": "3.12", "python_full_version": "3.12.0"}
# Only dask-awkward holds Dask back.
_WITHOUT_DASK_AWKWARD = {"dask": ">=2025.2", "dask-cuda": ">=25.4", "dask-awkward": None, "dask-histogram": None}


class Finding(NamedTuple):
    """It is a problem if it has a remedy."""

    subject: str
    found: str
    remedy: str | None = None


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _unmet(extra: str) -> Iterator[str]:
    """Of distrag's own requirements, or of those that an extra adds, whatever the Python."""
    for needed in map(Requirement, metadata.requires("distrag") or ()):
        if needed.marker.evaluate({"extra": extra, **_GPU_PYTHON}) if needed.marker else not extra:
            if not _installed("dask-awkward") and needed.name in _WITHOUT_DASK_AWKWARD:
                if (specifier := _WITHOUT_DASK_AWKWARD[needed.name]) is None:
                    continue
                needed.specifier = SpecifierSet(specifier)
            found = _installed(needed.name)
            if found is None or not needed.specifier.contains(found, prereleases=True):
                yield f"{needed.name} is {found or 'missing'} (needs {needed.specifier})"


def _versions() -> Iterator[Finding]:
    yield Finding("Python", f"{platform.python_version()} at {sys.executable}")
    if unmet := ", ".join(_unmet("")):
        yield Finding("packages", unmet, "install distrag again, as with pip install . in its checkout")
    else:
        shown = [f"{name} {_installed(name)}" for name in ("awkward", "dask", "uproot")]
        lazy = _installed("dask-awkward")
        shown.append(f"dask-awkward {lazy}" if lazy else "no dask-awkward (which enable, read and persist need)")
        yield Finding("packages", f"distrag {distrag.__version__}, {', '.join(shown)}")


def _settings() -> Iterator[Finding]:
    chosen = settings.current()
    shown = ", ".join(f"{name}={value}" for name, value in chosen._asdict().items() if value is not None)
    no_gpu = chosen.device == "gpu" and not probe.count()
    yield Finding("settings", shown, "there is no GPU here, so set device to auto or cpu" if no_gpu else None)


def _gpus() -> Iterator[Finding]:
    driver, visible = probe.driver_version(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if driver is None:
        advice = "for a GPU, install NVIDIA's driver, or start the container with --gpus all or --nv"
        yield Finding("GPUs", f"none, as there is no NVIDIA driver: kernels run on the CPU ({advice})")
        return
    oldest = min(probe.EXTRAS)
    too_old = f"update it to one for CUDA {oldest} or newer" if driver[0] < oldest else None
    yield Finding("driver", "for CUDA {}.{}".format(*driver), too_old)
    if not probe.count():
        cause = "see nvidia-smi" if visible is None else f"CUDA_VISIBLE_DEVICES={visible!r}"
        yield Finding("GPUs", f"none can be seen ({cause}): kernels run on the CPU")
    elif usable := probe.fitting_cuda():
        yield Finding("GPUs", "{} can be seen, of compute capability {}.{}".format(probe.count(), *probe.capability()))
        yield _gpu_packages(usable)
    elif not too_old:
        yield Finding("GPUs", f"distrag needs at least {probe.misfit(oldest)}: kernels run on the CPU")


def _gpu_packages(usable: int) -> Finding:
    afresh = f"install distrag with its {probe.EXTRAS[usable]} extra in a new environment"
    present = [major for major in probe.EXTRAS if _installed(f"cupy-cuda{major}x")]
    if len(present) > 1:
        return Finding("GPU packages", "those for CUDA 12 and 13 are mixed", afresh)
    major = present[0] if present else usable
    if problem := probe.misfit(major):
        return Finding("GPU packages", f"for {problem}", afresh)
    if unmet := ", ".join(_unmet(probe.EXTRAS[major])):
        return Finding("GPU packages", unmet, probe.how_to_install(probe.EXTRAS[major]))
    shown = (f"{name} {_installed(name)}" for name in (f"cupy-cuda{major}x", "cuda-cccl", "dask-cuda"))
    return Finding("GPU packages", ", ".join(shown))


def _compiler() -> Iterator[Finding]:
    command = toolchain.compiler()
    if command is not None:
        answer = subprocess.run([*command, "--version"], capture_output=True, text=True, check=True)
        yield Finding("C++ compiler", f"{command[0]}: {answer.stdout.partition(chr(10))[0]}")
        return
    missing = f"CXX={os.environ['CXX']} was not found" if os.environ.get("CXX") else "none was found"
    if probe.obstacle() is None:
        yield Finding("C++ compiler", f"{missing}, so only the GPU runs kernels")
    else:
        remedy = "install g++ or clang++, load your site's gcc module, or name a compiler in the variable CXX"
        yield Finding("C++ compiler", f"{missing}, so nothing is fused", remedy)


def _cache() -> Iterator[Finding]:
    folder = cache.directory()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
    if folder.stat().st_mode & 0o002:
        found = f"anyone can write to {folder}, and so run code as you"
        yield Finding("kernel cache", found, "set DISTRAG_CACHE_DIR to a private folder, or chmod 700 this one")
    else:
        yield Finding("kernel cache", kept_kernels.summary())


def _sum_above_cut(jets: Any) -> Any:
    return ak.sum(jets[jets > 30], axis=1)


def _kernel(device: str) -> Iterator[Finding]:
    if toolchain.compiler() if device == "cpu" else probe.obstacle() is None:
        jets = ak.unflatten(np.arange(20.0, 50.0, 5.0), [4, 0, 2])
        answer = distrag.fuse(_sum_above_cut, device=device, fallback="raise")(jets).tolist()
        if answer != _sum_above_cut(jets).tolist():
            raise ArithmeticError(f"it gave {answer}, not {_sum_above_cut(jets).tolist()}")
        yield Finding(f"{device.upper()} kernel", "ran, and gave Awkward's answer")


_ABOVE = "mend any problem above first; then run distrag cache clear, and check"
# The subject, the check, and the remedy for when the check itself raises.
_CHECKS: tuple[tuple[str, Callable[[], Iterator[Finding]], str], ...] = (
    ("packages", _versions, "install distrag again"),
    ("settings", _settings, "correct the DASK_DISTRAG__ variables, or the distrag section of Dask's configuration"),
    ("GPUs", _gpus, "check that nvidia-smi works"),
    ("C++ compiler", _compiler, "name a working g++ or clang++ in the variable CXX"),
    ("kernel cache", _cache, "set DISTRAG_CACHE_DIR to a folder that you can write to, and check DISTRAG_CACHE_SIZE"),
    ("CPU kernel", lambda: _kernel("cpu"), f"{_ABOVE} that CXX supports C++17 and that the cache is not on noexec"),
    ("GPU kernel", lambda: _kernel("gpu"), f"{_ABOVE} with nvidia-smi that the GPU has free memory"),
)


def examine() -> list[Finding]:
    findings: list[Finding] = []
    for subject, check, remedy in _CHECKS:
        try:
            findings.extend(check())
        except Exception as error:  # whatever goes wrong is the finding, and the other checks still tell something
            findings.append(Finding(subject, f"{type(error).__name__}: {str(error).strip()}", remedy))
    return findings
