"""Runs the passes that turn the statements of one launch into a kernel."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from importlib.resources import files

from distrag.compiler import loops
from distrag.compiler import scalar as s
from distrag.compiler.expr import Expr
from distrag.compiler.flatten import flatten
from distrag.compiler.pool import pool
from distrag.compiler.program import Kernel
from distrag.compiler.render import Interface, Renderer
from distrag.compiler.reroll import reroll
from distrag.compiler.tabulate import tabulate
from distrag.compiler.teams import TeamRenderer, longest_list
from distrag.compiler.tidy import Tidied
from distrag.compiler.warps import WarpRenderer


@cache
def header(name: str) -> str:
    return files("distrag.compiler").joinpath(name).read_text()


def prelude() -> str:
    """What precedes a kernel's source on either device."""
    return header("operations.h") + header("host_math.h") + header("prelude.h")


def _function(signature: str, renderer: Renderer) -> str:
    return f"FN {signature} {{\n{renderer.text()}\n}}"


def _value(signature: str, renderer: Renderer, value: Expr) -> str:
    renderer.block(value)
    renderer.line(f"return {renderer.name(value)};")
    return _function(signature, renderer)


def build_kernel(tidied: Tidied, rows: Expr) -> Kernel:
    """The kernel for a thread, or a team of threads, on each row."""
    statements, interface = pool(tidied.statements), Interface()
    staying, flats = flatten(statements, tidied.packed)
    # Teams of threads take only rows.
    if flats and longest_list(loops.merge(staying)) is not s.ZERO:
        staying, flats = statements, []
    body = tabulate(loops.merge(reroll(staying)), rows)

    functions = [_value("bool is_tidy(const State& s, const i64 row)", Renderer(interface, rows), tidied.condition)]
    dealer = Renderer(interface)
    for k, flat in enumerate(flats):
        item = Renderer(interface, *flat.length.args[2:])
        item.block_loading_first(loops.merge(reroll(flat.statements)))
        functions.append(_function(f"void run_item{k}(const State& s, const i64 row)", item))
        dealer.line(
            f"deal<run_item{k}>(s, {', '.join(map(dealer.name, [flat.offsets, rows, *flat.length.args[2:]]))});"
        )
    if flats:
        functions.append(_function("void run_items(const State& s)", dealer))

    row = WarpRenderer(interface, rows)
    row.block(body)
    functions.append(_function("void run_row(const State& s, const i64 row)", row))

    longest = longest_list(body)
    functions.append(_value("i64 longest_list(const State& s, const i64 row)", Renderer(interface, rows), longest))

    team_source, independent = None, False
    if longest.op != "const" and not interface.externs:
        team = TeamRenderer(interface, rows)
        team.render(body)
        independent = not team.communicates
        team_source = (
            f"template <class Team>\n{_function('void run_row(const State& s, const i64 row, Team& team)', team)}\n"
        )
    return replace(
        finished(interface, functions),
        team_source=team_source,
        uses_scratch=row.uses_scratch,
        loop_depth=row.deepest_loop,
        has_independent_items=independent,
        is_flat=bool(flats),
    )


def finished(interface: Interface, functions: list[str]) -> Kernel:
    source = "\n\n".join([interface.declaration(), *functions]) + "\n"
    if "op::random" in source:  # other kernels need not compile the generator
        source = header("random.h") + source
    return Kernel(source, tuple(interface.arguments), tuple(interface.externs), bool(interface.accumulators))
