"""The GPU's translation units, and NVRTC to compile them. This needs no GPU and no driver."""

from __future__ import annotations

from functools import cache
from importlib.resources import files

from cuda.core import Program, ProgramOptions

from distrag.compiler.kernel import prelude
from distrag.compiler.program import Kernel

# A kernel's parameters may take 4 kB, of which cuda.compute needs some for itself.
LARGEST_STATE = 3072
BLOCK, GRID = 256, 0
SHARED_WORDS = 2048
_MOST_INLINED_LINES = 0
_SORTED_ROWS = (0, 0, 128, 512)  # by the depth of the loops


@cache
def _part(name: str) -> str:
    return files("distrag.gpu").joinpath(name).read_text()


def sorted_rows(kernel: Kernel) -> int:
    """How many rows a warp orders by length before it starts. More even out the work, fewer keep to the cache."""
    return _SORTED_ROWS[min(kernel.loop_depth, len(_SORTED_ROWS) - 1)]


def _start(kernel: Kernel, **macros: int) -> str:
    macros.update(BLOCK=BLOCK, STATE_IN_MEMORY=kernel.state_bytes > LARGEST_STATE)
    return "".join(f"#define {name} {value:d}\n" for name, value in macros.items()) + prelude() + kernel.source


def rows_source(kernel: Kernel) -> str:
    macros = {"ACCUMULATES": kernel.accumulates, "SHARED_WORDS": SHARED_WORDS, "SORTED_ROWS": sorted_rows(kernel)}
    inlined = kernel.loop_depth < 2 and kernel.source.count("\n") <= _MOST_INLINED_LINES
    return _start(kernel, INLINED=inlined, **macros) + _part("rows.cuh")


def teams_source(kernel: Kernel, team: int) -> str:
    """`team` is the number of threads for each row, or GRID."""
    assert kernel.team_source is not None
    return _start(kernel, TEAM=team) + _part("teams.cuh") + kernel.team_source


def cells_source() -> str:
    return prelude() + _part("cells.cuh")


def compile_source(source: str, architecture: str, target: str) -> bytes:
    """`target` is "ltoir", for cuda.compute to link, or "cubin"."""
    linked = {"relocatable_device_code": True, "link_time_optimization": True} if target == "ltoir" else {}
    options = ProgramOptions(arch=architecture, std="c++17", disable_warnings=True, **linked)
    return bytes(Program(source, "c++", options=options).compile(target).code)
