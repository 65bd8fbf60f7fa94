"""Merges results as coffea's `accumulate` does: what can be added adds, sets unite, and dicts merge key by key."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterable, MutableMapping, MutableSet
from dataclasses import dataclass, field
from typing import Any

import awkward as ak
import numpy as np

from distrag import metering
from distrag.engine.jobs.portions import Portion


@dataclass
class _Arrays:
    """Awkward arrays that are joined at the end, so that each is copied once."""

    parts: list[ak.Array]


def _is_mapping(value: Any) -> bool:
    return isinstance(value, MutableMapping) and not hasattr(type(value), "__add__")


def _named(keys: tuple[Any, ...]) -> str:
    return "result" + "".join(f"[{key!r}]" for key in keys)


@dataclass
class Total:
    """The merged results of some chunks, in their order, and the portions that were skipped, each with its reason.

    If it `joins_arrays`, Awkward arrays are laid end to end. `error` is what ended the work early.
    """

    joins_arrays: bool
    skipped: list[tuple[Portion, str]] = field(default_factory=list)
    chunks: int = 0
    error: Exception | None = None
    _value: Any = None

    def add(self, result: Any) -> None:
        """It is left as it is, and no part of it that can change is kept."""
        if result is not None:
            with metering.stage("merge"):
                self._value = self._own(result) if self._value is None else self._merged(self._value, result, ())

    def extend(self, others: Iterable[Total]) -> Total:
        for other in others:
            self.add(other._value)
            self.skipped += other.skipped
            self.chunks, self.error = self.chunks + other.chunks, self.error or other.error
        return self

    def size(self, size_of: Callable[[Any], int]) -> int:
        return _size(self._value, size_of)

    def value(self) -> Any:
        with metering.stage("merge"):
            return _joined(self._value, ())

    def _own(self, value: Any) -> Any:
        if isinstance(value, _Arrays):
            return _Arrays(list(value.parts))
        if self.joins_arrays and isinstance(value, ak.Array):
            return _Arrays([value])
        if isinstance(value, MutableSet):
            return copy.copy(value)
        if not _is_mapping(value):
            return copy.deepcopy(value)
        own = copy.copy(value)
        own.clear()
        for key, item in value.items():
            own[key] = self._own(item)
        return own

    def _merged(self, own: Any, other: Any, keys: tuple[Any, ...]) -> Any:
        if _is_mapping(own) and _is_mapping(other):
            for key, item in other.items():
                own[key] = self._merged(own[key], item, (*keys, key)) if key in own else self._own(item)
            return own
        if self.joins_arrays and isinstance(other, (ak.Array, _Arrays)) and isinstance(own, _Arrays):
            own.parts += self._own(other).parts
            return own
        kinds = [ak.Array if isinstance(each, _Arrays) else type(each) for each in (own, other)]
        problem = f"the chunks' {_named(keys)} cannot be merged, as {kinds[0].__name__} and {kinds[1].__name__}"
        if isinstance(own, MutableSet) and isinstance(other, MutableSet):
            return operator.ior(own, other)
        if not all(hasattr(kind, "__add__") for kind in kinds) or (self.joins_arrays and ak.Array in kinds):
            raise ValueError(problem)
        try:
            # In place, an array of integers would refuse one of floats.
            return own + other if isinstance(own, np.ndarray) else operator.iadd(own, other)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{problem}: {error}") from error


def _joined(value: Any, keys: tuple[Any, ...]) -> Any:
    if isinstance(value, _Arrays):
        # An empty array may have another type, which would make a union.
        parts = [part for part in value.parts if len(part)] or value.parts[:1]
        try:
            return ak.concatenate(parts) if len(parts) > 1 else parts[0]
        except (TypeError, ValueError) as error:
            raise ValueError(f"the chunks' {_named(keys)} cannot be joined: {error}") from error
    if _is_mapping(value):
        for key, item in list(value.items()):
            value[key] = _joined(item, (*keys, key))
    return value


def _size(value: Any, size_of: Callable[[Any], int]) -> int:
    if isinstance(value, _Arrays):
        return sum(part.nbytes for part in value.parts)
    if isinstance(value, MutableMapping):
        return sum(_size(item, size_of) for item in value.values())
    return size_of(value)
