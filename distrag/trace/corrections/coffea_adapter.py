"""The private names that it takes to trace coffea's wrapper around a correction."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

from distrag.trace.patches import Patch
from distrag.trace.tracer import Symbolic

_LOOKUPS, _WRAPPER = "coffea.lookup_tools.lookup_base", "coffea.lookup_tools.correctionlib_wrapper"


def patches() -> Iterator[Patch]:
    """Eager calls and graphs both go through this one function."""
    if _WRAPPER in sys.modules:
        yield sys.modules[_LOOKUPS]._LookupXformFn, "__call__", _unwrapping


def _unwrapping(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def call(self: Any, lookup: Any, *arrays: Any) -> Any:
        is_correction = type(lookup) is sys.modules[_WRAPPER].correctionlib_wrapper
        if not is_correction or not any(isinstance(x, Symbolic) for x in arrays):
            return original(self, lookup, *arrays)
        placed = dict(zip(self.__arg_indices__, (*arrays, *self.__non_array_args__), strict=True))
        return lookup._corr.evaluate(*[placed[k] for k in sorted(placed)])

    return call
