"""Runs one stage on the GPU: chooses how many threads each row gets, and follows up what the kernels leave."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import cupy as cp
import numpy as np

from distrag.compiler.state import CONTEXT, DEFERRED, SCRATCH_USED, Output, Work
from distrag.gpu import kernels
from distrag.gpu.drivers import BLOCK, GRID, LARGEST_STATE, is_operator, queues
from distrag.gpu.outputs import StageMemory

# (mean list length from which it is used, threads for each row, longest list that it takes on). A row with a
# longer list is deferred to a block, or if that is giant, to the whole grid.
_GIANT_LIST, _ANY_LIST = 1 << 18, 2**63 - 1
TEAMS = ((2048, BLOCK, _GIANT_LIST), (24, 8, 8192), (0, 1, 1024))
_FIRST_DEFERRED = 1 << 18
_MOST_BLOCKS = 8192
_LONGEST_STRETCH = 1 << 16  # a queue holds its rows' numbers in 16 bits
_SCRATCH_FOR_AN_ITEM, _FIRST_SCRATCH, _MOST_GUESSED_SCRATCH = 32, 16 << 20, 1 << 30
_scratch_for_each_row: dict[str, float] = {}


class _Launch:
    def __init__(self, work: Work) -> None:
        kernel = self.kernel = work.kernel
        self.work, self.rows = work, work.end - work.begin
        self.capacity = self.scratch = mean = 0
        if kernel.team_source:
            self.capacity, mean = min(self.rows, _FIRST_DEFERRED), work.items // self.rows
        _, self.team, self.long_list = next(team for team in TEAMS if mean >= team[0])
        self.threads = max(self.rows * self.team, work.items * kernel.is_flat)
        if not kernel.team_source:
            self.long_list = _ANY_LIST
        if kernel.uses_scratch:
            likely = int(1.25 * self.rows * _scratch_for_each_row.get(kernel.digest, 0))
            first = min(_FIRST_SCRATCH, _SCRATCH_FOR_AN_ITEM * (work.items + self.rows))
            self.scratch = max(first, min(likely, _MOST_GUESSED_SCRATCH))
        self.kept: list[Any] = []

    def _blocks(self, shared_bytes: int) -> int:
        most = _MOST_BLOCKS
        if self.team == 1 and queues(self.kernel):
            # Queues that are left partly filled cost as much as full ones, so each warp should see many rows.
            most = _resident_blocks(kernels.rows_function(self.kernel), shared_bytes)
        fewest = -(-self.rows // (_LONGEST_STRETCH * BLOCK // 32))
        return max(min(-(-self.threads // BLOCK), most), fewest)

    def start(self, status: int, explain: int, memory: StageMemory) -> None:
        kernel, (_, begin, end, arguments, _) = self.kernel, self.work
        blocks = self._blocks(memory.layout.shared_bytes)
        stretch = -(-self.rows // (blocks * BLOCK)) * 32
        self.kept.clear()
        lists = 16 * self.capacity
        self.kept.append(cp.cuda.alloc(lists + self.scratch))
        spare = self.kept[0].ptr
        limits = (self.capacity, self.long_list, _GIANT_LIST, blocks * BLOCK, stretch)
        state = CONTEXT.pack(status, explain, begin, end, spare + lists, self.scratch, spare, *limits)
        state += arguments(memory.cells)
        if kernel.state_bytes > LARGEST_STATE:
            self.kept.append(cp.asarray(np.frombuffer(state, np.uint8)))
            state = self.kept[-1].data.ptr.to_bytes(8, "little")
        self.state = np.frombuffer(state, _struct_of(len(state)))
        if self.team > 1:
            self._launch_teams(self.team, blocks, -1)
        elif is_operator(kernel):
            kernels.on_demand("algorithms").launch_operator(kernel, state, self.rows, memory.stream)
        else:
            kernels.rows_function(kernel)((blocks,), (BLOCK,), (self.state,), shared_mem=memory.layout.shared_bytes)

    def take_up(self, long_rows: int, giant_rows: int) -> None:
        if long_rows:
            self._launch_teams(BLOCK, long_rows, long_rows)
        if giant_rows:
            blocks = _resident_blocks(kernels.team_function(self.kernel, GRID), 0)
            self.kept.append(cp.cuda.alloc(8 * blocks))
            self._launch_teams(GRID, blocks, giant_rows, self.kept[-1].ptr)

    def _launch_teams(self, team: int, blocks: int, count: int, board: int = 0) -> None:
        kernels.team_function(self.kernel, team)((blocks,), (BLOCK,), (self.state, count, board))


@cache
def _struct_of(size: int) -> np.dtype[Any]:
    """CuPy passes an array of one such item by value."""
    return np.dtype(f"V{size}")


@cache
def _resident_blocks(function: Any, shared_bytes: int) -> int:
    each: int = cp.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(function.kernel.ptr, BLOCK, shared_bytes)
    return each * kernels.multiprocessors(cp.cuda.runtime.getDevice())


class RunningStage:
    def __init__(self, outputs: Sequence[Output], work: Sequence[Work], explain: int) -> None:
        self.launches, self.explain = [_Launch(each) for each in work], explain
        threads = max([launch.threads for launch in self.launches], default=0)
        share = all(launch.team == 1 for launch in self.launches)
        self.memory = StageMemory(outputs, len(work), threads, share, cp.cuda.get_current_stream())
        self.array, self.on_host = self.memory.array, self.memory.on_host
        self._start()

    def _start(self) -> None:
        self.memory.clear()
        for k, launch in enumerate(self.launches):
            launch.start(self.memory.status_address(k), self.explain, self.memory)

    def _with_deferred(self, statuses: list[list[int]]) -> list[list[int]]:
        counts = {
            launch: status[DEFERRED : DEFERRED + 2] for launch, status in zip(self.launches, statuses, strict=True)
        }
        if any(max(rows) > launch.capacity for launch, rows in counts.items()):
            for launch, rows in counts.items():
                launch.capacity = max(rows)
            self._start()
        for launch, rows in counts.items():
            launch.take_up(*rows)
        return self.memory.collect()

    def wait(self) -> list[list[int]]:
        while True:
            statuses = self.memory.collect()
            if any(status[DEFERRED] or status[DEFERRED + 1] for status in statuses):
                statuses = self._with_deferred(statuses)
            again = False
            for launch, status in zip(self.launches, statuses, strict=True):
                if status[SCRATCH_USED]:
                    _scratch_for_each_row[launch.kernel.digest] = status[SCRATCH_USED] / launch.rows
                if status[SCRATCH_USED] > launch.scratch:
                    # A row stops at the first table that does not fit, so it may want more than it has asked for.
                    launch.scratch, again = 2 * status[SCRATCH_USED], True
            if not again:
                self.launches.clear()
                return statuses
            self._start()
