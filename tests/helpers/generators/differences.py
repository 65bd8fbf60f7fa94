"""How two results or errors differ."""

import cmath

import awkward as ak
import numpy as np

# Relative tolerances. Sums lose a few digits to cancellation.
FLOAT32, FLOAT64 = 1e-4, 1e-12


def difference(want, got, tolerance=FLOAT64):
    """None if these results or errors are the same."""
    for name, result in (("the answer", got), ("eager Awkward's answer", want)):
        if isinstance(result, ak.Array) and ak.validity_error(result):
            return f"{name} has an invalid layout: {ak.validity_error(result)}"
    if isinstance(want, Exception) or isinstance(got, Exception):
        return None if type(want) is type(got) else f"{brief(got)}, not {brief(want)}"
    if type_of(want) != type_of(got):
        return f"type {type_of(got)}, not {type_of(want)}"
    tolerance = FLOAT32 if "float32" in type_of(want) else tolerance
    return None if _close(ak.to_list(want), ak.to_list(got), tolerance) else f"{brief(got)}, not {brief(want)}"


def type_of(result):
    if isinstance(result, (ak.Array, ak.Record)):
        return str(result.type)
    return (
        np.asarray(result).dtype.name
        if isinstance(result, (int, float, np.generic)) or getattr(result, "shape", 0) == ()
        else type(result).__name__
    )


def brief(result):
    if isinstance(result, Exception):
        return f"{type(result).__name__}({' '.join(str(result).split())[:160]})"
    return str(ak.to_list(result))[:240]


def _close(a, b, tolerance):
    if isinstance(a, (dict, list, tuple)):
        keys = a if isinstance(a, dict) else range(len(a))
        return type(a) is type(b) and len(a) == len(b) and all(_close(a[k], b[k], tolerance) for k in keys)
    if isinstance(a, (float, complex)) and isinstance(b, (float, complex)):
        return cmath.isclose(a, b, rel_tol=tolerance, abs_tol=tolerance / 10) or (a != a and b != b)
    return type(a) is type(b) and a == b
