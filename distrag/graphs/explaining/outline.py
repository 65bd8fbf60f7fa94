"""Reduces a rewritten graph to the boxes of its picture: inputs, kernels, fallbacks, merges and results."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import dask_awkward as dak
from dask.blockwise import Blockwise
from dask_awkward.layers import AwkwardInputLayer, AwkwardTreeReductionLayer

from distrag.display.markup import counted
from distrag.display.picture import LINE_LENGTH, Box
from distrag.graphs import dask_adapter
from distrag.graphs.dak_adapter import describe
from distrag.graphs.layers import Across
from distrag.graphs.names import operation_of
from distrag.graphs.rewrite import Region, Rewritten

_LINES_OF_COLUMNS = _NAMED_FALLBACKS = 3


def outline(result: Rewritten, collections: Sequence[Any]) -> list[Box]:
    """Boxes that are alike and have the same parents are drawn once, with their number."""
    boxes: dict[Box, int] = {}
    copies: Counter[Box] = Counter()
    ends: dict[str, set[int]] = {}  # the last boxes on the way to each layer

    def add(box: Box | None, sources: Iterable[str]) -> set[int]:
        parents = {k for source in sources for k in ends.get(source, ())}
        if box is None:
            return parents
        box = box._replace(parents=tuple(sorted(parents)))
        copies[box] += 1
        return {boxes.setdefault(box, len(boxes))}

    passes = {region.layer: region for region in result.regions}
    plumbing = {name for region in result.regions for name in (*region.trees, *region.arrays)}
    inputs = {name: x for name, x in result.before.layers.items() if isinstance(x, AwkwardInputLayer)}
    for name, layer in inputs.items():
        ends[name] = add(_input(name, layer, result), ())
    for name in dask_adapter.in_order(result.after):
        layer, sources = result.after.layers[name], result.after.dependencies.get(name, ())
        if name in passes:
            ends[name] = add(_pass(passes[name], len(layer), result), passes[name].inputs)
        elif isinstance(layer, AwkwardTreeReductionLayer):
            ends[name] = add(_merge(layer), sources)
        elif name not in inputs:
            is_users = name in result.before.layers and name not in plumbing
            ends[name] = add(_unfused(name, layer, result) if is_users else None, sources)
    for collection in collections:
        add(_result(collection), collection.__dask_layers__())
    return [box._replace(title=f"{box.title} ({copies[box]:,} of them)") if copies[box] > 1 else box for box in boxes]


def _input(name: str, layer: AwkwardInputLayer, result: Rewritten) -> Box:
    columns, sizes = sorted(result.columns_of.get(name, ())), counted(len(layer.inputs), "partition")
    sizes += f", {counted(len(columns), 'column')}" if name in result.columns_of else ""
    lines: list[str] = []
    for k, column in enumerate(columns):
        if lines and len(lines[-1]) + len(column) + 2 <= LINE_LENGTH:
            lines[-1] += f", {column}"
        elif len(lines) < _LINES_OF_COLUMNS:
            lines.append(column)
        else:
            lines.append(f"and {len(columns) - k:,} more")
            break
    return Box("input", f"input: {operation_of(name)}", (sizes, *lines))


def _pass(region: Region, tasks: int, result: Rewritten) -> Box:
    owners = [program for program in result.programs for _ in program.launches]
    numbers = [k for k, program in enumerate(owners) if program is region.program]
    if numbers:
        title = f"kernel {numbers[0]}" if len(numbers) == 1 else f"kernels {numbers[0]} to {numbers[-1]}"
    else:
        title = "traced on the workers" if region.is_deferred else "no kernel"
    lines = [f"{counted(region.operations, 'operation')} in {counted(tasks, 'task')}"]
    lines += ["on persisted columns"] if region.is_resident else []
    warnings = list(dict.fromkeys(f"fallback: {x.operation}" for x in region.fallbacks))
    if rest := warnings[_NAMED_FALLBACKS:]:
        warnings[_NAMED_FALLBACKS:] = [f"and {len(rest):,} more"]
    return Box("kernels", title, tuple(lines), tuple(warnings))


def _merge(tree: AwkwardTreeReductionLayer) -> Box:
    widths = [tree.npartitions_input]
    while len(widths) < 2 or widths[-1] > 1:
        widths.append(-(-widths[-1] // tree.split_every))
    return Box("merge", "merge", (" → ".join(f"{width:,}" for width in widths),))


def _unfused(name: str, layer: Any, result: Rewritten) -> Box:
    tasks = counted(len(layer), "task")
    if isinstance(layer, Across) and layer.fallback:
        return Box("fallback", f"fallback: {layer.fallback.operation}", (f"eager Awkward in {tasks}",))
    operation = describe(layer.task.func) if isinstance(layer, Blockwise) else None
    if any(fallback.operation == operation for fallback in result.fallbacks):
        return Box("fallback", f"fallback: {operation}", (f"eager Awkward in {tasks}",))
    return Box("step", operation_of(name))


def _result(collection: Any) -> Box:
    if isinstance(collection, dak.Array):
        return Box("result", "result: array", (str(collection.type),))
    if isinstance(collection, dak.Scalar):
        return Box("result", f"result: {operation_of(collection.name)}")
    return Box("result", "result: histogram")
