"""Runs the passes that turn the statements of one launch into a kernel."""

from __future__ import annotations

from functools import cache
from importlib.resources import files

from distrag.compiler import loops
from distrag.compiler.expr import Expr
from distrag.compiler.pool import pool
from distrag.compiler.program import Kernel
from distrag.compiler.render import Interface, Renderer
from distrag.compiler.reroll import reroll
from distrag.compiler.tabulate import tabulate
from distrag.compiler.teams import TeamRenderer, longest_list


@cache
def header(name: str) -> str:
    return files("distrag.compiler").joinpath(name).read_text()


def prelude() -> str:
    """What precedes a kernel's source on either device."""
    return header("operations.h") + header("host_math.h") + header("prelude.h")


def build_kernel(statements: list[Expr]) -> Kernel:
    """All statements start with the same loop over rows."""
    rows = statements[0].args[2] if len({statement.args[2] for statement in statements}) == 1 else statements[0].args[1]
    body = tabulate(loops.merge(reroll(pool([statement.args[-1] for statement in statements]))), rows)
    interface = Interface()

    row = Renderer(interface, rows)
    row.block(body)
    functions = [f"FN void run_row(const State& s, const i64 row) {{\n{row.text()}\n}}"]

    longest = longest_list(body)
    measure = Renderer(interface, rows)
    measure.block(longest)
    measure.line(f"return {measure.name(longest)};")
    functions.append(f"FN i64 longest_list(const State& s, const i64 row) {{\n{measure.text()}\n}}")

    team_source, independent = None, False
    if longest.op != "const" and not interface.externs:
        team = TeamRenderer(interface, rows)
        team.render(body)
        independent = not team.communicates
        team_source = (
            f"template <class Team>\nFN void run_row(const State& s, const i64 row, Team& team) {{\n{team.text()}\n}}\n"
        )
    source = "\n\n".join([interface.declaration(), *functions]) + "\n"
    if "op::random" in source:  # other kernels need not compile the generator
        source = header("random.h") + source
    needs = row.uses_scratch, bool(interface.accumulators), row.deepest_loop, independent
    return Kernel(source, team_source, tuple(interface.arguments), tuple(interface.externs), *needs)
