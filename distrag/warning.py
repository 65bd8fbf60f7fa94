"""Warnings that name the user's own line, however many libraries lie between."""

from __future__ import annotations

import sys
import warnings

# A line of these tells the user nothing.
LIBRARIES = sys.stdlib_module_names.union(
    "distrag awkward numpy vector hist boost_histogram correctionlib xgboost coffea numba uproot".split(),
    "dask distributed dask_awkward dask_histogram toolz".split(),
)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """In a worker's task, it reaches the client."""
    if _is_in_task():
        sys.modules["distributed"].warn(message, category)
        return
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in LIBRARIES:
        frame = frame.f_back
    # Not `warnings.warn`: after a failed import, dask-cuda's import hook leaves one that shifts its stack level.
    module, shown = str(frame.f_globals.get("__name__")), frame.f_globals.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, category, frame.f_code.co_filename, frame.f_lineno, module, shown)


def _is_in_task() -> bool:
    try:
        sys.modules["distributed"].get_worker()
    except (KeyError, AttributeError, ValueError):  # not imported, half imported, or no worker
        return False
    return True
