"""Draws numbers for arrays that are traced, deferred or in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from distrag.randomness.lowering import Drawing, Sampling
from distrag.runtime.fused import fuse
from distrag.trace.standins.base import applied, current, has_stand_ins
from distrag.trace.tracer import trace_among


def draw(sampling: Sampling, like: Any, span: Any, parameters: Sequence[Any]) -> Any:
    """`span` is None, or an array of the number of the first row and of how many there must be, or -1 for any.

    An array in memory is its own source, and gets a kernel of its own.
    """
    function, args = Drawing(sampling), (like, span, *parameters)
    if trace_among(args) or (has_stand_ins(args) and current() is not None):
        return applied(function, *args)
    return fuse(applied, fallback="ignore")(function, *args)
