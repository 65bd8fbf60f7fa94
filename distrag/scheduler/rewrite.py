"""Rewrites a graph so that the fused layers over the same partitions become one task for each partition."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import awkward as ak
import dask.config
from dask.base import tokenize
from dask.blockwise import fuse_roots, optimize_blockwise
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask_awkward.lib.optimize import optimize_columns

from distrag.compiler.expr import Unsupported
from distrag.compiler.program import Kernel
from distrag.errors import Fallback
from distrag.runtime import devices
from distrag.scheduler import reductions
from distrag.scheduler.dask_adapter import Call, Partition, layer_of, single_task
from distrag.scheduler.layers import Applied, Declared, Merge, Tree
from distrag.scheduler.survey import UNKNOWN, Survey
from distrag.scheduler.task import FusedTask, Prepared, Recipe, Work
from distrag.settings import Settings
from distrag.trace.binding import Signature, signature
from distrag.trace.demand import Demand
from distrag.trace.planning import Routine, build_routine
from distrag.trace.recorder import tracing
from distrag.trace.tracer import Tracer, symbol_of


@dataclass
class Rewritten:
    """`fused` counts the layers whose work is now a kernel's, or none at all.

    `deferred` counts the tasks' kinds that only the workers can trace, because an input's type is not declared.
    """

    graph: HighLevelGraph
    kernels: list[Kernel] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    columns: frozenset[str] = frozenset()
    fused: int = 0
    deferred: int = 0


@dataclass
class _Region:
    """`trees` are merged across partitions; `arrays` are wanted partition by partition."""

    stage: int
    partitions: int
    inputs: dict[str, int]
    trees: list[str]
    arrays: list[str]


def rewrite(graph: Any, keys: Iterable[Any], settings: Settings) -> Rewritten:
    keys = list(flatten(keys))
    if not isinstance(graph, HighLevelGraph):
        graph = HighLevelGraph.from_collections(str(id(graph)), graph, dependencies=())
    wanted = _layers_of(graph, keys)
    own = reductions.with_own_reductions(graph, settings.fan_in).cull_layers(wanted)
    with tracing() as trace:
        rewriter = _Rewriter(Survey(own, trace), settings)
        result = rewriter.run(wanted)
    layers = dict(result.graph.layers)
    if dask.config.get("awkward.optimization.enabled") and "columns" in dask.config.get("awkward.optimization.which"):
        columns: set[str] = set()
        for name, (report, state) in rewriter.survey.projections.items():
            reader = own.layers[name]
            columns |= reader.necessary_columns(report, state) if reader.is_columnar else set()
            layers[name] = reader.project(report, state)
        result.columns = frozenset(columns)
        if rewriter.may_run_eagerly or devices.choose("cpu") is None:
            # Eager Awkward also computes what no result needs, so it is given dask-awkward's wider choice.
            layers.update(
                {
                    name: layer
                    for name, layer in optimize_columns(graph, keys).layers.items()
                    if name in rewriter.survey.projections
                }
            )
    fused = HighLevelGraph(layers, result.graph.dependencies).cull_layers(wanted)
    result.graph = fuse_roots(optimize_blockwise(fused, keys=keys), keys=keys).cull(set(keys))
    return result


def _layers_of(graph: HighLevelGraph, keys: Sequence[Any]) -> list[str]:
    """The layers that hold these keys. A graph that was optimised before names its layers freely."""
    names = dict.fromkeys(key[0] if isinstance(key, tuple) else key for key in keys)
    return list(names) if all(name in graph.layers for name in names) else list(graph.layers)


class _Rewriter:
    def __init__(self, survey: Survey, settings: Settings) -> None:
        self.survey, self.nodes, self.settings = survey, survey.nodes, settings
        self.layers, self.dependencies = dict(survey.graph.layers), dict(survey.graph.dependencies)
        self.result = Rewritten(
            survey.graph, fallbacks=survey.fallbacks, fused=sum(x.fused for x in self.nodes.values())
        )
        self.may_run_eagerly = False

    def run(self, wanted: list[str]) -> Rewritten:
        self.survey.want_all(wanted)
        # Last first, because what a region must write depends on what later ones read.
        for region in sorted(self._regions(wanted), key=lambda region: -region.stage):
            self._replace(region)
        self.result.graph = HighLevelGraph(self.layers, self.dependencies)
        return self.result

    def _ancestry(self, names: Iterable[str]) -> tuple[set[str], dict[str, int]]:
        """The fused layers that these come from, and the unfused ones that those read."""
        stack = list(names)
        fused, inputs = set(stack), {}
        while stack:
            call = self.nodes[stack.pop()].call
            assert call is not None
            for name, partitions in call.inputs.items():
                if not self.nodes[name].fused:
                    inputs[name] = partitions
                elif name not in fused:
                    fused.add(name)
                    stack.append(name)
        return fused, inputs

    def _regions(self, wanted: list[str]) -> list[_Region]:
        merged = self.survey.merged
        read = [
            key
            for name, node in self.nodes.items()
            if not node.fused and name not in merged
            for key in self.dependencies.get(name, ())
        ]
        leaving = {*wanted, *read}
        regions: list[_Region] = []
        for name, node in self.nodes.items():
            if name not in merged and not (node.fused and name in leaving and not _is_plain_field(node.value)):
                continue
            maker = self.nodes[merged.get(name, name)]
            assert maker.call is not None
            inputs = self._ancestry([merged.get(name, name)])[1]
            region = _Region(
                maker.stage, maker.call.partitions, inputs, [name] * (name in merged), [name] * (name not in merged)
            )
            for other in [
                r
                for r in regions
                if (r.stage, r.partitions) == (region.stage, region.partitions) and r.inputs.keys() & inputs.keys()
            ]:
                regions.remove(other)
                region.inputs, region.trees, region.arrays = (
                    other.inputs | region.inputs,
                    other.trees + region.trees,
                    other.arrays + region.arrays,
                )
            regions.append(region)
        return regions

    def _replace(self, region: _Region) -> None:
        outputs = [*(self.survey.merged[tree] for tree in region.trees), *region.arrays]
        fused = self._ancestry(outputs)[0]
        steps = {name: _lean(node.call) for name, node in self.nodes.items() if name in fused and node.call}
        demands = [self.nodes[name].demanded for name in outputs]
        fields = [demand.wanted() if isinstance(demand, Demand) else None for demand in demands]
        recipe = Recipe(list(region.inputs), steps, list(zip(outputs, fields, strict=True)))
        prepared, fallbacks = self._prepare(recipe, region, demands)

        task = f"fused-{tokenize(outputs, [x and sorted(x) for x in fields], self.settings)}"
        name = region.arrays[0] if not region.trees and len(outputs) == 1 else task
        work = FusedTask(task, Work(recipe, prepared, self.settings, set(fallbacks)), len(region.trees))
        self._add(name, Call(work, tuple(map(Partition, region.inputs)), {}, region.inputs), numbered=True)
        contributions = f"contributions-{task}" if region.arrays else task
        for k, part in enumerate([contributions, *region.arrays] if len(outputs) > 1 and region.arrays else []):
            self._add(part, Call(operator.itemgetter(k), (Partition(task),), {}, {task: region.partitions}))
        if region.trees:
            merges = [reductions.merge_of(self.layers[tree]) for tree in region.trees]
            merged, together = f"merge-{task}", Merge(functools.partial(reductions.combine_each, merges))
            self.layers[merged] = Tree(merged, contributions, region.partitions, together, self.settings.fan_in)
            self.dependencies[merged] = {contributions}
            for k, tree in enumerate(region.trees):
                self.layers[tree] = single_task(tree, functools.partial(reductions.finish_one, k, merges[k]), merged)
                self.dependencies[tree] = {merged}

    def _add(self, name: str, call: Call, numbered: bool = False) -> None:
        self.layers[name], self.dependencies[name] = layer_of(name, call, numbered=numbered), set(call.inputs)

    def _prepare(self, recipe: Recipe, region: _Region, demands: list[Any]) -> tuple[Prepared | None, list[Fallback]]:
        if any(demand is UNKNOWN for demand in demands):
            for name, _ in recipe.outputs:
                self.survey.want_ancestors(name)
            self.result.deferred += 1
            return None, []
        inputs = [self.nodes[name] for name in region.inputs]
        examples = [node.example for node in inputs]
        counts = [
            count
            for count, example in zip(region.inputs.values(), examples, strict=True)
            if isinstance(example, ak.Array)
        ]
        classes, sources = tuple(map(counts.index, counts)), list(range(len(counts)))
        try:
            routine: Routine = build_routine(self.survey.trace, tuple(demands))
            if len(counts) > 1:  # now that it is known which inputs meet, they can share their rows
                routine = recipe.compile(examples, classes)
            else:
                sources = [symbol_of(node.value).origin[0].number for node in inputs if isinstance(node.value, Tracer)]  # type: ignore[index]
        except Unsupported as reason:
            self.may_run_eagerly = True
            self.result.fused = max(self.result.fused - len(recipe.steps), 0)
            self.result.fallbacks.append(Fallback("the whole partition", str(reason)))
            return None, self.result.fallbacks[-1:]
        self.result.kernels[:0] = routine.program.kernels
        self.result.fallbacks += routine.fallbacks
        self.result.fused -= min(len(routine.fallbacks), len(recipe.steps))
        if len(counts) < len(inputs):
            return None, routine.fallbacks  # it was traced with a stand-in for a number that is still to be computed
        signatures = [Signature(signature(node.example.layout).layout, tuple(node.aliases.items())) for node in inputs]
        return Prepared(routine, sources, signatures, classes), routine.fallbacks


def _lean(call: Call) -> Call:
    """A task needs no declared types, and those of wide records would be most of its size."""
    if not isinstance(call.function, Applied):
        return call
    return call._replace(function=replace(call.function, declared=Declared()))


def _is_plain_field(value: Any) -> bool:
    """Selecting a field of an input takes no kernel, so its layers stay."""
    if not isinstance(value, Tracer):
        return False
    origin = symbol_of(value).origin
    return origin is not None and not origin[0].flexible
