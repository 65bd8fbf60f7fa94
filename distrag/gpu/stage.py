"""Runs one stage on the GPU: chooses how many threads each row gets, and follows up what the kernels leave."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import cache, cached_property
from operator import itemgetter
from typing import Any

import cupy as cp
import numpy as np

from distrag.compiler.program import Kernel
from distrag.compiler.state import CONTEXT, DEFERRED, SCRATCH_USED, Output, Work
from distrag.gpu import kernels
from distrag.gpu.drivers import BLOCK, GRID, LARGEST_STATE, is_operator, queues
from distrag.gpu.outputs import StageMemory

# (mean list length from which it is used, threads for each row, longest list that it takes on). A row with a
# longer list is deferred to a warp or a block, or if that is giant, to the whole grid.
_GIANT_LIST, _ANY_LIST = 1 << 18, 2**63 - 1
TEAMS = ((2048, BLOCK, _GIANT_LIST), (24, 8, 8192), (0, 1, 1024))
# In nested loops a far shorter list can outlast all other rows. It is deferred if it takes more steps than this, and
# than its thread's share of the launch, were there only so many threads. A team is slower for each step.
_FEW_STEPS, _BUSY_THREADS = 10_000, 1 << 15
_WARP, _ROWS_FOR_WARPS = 32, 1024
_FEW_ROWS = 8192  # each can have a warp at once
_FIRST_DEFERRED = 1 << 18
_MOST_BLOCKS = 8192
_LONGEST_STRETCH = 1 << 16  # a queue holds its rows' numbers in 16 bits
_SCRATCH_FOR_AN_ITEM, _FIRST_SCRATCH, _MOST_GUESSED_SCRATCH = 32, 16 << 20, 1 << 30
_WORD = struct.Struct("<q")
_deferred_rows = itemgetter(DEFERRED, DEFERRED + 1)
_scratch_for_each_row: dict[str, float] = {}


class _Driver:
    """What all launches of a kernel on one device have in common."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.queues, self.is_operator = kernel, queues(kernel), is_operator(kernel)

    @cached_property
    def function(self) -> Any:
        return kernels.rows_function(self.kernel).kernel

    def most_blocks(self, shared_bytes: int) -> int:
        """A block pays for setting up and merging its outputs, and a warp for each queue that it leaves part full."""
        if self.queues or self.kernel.is_flat:
            return _resident_blocks(self.function, shared_bytes) * (1 if self.queues else 2)
        return _MOST_BLOCKS

    def last_queue(self, mean: int) -> int:
        """A rare length waits long for its queue to fill, and leaves the cache. Only deep loops repay that."""
        return self.queues - 1 if self.kernel.loop_depth > 2 else min(max(2 * mean + 1, 3), self.queues - 1)


_drivers: dict[tuple[str, int], _Driver] = {}


