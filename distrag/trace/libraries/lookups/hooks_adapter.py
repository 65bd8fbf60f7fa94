"""Where coffea's tools are handed stand-ins and tracers, by their private names."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any

import awkward as ak

from distrag.patches import AFTER_FUSE, TRACING, Patch
from distrag.trace.libraries.lookups.call import applied
from distrag.trace.libraries.lookups.tools_adapter import of_lookup, of_lumi_mask
from distrag.trace.standins.awkward_adapter import DeferredArray
from distrag.trace.table import is_number
from distrag.trace.tracer import Tracer

_LUMI = "coffea.lumi_tools.lumi_tools"


def _looking_up(kind: type, original: Callable[..., Any]) -> Callable[..., Any]:
    """Calls on Awkward arrays and in graphs both reach a lookup through this one function."""

    @wraps(original)
    def call(self: Any, tool: Any, *arrays: Any) -> Any:
        numbers = self.__non_array_args__
        is_ours = any(isinstance(x, kind) for x in arrays) and all(map(is_number, numbers))
        lookup = of_lookup(tool, self.kwargs) if is_ours else None
        if lookup is None:
            return original(self, tool, *arrays)
        placed = dict(zip(self.__arg_indices__, (*arrays, *numbers), strict=True))
        return applied(lookup, *[placed[k] for k in sorted(placed)])

    return call


def _masking(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def call(self: Any, runs: Any, lumis: Any) -> Any:
        if isinstance(runs, ak.Array) and any(isinstance(x, DeferredArray) for x in (runs, lumis)):
            return applied(of_lumi_mask(self), runs, lumis)
        return original(self, runs, lumis)

    return call


def _lookup_patches(kind: type) -> Iterator[Patch]:
    if base := sys.modules.get("coffea.lookup_tools.lookup_base"):
        yield base._LookupXformFn, "__call__", partial(_looking_up, kind)


TRACING.wraps("coffea's lookups take traced values.")(partial(_lookup_patches, Tracer))


@AFTER_FUSE.wraps("coffea's lookups and luminosity masks take stand-ins.")
def _patches() -> Iterator[Patch]:
    yield from _lookup_patches(DeferredArray)
    if lumi := sys.modules.get(_LUMI):
        yield lumi.LumiMask, "__call__", _masking


def for_tracers(function: Any) -> Callable[..., Any] | None:
    """What to trace in place of a function that one of coffea's tools has put into a graph, where no patch reaches."""
    name = getattr(function, "__module__", None), getattr(function, "__qualname__", None)
    if name == (_LUMI, "LumiMask.__call__.<locals>.apply"):
        return partial(applied, of_lumi_mask(inspect.getclosurevars(function).nonlocals["self"]))
    return None
