"""Swaps arrays for stand-ins and back, inside the caller's own lists and dicts, so that those stay the same objects."""

from __future__ import annotations

import copy
import threading
import types
from typing import Any

import awkward as ak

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
        for key, item in list(x.items() if issubclass(kind, dict) else enumerate(x)):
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


# By id, the containers that hold stand-ins now, each as it was before.
_lent: dict[int, Any] = {}
_lock = threading.Lock()


class Loan:
    """The containers among one call's arguments that hold arrays. If another call has one, this call gets a copy."""

    def __init__(self) -> None:
        self._own: list[Any] = []

    def as_given(self, tree: Any) -> Any:
        """Call it first. Afterwards no other call changes the tree."""
        with _lock:
            return self._taken(tree, {})

    def _taken(self, x: Any, done: dict[int, Any]) -> Any:
        kind = type(x)
        if issubclass(kind, tuple):
            return _rebuilt(x, [self._taken(item, done) for item in x])
        if not issubclass(kind, (dict, list)):
            return x
        if id(x) not in done:
            mine = done[id(x)] = copy.copy(_lent[id(x)]) if id(x) in _lent else x
            before, has_arrays = copy.copy(mine), False
            for key, item in list(mine.items() if issubclass(kind, dict) else enumerate(mine)):
                if type(item) not in _PLAIN:
                    has_arrays |= isinstance(item, (ak.Array, tuple))
                    if (new := self._taken(item, done)) is not item:
                        mine = done[id(x)] = copy.copy(mine) if mine is x else mine
                        mine[key] = new
            if has_arrays and mine is x:
                _lent[id(x)] = before
                self._own.append(x)
        return done[id(x)]

    def end(self) -> None:
        with _lock:
            for container in self._own:
                del _lent[id(container)]
