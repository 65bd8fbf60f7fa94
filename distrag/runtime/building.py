"""Builds a routine's kernels side by side. Neither compiler holds the GIL."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from distrag import metering
from distrag.compiler.device import Device
from distrag.compiler.kernel import Kernel
from distrag.runtime.devices import usable_cores


class SizedKernel(NamedTuple):
    """A kernel for so many rows, whose lists hold about so many items."""

    kernel: Kernel
    rows: int
    items: int


def load_together(device: Device, wanted: Sequence[SizedKernel]) -> bool:
    """Tells whether they all had been loaded for good."""
    distinct = {each.kernel.digest: each.kernel for each in wanted}.values()
    lines = sum(kernel.lines for kernel in distinct)
    loaders = {each.kernel.digest: loader for each in wanted if (loader := device.loader(*each, lines))}
    if loaders:
        metering.held("compile", sum(len(kernel.source) for kernel in distinct))
        _run_all(list(loaders.values()))
    return not loaders


def _run_all(loaders: Sequence[Callable[[], object]]) -> None:
    """A worker among many may use all cores too, because the cache lets only one of them build each kernel."""
    if len(loaders) == 1:
        loaders[0]()
        return
    pool = ThreadPoolExecutor(usable_cores(), "distrag-compiler")
    try:
        for build in [pool.submit(loader) for loader in loaders]:
            build.result()
    finally:
        pool.shutdown(cancel_futures=True)
