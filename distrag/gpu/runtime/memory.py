"""The memory that a GPU's tasks share: one pool for each device, limited to the budget."""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import cache

import cupy as cp

from distrag.gpu.codegen import tuning


@cache
def _pool(device: int) -> cp.cuda.MemoryPool:
    return cp.cuda.MemoryPool()


def pool() -> cp.cuda.MemoryPool:
    return _pool(cp.cuda.runtime.getDevice())


@cache
def _total(device: int) -> int:
    return int(cp.cuda.runtime.memGetInfo()[1])


def default_budget() -> int:
    return int(tuning.DEFAULT_MEMORY_SHARE * _total(cp.cuda.runtime.getDevice()))


def within(budget: int) -> AbstractContextManager[None]:
    """In this thread, CuPy takes its memory from the pool, which raises a MemoryError sooner than grow too large."""
    own = pool()
    if own.get_limit() != budget:
        own.set_limit(size=budget)
        own.free_all_blocks()
    context: AbstractContextManager[None] = cp.cuda.using_allocator(own.malloc)
    return context
