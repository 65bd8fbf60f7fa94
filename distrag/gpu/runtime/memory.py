"""The memory that a GPU's tasks share: one pool for each device, limited to the budget."""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import cupy as cp

# The rest is for CUDA itself, for kernels' local memory and for the user's own arrays.
_DEFAULT_SHARE = 0.8


@cache
def _pool(device: int) -> Any:
    return cp.cuda.MemoryPool()


def pool() -> Any:
    return _pool(cp.cuda.runtime.getDevice())


@cache
def _total(device: int) -> int:
    return int(cp.cuda.runtime.memGetInfo()[1])


def default_budget() -> int:
    return int(_DEFAULT_SHARE * _total(cp.cuda.runtime.getDevice()))


def within(budget: int) -> AbstractContextManager[Any]:
    """In this thread, CuPy takes its memory from the pool, which raises a MemoryError sooner than grow too large."""
    own = pool()
    if own.get_limit() != budget:
        own.set_limit(size=budget)
        own.free_all_blocks()
    context: AbstractContextManager[Any] = cp.cuda.using_allocator(own.malloc)
    return context
