"""Runs the passes that turn the statements of one launch into a kernel."""

from __future__ import annotations

from dataclasses import replace

from distrag.compiler.emit.headers import header
from distrag.compiler.emit.render import Interface, Renderer
from distrag.compiler.ir import loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, walk
from distrag.compiler.passes.factor import factor
from distrag.compiler.passes.flatten import Flat, flatten
from distrag.compiler.passes.pool import pool
from distrag.compiler.passes.reroll import reroll
from distrag.compiler.passes.tabulate import tabulate
from distrag.compiler.passes.tidy import Tidied
from distrag.compiler.program import Kernel
from distrag.gpu.codegen.teams import TeamRenderer, longest_list
from distrag.gpu.codegen.warps import WarpRenderer


def _function(signature: str, renderer: Renderer) -> str:
    return f"FN {signature} {{\n{renderer.text()}\n}}"


def _value(signature: str, renderer: Renderer, value: Expr) -> str:
    renderer.block(value)
    renderer.line(f"return {renderer.name(value)};")
    return _function(signature, renderer)


def build_kernel(tidied: Tidied, rows: Expr) -> Kernel:
    """The kernel for a thread, or a team of threads, on each row."""
    statements = pool(tidied.statements)
    staying, flats = flatten(statements, tidied.packed)
    # Teams of threads take only rows.
    if flats and longest_list(loops.merge(staying)) is not s.ZERO:
        staying, flats = statements, []
    body = tabulate(loops.merge(factor(reroll(staying))), rows)

    longest = longest_list(body)
    if flats or (longest is s.ZERO and any(x.op == "update" and x.attr[0] != "set" for x in walk([body]))):
        return _flat_kernel(flats, body, tidied.condition, rows)

    interface = Interface()
    row = WarpRenderer(interface, rows)
    row.block(body)
    functions = [
        _value("bool is_tidy(const State& s, const i64 row)", Renderer(interface, rows), tidied.condition),
        _value("i64 longest_list(const State& s, const i64 row)", Renderer(interface, rows), longest),
        _function("void run_row(const State& s, const i64 row)", row),
    ]
    team_source, independent, is_exact = None, False, False
    if longest.op != "const" and not interface.externs:
        team = TeamRenderer(interface, rows)
        team.block(body)
        independent, is_exact = not team.communicates, team.is_exact
        team_source = (
            f"template <class Team>\n{_function('void run_row(const State& s, const i64 row, Team& team)', team)}\n"
        )
    return replace(
        finished(interface, functions),
        team_source=team_source,
        table_bytes=sum(row.slots),
        loop_depth=row.deepest_loop,
        has_independent_items=independent,
        is_exact_in_teams=is_exact,
    )


def _flat_kernel(flats: list[Flat], body: Expr, is_tidy: Expr, rows: Expr) -> Kernel:
    """Where no row loops over a list, the items and the rows are each dealt out to all threads."""
    interface = Interface()
    dealer, parts = Renderer(interface), [WarpRenderer(interface, rows)]
    structures = [parts[0].in_two_steps("Row", body, is_tidy)]
    dealer.line("deal<Row>(s, s.context.begin, s.context.end, s.context.stretch);")
    for k, flat in enumerate(flats):
        limits = flat.length.args[2:]
        parts.append(WarpRenderer(interface, *limits))
        structures.append(parts[-1].in_two_steps(f"Item{k}", loops.merge(reroll(flat.statements))))
        dealer.line(f"deal_items<Item{k}>(s, {', '.join(map(dealer.name, [flat.offsets, rows, *limits]))});")
    kernel = finished(interface, [*structures, _function("void run_flat(const State& s)", dealer)])
    return replace(kernel, table_bytes=max(sum(part.slots) for part in parts), is_flat=True)


def finished(interface: Interface, functions: list[str]) -> Kernel:
    source = "\n\n".join([interface.declaration(), *functions]) + "\n"
    if "op::random" in source:  # other kernels need not compile the generator
        source = header("random.h") + source
    return Kernel(source, tuple(interface.arguments), tuple(interface.externs), bool(interface.accumulators))
