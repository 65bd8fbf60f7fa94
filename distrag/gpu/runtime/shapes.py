"""Chooses a launch's shape: the threads for each row, the blocks, and their shared memory. It makes no CUDA call."""

from __future__ import annotations

import math
from typing import NamedTuple, Protocol

from distrag.gpu.codegen import tuning
from distrag.gpu.codegen.drivers import queues
from distrag.gpu.codegen.kernel import GpuKernel
from distrag.gpu.codegen.tuning import BLOCK, WARP

_ANY_LIST = 2**63 - 1
_LONGEST_STRETCH = 1 << 16  # a queue holds its rows' numbers in 16 bits


class Occupancy(Protocol):
    """What a GPU tells of the function that gives a thread to each row. Asking compiles that function."""

    def shared_rooms(self) -> list[int]:
        """The result of `shared_rooms` for it."""

    def resident_blocks(self, shared_bytes: int) -> int:
        """How many of its blocks the whole GPU holds at once."""


class Team(NamedTuple):
    """The threads for each row, and the longest list that they take on. Other rows are deferred."""

    threads: int
    long_list: int


class Grid(NamedTuple):
    """A launch's blocks, the shared memory that each asks for, and two fields of its `Context`."""

    blocks: int
    shared_bytes: int
    stretch: int
    shared_items: int


def team_for(kernel: GpuKernel, rows: int, items: int) -> Team:
    if not kernel.team_source:
        return Team(1, _ANY_LIST)
    _, threads, long_list = next(tier for tier in tuning.TIERS if items // rows >= tier.mean)
    depth = kernel.loop_depth
    if threads == BLOCK and rows >= tuning.ROWS_FOR_WARPS and depth < 2 and not kernel.table_bytes:
        return Team(WARP, min(long_list, tuning.MEANS_FOR_A_WARP * (items // rows)))
    if threads > 1 or depth < 2:
        return Team(threads, long_list)
    share = (items / rows + 1) ** depth * rows / tuning.BUSY_THREADS
    steps = max(share, tuning.FEW_STEPS)
    if depth > 2 and items and kernel.is_exact_in_teams:
        orders = math.factorial(depth)
        if rows <= tuning.FEW_ROWS:
            threads, steps = WARP, WARP * steps
        else:
            steps = min(max(share, tuning.FEW_COMBINATIONS * orders), tuning.MANY_COMBINATIONS * orders)
    return Team(threads, min(long_list, round(steps ** (1 / depth))))


def grid_for(kernel: GpuKernel, occupancy: Occupancy, rows: int, items: int, output_bytes: int) -> Grid:
    """The outputs take `output_bytes` of a block's shared memory."""
    team = team_for(kernel, rows, items)
    shared_items, shared_bytes, most_blocks = 0, output_bytes, tuning.MOST_BLOCKS
    if team.threads == 1 and queues(kernel):
        if kernel.table_bytes:
            means = tuning.DEEP_SHARED_TABLE_MEANS if kernel.loop_depth > 2 else tuning.SHARED_TABLE_MEANS
            wanted = min(team.long_list, means * (items / rows) + 2)
            shared_items, shared_bytes = _shared_tables(kernel, occupancy.shared_rooms(), wanted, output_bytes)
        most_blocks = occupancy.resident_blocks(shared_bytes)  # a warp pays for each queue that it leaves part full
    elif kernel.is_flat:
        most_blocks = tuning.FLAT_WAVES * occupancy.resident_blocks(shared_bytes)
    threads = max(rows * team.threads, items if kernel.is_flat else 0)
    blocks = max(min(groups(threads, BLOCK), most_blocks), groups(rows, _LONGEST_STRETCH * BLOCK // WARP))
    return Grid(blocks, shared_bytes, groups(rows, blocks * BLOCK) * WARP, shared_items)


def _shared_tables(kernel: GpuKernel, rooms: list[int], wanted: float, output_bytes: int) -> tuple[int, int]:
    """The longest table that is kept in shared memory, an odd number, and all that a block then asks for.

    Blocks give way until tables of the wanted length fit. Each takes its whole room, so that no further block joins.
    """
    for room in rooms:
        fitting = (room - output_bytes) // (BLOCK * kernel.table_bytes) - 1 | 1
        if fitting >= wanted:
            break
    return (fitting, room) if 2 * fitting >= wanted else (0, output_bytes)


def shared_rooms(multiprocessor_bytes: int, most_dynamic_bytes: int) -> list[int]:
    """The shared memory that a block may ask for, as ever fewer blocks share a multiprocessor.

    A block that is alone may ask for `most_dynamic_bytes`. The rest is what the kernel and the driver take of each.
    """
    usable, fixed = multiprocessor_bytes * tuning.SHARED_PERCENT // 100, multiprocessor_bytes - most_dynamic_bytes
    return [usable // blocks - fixed for blocks in tuning.BLOCKS_WITH_TABLES]


def for_deferred(team: Team, rows: int) -> tuple[int, int]:
    """The threads for each of the long rows that a team has deferred, and the blocks for all."""
    if rows >= tuning.DEFERRED_ROWS_FOR_WARPS and team.long_list < BLOCK:
        return WARP, groups(rows * WARP, BLOCK)
    return BLOCK, rows


def groups(total: int, size: int) -> int:
    """How many groups of this size hold the total."""
    return -(-total // size)
