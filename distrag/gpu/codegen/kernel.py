"""Builds the GPU's kernel for a launch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from distrag.compiler.emit.interface import Interface
from distrag.compiler.emit.render import Renderer
from distrag.compiler.ir import loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.cost import cost_of
from distrag.compiler.ir.expr import Expr, walk
from distrag.compiler.ir.ops import ARRAYS
from distrag.compiler.kernel import Kernel
from distrag.compiler.passes.body import Body, Pass, merge, run_passes
from distrag.compiler.passes.cuts.postpone import postpone
from distrag.compiler.passes.cuts.regions import roll_regions
from distrag.compiler.passes.cuts.unpack import unpack
from distrag.compiler.passes.factor import factor
from distrag.compiler.passes.flatten import flatten
from distrag.compiler.passes.pool import pool
from distrag.compiler.passes.remember import remember
from distrag.compiler.passes.reroll import reroll, roll_shifts
from distrag.compiler.passes.tabulate import tabulate
from distrag.gpu.codegen import tuning
from distrag.gpu.codegen.teams import TeamRenderer, longest_list
from distrag.gpu.codegen.warps import WarpRenderer

# These take many instructions wherever they are inlined. `prelude.cuh` has a function to call for each.
_BULKY = frozenset("update power log log10 exp sin cos tan sinh cosh tanh arcsinh arctan2".split())


@dataclass(frozen=True)
class GpuKernel(Kernel):
    """A kernel for a thread on each row, with the facts from which its driver and its launches' shapes are chosen.

    `team_source` gives a long row to many threads; it is None where no row can be long. A kernel that `is_flat`
    has no `run_row` but `run_flat`, which deals its rows and its lists' items out to all threads.
    """

    size: int  # see `_size`
    accumulates: bool
    table_bytes: int  # for one item in each of the row's slots for tables
    is_flat: bool = False
    loop_depth: int = 0  # of loops whose lengths differ from row to row
    has_gate: bool = False  # whether `is_busy` tells the rows that pass the cheap cuts before most of the work
    team_source: str | None = field(default=None, repr=False)
    has_independent_items: bool = False  # whether no thread of a team needs what another has found
    is_exact_in_teams: bool = False  # whether a team rounds as one thread does


def flatten_all(body: Body) -> Body:
    """Flattens, but only if no row is left to loop over a list, because teams of threads take only rows."""
    flattened = flatten(body)
    return flattened if flattened.flats and longest_list(loops.merge(flattened.statements)) is s.ZERO else body


PASSES: tuple[Pass, ...] = (
    unpack,
    flatten_all,
    roll_shifts,
    roll_regions,
    reroll,
    pool,
    factor,
    merge,
    remember,
    postpone,
    tabulate,
)


def _gate(statement: Expr) -> Expr:
    """A cheap condition without which a row has little to do."""
    total = cost_of(walk([statement]))
    small = total // tuning.GATE_SHARE

    def gate(part: Expr) -> Expr:
        if part.op == "seq":
            return s.either(*[gate(each) for each in part.args if cost_of(walk([each])) > small] or [s.TRUE])
        if part.op != "if":
            return s.TRUE
        needed = list(walk(part.args[:1]))
        is_cheap = cost_of(needed) <= small and not any(x.args and x.op in ARRAYS for x in needed)
        return s.both(part.args[0], gate(part.args[1])) if is_cheap else s.TRUE

    return gate(statement) if total >= tuning.LEAST_GATED_COST else s.TRUE


def _size(interface: Interface, renderers: Iterable[Renderer]) -> int:
    """The arguments, values and statements of one thread's work."""
    generator = tuning.RANDOM_GENERATOR if interface.draws_random else 0
    generator += tuning.VECTORS if interface.has_vectors else 0
    return len(interface.arguments) + sum(renderer.size for renderer in renderers) + generator


