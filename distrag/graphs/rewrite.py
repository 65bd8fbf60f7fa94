"""Rewrites a graph so that the fused layers over the same partitions become one task for each partition."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import awkward as ak
import dask.config
from dask.blockwise import fuse_roots, optimize_blockwise
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask_awkward.layers import AwkwardInputLayer
from dask_awkward.lib.optimize import optimize_columns

from distrag.columns.spans import Skipped
from distrag.compiler.ir.expr import Unsupported
from distrag.compiler.program import Program
from distrag.engine.reports import Expected
from distrag.errors import Fallback
from distrag.graphs import dak_adapter, dask_adapter, reductions
from distrag.graphs.checking.outdated import tallies_in, with_recounts
from distrag.graphs.checking.realigning import with_checks
from distrag.graphs.dask_adapter import LayerCall
from distrag.graphs.files.inputs_adapter import FileInput, source_of, with_report
from distrag.graphs.files.residences import held_by, residence_of
from distrag.graphs.fused_layers import FusedLayers
from distrag.graphs.layer_query import LayerQuery, Subgraph
from distrag.graphs.layers import Applied, Declared
from distrag.graphs.survey import UNKNOWN, Survey
from distrag.partition.reader import Reader
from distrag.runtime import devices
from distrag.runtime.chunks import for_a_chunk
from distrag.scheduler.roles import Role
from distrag.settings import Settings
from distrag.trace.planning import require_within_limit
from distrag.trace.recorder import tracing
from distrag.trace.sinks.demand import Demand
from distrag.trace.tracer import Tracer, symbol_of


@dataclass
class Rewritten:
    """`fused` counts the layers whose work is now a kernel's, or none at all.

    `libraries` tells what another library decodes, and `skipped` what was left out before any task. The `checks`
    raise if the run's results leave out different rows. For the plan's picture, `before` and `after` are the layers
    that `regions` were found in and made into, each still apart.
    """

    graph: HighLevelGraph
    before: HighLevelGraph
    after: HighLevelGraph
    regions: list[Region] = field(default_factory=list)
    columns_of: dict[str, frozenset[str]] = field(default_factory=dict)
    fallbacks: list[Fallback] = field(default_factory=list)
    fused: int = 0
    libraries: list[str] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    checks: list[Callable[[], None]] = field(default_factory=list)
    expected: dict[str, Expected] = field(default_factory=dict)

    @property
    def columns(self) -> frozenset[str]:
        return frozenset().union(*self.columns_of.values())

    @property
    def deferred(self) -> int:
        """How many kinds of task only the workers can trace, because an input's type is not declared."""
        return sum(region.is_deferred for region in self.regions)

    @property
    def programs(self) -> list[Program]:
        return [region.program for region in self.regions[::-1] if region.program]


@dataclass
class Region:
    """The layers of one query. `trees` are merged across partitions; `arrays` are wanted one partition at a time."""

    stage: int
    partitions: int
    inputs: dict[str, int]
    trees: list[str]
    arrays: list[str]
    layer: str = ""
    operations: int = 0
    is_deferred: bool = False
    is_resident: bool = False
    program: Program | None = None
    fallbacks: Sequence[Fallback] = ()

    def shares_a_pass_with(self, other: Region) -> bool:
        is_alike = (self.stage, self.partitions) == (other.stage, other.partitions)
        return is_alike and not self.inputs.keys().isdisjoint(other.inputs)

    def take_in(self, earlier: Region) -> None:
        self.inputs = earlier.inputs | self.inputs
        self.trees, self.arrays = earlier.trees + self.trees, earlier.arrays + self.arrays


