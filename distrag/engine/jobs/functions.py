"""The user's function as bytes, from which each call gets a copy with mutable state of its own."""

from __future__ import annotations

import hashlib
import io
import pickle
import threading
from collections.abc import Sequence
from typing import Any

import cloudpickle
import cramjam
from cachetools import LRUCache, cached

# The objects of these modules cannot change, and take long to build.
_IMMUTABLE = frozenset({"correctionlib.highlevel"})


class _SharingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.shared: list[Any] = []
        self._numbers: dict[int, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        if type(value).__module__ not in _IMMUTABLE:
            return None
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.shared)
            self.shared.append(value)
        return self._numbers[id(value)]


class _SharingUnpickler(pickle.Unpickler):
    def __init__(self, content: bytes, shared: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(content))
        self._shared = shared

    def persistent_load(self, number: int) -> Any:
        return self._shared[number]


@cached(LRUCache(4), key=lambda content: hashlib.sha256(content).digest(), lock=threading.Lock())
def _opened(content: bytes) -> list[Any]:
    """A later job with the same tables gets the same objects, and so the routines that were built for them."""
    shared: list[Any] = cloudpickle.loads(cramjam.zstd.decompress(content))
    return shared


class PickledFunction:
    """A function or a processor. `digest` is the same for most that would use the same columns."""

    def __init__(self, function: Any) -> None:
        pickler = _SharingPickler(file := io.BytesIO())
        try:
            pickler.dump(function)
        except Exception as error:
            error.add_note("each call gets its own copy of the function, so all that it holds must be picklable")
            raise
        self._content, self._shared = file.getvalue(), pickler.shared
        self.digest = hashlib.sha256(self._content).digest()

    def __getstate__(self) -> tuple[bytes, bytes, bytes]:
        """Correction tables are pickled as JSON, which shrinks to a tenth."""
        return self.digest, self._content, bytes(cramjam.zstd.compress(cloudpickle.dumps(self._shared), 1))

    def __setstate__(self, state: tuple[bytes, bytes, bytes]) -> None:
        self.digest, self._content, self._shared = state[0], state[1], _opened(state[2])

    def copy(self) -> Any:
        return _SharingUnpickler(self._content, self._shared).load()
