"""The stand-in for an array's layout."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from awkward.contents import Content

from distrag.trace.types import Meta

if TYPE_CHECKING:
    from distrag.trace.deferred.recording import Recording

_OF_THE_TYPE = frozenset({"purelist_depth", "purelist_isregular", "minmax_depth", "branch_depth", "fields", "is_tuple"})


class DeferredLayout:
    """It answers what the type decides. Any other use is a pause, and turns it into the real layout."""

    def __init__(self, meta: Meta, recording: Recording, compute: Callable[[], Content]) -> None:
        self._deferred = meta.example.layout, recording, compute

    def _turned_real(self) -> Any:
        layout = self._deferred[2]()
        self.__dict__.clear()
        self.__dict__.update(layout.__dict__)
        object.__dict__["__class__"].__set__(self, type(layout))
        return self

    def purelist_parameter(self, key: str) -> Any:
        return self.purelist_parameters(key)

    def purelist_parameters(self, *keys: str) -> Any:
        example, recording, _ = self._deferred
        marked = example.purelist_parameters(*keys)
        found = recording.operands.baggage.unmarked(marked)
        recording.used_baggage |= found is not marked
        return found

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` believes this only while it differs from the object's own type."""
        return type(self._deferred[2]())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._deferred[0] if name in _OF_THE_TYPE else self._turned_real(), name)

    def __len__(self) -> int:
        return len(self._turned_real())

    def __getitem__(self, where: Any) -> Any:
        return self._turned_real()[where]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._turned_real())

    def __repr__(self) -> str:
        return repr(self._turned_real())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._turned_real().__reduce_ex__(protocol)

    def __copy__(self) -> Any:
        return self._turned_real().__copy__()
