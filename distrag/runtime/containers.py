"""Swaps arrays for stand-ins and back, inside the caller's own lists and dicts, so that those stay the same objects."""

from __future__ import annotations

import copy
import gc
import threading
import types
from typing import Any

import awkward as ak
import numpy as np

_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
_NOT_DATA = (type, types.ModuleType, types.FunctionType, ak.Array)


def _rebuilt(original: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    if all(new is old for new, old in zip(items, original, strict=True)):
        return original
    return type(original)(*items) if hasattr(original, "_fields") else type(original)(items)


def replace_inside(tree: Any, replacements: dict[int, Any], in_objects: bool) -> Any:
    """The tree with the objects of these ids replaced, if wanted also among other objects' attributes."""
    return _replaced(tree, replacements, in_objects, set())


def _replaced(x: Any, replacements: dict[int, Any], in_objects: bool, seen: set[int]) -> Any:
    kind = type(x)
    if kind in _PLAIN or id(x) in seen:
        return x
    if id(x) in replacements:
        return replacements[id(x)]
    if issubclass(kind, tuple):
        return _rebuilt(x, [_replaced(item, replacements, in_objects, seen) for item in x])
    if issubclass(kind, (dict, list)):
        seen.add(id(x))
        for key, item in _entries(x):
            if (new := _replaced(item, replacements, in_objects, seen)) is not item:
                x[key] = new
    elif in_objects and kind.__dictoffset__ and not issubclass(kind, _NOT_DATA):
        seen.add(id(x))
        _replaced(object.__getattribute__(x, "__dict__"), replacements, in_objects, seen)
    return x


def items_of(tree: Any) -> list[Any]:
    """All that lies in the tree's tuples, lists and dicts, but for plain values."""
    found, stack, seen = [], [tree], set()
    while stack:
        x = stack.pop()
        kind = type(x)
        if not issubclass(kind, (tuple, list, dict)):
            found.append(x)
        elif id(x) not in seen:
            seen.add(id(x))
            stack += [item for item in (x.values() if issubclass(kind, dict) else x) if type(item) not in _PLAIN][::-1]
    return found


def buffers_in_reach(function: Any) -> list[np.ndarray]:
    """The NumPy arrays that the function names: its globals, its closure, and the attributes of its `self`."""
    owner, function = (function.__self__, function.__func__) if type(function) is types.MethodType else (function,) * 2
    named = list(getattr(owner, "__dict__", {}).values())
    if type(function) is types.FunctionType:
        named += map(function.__globals__.get, function.__code__.co_names)
        named += gc.get_referents(*function.__closure__ or ())  # unlike `cell_contents`, it allows an empty cell
    return [x for x in named if type(x) is np.ndarray]


def _entries(container: Any) -> list[tuple[Any, Any]]:
    return list(container.items() if isinstance(container, dict) else enumerate(container))


# By id, the containers that hold stand-ins now: the thread whose they are, and each as it was before.
_lent: dict[int, tuple[int, Any]] = {}
_lock = threading.Lock()


class Loan:
    """The lists and dicts among one call's arguments that hold arrays.

    If a call in another thread has one, this call gets a copy, and its changes are carried over when it ends.
    """

    def __init__(self) -> None:
        self._own: list[Any] = []
        self._copies: list[tuple[Any, list[tuple[Any, Any]], Any]] = []

    def as_given(self, tree: Any) -> Any:
        """From then on no other call puts stand-ins into the tree."""
        with _lock:
            return self._taken(tree, {})

    def _taken(self, x: Any, done: dict[int, Any]) -> Any:
        kind = type(x)
        if issubclass(kind, tuple):
            return _rebuilt(x, [self._taken(item, done) for item in x])
        if not issubclass(kind, (dict, list)) or id(x) in done:
            return done.get(id(x), x)
        done[id(x)] = x
        thread, before = _lent.get(id(x), (None, x))
        if thread == threading.get_ident():
            return x
        items = [(key, item) for key, item in _entries(before) if type(item) not in _PLAIN]
        changed = [(key, new) for key, item in items if (new := self._taken(item, done)) is not item]
        if thread is not None or changed:
            mine = done[id(x)] = copy.copy(before)
            for key, item in changed:
                mine[key] = item
            self._copies.append((x, _entries(mine), mine))
        elif any(isinstance(each, ak.Array) for _, item in items for each in items_of(item)):
            _lent[id(x)] = threading.get_ident(), copy.copy(x)
            self._own.append(x)
        return done[id(x)]

    def end(self) -> None:
        if not self._own and not self._copies:
            return
        with _lock:
            for container in self._own:
                del _lent[id(container)]
            for original, entries, mine in self._copies:
                _carry_over(dict(entries), mine, original)
                if id(original) in _lent:
                    _carry_over(dict(entries), mine, _lent[id(original)][1])


def _carry_over(before: dict[Any, Any], mine: Any, target: Any) -> None:
    """Do to the target what was done to the copy."""
    now = dict(_entries(mine))
    for key, item in now.items():
        if key not in before and isinstance(target, list):
            target.append(item)
        elif key not in before or item is not before[key]:
            target[key] = item
    for key in reversed(before):
        if key not in now and (isinstance(target, list) or key in target):
            del target[key]
