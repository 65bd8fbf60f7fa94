"""Draws numbers for arrays that are traced or in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from distrag.cpu.toolchain import NO_COMPILER
from distrag.randomness.lowering import Sampling, traced
from distrag.runtime.fused import fuse
from distrag.trace.tracer import Symbolic


def draw(sampling: Sampling, like: Any, span: Any, parameters: Sequence[Any]) -> Any:
    """An array in memory is its own source, and gets a kernel of its own."""
    if any(isinstance(x, Symbolic) for x in (like, *parameters)):
        return traced(sampling, like, span, parameters)
    return fuse(_in_kernel, fallback="ignore")(sampling, like, span, list(parameters))


def _in_kernel(sampling: Sampling, like: Any, span: Any, parameters: Sequence[Any]) -> Any:
    if not isinstance(like, Symbolic):
        raise RuntimeError(f"distrag.random runs only in a kernel, and {NO_COMPILER}")
    return traced(sampling, like, span, parameters)