def rewrite(graph: Any, keys: Iterable[Any], settings: Settings, client: Any) -> Rewritten:
    keys = list(flatten(keys))
    if not isinstance(graph, HighLevelGraph):
        graph = HighLevelGraph.from_collections(str(id(graph)), graph, dependencies=())
    wanted = _layers_of(graph, keys)
    graph = with_checks(with_recounts(graph, wanted))
    tallies = tallies_in(graph)
    graph, declined = _with_own_readers(graph, client)
    own = dask_adapter.culled(reductions.with_own_reductions(graph, settings.fan_in), wanted)
    kept_eager: dict[str, Fallback] = {}
    while True:  # a survey that finds more layers to keep eager is made again
        with for_a_chunk(), tracing() as trace:
            survey = Survey(own, trace, kept_eager)
            if survey.kept_eager.keys() == kept_eager.keys():
                rewriter = _Rewriter(survey, settings)
                planned = rewriter.run(wanted)
                break
        kept_eager = survey.kept_eager
    result, made = rewriter.result, FusedLayers(dict(own.layers), dict(own.dependencies), settings, client)
    if dask.config.get("awkward.optimization.enabled") and "columns" in dask.config.get("awkward.optimization.which"):
        _project(survey, made, result)
        if rewriter.may_run_eagerly or devices.choose("cpu") is None:
            # Eager Awkward also computes what no result needs, so it is given dask-awkward's wider choice.
            wider = optimize_columns(graph, keys).layers
            made.layers.update({name: x for name, x in wider.items() if name in survey.projections})
    result.checks = [tally.require_current for tally in tallies]
    result.libraries = list(dict.fromkeys(reason for name, reason in declined.items() if name in own.layers))
    for source in filter(None, map(made.source, own.layers)):
        result.libraries += source.reader.libraries()
        result.checks += [source.reader.skipper.require_same_rows] if source.reader.skipper else []
        result.skipped += source.reader.forecast.skipped if source.reader.forecast else ()
    for region, query in planned:
        region.layer = made.add(query, region.inputs, region.trees, region.arrays)
        region.is_resident = made.roles[region.layer] is Role.RESIDENT
        result.regions.append(region)
    for name, layer in dask_adapter.culled(HighLevelGraph(made.layers, made.dependencies), wanted).layers.items():
        if isinstance(layer, AwkwardInputLayer):
            made.finish_input(name)
    result.after = dask_adapter.culled(HighLevelGraph(made.layers, made.dependencies), wanted)
    whole = fuse_roots(optimize_blockwise(result.after, keys=keys), keys=keys)
    result.graph = made.with_roles(dask_adapter.with_direct_layers(whole.cull(set(keys))))
    is_partly_run = len(result.graph) < len(whole)
    result.expected = made.expected_of(result.after.cull(set(keys))) if is_partly_run else made.expected
    return result


def _project(survey: Survey, made: FusedLayers, result: Rewritten) -> None:
    """Has each input read only the columns that were touched."""
    for name, (report, state) in survey.projections.items():
        layer = survey.graph.layers[name]
        if layer.is_columnar:
            result.columns_of[name] = layer.necessary_columns(report, state)
        if isinstance(layer.io_func, Reader):
            made.layers[name] = dak_adapter.input_layer(name, layer.io_func.project(report, state), layer.inputs)
        else:
            made.layers[name] = layer.project(report, state)


def _with_own_readers(graph: HighLevelGraph, client: Any) -> tuple[HighLevelGraph, dict[str, str]]:
    """Also the reasons why some files are left to other libraries."""
    layers, dependencies, declined = dict(graph.layers), dict(graph.dependencies), {}
    held = held_by(graph)
    for name, layer in graph.layers.items():
        found: FileInput | str | None = None
        if isinstance(layer, AwkwardInputLayer) and not layer.has_been_unpickled:
            found = held[name].source if name in held else source_of(layer)
            if reporting := with_report(layer):
                layers[name] = dak_adapter.input_layer(name, *reporting)
        elif name in held and residence_of(name, held[name].source, client):
            found, dependencies[name] = held[name].source, set()
        if isinstance(found, str):
            declined[name] = found
        elif found and not isinstance(getattr(layer, "io_func", None), Reader):
            layers[name] = dak_adapter.input_layer(name, found.reader, found.partitions)
    return HighLevelGraph(layers, dependencies), declined


def _layers_of(graph: HighLevelGraph, keys: Sequence[Any]) -> list[str]:
    """The layers that hold these keys. A graph that was optimised before names its layers freely."""
    names = dict.fromkeys(key[0] if isinstance(key, tuple) else key for key in keys)
    return list(names) if all(name in graph.layers for name in names) else list(graph.layers)


