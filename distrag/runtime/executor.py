"""Runs a routine over one partition: stage by stage, until the results are put together or an error is."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import awkward as ak
import numpy as np

from distrag import metering
from distrag.columns import awkward_adapter as adapter
from distrag.columns.buffers import Buffers
from distrag.compiler.abi import CELLS, UNTIDY, Cells, check_and_row
from distrag.compiler.device import Device, KernelCall, Outcome, Output, SizedKernel
from distrag.compiler.ir.assumptions import WrongAssumption
from distrag.compiler.ir.evaluate import evaluate
from distrag.compiler.ir.expr import Expr, Unsupported, walk
from distrag.compiler.ir.scalar import DTYPES, INDEX
from distrag.compiler.launch import MOST_LINES, Launch
from distrag.compiler.program import HostCall, Stage
from distrag.runtime import inputs as sources
from distrag.runtime.building import load_together
from distrag.runtime.gathering import Gathered, Gatherer
from distrag.trace.planning import Routine
from distrag.trace.sinks.arrays import Template
from distrag.trace.sinks.gathers import Gather
from distrag.trace.tree import leaves, map_leaves

_CHECK = "distrag_check"
_ITEM_BYTES = {name: np.dtype(name).itemsize for name in DTYPES}


class _Untidy(Exception):
    """A kernel met a row that it was not specialised for."""


def run(
    routine: Routine,
    inputs: Mapping[int, ak.Array | Buffers],
    device: Device,
    backend: str = "cpu",
    partition: int | None = None,
    first_row: int = 0,
    numbers: Sequence[float] = (),
) -> Any:
    """`inputs` are by source number, and start at `first_row` of their partition. Result arrays are on `backend`.

    `numbers` are the values of the program's given parameters.
    """
    with suppress(WrongAssumption):
        return _run_program(routine, inputs, device, backend, partition, first_row, numbers)
    assert routine.program.general is not None
    general = replace(routine, program=routine.program.general())
    return _run_program(general, inputs, device, backend, partition, first_row, numbers)


def _run_program(
    routine: Routine,
    inputs: Mapping[int, ak.Array | Buffers],
    device: Device,
    backend: str,
    partition: int | None,
    first_row: int,
    numbers: Sequence[float],
) -> Any:
    state = _Run(routine, inputs, numbers, device, partition, first_row)
    try:
        results = state.results_on(backend)
    except _Untidy:
        state.assumes_tidy = False
    # Outside the handler, so that the first attempt's outputs are freed, and an error is not chained to it.
    if not state.assumes_tidy:
        bound, state = state.bound, _Run(routine, inputs, numbers, device, partition, first_row, assumes_tidy=False)
        state.bound.update({source: bound[source] for source in bound.keys() & state.sources.keys()})
        results = state.results_on(backend)
    if metering.current():
        metering.held("compute", state.written_bytes + sum(bound.size for bound in state.bound.values()))
    return results


def is_failed_check(error: BaseException) -> bool:
    return hasattr(error, _CHECK)


def check_number(error: BaseException) -> int:
    """Of several failed checks, the one with the lowest number is raised."""
    return int(getattr(error, _CHECK))


def _assemble(templates: Any, results: _Results) -> Any:
    made: dict[int, Any] = {}

    def assemble(leaf: Any) -> Any:
        if not isinstance(leaf, Template):
            return leaf
        if id(leaf) not in made:
            made[id(leaf)] = leaf.assemble(results)
        return made[id(leaf)]

    return map_leaves(assemble, templates)


class _SomeCells(NamedTuple):
    """Some cells of a stage's outputs."""

    outcome: Outcome
    cells: slice

    def array(self, output: int) -> Any:
        return self.outcome.array(output)[self.cells]

    def on_host(self, output: int) -> np.ndarray | None:
        whole = self.outcome.on_host(output)
        return None if whole is None else whole[self.cells]


