"""Guesses the room that a launch needs, so that it is not repeated for want of it. It makes no CUDA call."""

from __future__ import annotations

from dataclasses import dataclass

from distrag.gpu.codegen import tuning
from distrag.gpu.codegen.kernel import GpuKernel


@dataclass
class Appetite:
    """What a kernel's launches last needed for each row."""

    kernel: GpuKernel
    deferred_share: float = 0
    scratch_for_each_row: float = 0

    def deferred_rows(self, rows: int) -> int:
        if not self.kernel.team_source:
            return 0
        if rows <= tuning.FIRST_DEFERRED_ROWS:
            return rows
        return min(rows, max(tuning.FIRST_DEFERRED_ROWS, int(tuning.MARGIN * rows * self.deferred_share)))

    def scratch_bytes(self, rows: int, items: int) -> int:
        first = min(tuning.FIRST_SCRATCH, tuning.SCRATCH_FOR_AN_ITEM * (items + rows)) if self.kernel.table_bytes else 0
        if not self.scratch_for_each_row:
            return first
        return max(first, min(int(tuning.MARGIN * rows * self.scratch_for_each_row), tuning.MOST_GUESSED_SCRATCH))
