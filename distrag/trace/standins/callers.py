"""Reads from a caller's bytecode what it does with a call's result, where NumPy has no hook that would tell.

So `ak.to_numpy` gives a stand-in where its result goes straight into a method that is known to take one.
Code that is not recognised gets the real array, at the cost of a pause.
"""

from __future__ import annotations

import dis
import sys
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

import awkward as ak

from distrag.trace.standins.base import INSTEAD_OF_A_PAUSE, current
from distrag.trace.standins.numeric import as_numpy

_OWN_PACKAGES = ("distrag", "awkward")
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
# Of histograms, of coffea's `PackedSelection` and `Weights`, and of corrections.
_METHODS_FOR_STAND_INS = ("fill", "add", "evaluate")


def caller() -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None and str(frame.f_globals.get("__name__")).partition(".")[0] in _OWN_PACKAGES:
        frame = frame.f_back
    return frame


def _offsets(steps: list[dis.Instruction], k: int) -> range:
    """Those that a frame may show while it runs this step."""
    return range(steps[k].offset, steps[k + 1].offset)


def _returns_at_once(steps: list[dis.Instruction]) -> bool:
    """Whether these steps start by returning the value on the stack, maybe by way of a variable."""
    names = [step.opname.removesuffix("_BORROW") for step in steps]
    if names == ["STORE_FAST", "LOAD_FAST", "RETURN_VALUE"]:
        return bool(steps[0].argval == steps[1].argval)
    if names[:2] == ["STORE_FAST_LOAD_FAST", "RETURN_VALUE"]:
        return len(set(steps[0].argval)) == 1
    return names[:1] == ["RETURN_VALUE"]


@lru_cache(maxsize=1024)
def returned_calls(code: CodeType) -> frozenset[int]:
    """The offsets of the calls whose result is returned at once."""
    steps = list(dis.get_instructions(code))
    return frozenset(x for k in range(len(steps)) if _returns_at_once(steps[k + 1 : k + 4]) for x in _offsets(steps, k))


def _start(step: dis.Instruction) -> tuple[int, int]:
    """Its place in the source. Python may be told to keep no columns."""
    return (step.positions.lineno or 0, step.positions.col_offset or 0) if step.positions else (0, 0)


def _end(step: dis.Instruction) -> tuple[int, int]:
    return (step.positions.end_lineno or 0, step.positions.end_col_offset or 0) if step.positions else (0, 0)


@lru_cache(maxsize=1024)
def _calls_for_stand_ins(code: CodeType) -> frozenset[int]:
    """The offsets of the outermost calls in the arguments of a method that takes stand-ins."""
    steps, found = list(dis.get_instructions(code)), set[int]()
    for first, method in enumerate(steps):
        if method.opname not in ("LOAD_ATTR", "LOAD_METHOD") or method.argval not in _METHODS_FOR_STAND_INS:
            continue
        outermost: list[int] = []
        for k in (k for k in range(first, len(steps)) if steps[k].opname in _CALLS):
            if _start(steps[k]) < _end(method):  # the method's own call
                found.update(x for each in outermost for x in _offsets(steps, each))
                break
            outermost = [*[each for each in outermost if _start(steps[each]) < _start(steps[k])], k]
    return frozenset(found)


def _instead_of_a_pause(stand_in: Any, converter: Any) -> Any:
    meta = stand_in._node.meta
    if converter is not ak.to_numpy or stand_in._recording is not current() or not meta.is_flat or meta.obstacle:
        return NotImplemented
    frame = caller()
    while frame is not None and frame.f_lasti in returned_calls(frame.f_code):
        frame = frame.f_back
    is_awaited = frame is not None and frame.f_lasti in _calls_for_stand_ins(frame.f_code)
    return as_numpy(stand_in) if is_awaited else NotImplemented


INSTEAD_OF_A_PAUSE.append(_instead_of_a_pause)
