"""What to write in place of a call that has no fused form."""

from __future__ import annotations

from typing import Any

import awkward as ak
import numpy as np

_INSTEAD: dict[Any, str] = {
    ak.enforce_type: "ak.values_astype, ak.fill_none and ak.to_regular fuse",
    ak.transform: "write it with ufuncs, or as a distrag.udf",
    ak.array_equal: "ak.all(a == b) fuses",
    ak.almost_equal: "ak.all(ak.isclose(a, b)) fuses",
    np.histogram: "fill a hist.Hist instead",
    np.average: "ak.mean takes a weight, and fuses",
}


def without_fused_form(function: Any) -> str:
    advice = _INSTEAD.get(function)
    if advice is None and isinstance(function, np.ufunc):
        advice = "a distrag.udf of the same formula fuses"
    elif advice is None and str(getattr(function, "__module__", "")).startswith("awkward.operations.str"):
        advice = "of the string functions, ==, ak.str.is_in and ak.str.length fuse"
    return "it has no fused form" + (f"; {advice}" if advice else "")
