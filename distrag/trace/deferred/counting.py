"""Lets a kernel count a mask for the built-in `sum`, which would take its flags one by one.

`sum` tells its argument nothing: it only asks for an iterator. So the caller's instructions must show who is asking.
"""

from __future__ import annotations

import dis
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

import awkward as ak

from distrag.trace.standins.base import StandIn, current

_VARIABLES = frozenset({"LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_DEREF"})
# Any other argument might be an iterator that comes to the mask only later, and changes its items.
_OPERATORS = frozenset({"BINARY_OP", "COMPARE_OP", "UNARY_INVERT"})
_CALLS = frozenset({"PRECALL", "CALL"})
_BUILT_IN_SUM = sum


def count_if_summed(array: StandIn, caller: FrameType) -> Iterator[Any] | None:
    """If the caller is running `sum(array)` on flags: an iterator with the same sum, of the same type."""
    recording, node = array._recording, array._node
    if recording is None or recording is not current() or not node.meta.is_flat or node.meta.item.primitive != "bool":
        return None
    if not _is_summing(caller, array):
        return None
    # The sum of nothing is Python's zero, and not NumPy's.
    return iter([recording.call(ak.count_nonzero, (array,), {})] if recording.length_of(node) else [])


def _is_summing(frame: FrameType, array: StandIn) -> bool:
    argument = _arguments_of_sums(frame.f_code).get(frame.f_lasti)
    if argument is None or frame.f_globals.get("sum", frame.f_builtins.get("sum")) is not _BUILT_IN_SUM:
        return False
    return argument.opname in _OPERATORS or (argument.opname in _VARIABLES and frame.f_locals[argument.argval] is array)


@lru_cache(maxsize=1024)
def _arguments_of_sums(code: CodeType) -> dict[int, dis.Instruction]:
    """By the offset of each call of the global `sum` with one argument, the instruction that gives that argument."""
    instructions, found = list(dis.get_instructions(code)), {}
    for k, each in enumerate(instructions):
        if each.opname == "LOAD_GLOBAL" and each.argval == "sum" and (end := _end_of_argument(instructions, k + 1)):
            # Python 3.11 makes the call in either of two instructions.
            calls = instructions[end : end + 1 + (instructions[end].opname == "PRECALL")]
            found.update({call.offset: instructions[end - 1] for call in calls})
    return found


def _end_of_argument(instructions: Sequence[dis.Instruction], start: int) -> int | None:
    """The place of the call, if the instructions from `start` on leave its one argument, without any jump."""
    depth = 0
    for k, each in enumerate(instructions[start:], start):
        if each.is_jump_target or each.opcode in dis.hasjrel:
            break
        if each.opname in _CALLS and depth == each.arg == 1:
            return k
        depth += dis.stack_effect(each.opcode, each.arg)
        if depth < 1 and each.opname != "EXTENDED_ARG":
            break
    return None
