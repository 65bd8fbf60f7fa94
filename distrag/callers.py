"""Who is calling: which line of the user's, and which worker's task."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

# Their `try` and `with` blocks swallow no error in the data.
TRANSPARENT = frozenset("distrag awkward numpy vector hist boost_histogram correctionlib xgboost".split())
# A line of these tells the user nothing.
LIBRARIES = TRANSPARENT.union(
    "coffea numba uproot dask distributed dask_awkward dask_histogram toolz".split(), sys.stdlib_module_names
)


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def outside_libraries(frame: FrameType) -> FrameType:
    """The user's innermost frame from this one outwards, or the outermost if all are libraries'."""
    while frame.f_back and package_of(frame) in LIBRARIES:
        frame = frame.f_back
    return frame


def current_worker() -> Any:
    """The worker whose task is calling, or None."""
    # Another thread may be halfway through importing distributed.
    get_worker = getattr(sys.modules.get("distributed"), "get_worker", None)
    try:
        return get_worker and get_worker()
    except ValueError:
        return None