def _interface(body: Body) -> Interface:
    """One that calls the bulky functions which a large kernel uses often."""
    parts = list(walk([*body.statements, *[statement for flat in body.flats for statement in flat.statements]]))
    uses = Counter(part.op for part in parts if part.op in _BULKY and len(parts) > tuning.LARGEST_INLINED)
    called = {op for op, count in uses.items() if count >= tuning.FEWEST_CALLS}
    if sum(part.op == "update" and part.attr[0] != "set" for part in parts) > tuning.MOST_INLINED_UPDATES:
        called.add("update")
    return Interface(called)


def _function(signature: str, renderer: Renderer) -> str:
    return f"FN {signature} {{\n{renderer.text()}\n}}"


def _value(signature: str, renderer: Renderer, value: Expr) -> str:
    renderer.block(value)
    renderer.line(f"return {renderer.name(value)};")
    return _function(signature, renderer)


def build_kernel(body: Body) -> GpuKernel:
    body = run_passes(PASSES, body)
    (statement,) = body.statements
    longest, gate = longest_list(statement), _gate(statement)
    accumulates = any(x.op == "update" and x.attr[0] != "set" for x in walk([statement]))
    if body.flats or (longest is s.ZERO and gate is s.TRUE and accumulates):
        return _flat_kernel(body)
    return _row_kernel(body, longest, gate)


def _row_kernel(body: Body, longest: Expr, gate: Expr) -> GpuKernel:
    interface = _interface(body)
    row = WarpRenderer(interface, body.limit)
    test, measure = Renderer(interface, body.limit), Renderer(interface, body.limit)
    row.block(*body.statements)
    functions = [
        _value("bool is_tidy(const State& s, const i64 row)", test, body.is_tidy),
        _value("i64 longest_list(const State& s, const i64 row)", measure, longest),
        _function("void run_row(const State& s, const i64 row)", row),
    ]
    if gate is not s.TRUE:
        is_busy = _value("bool is_busy(const State& s, const i64 row)", WarpRenderer(interface, body.limit), gate)
        functions.append(f"#define HAS_GATE\n{is_busy}")
    team_source, independent, is_exact = None, False, False
    if longest.op != "const" and not interface.externs:
        team = TeamRenderer(interface, body.limit)
        team.block(*body.statements)
        independent, is_exact = not team.communicates, team.is_exact
        team_source = (
            f"template <class Team>\n{_function('void run_row(const State& s, const i64 row, Team& team)', team)}\n"
        )
    return GpuKernel(
        **vars(interface.kernel(functions)),
        size=_size(interface, [row, test, measure]),
        accumulates=bool(interface.accumulators),
        table_bytes=sum(row.slots),
        loop_depth=row.deepest_loop,
        has_gate=gate is not s.TRUE,
        team_source=team_source,
        has_independent_items=independent,
        is_exact_in_teams=is_exact,
    )


def _flat_kernel(body: Body) -> GpuKernel:
    """Where no row loops over a list, the items and the rows are each dealt out to all threads."""
    interface = _interface(body)
    dealer, parts = Renderer(interface), [WarpRenderer(interface, body.limit)]
    structures = [parts[0].in_two_steps("Row", body.statements[0], body.is_tidy)]
    dealer.line("deal<Row>(s, s.context.begin, s.context.end, s.context.stretch);")
    for k, flat in enumerate(body.flats):
        parts.append(WarpRenderer(interface, *flat.limits))
        structures.append(parts[-1].in_two_steps(f"Item{k}", flat.statements[0]))
        arguments = map(dealer.name, [body.packed[flat.length], body.limit, *flat.limits])
        dealer.line(f"deal_items<Item{k}>(s, {', '.join(arguments)});")
    return GpuKernel(
        **vars(interface.kernel([*structures, _function("void run_flat(const State& s)", dealer)])),
        size=_size(interface, parts),
        accumulates=bool(interface.accumulators),
        table_bytes=max(sum(part.slots) for part in parts),
        is_flat=True,
    )
