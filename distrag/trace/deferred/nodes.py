"""The graph that one call of a function records."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from distrag.columns.buffers import Path
from distrag.trace.tree import map_arguments
from distrag.trace.types import Meta

_next_order = itertools.count().__next__
_order_of, _is_stored = operator.attrgetter("order"), operator.attrgetter("is_stored")


# A file and a line of the user's code.
Site = tuple[str, int]


@dataclass(frozen=True)
class Real:
    """Holds the place of a real number whose value plays no part in the types. A kernel takes it as a `dtype`."""

    kind: type
    dtype: str


@dataclass(eq=False)
class TypedCall:
    """A function with its constant arguments, and a `Meta` in the place of each array. Equal calls are one object."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # The `Meta` of each result, in the shape of the results. A call that fills a sink has None.
    results: Any = None
    # Why no kernel can do it.
    obstacle: str | None = None
    # The behaviours on which its types depend.
    tables: tuple[Any, ...] = ()
    # The fields that it selects or assigns.
    fields: frozenset[str] = frozenset()
    selects_fields: bool = False
    takes_a_row: bool = False
    assigns_field: bool = False
    # In eager Awkward its result may share memory with an operand; if it `is_view`, it does.
    may_alias: bool = False
    is_view: bool = False
    # It gives records, and in eager Awkward reads none of their columns.
    is_lazy: bool = False
    # Python can tell its result from a stand-in: a single record, or a number that may be None.
    is_awaited: bool = False
    # It runs a behaviour of the user's, which may do something else the next time.
    runs_users_code: bool = False
    # Its result depends on where its first operand's rows were in their source.
    needs_origin: bool = False

    def arguments(
        self, operands: Iterable[Any], reals: Iterable[str], real_of: Callable[[Real, str], Any] | None = None
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """With the arrays and the real numbers in their places. `real_of` may give something else for a number."""
        arrays, numbers = iter(operands), iter(reals)

        def fill(x: Any) -> Any:
            if isinstance(x, Real):
                return (real_of or plain_real)(x, next(numbers))
            return next(arrays) if isinstance(x, Meta) else x

        return map_arguments(fill, self.args, self.kwargs)


def plain_real(place: Real, number: str) -> Any:
    return place.kind(float.fromhex(number))


class Taken:
    """What one call takes by value. Its `reals` are written by `float.hex`, so that equal ones have equal bits."""

    __slots__ = ("nodes", "reals")

    def __init__(self, nodes: list[Node], reals: list[str]) -> None:
        self.nodes, self.reals = nodes, reals


class StoredArray(NamedTuple):
    """What a kernel may assume of an array in memory."""

    meta: Meta
    aliases: tuple[tuple[Path, Path], ...]
    length: int


class Node:
    """One value: the result numbered `part` of a call, or without a call an array that was given.

    Kernels read the `value` of one that `is_stored`, in place of computing it again.
    """

    __slots__ = (
        "__weakref__",
        "call",
        "has_value",
        "is_aliased",
        "is_stored",
        "meta",
        "operands",
        "order",
        "part",
        "reals",
        "site",
        "storage",
        "value",
    )

    def __init__(
        self, call: TypedCall | None, taken: Taken, meta: Any, site: Site | None = None, part: int = 0
    ) -> None:
        self.call, self.site, self.part, self.order = call, site, part, _next_order()
        self.operands, self.reals = taken.nodes, taken.reals
        self.meta: Meta = meta  # None for what was added to a sink
        self.value: Any = None
        self.storage: StoredArray | None = None
        self.has_value = self.is_stored = self.is_aliased = False

    def store(self, value: Any) -> None:
        self.value, self.has_value, self.is_stored = value, True, True

    def detach(self) -> None:
        """Forget how the value was made."""
        self.call, self.operands, self.is_stored = None, [], True


def ancestors(roots: Iterable[Node], is_known: Callable[[Node], bool]) -> list[Node]:
    """The roots and what they are made from, in the order of recording. Known nodes are listed, but not followed."""
    found = set(roots)
    stack = list(found)
    while stack:
        node = stack.pop()
        if not is_known(node):
            for operand in node.operands:
                if operand not in found:
                    found.add(operand)
                    stack.append(operand)
    return sorted(found, key=_order_of)


class Graph:
    """What some nodes are made from, each distinct one once. Graphs of one `key` have one routine."""

    def __init__(self, roots: Iterable[Node], storage_of: Callable[[Node], StoredArray]) -> None:
        self.nodes = ancestors(roots, _is_stored)
        redone: Collection[Node] = ()
        # A stored value does not know where its rows came from.
        if origins := [x.operands[0] for x in self.nodes if x.call and x.call.needs_origin and not x.is_stored]:
            redone = {x for x in ancestors(origins, lambda _: False) if x.call}
            self.nodes = ancestors(roots, lambda x: x.is_stored and x not in redone)
        self.distinct: list[Node] = []
        self.leaves: set[Node] = set()
        self.reals: dict[str, int] = {}
        places: dict[Node, int] = {}
        parts: dict[tuple[Any, ...], int] = {}
        lengths: dict[int, int] = {}
        for node in self.nodes:
            count = len(parts)
            if node.is_stored and node not in redone:
                self.leaves.add(node)
                meta, aliases, length = storage_of(node)
                part: tuple[Any, ...] = (node.meta, meta, aliases, count, lengths.setdefault(length, count))
            else:
                part = (node.call, node.part, *map(places.__getitem__, node.operands))
                for number in node.reals:
                    part += (self.reals.setdefault(number, len(self.reals)),)
            places[node] = place = parts.setdefault(part, count)
            if place == count:
                self.distinct.append(node)
        self.places, self.key = places, tuple(parts)

    @property
    def is_repeatable(self) -> bool:
        return not any(node.call.runs_users_code for node in self.distinct if node.call and node not in self.leaves)


def is_view(node: Node) -> bool:
    """Whether in eager Awkward the value is another array's memory. A field of selected records is a copy."""
    stack, wanted = [node], set[str]()
    while stack:
        each = stack.pop()
        call = each.call
        if call is None and each is not node:
            continue
        if call is None or not call.is_view:
            return False
        if call.selects_fields:
            wanted |= call.fields
        if not (call.assigns_field and call.fields <= wanted):
            stack += [operand for operand in each.operands if operand.meta.has_records]
    return True
