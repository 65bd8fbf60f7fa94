"""Runs one stage on the GPU, and follows up what the kernels leave."""

from __future__ import annotations

from collections.abc import Sequence

import cupy as cp
import numpy as np

from distrag.compiler.abi import CONTEXT, Context, Status
from distrag.compiler.device import KernelCall, Output
from distrag.gpu.codegen import tuning
from distrag.gpu.codegen.drivers import GRID
from distrag.gpu.runtime import kernels, shapes
from distrag.gpu.runtime.layout import layout_for
from distrag.gpu.runtime.loaded import build_teams, load
from distrag.gpu.runtime.outputs import StageMemory

_EVERY_ROW = -1  # in place of a number of deferred rows
_ALL_DONE = Status()


class _RunningCall:
    """One kernel of a stage, with its room for `capacity` deferred rows of each kind and for `scratch` bytes."""

    def __init__(self, call: KernelCall) -> None:
        loaded, rows, items = load(call.kernel), call.end - call.begin, call.items
        self.call, self.loaded, self.kernel, self.rows = call, loaded, loaded.kernel, rows
        self.team = loaded.team_for(rows, items)
        self.writers = items + rows if self.team.threads > 1 or self.kernel.is_flat else rows
        self.capacity, self.scratch = loaded.appetite.deferred_rows(rows), loaded.appetite.scratch_bytes(rows, items)

    def start(self, status: int, explain: int, memory: StageMemory) -> None:
        loaded, call, output_bytes = self.loaded, self.call, memory.layout.shared_bytes
        grid = loaded.grid_for(self.rows, call.items, output_bytes)
        deferred_bytes, deferred, self.kept = 2 * 8 * self.capacity, 0, []
        if deferred_bytes or self.scratch:
            self.kept.append(cp.cuda.alloc(deferred_bytes + self.scratch))
            deferred = self.kept[0].ptr
        context = Context(
            status,
            explain,
            call.begin,
            call.end,
            scratch=deferred + deferred_bytes,
            scratch_size=self.scratch,
            deferred=deferred,
            deferred_size=self.capacity,
            long_list=self.team.long_list,
            giant_list=tuning.GIANT_LIST,
            stretch=grid.stretch,
            shared_items=grid.shared_items,
            shared_tables=output_bytes,
        )
        state = CONTEXT.pack(*context) + call.arguments(memory.cells)
        if loaded.is_state_in_memory:
            self.kept.append(cp.asarray(np.frombuffer(state, np.uint8)))
            state = self.kept[-1].data.ptr.to_bytes(8, "little")
        self.state, self.stream = state, memory.stream
        if self.team.threads > 1:
            self._launch_teams(self.team.threads, grid.blocks, _EVERY_ROW)
        else:
            kernels.launch(loaded.function, grid.blocks, grid.shared_bytes, memory.stream, state)

    def take_up(self, status: Status) -> None:
        """Run the rows that were deferred."""
        if status.long_rows:
            self._launch_teams(*shapes.for_deferred(self.team, status.long_rows), status.long_rows)
        if status.giant_rows:
            function = kernels.team_function(self.kernel, GRID)
            blocks = kernels.resident_blocks(function.kernel, 0)
            self.kept.append(board := cp.cuda.alloc(8 * blocks))
            # Only CuPy's own call launches cooperatively. It passes an array of one raw item by value.
            state = np.frombuffer(self.state, f"V{len(self.state)}")
            function((blocks,), (tuning.BLOCK,), (state, status.giant_rows, board.ptr))

    def _launch_teams(self, threads: int, blocks: int, count: int) -> None:
        function = kernels.team_function(self.kernel, threads).kernel
        rows, no_board = count.to_bytes(8, "little", signed=True), bytes(8)
        kernels.launch(function, blocks, 0, self.stream, self.state, rows, no_board)


class RunningStage:
    """The `Outcome` of a stage on the GPU. If a kernel runs out of room, the whole stage starts again."""

    def __init__(self, outputs: Sequence[Output], calls: Sequence[KernelCall], explain: int) -> None:
        self.calls, self.explain = [_RunningCall(call) for call in calls], explain
        writers, share = 0, True
        for call in self.calls:
            writers, share = max(writers, call.writers), share and call.team.threads == 1
        self.memory = StageMemory(outputs, len(calls), layout_for(outputs, len(calls), writers, share))
        self.array, self.on_host = self.memory.array, self.memory.on_host
        self._start()
        self.memory.send()

    def _start(self) -> None:
        self.memory.clear()
        for k, call in enumerate(self.calls):
            call.start(self.memory.status_address(k), self.explain, self.memory)

    def _with_deferred(self, statuses: list[Status]) -> list[Status]:
        needed = {call: max(x.long_rows, x.giant_rows) for call, x in zip(self.calls, statuses, strict=True)}
        if any(rows > call.capacity for call, rows in needed.items()):
            for call, rows in needed.items():
                call.capacity, call.loaded.appetite.deferred_share = rows, rows / call.rows
            self._start()
        deferring = [(call, x.long_rows) for call, x in zip(self.calls, statuses, strict=True) if x.long_rows]
        build_teams((call.loaded, shapes.for_deferred(call.team, rows)[0]) for call, rows in deferring)
        for call, status in zip(self.calls, statuses, strict=True):
            call.take_up(status)
        self.memory.send()
        return self.memory.receive()

    def _lacks_scratch(self, statuses: list[Status]) -> bool:
        """If so, the calls are given more."""
        lacks = False
        for call, status in zip(self.calls, statuses, strict=True):
            if status.scratch_used:
                call.loaded.appetite.scratch_for_each_row = status.scratch_used / call.rows
            if status.scratch_used > call.scratch:
                # A row stops at the first table that does not fit, so it may want more than it has asked for.
                call.scratch, lacks = 2 * status.scratch_used, True
        return lacks

    def wait(self) -> list[Status]:
        statuses = self.memory.receive()
        while statuses.count(_ALL_DONE) < len(statuses):
            if any(status.long_rows or status.giant_rows for status in statuses):
                statuses = self._with_deferred(statuses)
            if not self._lacks_scratch(statuses):
                break
            self._start()
            self.memory.send()
            statuses = self.memory.receive()
        self.calls.clear()
        return statuses
