"""A lookup as an operation. Lookups with equal tables are one operation, however often they were loaded or copied."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol
from weakref import WeakValueDictionary

import numpy as np

from distrag.compiler.ir.values import Scope, Value
from distrag.trace.numbers import Number
from distrag.trace.table import Operation, lowers_itself
from distrag.trace.traversal import elementwise, number


class LookupTable(Protocol):
    """A dataclass of all that decides a tool's answers."""

    def value(self, scope: Scope, inputs: Sequence[Number]) -> Value:
        """The answer for one item."""


@lowers_itself
class Lookup:
    """A tool as a function of Awkward arrays and numbers."""

    is_elementwise = True

    def __init__(self, name: str, tool: Callable[..., Any], table: LookupTable) -> None:
        self.__name__, self._tool, self._table = name, tool, table

    def __call__(self, *args: Any) -> Any:
        return self._tool(*args)

    def lower(self, op: Operation, *args: Any) -> Value:
        def value(scope: Scope, items: list[Value]) -> Value:
            return self._table.value(scope, [Number(scope, number(item)) for item in items])

        return elementwise(op.scope, [op.value(x) for x in args], value)


_known: WeakValueDictionary[object, Lookup] = WeakValueDictionary()


def lookup_for(name: str, tool: Callable[..., Any], table_of: Callable[[Any], LookupTable]) -> Lookup:
    """The tool as it is now. Analyses do change tables in place, so each call reads them, and a new one is copied."""
    key = _frozen(table_of(tool))
    found = _known.get(key)
    if found is None:
        own = copy.deepcopy(tool)
        found = _known.setdefault(key, Lookup(name, own, table_of(own)))
    return found


def _frozen(x: Any) -> object:
    if isinstance(x, np.ndarray):
        return x.dtype, x.shape, tuple(x.flat) if x.dtype.hasobject else x.tobytes()
    if isinstance(x, (list, tuple)):
        return tuple(map(_frozen, x))
    return (type(x), *map(_frozen, vars(x).values())) if dataclasses.is_dataclass(x) else x
