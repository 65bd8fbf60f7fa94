"""Warnings that name the user's own line, however many libraries lie between."""

from __future__ import annotations

import sys
import warnings

from distrag.callers import current_worker, outside_libraries


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """In a worker's task, it reaches the client."""
    if current_worker() is not None:
        sys.modules["distributed"].warn(message, category)
        return
    frame = outside_libraries(sys._getframe(1))
    # Not `warnings.warn`: after a failed import, dask-cuda's import hook leaves one that shifts its stack level.
    module, shown = str(frame.f_globals.get("__name__")), frame.f_globals.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, category, frame.f_code.co_filename, frame.f_lineno, module, shown)
