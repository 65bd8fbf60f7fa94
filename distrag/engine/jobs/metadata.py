"""A chunk's metadata, which notes when the function asks what only a chunk of one file can tell."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from typing import Any

from distrag.engine.jobs.loading import Interruption

FILE_KEYS = frozenset({"filename", "fileuuid", "entrystart", "entrystop"})


class NeedsOneFile(Interruption):
    """The function has asked a chunk of several files for its file or its rows."""


def _of_one_key(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def watched(self: WatchedMetadata, key: Any, *default: Any) -> Any:
        if key in self._watched:
            self._on_read()
        return method(self, key, *default)

    return watched


def _of_all_keys(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def watched(self: WatchedMetadata, *others: Any) -> Any:
        self._on_read()
        return method(self, *others)

    return watched


class WatchedMetadata(dict[str, Any]):
    """A dict that calls `on_read` before it gives the value of a `watched` key. Its copies are plain dicts."""

    def __init__(self, values: Mapping[str, Any], watched: frozenset[str], on_read: Callable[[], None]) -> None:
        super().__init__(values)
        self._watched, self._on_read = watched, on_read

    __getitem__, get = _of_one_key(dict.__getitem__), _of_one_key(dict.get)
    pop, setdefault = _of_one_key(dict.pop), _of_one_key(dict.setdefault)
    items, values, popitem, __repr__ = map(_of_all_keys, (dict.items, dict.values, dict.popitem, dict.__repr__))

    def __iter__(self) -> Iterator[str]:
        """Without this, `dict(metadata)` and `**metadata` would go round `__getitem__`."""
        return super().__iter__()

    def __eq__(self, other: object) -> bool:
        """Awkward compares the parameters of an array with those of its own parts."""
        return other is self or dict(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def unwatched(self) -> dict[str, Any]:
        return dict(dict.items(self))
