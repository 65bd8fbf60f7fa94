"""Builds a routine's kernels side by side. Neither compiler holds the GIL."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice

from distrag import metering
from distrag.compiler.kernel import Kernel
from distrag.runtime.devices import usable_cores

Loader = Callable[[], object]


def load_together(loaders: Iterator[tuple[Kernel, Loader]]) -> None:
    """Each kernel is compiled while the next is still being rendered.

    A worker among many may use all cores too, because the cache lets only one of them build each kernel.
    """
    with metering.stage("compile"):
        first = list(islice(loaders, 2))
        if len(first) < 2:
            return  # its launch builds it
        pool, started = ThreadPoolExecutor(usable_cores(), "distrag-compiler"), {}
        try:
            for kernel, loader in chain(first, loaders):
                if kernel.digest not in started:
                    metering.held("compile", len(kernel.source))
                    started[kernel.digest] = pool.submit(loader)
            for build in started.values():
                build.result()
        finally:
            pool.shutdown(cancel_futures=True)
