"""Chooses how a launch is laid out: the threads for each row, the blocks, and their shared memory."""

from __future__ import annotations

import math
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import cupy as cp

from distrag.gpu.codegen.drivers import BLOCK, is_operator, queues
from distrag.gpu.codegen.kernel import GpuKernel
from distrag.gpu.runtime import kernels

WARP, GIANT_LIST = 32, 1 << 18
_ANY_LIST = 2**63 - 1
# (mean list length from which it is used, threads for each row, longest list that it takes on). A row with a
# longer list is deferred to a warp or a block, or if that is giant, to the whole grid.
_TEAMS = ((2048, BLOCK, GIANT_LIST), (24, 8, 8192), (0, 1, 1024))
# In nested loops a far shorter list can outlast all other rows. It is deferred if it takes more steps than this, and
# than its thread's share of the launch, were there only so many threads. A team is slower for each step.
_FEW_STEPS, _BUSY_THREADS = 10_000, 1 << 15
# In deep loops a warp is as quick for each step as a thread, once a row has the greater of these many combinations.
_FEW_COMBINATIONS, _MANY_COMBINATIONS = 250, 820
_FEW_ROWS = 8192  # each can have a warp at once
_MOST_BLOCKS = 8192
# The rest of a multiprocessor's shared memory is L1 cache. With half as much of that, Q6 takes twice as long.
_SHARED_PERCENT = 85
_BLOCKS_WITH_TABLES = (4, 3, 2)  # on a multiprocessor
_LONGEST_STRETCH = 1 << 16  # a queue holds its rows' numbers in 16 bits


class Driver:
    """What all launches of a kernel on one device have in common."""

    def __init__(self, kernel: GpuKernel) -> None:
        self.kernel, self.queues, self.is_operator = kernel, queues(kernel), is_operator(kernel)

    @cached_property
    def function(self) -> Any:
        return kernels.rows_function(self.kernel).kernel

    @cached_property
    def shared_rooms(self) -> dict[int, int]:
        """The shared memory that a launch may ask for, by the number of blocks on a multiprocessor."""
        function, device = kernels.rows_function(self.kernel), cp.cuda.Device().attributes
        whole, own = device["MaxSharedMemoryPerMultiprocessor"], function.shared_size_bytes
        function.max_dynamic_shared_size_bytes = device["MaxSharedMemoryPerBlockOptin"] - own
        own += whole - device["MaxSharedMemoryPerBlockOptin"]  # the driver's part of each block
        return {blocks: whole * _SHARED_PERCENT // 100 // blocks - own for blocks in _BLOCKS_WITH_TABLES}

    def shared_tables(self, mean: float, long_list: int, output_bytes: int) -> tuple[int, int]:
        """The longest table that is kept in shared memory, an odd number, and all that a block then asks for.

        Blocks give way until most tables fit. Each takes its whole room, so that no further block joins them.
        """
        wanted = min(long_list, (5 if self.kernel.loop_depth > 2 else 3) * mean + 2)
        for room in self.shared_rooms.values():
            fitting = (room - output_bytes) // (BLOCK * self.kernel.table_bytes) - 1 | 1
            if fitting >= wanted:
                break
        return (fitting, room) if 2 * fitting >= wanted else (0, output_bytes)

    def most_blocks(self, shared_bytes: int) -> int:
        """A block pays for setting up and merging its outputs, and a warp for each queue that it leaves part full."""
        if self.queues or self.kernel.is_flat:
            return resident_blocks(self.function, shared_bytes) * (1 if self.queues else 2)
        return _MOST_BLOCKS


_drivers: dict[tuple[str, int], Driver] = {}


def driver_of(kernel: GpuKernel) -> Driver:
    key = kernel.digest, cp.cuda.runtime.getDevice()
    return _drivers.get(key) or _drivers.setdefault(key, Driver(kernel))


@cache
def resident_blocks(function: Any, shared_bytes: int) -> int:
    each: int = cp.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(function.ptr, BLOCK, shared_bytes)
    return each * kernels.multiprocessors(cp.cuda.runtime.getDevice())


@lru_cache(maxsize=1024)
def team_for(driver: Driver, rows: int, items: int) -> tuple[int, int]:
    """The threads for each row, and the longest list that they take on."""
    kernel, depth = driver.kernel, driver.kernel.loop_depth
    if not kernel.team_source:
        return 1, _ANY_LIST
    team, long_list = next(row[1:] for row in _TEAMS if items // rows >= row[0])
    if team > 1 or depth < 2:
        return team, long_list
    share = (items / rows + 1) ** depth * rows / _BUSY_THREADS
    steps = max(share, _FEW_STEPS)
    if depth > 2 and items and kernel.is_exact_in_teams:
        orders = math.factorial(depth)
        if rows <= _FEW_ROWS:
            team, steps = WARP, WARP * steps
        else:
            steps = min(max(share, _FEW_COMBINATIONS * orders), _MANY_COMBINATIONS * orders)
    return team, min(long_list, round(steps ** (1 / depth)))


class Grid(NamedTuple):
    """`limits` are the end of the kernel's `Context`."""

    blocks: int
    shared_bytes: int
    limits: tuple[int, ...]


@lru_cache(maxsize=1024)
def grid_for(driver: Driver, rows: int, items: int, output_bytes: int) -> Grid:
    """The outputs take `output_bytes` of a block's shared memory."""
    kernel, (team, long_list) = driver.kernel, team_for(driver, rows, items)
    shared_items, shared_bytes = 0, output_bytes
    if team == 1 and driver.queues and kernel.table_bytes:
        shared_items, shared_bytes = driver.shared_tables(items / rows, long_list, output_bytes)
    threads = max(rows * team, items * kernel.is_flat)
    most = driver.most_blocks(shared_bytes) if team == 1 else _MOST_BLOCKS
    blocks = max(min(-(-threads // BLOCK), most), -(-rows // (_LONGEST_STRETCH * BLOCK // WARP)))
    stretch = -(-rows // (blocks * BLOCK)) * WARP
    limits = (long_list, GIANT_LIST, stretch, shared_items, output_bytes)
    return Grid(blocks, shared_bytes, limits)
