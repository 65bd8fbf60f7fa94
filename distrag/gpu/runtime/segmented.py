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
from distrag.gpu.codegen.segmented.sorts import SegmentedSort, SortTally
from distrag.gpu.codegen.segmented.temporaries import temporary_in
from distrag.gpu.runtime.kernels import on_demand
from distrag.gpu.runtime.scans import scan
from distrag.gpu.runtime.spans import DeviceSpan
from distrag.gpu.runtime.stage import RunningStage

_MOST_SORTED = 2**32 - 1  # a position has 32 bits


def after_algorithms(call: KernelCall, outputs: int) -> KernelCall:
    """The call that is left after the sorts and the folds, in a stage of so many outputs."""
    kernel = call.kernel
    if not isinstance(kernel, SegmentedKernel):
        return call
    steps = _Steps(kernel, call)
    if not kernel.sorts:  # a sort may write an output, but folds can run while the outputs are made
        steps.arguments_of_rest([Cells(0, 0)] * outputs)
    return call._replace(kernel=kernel.rest, arguments=steps.arguments_of_rest, items=0 if kernel.folds else call.items)


class _Steps:
    """The steps of one call, and the temporaries that they have made. Any other is empty."""

    def __init__(self, kernel: SegmentedKernel, call: KernelCall) -> None:
        self.kernel, self.call, self.have_run = kernel, call, False
        self.given: dict[Argument, bytes] = {}
        self.arrays: dict[Expr, DeviceSpan] = {}
        self.kept: list[object] = []

    def arguments_of_rest(self, cells: Sequence[Cells]) -> bytes:
        """The steps run when this is first asked."""
        state, at = self.call.arguments(cells), 0
        for argument in self.kernel.arguments:
            self.given[argument] = state[at : (at := at + ARGUMENT_BYTES[argument.kind])]
        if not self.have_run:
            self.have_run = True
            all(map(self._sort, self.kernel.sorts))
            for folds in self.kernel.folds:
                self._fold(folds)
        return self._arguments(self.kernel.rest, self.given)

    def _arguments(self, kernel: Kernel, given: Mapping[Argument, bytes]) -> bytes:
        return b"".join([given.get(x) or self._own(x) for x in kernel.arguments])

    def _own(self, argument: Argument) -> bytes:
        temporary = temporary_in(argument.value)
        assert temporary is not None
        array = self.arrays.get(temporary)
        number = 0 if array is None else array.address if argument.kind == "array" else array.length
        return number.to_bytes(8, "little")

    def _keep(self, array: cp.ndarray) -> DeviceSpan:
        self.kept.append(array)
        return DeviceSpan.of(array)

    def _run(
        self, kernel: Kernel, written: Mapping[Expr, int], tally: Expr
    ) -> tuple[list[cp.ndarray], SortTally] | None:
        """The arrays, of these lengths, that a kernel writes, and its tally. None if the sort must be given up."""

        def arguments(cells: Sequence[Cells]) -> bytes:
            own = {Argument("cells", x): CELLS.pack(*y) for x, y in zip([*written, tally], cells, strict=True)}
            return self._arguments(kernel, self.given | own)

        outputs = [Output(x.dtype, "set", length) for x, length in written.items()]
        outputs.append(Output(tally.dtype, "add", len(SortTally._fields)))
        stage = RunningStage(outputs, [KernelCall(kernel, 0, self.call.end, arguments, self.call.items)], 0)
        is_untidy, counted = stage.wait()[0].error, stage.on_host(len(written))
        assert counted is not None
        found = SortTally(*counted.tolist())
        return None if is_untidy or found.nans else ([*map(stage.array, range(len(written)))], found)

    def _sort(self, sort: SegmentedSort) -> bool:
        """Whether it could be done. If not, the kernel that is left reports an untidy row."""
        algorithms, rows = on_demand("runtime.algorithms"), self.call.end
        counted = self._run(sort.counting, {sort.counts: rows} if sort.counts else {sort.starts: rows + 1}, sort.tally)
        if counted is None:
            return False
        (starts,), (items, first_item, _) = counted
        if items > _MOST_SORTED:
            raise MemoryError(f"{items:,} items are too many to sort at once")
        self.arrays[sort.starts] = self._keep(scan(starts) if sort.counts else starts)
        names, dtype = [x for x in (sort.keys, sort.positions) if x], np.dtype(sort.keys.dtype)
        if sort.writing:
            written = self._run(sort.writing, dict.fromkeys(names, items), sort.tally)
            if written is None:
                del self.arrays[sort.starts]
                return False
            unsorted = [*map(DeviceSpan.of, written[0])]
        else:
            assert sort.column is not None
            column = int.from_bytes(self.given[Argument("array", sort.column)], "little")
            unsorted = [DeviceSpan(column + first_item * dtype.itemsize, items, dtype)]
        output = Cells(*CELLS.unpack(self.given[Argument("cells", sort.output)])) if sort.output else Cells(0, 0)
        # Outputs are empty when a kernel runs again only to tell the details of an error.
        if output.size >= items > 0:
            ordered = [DeviceSpan(output.data, items, dtype)]
        else:
            ordered = [self._keep(cp.ndarray(items, x.dtype)) for x in names]
        algorithms.segmented_sort(self.arrays[sort.starts], unsorted, ordered, sort.is_ascending)
        self.arrays.update(zip(names, ordered, strict=True))
        return True

    def _fold(self, folds: SegmentedFolds) -> None:
        structure, state = folds.empty.dtype, bytes(CONTEXT.size) + self._arguments(folds.kernel, self.given)
        self.kept.append(memory := cp.cuda.alloc(self.call.end * structure.itemsize))
        on_demand("runtime.algorithms").segmented_reduce(folds, state, memory.ptr, self.call.end)
        for total, (dtype, offset, *_) in zip(folds.totals, (structure.fields or {}).values(), strict=True):
            self.arrays[total] = DeviceSpan(memory.ptr + offset, self.call.end, dtype)