class _Run:
    def __init__(
        self,
        routine: Routine,
        inputs: Mapping[int, Any],
        numbers: Sequence[float],
        device: Device,
        partition: int | None,
        first_row: int,
        assumes_tidy: bool = True,
    ) -> None:
        self.routine, self.device, self.partition, self.first_row = routine, device, partition, first_row
        self.numbers, self.assumes_tidy = numbers, assumes_tidy
        self.written_bytes = 0
        self.sources = {**routine.constants, **inputs}
        self.bound: dict[int, sources.Bound] = {}
        self.written: dict[int, tuple[Outcome | _SomeCells, int]] = {}
        self.results: dict[int, Any] = {}
        self.copied: dict[int, np.ndarray] = {}
        self.loaded: dict[int, list[SizedKernel]] = {}  # by the stage's id, what this run has loaded ahead
        self.tables: list[Any] = []
        self.scalars: dict[Expr, Any] = {}
        self.running: tuple[Outcome, list[Output], list[KernelCall]] | None = None
        self.is_last = False
        self.error: tuple[int, Exception] | None = None

    def value(self, expr: Expr) -> Any:
        return evaluate(expr, self, self.scalars)

    def integer(self, expr: Expr) -> int:
        if expr.op == "param" and expr.dtype == INDEX:
            return int.from_bytes(expr.attr[0], "little", signed=True)
        return self.extent(expr) if expr.op == "extent" else int(self.value(expr))

    def given(self, number: int, dtype: str) -> Any:
        with np.errstate(over="ignore"):
            return np.array(self.numbers[number], dtype)[()]

    def _bound(self, source: int) -> sources.Bound:
        if source not in self.bound:
            self.bound[source] = sources.bind(self.routine.bindings[source], self.sources[source], self.device)
        return self.bound[source]

    def array(self, leaf: Expr) -> Any:
        """The array wherever it is now."""
        if leaf.op == "result":
            if leaf.attr not in self.results:
                outcome, k = self.written[leaf.attr]
                self.results[leaf.attr] = outcome.array(k)
            return self.results[leaf.attr]
        if leaf.op == "data":
            return np.frombuffer(leaf.attr, leaf.dtype)
        return self._bound(leaf.attr[0]).buffers[leaf.attr[1]]

    def extent(self, leaf: Expr) -> int:
        return self._bound(leaf.attr[0]).limits[leaf.attr[1]]

    def _already_on_host(self, leaf: Expr) -> np.ndarray | None:
        self._wait()
        if leaf.op != "result" or leaf.attr not in self.written:
            return None
        outcome, k = self.written[leaf.attr]
        return outcome.on_host(k)

    def item(self, leaf: Expr, index: int) -> Any:
        array = self._already_on_host(leaf)
        array = self.array(leaf) if array is None else array
        return array[index] if isinstance(array, np.ndarray) else array[index : index + 1].get()[0]

    def downloaded(self, leaf: Expr) -> np.ndarray:
        if leaf.attr not in self.copied:
            array = self._already_on_host(leaf)
            self.copied[leaf.attr] = self.device.download(self.array(leaf)) if array is None else array
        return self.copied[leaf.attr]

    def _address(self, leaf: Expr) -> int:
        if leaf.op == "result":
            return self.device.address(self.array(leaf))
        self.tables.append(self.device.table(leaf.attr, leaf.dtype))
        return self.device.address(self.tables[-1])

    def results_on(self, backend: str) -> Any:
        self._start_stages()
        # The results are put together while the last kernels run; whatever needs their values waits.
        results = _assemble(self.routine.results, _Results(self, self.routine.program.outputs, backend))
        self.finish()
        return results

    def _start_stages(self) -> None:
        stages = self.routine.program.stages
        for k, stage in enumerate(stages):
            self._wait()
            # After an error, go on only while an earlier operation's check is still to come.
            if self.error and (stage.calls or all(later.first_check >= self.error[0] for later in stages[k:])):
                break
            for result in stage.spent:
                self.written.pop(result, None)
                self.results.pop(result, None)
            if (self.device.backend, self.assumes_tidy) not in stage.built and id(stage) not in self.loaded:
                self._load(stages[k:])
            self._start(stage)
        self.is_last = True
        if self.error:
            self.finish()

    def _load(self, stages: Sequence[Stage]) -> None:
        """Build the kernels of all stages whose rows are known by now, and beside them the likely ones of the rest."""
        waiting = {id(stage): stage for stage in stages if id(stage) not in self.loaded}
        known = {key: stage for key, stage in waiting.items() if all(map(self._knows_rows, stage.launches))}
        later = [] if self.loaded else [x for key in waiting if key not in known for x in waiting[key].launches]
        with metering.stage("compile"):
            self.loaded.update({key: self._kernels(stage.launches, self._rows) for key, stage in known.items()})
            wanted = [each for key in known for each in self.loaded[key]]
            wanted += self._kernels([launch for launch in later if self._has_sources(launch)], self._likely_rows)
            if loaders := self.device.loaders(wanted, {x.op for stage in waiting.values() for x in stage.primitives}):
                metering.held("compile", sum(len(each.kernel.source) for each in wanted))
                load_together(loaders)
                return
        for stage in known.values():
            stage.built.add((self.device.backend, self.assumes_tidy))

    def _has_sources(self, launch: Launch) -> bool:
        measured = (part.attr[0] for part in walk([launch.rows]) if part.op in ("column", "extent"))
        return {*launch.sources, *measured} <= self.sources.keys()

    def _knows_rows(self, launch: Launch) -> bool:
        results = (part.attr for part in walk([launch.rows]) if part.op == "result")
        return self._has_sources(launch) and all(k in self.written or k in self.results for k in results)

    def _rows(self, launch: Launch) -> int:
        return self.integer(launch.rows)

    def _likely_rows(self, launch: Launch) -> int:
        """A kernel is chosen by the lengths of its lists, and hardly by the number of its rows."""
        if self._knows_rows(launch):
            return self._rows(launch)
        bounds = list(map(self._bound, launch.sources)) or self.bound.values()
        return max([bound.limits[()] for bound in bounds], default=0)

    def finish(self) -> None:
        self._wait()
        if self.error:
            raise self.error[1]

    def _start(self, stage: Stage) -> None:
        for check in stage.checks:
            if self.value(check.failed):
                self._fail(check.number, None, [self.integer(detail) for detail in check.details])
        for result, op, operand in stage.primitives:
            self.results[result] = self.device.primitive(op, self.array(operand))
        if stage.allocations or stage.launches:
            outputs, places = [], stage.places
            for _, dtype, kind, length in stage.allocations:
                outputs.append(Output(dtype, kind, self.integer(length)))
                self.written_bytes += outputs[-1].length * _ITEM_BYTES[dtype]
            kernels = self.loaded.get(id(stage)) or self._kernels(stage.launches, self._rows)
            work = [self._work(each, places) for each in kernels]
            outcome = self.device.execute(outputs, work)
            self.running = outcome, outputs, work
            for result, k in places.items():
                self.written[result] = outcome, k
            for result, (whole, start, stop) in stage.views.items():
                self.written[result] = _SomeCells(outcome, slice(start, stop)), places[whole]
        for call in stage.calls:
            self.finish()
            self._call(call)

    def _wait(self) -> None:
        if self.running is None:
            return
        (outcome, outputs, work), self.running = self.running, None
        errors = [status.error for status in outcome.wait()]
        if any(errors):
            error = max(errors)
            if error == UNTIDY:
                raise _Untidy
            number, row = check_and_row(error)
            again = work[errors.index(error)]._replace(begin=row, end=row + 1, items=0)
            status = self.device.execute([output._replace(length=0) for output in outputs], [again], error).wait()[0]
            self._fail(number, self.first_row + row, [status.first_detail, status.second_detail])
            if self.is_last:
                self.finish()

    def _kernels(self, launches: Sequence[Launch], rows_of: Callable[[Launch], int]) -> list[SizedKernel]:
        found = []
        for launch in launches:
            if (rows := rows_of(launch)) > 0:
                items, offsets = 0, []
                for bound in map(self._bound, launch.sources):
                    items = max(items, bound.list_items * rows // max(bound.limits[()], 1))
                    offsets += bound.offsets
                kernel = self.device.kernel(launch, rows, items, self.assumes_tidy)
                if kernel.lines > MOST_LINES and launch.pieces:
                    found += self._kernels(launch.pieces, rows_of)
                else:
                    found.append(SizedKernel(kernel, rows, items, offsets))
        return found

    def _work(self, sized: SizedKernel, places: Mapping[int, int]) -> KernelCall:
        kernel, rows, items, _ = sized
        constants, inputs, variables, written, order = kernel.fields
        values = constants.copy()
        for source, read in inputs.items():
            values += map(self._bound(source).__getitem__, read)
        for kind, expr in variables:
            if expr.op == "param":
                values.append(self.value(expr).tobytes().ljust(8, b"\0"))
            else:
                values.append((self._address(expr) if kind == "array" else self.integer(expr)).to_bytes(8, "little"))

        def arguments(cells: Sequence[Cells]) -> bytes:
            laid_out = values + [CELLS.pack(*cells[places[result]]) for result in written]
            return b"".join(map(laid_out.__getitem__, order))

        return KernelCall(kernel, 0, rows, arguments, items)

    def _fail(self, number: int, row: int | None, details: Sequence[int]) -> None:
        if self.error is None or number < self.error[0]:
            kind, message = self.routine.program.failures[number]
            place = [
                f"{name} {value}" for name, value in (("row", row), ("partition", self.partition)) if value is not None
            ]
            self.error = number, kind(message.format(*details) + (f" (in {' of '.join(place)})" if place else ""))
            setattr(self.error[1], _CHECK, number)

    def _call(self, call: HostCall) -> None:
        step = self.routine.steps[call.source]
        args, kwargs = _assemble(step.arguments, _Results(self, call.operands, "cpu"))
        made = leaves(step.function(*args, **kwargs))
        for (source, expected), value in zip(step.types.items(), made, strict=True):
            array = value if isinstance(value, ak.Array) else ak.enforce_type(ak.Array([value]), expected)
            if array.layout.form.type != expected:
                raise Unsupported(
                    f"an eager operation gave the type {array.type.content}, where {expected} was planned for"
                )
            self.sources[source] = array


class _Results:
    def __init__(self, state: _Run, outputs: Sequence[Expr], backend: str) -> None:
        self.state, self.outputs, self.backend = state, outputs, backend
        self._taken: set[int] = set()
        self._gathered: dict[Gather, Gathered] = {}

    def number(self, output: int) -> Any:
        return self.state.value(self.outputs[output])

    def on_host(self, output: int) -> np.ndarray:
        return self.state.downloaded(self.outputs[output])

    def array(self, output: int) -> Any:
        if self.backend == "cpu":
            return self.on_host(output)
        return self._delivered(self.state.array(self.outputs[output]))

    def _delivered(self, array: Any) -> Any:
        if self.backend == "cpu":
            return self.state.device.download(array)
        return adapter.backend_named(self.backend).nplike.asarray(array) if isinstance(array, np.ndarray) else array

    def own_array(self, output: int) -> Any:
        is_taken = output in self._taken
        self._taken.add(output)
        return self.array(output).copy() if is_taken else self.array(output)

    def gathered(self, gather: Gather) -> Gathered:
        if gather not in self._gathered:
            self.state.finish()  # after an error, the positions mean nothing
            gatherer = Gatherer(self.state, self.state.device, self._delivered)
            gatherer.gather(gather.needs, self.state.array(self.outputs[gather.positions]))
            self._gathered[gather] = gatherer.found
        return self._gathered[gather]

    def source(self, number: int) -> ak.Array:
        return self.state.sources[number]

    def for_host(self) -> _Results:
        results = copy.copy(self)
        results.backend = "cpu"
        return results