class _Launch:
    def __init__(self, work: Work) -> None:
        kernel = self.kernel = work.kernel
        key = kernel.digest, cp.cuda.runtime.getDevice()
        self.driver = _drivers.get(key) or _drivers.setdefault(key, _Driver(kernel))
        self.work, self.rows = work, work.end - work.begin
        self.capacity, self.scratch, self.team, self.long_list = 0, 0, 1, _ANY_LIST
        self.mean = work.items // self.rows
        if kernel.team_source:
            self.capacity = min(self.rows, _FIRST_DEFERRED)
            _, self.team, self.long_list = TEAMS[(self.mean < TEAMS[0][0]) + (self.mean < TEAMS[1][0])]
            if self.team == 1 and (depth := kernel.loop_depth) > 1:
                share = (work.items / self.rows + 1) ** depth * self.rows / _BUSY_THREADS
                if depth > 2 and work.items and self.rows <= _FEW_ROWS and kernel.is_exact_in_teams:
                    self.team = _WARP
                self.long_list = min(self.long_list, round((max(share, _FEW_STEPS) * self.team) ** (1 / depth)))
        self.threads = max(self.rows * self.team, work.items * kernel.is_flat)
        self.writers = min(self.threads, work.items + self.rows)
        if kernel.uses_scratch:
            likely = int(1.25 * self.rows * _scratch_for_each_row.get(kernel.digest, 0))
            first = min(_FIRST_SCRATCH, _SCRATCH_FOR_AN_ITEM * (work.items + self.rows))
            self.scratch = max(first, min(likely, _MOST_GUESSED_SCRATCH))
        self.kept: list[Any] = []

    def start(self, status: int, explain: int, memory: StageMemory) -> None:
        driver, (kernel, begin, end, arguments, _) = self.driver, self.work
        shared_bytes, lists, spare = memory.layout.shared_bytes, 16 * self.capacity, 0
        most = driver.most_blocks(shared_bytes) if self.team == 1 else _MOST_BLOCKS
        blocks = max(min(-(-self.threads // BLOCK), most), -(-self.rows // (_LONGEST_STRETCH * BLOCK // 32)))
        self.kept.clear()
        if lists or self.scratch:
            self.kept.append(cp.cuda.alloc(lists + self.scratch))
            spare = self.kept[0].ptr
        stretch = -(-self.rows // (blocks * BLOCK)) * 32
        limits = (self.capacity, self.long_list, _GIANT_LIST, driver.last_queue(self.mean), stretch)
        state = CONTEXT.pack(status, explain, begin, end, spare + lists, self.scratch, spare, *limits)
        state += arguments(memory.cells)
        if kernel.state_bytes > LARGEST_STATE:
            self.kept.append(cp.asarray(np.frombuffer(state, np.uint8)))
            state = self.kept[-1].data.ptr.to_bytes(8, "little")
        self.state, self.stream = state, memory.stream
        if self.team > 1:
            self._launch_teams(self.team, blocks, -1)
        elif driver.is_operator:
            kernels.on_demand("algorithms").launch_operator(kernel, state, self.rows, memory.stream)
        else:
            kernels.launch(driver.function, blocks, shared_bytes, memory.stream, state)

    def take_up(self, long_rows: int, giant_rows: int) -> None:
        if long_rows >= _ROWS_FOR_WARPS and self.long_list < BLOCK:
            self._launch_teams(_WARP, -(-long_rows * _WARP // BLOCK), long_rows)
        elif long_rows:
            self._launch_teams(BLOCK, long_rows, long_rows)
        if giant_rows:
            blocks = _resident_blocks(kernels.team_function(self.kernel, GRID).kernel, 0)
            self.kept.append(cp.cuda.alloc(8 * blocks))
            self._launch_teams(GRID, blocks, giant_rows, self.kept[-1].ptr)

    def _launch_teams(self, team: int, blocks: int, count: int, board: int = 0) -> None:
        function = kernels.team_function(self.kernel, team)
        if team == GRID:  # only CuPy's own call launches cooperatively
            function((blocks,), (BLOCK,), (np.frombuffer(self.state, f"V{len(self.state)}"), count, board))
        else:
            kernels.launch(function.kernel, blocks, 0, self.stream, self.state, _WORD.pack(count), _WORD.pack(board))


@cache
def _resident_blocks(function: Any, shared_bytes: int) -> int:
    each: int = cp.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(function.ptr, BLOCK, shared_bytes)
    return each * kernels.multiprocessors(cp.cuda.runtime.getDevice())


class RunningStage:
    def __init__(self, outputs: Sequence[Output], work: Sequence[Work], explain: int) -> None:
        self.launches, self.explain = [_Launch(each) for each in work], explain
        threads, share = 0, True
        for launch in self.launches:
            threads, share = max(threads, launch.writers), share and launch.team == 1
        self.memory = StageMemory(outputs, len(work), threads, share, cp.cuda.get_current_stream())
        self.array, self.on_host = self.memory.array, self.memory.on_host
        self._start()
        self.memory.send()

    def _start(self) -> None:
        self.memory.clear()
        for k, launch in enumerate(self.launches):
            launch.start(self.memory.status_address(k), self.explain, self.memory)

    def _with_deferred(self, statuses: list[list[int]]) -> list[list[int]]:
        counts = dict(zip(self.launches, map(_deferred_rows, statuses), strict=True))
        if any(max(rows) > launch.capacity for launch, rows in counts.items()):
            for launch, rows in counts.items():
                launch.capacity = max(rows)
            self._start()
        for launch, rows in counts.items():
            launch.take_up(*rows)
        self.memory.send()
        return self.memory.receive()

    def wait(self) -> list[list[int]]:
        while True:
            statuses = self.memory.receive()
            if any(map(any, map(_deferred_rows, statuses))):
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
            self.memory.send()
