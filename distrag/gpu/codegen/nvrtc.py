"""Compiles for a GPU. This needs no GPU and no driver."""

from __future__ import annotations

from collections.abc import Sequence

from cuda.core import Linker, LinkerOptions, ObjectCode, Program, ProgramOptions

from distrag.compiler.kernel import Extern


def compile_source(source: str, architecture: str, target: str) -> bytes:
    """`target` is "ltoir", to be linked, or "cubin"."""
    linked = {"relocatable_device_code": True, "link_time_optimization": True} if target == "ltoir" else {}
    options = ProgramOptions(arch=architecture, std="c++17", disable_warnings=True, **linked)
    return bytes(Program(source, "c++", options=options).compile(target).code)


def compile_module(source: str, architecture: str, externs: Sequence[Extern] = ()) -> bytes:
    """A cubin, with the functions that other compilers built linked in."""
    if not externs:
        return compile_source(source, architecture, "cubin")
    parts = [compile_source(source, architecture, "ltoir"), *[extern.for_gpu(architecture) for extern in externs]]
    options = LinkerOptions(arch=architecture, link_time_optimization=True)
    return bytes(Linker(*map(ObjectCode.from_ltoir, parts), options=options).link("cubin").code)
