"""Reads the tables of coffea's tools, through their private names."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import awkward as ak
import numpy as np

from distrag.trace.libraries.lookups.call import Lookup, LookupTable, lookup_for
from distrag.trace.libraries.lookups.grids import CertifiedBlocks, FormulaGrid, FunctionGrid, NumberGrid
from distrag.trace.libraries.lookups.jet_tables import FileColumn, JetBins, JetFunction, JetScaleFactors, JetUncertainty

LUMI = "coffea.lumi_tools.lumi_tools"


def _axes(tool: Any) -> list[np.ndarray]:
    is_single = isinstance(tool._axes, np.ndarray) and getattr(tool, "_dimension", None) == 1
    return [tool._axes] if is_single else [np.asarray(edges) for edges in tool._axes]


def _number_grid(tool: Any, **_: Any) -> NumberGrid:
    return NumberGrid(_axes(tool), tool._values)


def _function_grid(tool: Any, **_: Any) -> FunctionGrid:
    functions = tuple(compiled.py_func.__code__ for compiled in tool._values.flat)
    return FunctionGrid(_axes(tool), tool._values.shape, functions, tool._feval_dim)


def _formula_grid(tool: Any, ignore_missing: bool = False, **_: Any) -> FormulaGrid:
    return FormulaGrid(_axes(tool), tool._mapping, tuple(tool._formulas), tool._feval_dim, bool(ignore_missing))


def _column(numbers: ak.Array) -> FileColumn:
    layout = numbers.layout.to_ListOffsetArray64(True)
    offsets = layout.offsets.data
    return FileColumn(offsets, layout.content.to_backend_array()[: offsets[-1]])


def _jet_bins(tool: Any) -> JetBins:
    outer, *inner = (tool._bins[name] for name in tool._dim_order)
    return JetBins(outer, inner)


def _jet_function(tool: Any, **_: Any) -> JetFunction:
    variables = [
        (tool._eval_args[name], _column(tool._eval_clamp_mins[name]), _column(tool._eval_clamp_maxs[name]))
        for name in tool._eval_vars
    ]
    return JetFunction(_jet_bins(tool), tool._formula.__code__, list(map(_column, tool._params)), variables)


def _jet_scale_factors(tool: Any, **_: Any) -> JetScaleFactors:
    return JetScaleFactors(_jet_bins(tool), list(map(_column, tool._params)))


def _jet_uncertainty(tool: Any, **_: Any) -> JetUncertainty:
    ups, downs = (np.array([curve.y for curve in curves]) for curves in (tool._eval_ups, tool._eval_downs))
    return JetUncertainty(_jet_bins(tool).outer, tool._eval_args[tool._eval_vars[0]], tool._eval_knots, ups, downs)


_READERS: dict[str, Callable[..., LookupTable]] = {
    "dense_lookup": _number_grid,
    "dense_evaluated_lookup": _function_grid,
    "dense_mapped_lookup": _formula_grid,
    "jme_standard_function": _jet_function,
    "jersf_lookup": _jet_scale_factors,
    "jec_uncertainty_lookup": _jet_uncertainty,
}


def defined_in(function: Any) -> str:
    """The module of a function's own code. A wrapper may bear the name of another."""
    return str(getattr(function, "__globals__", {}).get("__name__"))


def _bare(kind: type, state: Mapping[str, Any]) -> Any:
    """A tool of coffea's own class. What a subclass does to the arguments has been done by now."""
    tool: Any = object.__new__(kind)
    vars(tool).update(state)
    return tool


def of_lookup(tool: Any, options: Mapping[str, Any]) -> Lookup | None:
    """None for a lookup that evaluates in a way of its own."""
    module, *others = {defined_in(getattr(tool, x)) for x in ("_evaluate", "_lookup", "_compile") if hasattr(tool, x)}
    package, _, name = module.rpartition(".")
    if others or package != "coffea.lookup_tools" or name not in _READERS:
        return None
    # Graphs leave a Delayed of the tool on it, which is not worth a copy.
    state = {key: x for key, x in vars(tool).items() if key.startswith("_") and key != "_delayed_corr"}
    call = partial(_bare(getattr(sys.modules[module], name), state), **options)
    return lookup_for(name, call, lambda call: _READERS[name](call.func, **call.keywords))


def _certified_blocks(mask: Any) -> CertifiedBlocks:
    borders = tuple(np.asarray(each, np.uint32).tobytes() for each in mask._masks.values())
    return CertifiedBlocks(np.array(list(mask._masks), np.uint32), borders)


def of_lumi_mask(mask: Any) -> Lookup:
    return lookup_for("LumiMask", _bare(sys.modules[LUMI].LumiMask, {"_masks": mask._masks}), _certified_blocks)
