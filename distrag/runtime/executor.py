"""Runs a routine over one partition: stage by stage, until the results are put together or an error is."""

from __future__ import annotations

import copy
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import awkward as ak
import numpy as np

from distrag.compiler.evaluate import evaluate
from distrag.compiler.expr import Expr, Unsupported
from distrag.compiler.program import Call, Launch, Stage
from distrag.compiler.state import DETAILS, ERROR, ROW_BITS, Cells, Device, Output, Work
from distrag.trace import awkward_adapter as adapter
from distrag.trace.planning import Routine
from distrag.trace.sinks import Template
from distrag.trace.tree import leaves, map_leaves

_CELLS = struct.Struct("<4Q")


def run(
    routine: Routine, inputs: Mapping[int, ak.Array], device: Device, backend: str = "cpu", partition: int | None = None
) -> Any:
    """`inputs` are by source number. Arrays among the results are on `backend`."""
    state = _Run(routine, inputs, device, partition)
    state.run_stages()
    return _assemble(routine.results, _Results(state, routine.program.outputs, backend))


def _assemble(templates: Any, results: _Results) -> Any:
    made = {id(leaf): leaf for leaf in leaves(templates) if isinstance(leaf, Template)}
    made = {key: template.assemble(results) for key, template in made.items()}
    return map_leaves(lambda leaf: made.get(id(leaf), leaf), templates)


class _Run:
    def __init__(self, routine: Routine, inputs: Mapping[int, ak.Array], device: Device, partition: int | None) -> None:
        self.routine, self.device, self.partition = routine, device, partition
        self.sources = {**routine.constants, **inputs}
        self.bound: dict[int, tuple[dict[Any, Any], dict[Any, int]]] = {}
        self.on_device: dict[object, Any] = {}
        self.on_host: dict[Expr | int, np.ndarray] = {}
        self.results: dict[int, Any] = {}
        self.scalars: dict[Expr, Any] = {}
        self.error: tuple[int, Exception] | None = None

    def value(self, expr: Expr) -> Any:
        return evaluate(expr, self, self.scalars)

    def _binding(self, source: int) -> tuple[dict[Any, Any], dict[Any, int]]:
        if source not in self.bound:
            self.bound[source] = self.routine.bindings[source].bind(self.sources[source].layout)
        return self.bound[source]

    def array(self, leaf: Expr) -> Any:
        """The array wherever it is now."""
        if leaf.op == "result":
            return self.results[leaf.attr]
        if leaf.op == "data":
            return np.frombuffer(leaf.attr, leaf.dtype)
        return self._binding(leaf.attr[0])[0][leaf.attr[1]]

    def extent(self, leaf: Expr) -> int:
        return self._binding(leaf.attr[0])[1][leaf.attr[1]]

    def item(self, leaf: Expr, index: int) -> Any:
        array = self.on_host.get(leaf.attr) if leaf.op == "result" else None
        array = self.array(leaf) if array is None else array
        return array[index] if isinstance(array, np.ndarray) else array[index : index + 1].get()[0]

    def uploaded(self, leaf: Expr) -> Any:
        """Each buffer crosses to the device once, however many columns share it."""
        array = self.array(leaf)
        if leaf.op == "result":
            return array
        key = adapter.buffer_identity(array)
        if key not in self.on_device:
            self.on_device[key] = self.device.upload(array)
        return self.on_device[key]

    def downloaded(self, leaf: Expr) -> np.ndarray:
        if leaf.attr not in self.on_host:
            self.on_host[leaf.attr] = self.device.download(self.array(leaf))
        return self.on_host[leaf.attr]

    def run_stages(self) -> None:
        stages = self.routine.program.stages
        for k, stage in enumerate(stages):
            # After an error, go on only while an earlier operation's check is still to come.
            if self.error and (stage.calls or all(later.first_check >= self.error[0] for later in stages[k:])):
                break
            self._run_stage(stage)
        if self.error:
            raise self.error[1]

    def _run_stage(self, stage: Stage) -> None:
        for check in stage.checks:
            if self.value(check.failed):
                self._fail(check.number, None, [int(self.value(detail)) for detail in check.details])
        for result, op, operand in stage.primitives:
            self.results[result] = self.device.primitive(op, self.uploaded(operand))
        if stage.allocations or stage.launches:
            self._launch(stage)
        for call in stage.calls:
            if self.error:
                raise self.error[1]
            self._call(call)

    def _launch(self, stage: Stage) -> None:
        outputs = [Output(each.dtype, each.kind, int(self.value(each.length))) for each in stage.allocations]
        places = {each.result: k for k, each in enumerate(stage.allocations)}
        sized = [(launch, int(self.value(launch.rows))) for launch in stage.launches]
        work = [Work(launch.kernel, 0, rows, self._arguments(launch, places)) for launch, rows in sized if rows > 0]
        outcome = self.device.execute(outputs, work)
        for result, k in places.items():
            self.results[result] = outcome.arrays[k]
            if (copied := outcome.on_host[k]) is not None:
                self.on_host[result] = copied
        errors = outcome.statuses[:, ERROR].tolist()
        if any(errors):
            error = max(errors)
            number, row = divmod(~error & 2**64 - 1, 1 << ROW_BITS)
            again = work[errors.index(error)]._replace(begin=row, end=row + 1)
            status = self.device.execute([output._replace(length=0) for output in outputs], [again], error).statuses[0]
            self._fail(number, row, status[DETAILS : DETAILS + 2].view(np.int64).tolist())

    def _arguments(self, launch: Launch, places: Mapping[int, int]) -> Callable[[Sequence[Cells]], bytes]:
        fields = list(launch.kernel.constants)
        written = []
        for k, kind, expr in launch.kernel.variables:
            if kind == "cells":
                written.append((k, places[expr.attr]))
            else:
                word = self.device.address(self.uploaded(expr)) if kind == "array" else int(self.value(expr))
                fields[k] = word.to_bytes(8, "little")

        def arguments(cells: Sequence[Cells]) -> bytes:
            for k, place in written:
                fields[k] = _CELLS.pack(*cells[place])
            return b"".join(fields)

        return arguments

    def _fail(self, number: int, row: int | None, details: Sequence[int]) -> None:
        if self.error is None or number < self.error[0]:
            kind, message = self.routine.program.failures[number]
            place = [
                f"{name} {value}" for name, value in (("row", row), ("partition", self.partition)) if value is not None
            ]
            self.error = number, kind(message.format(*details) + (f" (in {' of '.join(place)})" if place else ""))

    def _call(self, call: Call) -> None:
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

    def number(self, output: int) -> Any:
        return self.state.value(self.outputs[output])

    def on_host(self, output: int) -> np.ndarray:
        return self.state.downloaded(self.outputs[output])

    def array(self, output: int) -> Any:
        if self.backend == "cpu":
            return self.on_host(output)
        array = self.state.array(self.outputs[output])
        return adapter.backend_named(self.backend).nplike.asarray(array) if isinstance(array, np.ndarray) else array

    def source(self, number: int) -> ak.Array:
        return self.state.sources[number]

    def for_host(self) -> _Results:
        results = copy.copy(self)
        results.backend = "cpu"
        return results
