"""The buffers that coffea's schemas derive from branches, such as cross-references, made on the branches' device.

A buffer's key is a program for a stack machine. The steps here give what those of `coffea.nanoevents.transforms` give,
with only such calls as NumPy hands to CuPy for an array of CuPy's.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from distrag.partition.coffea_adapter import running_total


class FlatLists(NamedTuple):
    """The offsets start at zero, and end at the content's length."""

    offsets: Any
    content: Any


class _LeftToCoffea(Exception):
    """The step is unknown, or its operands are unusual. coffea then gives the buffer or the error."""


def _integers(value: Any) -> Any:
    if isinstance(value, (str, FlatLists)) or value.dtype.kind not in "iu" or value.dtype == np.uint64:
        raise _LeftToCoffea
    return value


def _lists(value: Any) -> FlatLists:
    if not isinstance(value, FlatLists):
        raise _LeftToCoffea
    return value


def _rows_of_items(lists: FlatLists) -> Any:
    offsets = lists.offsets
    if isinstance(offsets, np.ndarray):
        return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    return np.searchsorted(offsets[1:], np.arange(len(lists.content), like=offsets), side="right")


def _local_to_global(stack: list[Any]) -> Any:
    targets, lists = _integers(stack.pop()), _lists(stack.pop())
    local, rows = _integers(lists.content), _rows_of_items(lists)
    if len(targets) != len(lists.offsets):
        raise _LeftToCoffea
    places = targets[rows].astype(np.int64, copy=False) + local
    return np.where((local >= 0) & (places < targets[1:][rows]), places, -1)


def _nested_index(stack: list[Any]) -> FlatLists:
    indices = [_integers(each).astype(np.int64, copy=False) for each in stack]
    stack.clear()
    if len({len(each) for each in indices}) != 1:
        raise _LeftToCoffea
    return FlatLists(len(indices) * np.arange(len(indices[0]) + 1, like=indices[0]), np.stack(indices, axis=1).ravel())


def _counts_to_nested_index(stack: list[Any]) -> FlatLists:
    targets, counts = _integers(stack.pop()), _integers(_lists(stack.pop()).content)
    offsets, total = running_total(counts), int(targets[-1])
    if int(offsets[-1]) != total or (counts < 0).any():
        raise _LeftToCoffea
    return FlatLists(offsets, np.arange(total, like=offsets))


def _full_like_from_offsets(stack: list[Any]) -> FlatLists:
    value, offsets = float(stack.pop()), _integers(stack.pop())
    # CuPy takes a shape of 0 for none, and `np.full` gives it an argument that it does not know.
    return FlatLists(offsets, np.full_like(offsets, value, np.float32, shape=(int(offsets[-1]),)))


def _event_index(stack: list[Any]) -> FlatLists:
    lists = _lists(stack.pop())
    return FlatLists(lists.offsets, _rows_of_items(lists))


_STEPS: dict[str, Callable[[list[Any]], Any]] = {
    "!offsets": lambda stack: _lists(stack.pop()).offsets,
    "!content": lambda stack: _lists(stack.pop()).content,
    "!counts2offsets": lambda stack: running_total(_integers(stack.pop())),
    "!local2global": _local_to_global,
    "!nestedindex": _nested_index,
    "!counts2nestedindex": _counts_to_nested_index,
    "!full_like_from_offsets": _full_like_from_offsets,
    "!eventindex": _event_index,
}


def derived(program: Sequence[str], branches: Mapping[str, Any]) -> Any:
    """None where coffea must make it. `branches` has those that hold flat numbers or `FlatLists` of them."""
    buffers = [x for each in branches.values() for x in (each if isinstance(each, FlatLists) else [each])]
    if len(set(map(type, buffers))) > 1:  # some were loaded on the host, for lack of memory
        return None
    stack: list[Any] = []
    steps = iter(program)
    try:
        for step in steps:
            if step == "!skip":
                next(steps, None)
            elif step == "!load" and stack[-1] in branches:
                stack.append(branches[stack.pop()])
            elif step.startswith("!") and step not in _STEPS:
                return None
            else:
                stack.append(_STEPS[step](stack) if step in _STEPS else step)
    except _LeftToCoffea:
        return None
    return stack[0] if len(stack) == 1 and not isinstance(stack[0], (str, FlatLists)) else None
