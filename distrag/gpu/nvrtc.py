"""The GPU's translation units, and NVRTC to compile them. This needs no GPU and no driver."""

from __future__ import annotations

from functools import cache
from importlib.resources import files

from cuda.core import Program, ProgramOptions

from distrag.compiler.kernel import prelude
from distrag.compiler.program import Kernel

# A kernel's parameters may take 4 kB, of which cuda.compute needs some for itself.
LARGEST_STATE = 3072


@cache
def _part(name: str) -> str:
    return files("distrag.gpu").joinpath(name).read_text()


def rows_source(kernel: Kernel) -> str:
    in_memory = "#define STATE_IN_MEMORY\n" if kernel.state_bytes > LARGEST_STATE else ""
    return in_memory + prelude() + kernel.source + _part("rows.cuh")


def teams_source(kernel: Kernel) -> str:
    assert kernel.team_source is not None
    return prelude() + kernel.source + _part("teams.cuh") + kernel.team_source


def cells_source() -> str:
    return prelude() + _part("cells.cuh")


def compile_source(source: str, architecture: str, target: str) -> bytes:
    """`target` is "ltoir", for cuda.compute to link, or "cubin"."""
    linked = {"relocatable_device_code": True, "link_time_optimization": True} if target == "ltoir" else {}
    options = ProgramOptions(arch=architecture, std="c++17", disable_warnings=True, **linked)
    return bytes(Program(source, "c++", options=options).compile(target).code)
