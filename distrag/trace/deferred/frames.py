"""Finds the user's line on the stack, and whether a handler would see an error that is raised now."""

from __future__ import annotations

import dis
import sys
from functools import lru_cache
from types import CodeType, FrameType

from distrag.callers import LIBRARIES, TRANSPARENT, outside_libraries, package_of
from distrag.trace.deferred.nodes import Site

_NOWHERE = "<unknown>", 0
# cloudpickle puts this in the place of the file, as for a processor that a script or a notebook defines.
_PICKLED = "<dynamic-code>"
# For each module, whether its handlers count, and whether it is the user's.
_modules: dict[str | None, tuple[bool, bool]] = {}


def look_up_to(base: FrameType | None) -> tuple[Site, bool]:
    """The innermost line of the user's, and whether any frame inside `base` is under a handler."""
    site, is_handled = None, False
    frame: FrameType | None = sys._getframe(3)  # the nearest are a recording's, and each costs an object
    while frame is not None and frame is not base:
        code = frame.f_code
        has_handlers, is_users = _modules.get(frame.f_globals.get("__name__")) or _classify(frame)
        if has_handlers:
            if site is None and is_users:
                site = _site_of(frame)
            if code.co_exceptiontable and not is_handled:
                is_handled = frame.f_lasti in _handled_offsets(code)
        frame = frame.f_back
    return site or _caller_of(frame), is_handled


def _caller_of(frame: FrameType | None) -> Site:
    """For a library's function that is itself fused."""
    caller = frame and outside_libraries(frame)
    return _NOWHERE if caller is None or package_of(caller) in LIBRARIES else _site_of(caller)


def _site_of(frame: FrameType) -> Site:
    code = frame.f_code
    if code.co_filename == _PICKLED:
        return frame.f_globals.get("__file__") or f"<{code.co_qualname}>", frame.f_lineno
    return code.co_filename, frame.f_lineno


def _classify(frame: FrameType) -> tuple[bool, bool]:
    package = package_of(frame)
    found = _modules[frame.f_globals.get("__name__")] = package not in TRANSPARENT, package not in LIBRARIES
    return found


@lru_cache(maxsize=4096)
def _handled_offsets(code: CodeType) -> frozenset[int]:
    """Those inside a `try` or a `with`. Python's own entries, as around a generator, only clean up and pass on."""
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    targets = {offset: entry.target for entry in entries for offset in range(entry.start, entry.end, 2)}

    def is_handled(offset: int) -> bool:
        target = targets.get(offset)
        return target is not None and (dis.opname[code.co_code[target]] == "PUSH_EXC_INFO" or is_handled(target))

    return frozenset(filter(is_handled, targets))
