"""Keeps out of an array's type the objects that only travel with it, so that all chunks of a dataset share one type.

Those are its attrs, a mapping among the parameters of its rows, such as coffea's metadata, and histograms' labels.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any

from awkward.contents import Content

from distrag.columns import awkward_adapter as adapter
from distrag.trace.types import Meta, parts

# A parameter must be JSON, so there a slot is this text and its number.
_MARK = "\x1fdistrag slot "


class BaggageSlot:
    """Stands in a type for an object of the call."""

    def __init__(self, number: int) -> None:
        self.number = number


_slot = cache(BaggageSlot)


def _is_mark(value: object) -> bool:
    return isinstance(value, str) and value.startswith(_MARK)


@lru_cache(maxsize=256)
def has_marks(meta: Meta) -> bool:
    """Whether its parameters are not the real ones, so that a kernel's result of this type would be wrong."""
    return any(_is_mark(x) for part in parts(meta.item) for x in (adapter.parameters_of(part) or {}).values())


class Baggage:
    """One call's objects, by slot."""

    def __init__(self) -> None:
        self.objects: list[Any] = []
        self._numbers: dict[int, int] = {}

    def _number(self, value: Any) -> int:
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.objects)
            self.objects.append(value)
        return self._numbers[id(value)]

    def packed(self, attrs: Mapping[str, Any]) -> dict[str, Any]:
        return {name: x if name == adapter.NAMED_AXES else _slot(self._number(x)) for name, x in attrs.items()}

    def unpacked(self, attrs: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.objects[x.number] if isinstance(x, BaggageSlot) else x for name, x in attrs.items()}

    def marked(self, layout: Content) -> Content:
        if layout.is_indexed or layout.is_option:
            content = self.marked(layout.content)
            return layout if content is layout.content else layout.copy(content=content)
        parameters = adapter.parameters_of(layout)
        if not parameters or not layout.is_record:
            return layout
        marks = {name: f"{_MARK}{self._number(x)}" for name, x in parameters.items() if isinstance(x, Mapping)}
        return layout.copy(parameters={**parameters, **marks}) if marks else layout

    def label(self, text: str) -> str:
        """A mark for a histogram's label, such as a dataset's name."""
        return f"{_MARK}{self._number(sys.intern(text))}"

    def unmarked(self, value: Any) -> Any:
        return self.objects[int(value.removeprefix(_MARK))] if _is_mark(value) else value
