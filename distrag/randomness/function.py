"""`random`: checks the arguments, and chooses the way for their kind of array."""

from __future__ import annotations

import hashlib
import numbers
from typing import Any

import awkward as ak
import numpy as np

from distrag.columns.awkward_adapter import attrs_of
from distrag.columns.lazy import is_lazy, is_lazy_array
from distrag.randomness.distributions import DISTRIBUTIONS
from distrag.randomness.drawing import draw
from distrag.randomness.lowering import Sampling, result_type
from distrag.runtime.chunks import sees_a_chunk
from distrag.trace.libraries.coffea_standins_adapter import place_in_file
from distrag.trace.standins.base import StandIn
from distrag.trace.standins.numeric import as_numpy
from distrag.trace.table import is_number
from distrag.trace.tracer import ScalarTracer, Symbolic


def random(like: Any, distribution: str, *, seed: int, **parameters: Any) -> Any:
    """One random number for each number, string or record of `like`, in its lists and with its missing values.

    The distributions are NumPy's "uniform" (low, high), "normal" (loc, scale), "exponential" (scale) and
    "poisson" (lam). A parameter is a number, or an array that broadcasts to `like`. A number depends only on the
    seed, its row's place in the source before any mask, and its place in the row; so give each use its own seed.
    """
    if not isinstance(distribution, str) or distribution not in DISTRIBUTIONS:
        raise ValueError(f"the distribution must be one of {', '.join(map(repr, DISTRIBUTIONS))}, not {distribution!r}")
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral):
        raise TypeError(f"the seed must be an integer, not {type(seed).__name__}")
    if not 0 <= int(seed) < 2**64:
        raise ValueError(f"the seed must be from 0 to 2**64 - 1, not {seed}")
    sampling, values = Sampling(distribution, int(seed)), _checked(distribution, parameters, like)
    if is_lazy_array(like):
        from distrag.graphs.randomness.layers import draw_lazily  # noqa: PLC0415 (it needs dask-awkward)

        return draw_lazily(sampling, like, values)
    if not isinstance(like, (ak.Array, np.ndarray)) or not like.ndim:
        raise TypeError(f"`like` must be an Awkward, dask-awkward or NumPy array, not {type(like).__name__}")
    span = _span_in_file(like)
    if span is None and sees_a_chunk():
        raise RuntimeError(
            "distrag.random would give every partition the same numbers inside map_partitions; "
            "call it on the collection, and pass its result to the function"
        )
    if isinstance(like, np.ndarray):
        result = draw(sampling, ak.Array(like), None, values)
        return result if isinstance(result, Symbolic) else as_numpy(result) if like.ndim == 1 else ak.to_numpy(result)
    if not isinstance(like, Symbolic) and ak.backend(like) == "typetracer":
        return result_type(distribution, like, *[x for x in values if isinstance(x, ak.Array)])
    return draw(sampling, like, span, values)


def _span_in_file(like: Any) -> ak.Array | None:
    """For a chunk of NanoEvents or of `run`. Each tree's entries are numbered from a start of their own."""
    names = attrs_of(like).keys() if isinstance(like, ak.Array) and not isinstance(like, Symbolic) else ()
    if "@events_factory" in names:
        uuid, tree, first = place_in_file(like.attrs["@events_factory"])
    elif "@metadata" in names:
        uuid, tree, first = (like.attrs["@metadata"][key] for key in ("fileuuid", "treename", "entrystart"))
    else:
        return None
    identity = f"{uuid} {str(tree).strip('/').partition(';')[0]}"
    start = int.from_bytes(hashlib.blake2b(identity.encode(), digest_size=8).digest(), "little") >> 2
    return ak.Array(np.array([start + first, -1]), backend=ak.backend(like))


def _checked(distribution: str, given: dict[str, Any], like: Any) -> list[Any]:
    """All the parameters, in order. Numbers are checked now, and arrays by the kernel."""
    known = DISTRIBUTIONS[distribution]
    if unknown := given.keys() - known.defaults.keys():
        raise TypeError(f"{distribution!r} has no parameter {min(unknown)!r}; it takes {' and '.join(known.defaults)}")
    in_a_graph = is_lazy_array(like)
    values = []
    for name, x in {**known.defaults, **given}.items():
        if isinstance(x, StandIn):
            pass
        elif isinstance(x, (numbers.Real, np.bool_)) or (isinstance(x, np.ndarray) and is_number(x)):
            x = np.float64(x)
        elif not (is_lazy(x) if in_a_graph else isinstance(x, (ak.Array, np.ndarray, ScalarTracer))):
            wanted = "a dask-awkward" if in_a_graph else "an Awkward or NumPy"
            raise TypeError(f"{name} must be a real number or, as `like` is, {wanted} array, not {type(x).__name__}")
        values.append(x)
    with np.errstate(all="ignore"):
        for rule in known.rules if all(type(x) is np.float64 for x in values) else ():
            if rule.is_broken(*values):
                raise rule.failure.error(rule.failure.message)
    return values
