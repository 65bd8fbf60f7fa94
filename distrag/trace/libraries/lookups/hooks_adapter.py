"""Where coffea's tools are handed stand-ins and tracers, by their private names."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any

import awkward as ak

from distrag.patches import AFTER_FUSE, TRACING, Patch
from distrag.trace.libraries.coffea_adapter import PHYSLITE, traced_list_starts
from distrag.trace.libraries.lookups.call import Lookup
from distrag.trace.libraries.lookups.crystal_ball import CrystalBall
from distrag.trace.libraries.lookups.draws import traced_draws
from distrag.trace.libraries.lookups.factory_adapter import (
    JETS,
    building_energy,
    building_jets,
    smearing,
    traced_rewrap,
)
from distrag.trace.libraries.lookups.tools_adapter import LUMI, of_lookup, of_lumi_mask
from distrag.trace.source import typetracer_of
from distrag.trace.standins.awkward_adapter import DeferredArray
from distrag.trace.standins.base import applied
from distrag.trace.standins.numeric import as_numpy
from distrag.trace.table import is_number
from distrag.trace.tracer import Tracer

_BALL = "coffea.lookup_tools.doublecrystalball"
_CORRECTIONS = "coffea.lookup_tools.correctionlib_wrapper"
_MUONS = "coffea.lookup_tools.rochester_lookup"


def _in_users_order(caller: Any, arrays: tuple[Any, ...]) -> list[Any]:
    """A lookup's arguments. coffea's `caller` keeps those that are no arrays."""
    placed = dict(zip(caller.__arg_indices__, (*arrays, *caller.__non_array_args__), strict=True))
    return [placed[k] for k in sorted(placed)]


def _looking_up(kind: type, original: Callable[..., Any]) -> Callable[..., Any]:
    """Calls on Awkward arrays and in graphs both reach a lookup through this one function."""

    @wraps(original)
    def call(self: Any, tool: Any, *arrays: Any) -> Any:
        if any(isinstance(x, kind) for x in arrays):
            if type(tool) is getattr(sys.modules.get(_CORRECTIONS), "correctionlib_wrapper", None):
                return tool._corr.evaluate(*_in_users_order(self, arrays))
            if all(map(is_number, self.__non_array_args__)) and (lookup := of_lookup(tool, self.kwargs)):
                return applied(lookup, *_in_users_order(self, arrays))
        return original(self, tool, *arrays)

    return call


def _masking(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def call(self: Any, runs: Any, lumis: Any) -> Any:
        if isinstance(runs, ak.Array) and any(isinstance(x, DeferredArray) for x in (runs, lumis)):
            return applied(of_lumi_mask(self), runs, lumis)
        return original(self, runs, lumis)

    return call


def _eager_quantiles(*arrays: ak.Array) -> ak.Array:
    real = map(ak.typetracer.length_zero_if_typetracer, arrays)
    found = ak.Array(sys.modules[_BALL].doublecrystalball.ppf(*real))
    return typetracer_of(found) if ak.backend(*arrays) == "typetracer" else found


_QUANTILES = Lookup("doublecrystalball.ppf", _eager_quantiles, CrystalBall())


def _taking_quantiles(_: None) -> Callable[..., Any]:
    """For the call that Rochester corrections make, with an array for the probability and each parameter."""

    def ppf(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_flat = [isinstance(x, DeferredArray) and x._node.meta.is_flat for x in args]
        if is_flat == [True] * 7 and not kwargs:
            return as_numpy(applied(_QUANTILES, *args))
        return super(sys.modules[_BALL].doublecrystalball_gen, self).ppf(*args, **kwargs)

    return ppf


def _lookup_patches(kind: type) -> Iterator[Patch]:
    if base := sys.modules.get("coffea.lookup_tools.lookup_base"):
        yield base._LookupXformFn, "__call__", partial(_looking_up, kind)


TRACING.wraps("coffea's lookups take traced values.")(partial(_lookup_patches, Tracer))


@AFTER_FUSE.wraps("coffea's lookups, luminosity masks, factories and Rochester corrections take stand-ins.")
def _patches() -> Iterator[Patch]:
    yield from _lookup_patches(DeferredArray)
    if lumi := sys.modules.get(LUMI):
        yield lumi.LumiMask, "__call__", _masking
    if jets := sys.modules.get(JETS):
        yield jets.CorrectedJetsFactory, "build", building_jets
    if energy := sys.modules.get("coffea.jetmet_tools.CorrectedMETFactory"):
        yield energy.CorrectedMETFactory, "_build_legacy", building_energy
        yield energy.CorrectedMETFactory, "_build_type1", building_energy
    if ball := sys.modules.get(_BALL):
        yield ball.doublecrystalball_gen, "ppf", _taking_quantiles


def for_tracers(function: Any) -> Callable[..., Any] | None:
    """What to trace in place of a function that coffea has put into a graph, where no patch reaches."""
    name = getattr(function, "__module__", None), getattr(function, "__qualname__", None)
    if name == (LUMI, "LumiMask.__call__.<locals>.apply"):
        return partial(applied, of_lumi_mask(inspect.getclosurevars(function).nonlocals["self"]))
    if name == (_MUONS, "rochester_lookup._kExtra.<locals>.apply"):
        return partial(applied, _QUANTILES)
    if name == (PHYSLITE, "_get_target_offsets"):
        return traced_list_starts(function)
    if name == (JETS, "rand_gauss"):
        return partial(traced_draws, function)
    if name == (JETS, "jer_smear"):
        return smearing(function)
    if name[0] == JETS and type(function).__name__ == "_AwkwardRewrapFn":
        return traced_rewrap
    return None
