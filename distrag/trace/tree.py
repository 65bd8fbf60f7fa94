"""Arguments and results, as trees of dicts, lists and tuples."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    kind = type(tree)
    if kind in (list, tuple):
        return kind([map_leaves(function, item) for item in tree])
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return kind(*[map_leaves(function, item) for item in tree])
    if isinstance(tree, dict):
        mapped = {} if kind is dict else copy.copy(tree)
        for key, item in tree.items():
            mapped[key] = map_leaves(function, item)
        return mapped
    return function(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def map_arguments(
    function: Callable[[Any], Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A call's leaves. Awkward's `behavior` is left alone: it has thousands of entries, and its identity counts."""
    return map_leaves(function, args), {
        name: x if name == "behavior" else map_leaves(function, x) for name, x in kwargs.items()
    }
