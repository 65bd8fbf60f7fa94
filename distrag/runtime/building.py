"""Builds a routine's kernels side by side. Neither compiler holds the GIL."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from distrag.compiler.device import Loader
from distrag.runtime.devices import usable_cores


def load_together(loaders: Sequence[Loader]) -> None:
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
