"""The current GPU as a device. All work goes on the caller's stream, in memory from CuPy's pool."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import cupy as cp
import numpy as np

from distrag.compiler.program import Kernel
from distrag.compiler.state import CONTEXT, DEFERRED, SCRATCH_USED, Outcome, Output, Work
from distrag.gpu import kernels
from distrag.gpu.outputs import StageMemory
from distrag.gpu.transfer import to_device

# A row with a longer list than the first goes to a block of threads; than the second, to the whole grid.
LONG_LIST, GIANT_LIST = 1024, 1 << 18
_MOST_DEFERRED = 1 << 20
_FIRST_SCRATCH = 16 << 20
_TEAM_BLOCK = 256


class Gpu:
    backend = "cuda"

    def __init__(self) -> None:
        self._scratch_for_each_row: dict[str, float] = {}

    def upload(self, buffer: Any) -> Any:
        if isinstance(buffer, np.ndarray):
            return to_device(buffer)
        return buffer if buffer.device.id == cp.cuda.runtime.getDevice() else buffer.copy()

    def download(self, array: Any) -> np.ndarray:
        result: np.ndarray = array.get()
        return result

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def primitive(self, op: str, array: Any) -> Any:
        if op == "scan":
            totals, stream = cp.empty(len(array) + 1, np.int64), cp.cuda.get_current_stream()
            totals.data.memset_async(0, 8, stream)
            if len(array):
                kernels.inclusive_scan(array, totals[1:], stream)
            return totals
        if op == "argsort":
            return cp.argsort(array, kind="stable")
        return cp.unique(array) if op == "unique" else cp.unique(array, return_index=True)[1]

    def execute(self, outputs: Sequence[Output], work: Sequence[Work], explain: int = 0) -> Outcome:
        rooms = [self._likely_scratch(each.kernel, each.end - each.begin) for each in work]
        while True:
            outcome = self._attempt(outputs, work, rooms, explain)
            needs = outcome.statuses[:, SCRATCH_USED].tolist()
            if all(need <= room for need, room in zip(needs, rooms, strict=True)):
                break
            # A row stops at the first table that does not fit, so it may yet want more than it asked for.
            rooms = [room if need <= room else 2 * need for need, room in zip(needs, rooms, strict=True)]
            del outcome
        for each, need in zip(work, needs, strict=True):
            if need:
                self._scratch_for_each_row[each.kernel.digest] = need / (each.end - each.begin)
        return outcome

    def _likely_scratch(self, kernel: Kernel, rows: int) -> int:
        if not kernel.uses_scratch:
            return 0
        likely = int(1.25 * rows * self._scratch_for_each_row.get(kernel.digest, 0))
        return max(_FIRST_SCRATCH, min(likely, 1 << 30))

    def _attempt(self, outputs: Sequence[Output], work: Sequence[Work], rooms: list[int], explain: int) -> Outcome:
        stream = cp.cuda.get_current_stream()
        memory = StageMemory(outputs, len(work), max((each.end - each.begin for each in work), default=0), stream)
        launched, kept = [], []
        for k, ((kernel, begin, end, arguments), room) in enumerate(zip(work, rooms, strict=True)):
            capacity = min(end - begin, _MOST_DEFERRED) if kernel.team_source else 0
            spare = cp.cuda.alloc(16 * capacity + room)
            context = CONTEXT.pack(
                memory.status_address(k),
                explain,
                begin,
                end,
                spare.ptr + 16 * capacity,
                room,
                spare.ptr,
                capacity,
                LONG_LIST,
                GIANT_LIST,
            )
            state = context + arguments(memory.cells)
            kept += [spare, kernels.launch_rows(kernel, state, end - begin, stream)]
            launched.append((kernel, state, capacity))
        outcome = memory.collect()
        deferred = outcome.statuses[:, DEFERRED : DEFERRED + 2]
        if not deferred.any():
            return outcome
        for (kernel, state, capacity), counts in zip(launched, deferred.tolist(), strict=True):
            kept += _launch_teams(kernel, state, *(min(count, capacity) for count in counts))
        return memory.collect()


@cache
def _multiprocessors(device: int) -> int:
    return int(cp.cuda.Device(device).attributes["MultiProcessorCount"])


def _launch_teams(kernel: Kernel, state: bytes, long_rows: int, giant_rows: int) -> list[Any]:
    """Gives what must be kept until the teams have run."""
    if not long_rows and not giant_rows:
        return []
    kept = [cp.asarray(np.frombuffer(state, np.uint8))]
    if long_rows:
        kernels.team_function(kernel, "run_blocks")((long_rows,), (_TEAM_BLOCK,), (kept[0], long_rows))
    if giant_rows:
        function = kernels.team_function(kernel, "run_grid")
        each = cp.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(function.kernel.ptr, _TEAM_BLOCK, 0)
        blocks = each * _multiprocessors(cp.cuda.runtime.getDevice())
        kept.append(cp.empty(blocks, np.uint64))
        function((blocks,), (_TEAM_BLOCK,), (kept[0], giant_rows, kept[1]))
    return kept
