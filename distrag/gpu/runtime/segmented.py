"""Runs the steps that a launch over long lists leaves to cuda.compute."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import cupy as cp
import numpy as np

from distrag.compiler.abi import ARGUMENT_BYTES, CELLS, CONTEXT, Cells
from distrag.compiler.device import KernelCall, Output
from distrag.compiler.ir.expr import Expr
from distrag.compiler.kernel import Argument, Kernel
from distrag.gpu.codegen.segmented.folds import SegmentedFolds
from distrag.gpu.codegen.segmented.kernel import SegmentedKernel
from distrag.gpu.codegen.segmented.sorts import SegmentedSort
from distrag.gpu.codegen.segmented.temporaries import temporary_in
from distrag.gpu.runtime.kernels import on_demand
from distrag.gpu.runtime.stage import RunningStage

_MOST_SORTED = 2**32 - 1  # a position has 32 bits


def after_algorithms(call: KernelCall, outputs: int) -> KernelCall:
    """Starts the sorts and the folds, and gives the call that is left, in a stage of so many outputs."""
    kernel = call.kernel
    if not isinstance(kernel, SegmentedKernel):
        return call
    steps = _Steps(call, outputs)
    for sort in kernel.sorts:
        if not steps.sort(sort):
            break
    for folds in kernel.folds:
        steps.fold(folds)
    return call._replace(
        kernel=kernel.rest,
        arguments=lambda cells: steps.arguments(kernel.rest, _by_argument(call, cells)),
        items=0 if kernel.folds else call.items,
    )


def _by_argument(call: KernelCall, cells: Sequence[Cells]) -> dict[Argument, bytes]:
    state, found, at = call.arguments(cells), {}, 0
    for argument in call.kernel.arguments:
        found[argument] = state[at : (at := at + ARGUMENT_BYTES[argument.kind])]
    return found


class _Steps:
    """The steps of one call, and the temporaries that they have made. Any other is empty."""

    def __init__(self, call: KernelCall, outputs: int) -> None:
        self.rows, self.items = call.end, call.items
        self.given = _by_argument(call, [Cells(0, 0)] * outputs)
        self.arrays: dict[Expr, cp.ndarray] = {}

    def arguments(self, kernel: Kernel, given: Mapping[Argument, bytes]) -> bytes:
        return b"".join([given.get(x) or self._own(x) for x in kernel.arguments])

    def _own(self, argument: Argument) -> bytes:
        temporary = temporary_in(argument.value)
        assert temporary is not None
        array = self.arrays.get(temporary)
        number = 0 if array is None else array.data.ptr if argument.kind == "array" else len(array)
        return number.to_bytes(8, "little")

    def _run(self, kernel: Kernel, written: Mapping[Expr, int], counted: Expr) -> tuple[list[cp.ndarray], int] | None:
        """The arrays, of these lengths, that a kernel writes, and what it counts. None if a row is untidy."""

        def arguments(cells: Sequence[Cells]) -> bytes:
            own = {Argument("cells", x): CELLS.pack(*y) for x, y in zip([*written, counted], cells, strict=True)}
            return self.arguments(kernel, self.given | own)

        outputs = [*[Output(x.dtype, "set", length) for x, length in written.items()], Output(counted.dtype, "add", 1)]
        stage = RunningStage(outputs, [KernelCall(kernel, 0, self.rows, arguments, self.items)], 0)
        if stage.wait()[0].error:
            return None
        count = stage.on_host(len(written))
        assert count is not None
        return [*map(stage.array, range(len(written)))], int(count[0])

    def sort(self, sort: SegmentedSort) -> bool:
        """Whether it could be done. If not, the kernel that is left reports an untidy row."""
        algorithms, stream = on_demand("runtime.algorithms"), cp.cuda.get_current_stream()
        counted = self._run(sort.counting, {sort.counts: self.rows}, sort.total)
        if counted is None:
            return False
        (counts,), total = counted
        if total > _MOST_SORTED:
            raise MemoryError(f"{total:,} items are too many to sort at once")
        starts = self.arrays[sort.starts] = algorithms.scan(counts, stream)
        pairs = [sort.keys] if sort.positions is None else [sort.keys, sort.positions]
        written = self._run(sort.writing, dict.fromkeys(pairs, total), sort.lost)
        if written is None or written[1]:
            del self.arrays[sort.starts]
            return False
        self.arrays.update(zip(pairs, algorithms.segmented_sort(starts, stream, *written[0]), strict=True))
        return True

    def fold(self, folds: SegmentedFolds) -> None:
        structure, state = folds.empty.dtype, bytes(CONTEXT.size) + self.arguments(folds.kernel, self.given)
        memory = cp.cuda.alloc(self.rows * structure.itemsize)
        on_demand("runtime.algorithms").segmented_reduce(folds, state, memory.ptr, self.rows)
        for k, total in enumerate(folds.totals):
            self.arrays[total] = cp.ndarray(1, np.uint8, memory + structure.fields[f"total{k}"][1])
