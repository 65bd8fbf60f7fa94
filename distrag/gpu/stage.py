"""Runs one stage on the GPU: chooses how many threads each row gets, and follows up what the kernels leave."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import cupy as cp
import numpy as np

from distrag.compiler.program import Kernel
from distrag.compiler.state import CONTEXT, DEFERRED, SCRATCH_USED, Output, Work
from distrag.gpu import kernels
from distrag.gpu.drivers import BLOCK, GRID, LARGEST_STATE, is_operator, sorted_rows
from distrag.gpu.outputs import StageMemory

# (mean list length from which it is used, threads for each row, longest list that it takes on). A row with a
# longer list is deferred to a block, or if that is giant, to the whole grid.
_GIANT_LIST = 1 << 18
TEAMS = ((2048, BLOCK, _GIANT_LIST), (24, 8, 8192), (0, 1, 1024))
_MOST_DEFERRED = 1 << 18
_MOST_BLOCKS = 8192
_SCRATCH_FOR_AN_ITEM, _FIRST_SCRATCH, _MOST_GUESSED_SCRATCH = 32, 16 << 20, 1 << 30
_scratch_for_each_row: dict[str, float] = {}


class _Launch:
    def __init__(self, work: Work) -> None:
        kernel = self.kernel = work.kernel
        self.work, self.rows = work, work.end - work.begin
        self.capacity = self.scratch = mean = 0
        if kernel.team_source:
            self.capacity, mean = min(self.rows, _MOST_DEFERRED), work.items // self.rows
        _, self.team, self.long_list = next(team for team in TEAMS if mean >= team[0])
        if kernel.uses_scratch:
            likely = int(1.25 * self.rows * _scratch_for_each_row.get(kernel.digest, 0))
            first = min(_FIRST_SCRATCH, _SCRATCH_FOR_AN_ITEM * (work.items + self.rows))
            self.scratch = max(first, min(likely, _MOST_GUESSED_SCRATCH))
        self.kept: list[Any] = []

    def start(self, status: int, explain: int, memory: StageMemory) -> None:
        kernel, (_, begin, end, arguments, _) = self.kernel, self.work
        blocks = min(-(-self.rows * self.team // BLOCK), _MOST_BLOCKS)
        tile = min(sorted_rows(kernel), -(-self.rows // (blocks * BLOCK)) * 32)
        self.kept.clear()
        lists = 16 * self.capacity
        self.kept.append(cp.cuda.alloc(lists + self.scratch))
        spare = self.kept[0].ptr
        limits = (self.capacity, self.long_list, _GIANT_LIST, blocks * BLOCK, tile)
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
        if listed := min(long_rows, self.capacity):
            self._launch_teams(BLOCK, listed, listed)
        if giant_rows:
            blocks = _resident_blocks(self.kernel)
            self.kept.append(cp.cuda.alloc(8 * blocks))
            self._launch_teams(GRID, blocks, min(giant_rows, self.capacity), self.kept[-1].ptr)

    def _launch_teams(self, team: int, blocks: int, count: int, board: int = 0) -> None:
        kernels.team_function(self.kernel, team)((blocks,), (BLOCK,), (self.state, count, board))


@cache
def _struct_of(size: int) -> np.dtype[Any]:
    """CuPy passes an array of one such item by value."""
    return np.dtype(f"V{size}")


def _resident_blocks(kernel: Kernel) -> int:
    function = kernels.team_function(kernel, GRID).kernel
    each: int = cp.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(function.ptr, BLOCK, 0)
    return each * kernels.multiprocessors(cp.cuda.runtime.getDevice())


class RunningStage:
    def __init__(self, outputs: Sequence[Output], work: Sequence[Work], explain: int) -> None:
        self.launches, self.explain = [_Launch(each) for each in work], explain
        threads = max([launch.rows * launch.team for launch in self.launches], default=0)
        share = all(launch.team == 1 for launch in self.launches)
        self.memory = StageMemory(outputs, len(work), threads, share, cp.cuda.get_current_stream())
        self.array, self.on_host = self.memory.array, self.memory.on_host
        self._start()

    def _start(self) -> None:
        self.memory.clear()
        for k, launch in enumerate(self.launches):
            launch.start(self.memory.status_address(k), self.explain, self.memory)

    def wait(self) -> list[list[int]]:
        while True:
            statuses = self.memory.collect()
            if any(status[DEFERRED] or status[DEFERRED + 1] for status in statuses):
                for launch, status in zip(self.launches, statuses, strict=True):
                    launch.take_up(status[DEFERRED], status[DEFERRED + 1])
                statuses = self.memory.collect()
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
