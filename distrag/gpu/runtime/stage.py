"""Runs one stage on the GPU, and follows up what the kernels leave."""

from __future__ import annotations

from collections.abc import Sequence

import cupy as cp
import numpy as np

from distrag.compiler.abi import CONTEXT, Status
from distrag.compiler.device import KernelCall, Output
from distrag.gpu.codegen.drivers import BLOCK, GRID, LARGEST_STATE
from distrag.gpu.codegen.kernel import GpuKernel
from distrag.gpu.runtime import kernels, shapes
from distrag.gpu.runtime.outputs import StageMemory
from distrag.gpu.runtime.shapes import WARP

_ROWS_FOR_WARPS = 1024
_FIRST_DEFERRED = 1 << 18
_SCRATCH_FOR_AN_ITEM, _FIRST_SCRATCH, _MOST_GUESSED_SCRATCH = 32, 16 << 20, 1 << 30
# What a kernel's last launch needed, so that the next is not repeated for want of room.
_scratch_for_each_row: dict[str, float] = {}
_deferred_share: dict[str, float] = {}


class _Launch:
    def __init__(self, call: KernelCall) -> None:
        kernel, begin, end, _, items = self.call = call
        assert isinstance(kernel, GpuKernel)
        self.kernel, self.driver, self.rows = kernel, shapes.driver_of(kernel), end - begin
        self.team, self.long_list = shapes.team_for(self.driver, self.rows, items)
        self.writers = items + self.rows if self.team > 1 or kernel.is_flat else self.rows
        likely = int(1.25 * self.rows * _deferred_share.get(kernel.digest, 0))
        self.capacity = min(self.rows, max(_FIRST_DEFERRED, likely)) if kernel.team_source else 0
        self.scratch = min(_FIRST_SCRATCH, _SCRATCH_FOR_AN_ITEM * (items + self.rows)) if kernel.table_bytes else 0
        if each := _scratch_for_each_row.get(kernel.digest):
            self.scratch = max(self.scratch, min(int(1.25 * self.rows * each), _MOST_GUESSED_SCRATCH))

    def start(self, status: int, explain: int, memory: StageMemory) -> None:
        driver, (kernel, begin, end, arguments, items) = self.driver, self.call
        blocks, shared_bytes, limits = shapes.grid_for(driver, self.rows, items, memory.layout.shared_bytes)
        lists, spare, self.kept = 16 * self.capacity, 0, []
        if lists or self.scratch:
            self.kept.append(cp.cuda.alloc(lists + self.scratch))
            spare = self.kept[0].ptr
        state = CONTEXT.pack(status, explain, begin, end, spare + lists, self.scratch, spare, self.capacity, *limits)
        state += arguments(memory.cells)
        if kernel.state_bytes > LARGEST_STATE:
            self.kept.append(cp.asarray(np.frombuffer(state, np.uint8)))
            state = self.kept[-1].data.ptr.to_bytes(8, "little")
        self.state, self.stream = state, memory.stream
        if self.team > 1:
            self._launch_teams(self.team, blocks, -1)
        elif driver.is_operator:
            kernels.on_demand("runtime.algorithms").launch_operator(self.kernel, state, self.rows, memory.stream)
        else:
            kernels.launch(driver.function, blocks, shared_bytes, memory.stream, state)

    def take_up(self, long_rows: int, giant_rows: int) -> None:
        if long_rows >= _ROWS_FOR_WARPS and self.long_list < BLOCK:
            self._launch_teams(WARP, -(-long_rows * WARP // BLOCK), long_rows)
        elif long_rows:
            self._launch_teams(BLOCK, long_rows, long_rows)
        if giant_rows:
            function = kernels.team_function(self.kernel, GRID)
            blocks = shapes.resident_blocks(function.kernel, 0)
            self.kept.append(board := cp.cuda.alloc(8 * blocks))
            # Only CuPy's own call launches cooperatively. It passes an array of one raw item by value.
            state = np.frombuffer(self.state, f"V{len(self.state)}")
            function((blocks,), (BLOCK,), (state, giant_rows, board.ptr))

    def _launch_teams(self, team: int, blocks: int, count: int) -> None:
        function = kernels.team_function(self.kernel, team).kernel
        rows, no_board = count.to_bytes(8, "little", signed=True), bytes(8)
        kernels.launch(function, blocks, 0, self.stream, self.state, rows, no_board)


class RunningStage:
    def __init__(self, outputs: Sequence[Output], calls: Sequence[KernelCall], explain: int) -> None:
        self.launches, self.explain = [_Launch(each) for each in calls], explain
        writers, share = 0, True
        for launch in self.launches:
            writers, share = max(writers, launch.writers), share and launch.team == 1
        self.memory = StageMemory(outputs, len(calls), writers, share, cp.cuda.get_current_stream())
        self.array, self.on_host = self.memory.array, self.memory.on_host
        self._start()
        self.memory.send()

    def _start(self) -> None:
        self.memory.clear()
        for k, launch in enumerate(self.launches):
            launch.start(self.memory.status_address(k), self.explain, self.memory)

    def _with_deferred(self, statuses: list[Status]) -> list[Status]:
        counts = {
            launch: (status.long_rows, status.giant_rows)
            for launch, status in zip(self.launches, statuses, strict=True)
        }
        if any(max(rows) > launch.capacity for launch, rows in counts.items()):
            for launch, rows in counts.items():
                launch.capacity = max(rows)
                _deferred_share[launch.kernel.digest] = launch.capacity / launch.rows
            self._start()
        for launch, rows in counts.items():
            launch.take_up(*rows)
        self.memory.send()
        return self.memory.receive()

    def wait(self) -> list[Status]:
        while True:
            statuses = self.memory.receive()
            if any(status.long_rows or status.giant_rows for status in statuses):
                statuses = self._with_deferred(statuses)
            again = False
            for launch, status in zip(self.launches, statuses, strict=True):
                if status.scratch_used:
                    _scratch_for_each_row[launch.kernel.digest] = status.scratch_used / launch.rows
                if status.scratch_used > launch.scratch:
                    # A row stops at the first table that does not fit, so it may want more than it has asked for.
                    launch.scratch, again = 2 * status.scratch_used, True
            if not again:
                self.launches.clear()
                return statuses
            self._start()
            self.memory.send()