class _Rewriter:
    def __init__(self, survey: Survey, settings: Settings) -> None:
        self.survey, self.nodes, self.settings = survey, survey.nodes, settings
        self.layers, self.dependencies = survey.graph.layers, survey.graph.dependencies
        graph, fused = survey.graph, sum(x.fused for x in self.nodes.values())
        self.result = Rewritten(graph, graph, graph, fallbacks=survey.fallbacks, fused=fused)
        self.may_run_eagerly = False

    def run(self, wanted: list[str]) -> list[tuple[Region, LayerQuery]]:
        self.survey.want_all(wanted)
        # Last first, because what a region must write depends on what later ones read.
        regions = sorted(self._regions(wanted), key=lambda region: -region.stage)
        return [(region, self._query(region)) for region in regions]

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

    def _regions(self, wanted: list[str]) -> list[Region]:
        merged = self.survey.merged
        read = [
            key
            for name, node in self.nodes.items()
            if not node.fused and name not in merged
            for key in self.dependencies.get(name, ())
        ]
        leaving = {*wanted, *read}
        regions: list[Region] = []
        for name, node in self.nodes.items():
            if name not in merged and not (node.fused and name in leaving and not _is_plain_field(node.value)):
                continue
            maker = self.nodes[merged.get(name, name)]
            assert maker.call is not None
            inputs = self._ancestry([merged.get(name, name)])[1]
            trees, arrays = ([name], []) if name in merged else ([], [name])
            region = Region(maker.stage, maker.call.partitions, inputs, trees, arrays)
            for other in [other for other in regions if other.shares_a_pass_with(region)]:
                regions.remove(other)
                region.take_in(other)
            regions.append(region)
        return regions

    def _query(self, region: Region) -> LayerQuery:
        outputs = [*(self.survey.merged[tree] for tree in region.trees), *region.arrays]
        fused = self._ancestry(outputs)[0]
        steps = {name: _lean(node.call) for name, node in self.nodes.items() if name in fused and node.call}
        demands = [self.nodes[name].demanded for name in outputs]
        fields = [demand.wanted() if isinstance(demand, Demand) else None for demand in demands]
        subgraph = Subgraph(list(region.inputs), steps, list(zip(outputs, fields, strict=True)))
        query = LayerQuery(subgraph, [reductions.merge_of(self.layers[tree]) for tree in region.trees], self.settings)
        region.operations, region.fallbacks = len(steps), self._plan(query, region, demands)
        query.reported.update(region.fallbacks)
        return query

    def _plan(self, query: LayerQuery, region: Region, demands: list[Any]) -> list[Fallback]:
        """Compile it now, if the inputs' types are known."""
        subgraph = query.function
        if any(demand is UNKNOWN for demand in demands):
            for name, _ in subgraph.outputs:
                self.survey.want_ancestors(name)
            region.is_deferred = True
            return []
        inputs = [self.nodes[name] for name in region.inputs]
        examples = [node.example for node in inputs]
        counts = [
            count
            for count, example in zip(region.inputs.values(), examples, strict=True)
            if isinstance(example, ak.Array)
        ]
        classes, sources = tuple(map(counts.index, counts)), list(range(len(counts)))
        try:
            require_within_limit(len(subgraph.steps))
            traced = {name: self.nodes[name].value for name in (*subgraph.inputs, *subgraph.steps)}
            routine = query.routine(self.survey.trace, demands, traced)
            if len(counts) > 1:  # now that it is known which inputs meet, they can share their rows
                routine = query.compile(
                    examples, classes, [x.aliases for x in inputs if isinstance(x.example, ak.Array)]
                )
            else:
                sources = [symbol_of(node.value).origin[0].number for node in inputs if isinstance(node.value, Tracer)]  # type: ignore[index]
        except Unsupported as reason:
            self.may_run_eagerly = True
            self.result.fused = max(self.result.fused - len(subgraph.steps), 0)
            self.result.fallbacks.append(Fallback("the whole partition", str(reason)))
            return self.result.fallbacks[-1:]
        region.program = routine.program
        self.result.fallbacks += routine.fallbacks
        self.result.fused -= min(len(routine.fallbacks), len(subgraph.steps))
        if len(counts) == len(inputs):  # else it was traced with a stand-in for a number that is still to be computed
            query.plan(routine, sources, examples, classes)
        return routine.fallbacks


def _lean(call: LayerCall) -> LayerCall:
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
