"""Watches the buffers that Python was handed, because it may write to them at any time."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import awkward as ak
import numpy as np

from distrag.trace.deferred.buffers import buffers_of, have_same_bits
from distrag.trace.deferred.nodes import Node, ancestors

_NOTHING = frozenset[str | None]()
# Among the names of fields, None stands for an array's own numbers, or for any field.
_ANY = frozenset({None})


class Watch:
    """A buffer, and a copy of what the recorded operations have seen in it."""

    def __init__(self, buffer: Any, handle: np.ndarray | None) -> None:
        self.buffer, self.seen = buffer, buffer.copy()
        self._handle = None if handle is None else weakref.ref(handle)
        self._shared: weakref.WeakKeyDictionary[Node, frozenset[str | None]] = weakref.WeakKeyDictionary()

    @property
    def is_out_of_reach(self) -> bool:
        return self._handle is not None and self._handle() is None

    def is_read_by(self, node: Node) -> bool:
        """Whether it matters if the node's call is made before or after a write."""
        call = node.call
        if call is None or (
            call.is_lazy and not any(self.shared_by(x) for x in node.operands if not x.meta.has_records)
        ):
            return False
        return bool(self.shared_by(node) if call.selects_fields else any(map(self.shared_by, node.operands)))

    def shared_by(self, node: Node) -> frozenset[str | None]:
        """The fields of the node that may be this memory."""
        shared = self._shared
        if node not in shared:
            for each in ancestors([node], lambda x: x in shared or not _may_alias(x)):
                if each not in shared:
                    shared[each] = self._derived(each) if _may_alias(each) else self._found(each.value)
        return shared[node]

    def _found(self, value: Any) -> frozenset[str | None]:
        if not isinstance(value, ak.Array):
            return _NOTHING
        kind = type(self.buffer)
        return frozenset(
            name for name, x in buffers_of(value.layout) if type(x) is kind and np.may_share_memory(x, self.buffer)
        )

    def _derived(self, node: Node) -> frozenset[str | None]:
        assert node.call is not None
        fields = _NOTHING.union(*[self._shared[operand] for operand in node.operands])
        if node.meta.has_records or not fields:
            return fields
        return _NOTHING if node.call.selects_fields and fields.isdisjoint(node.call.fields | _ANY) else _ANY


def _may_alias(node: Node) -> bool:
    return not node.has_value and node.call is not None and node.call.may_alias


class Watches:
    def __init__(self) -> None:
        self.active: list[Watch] = []

    def hand_over(self, buffer: Any) -> Any:
        """A view of the buffer. It is watched for as long as that view or any view of it lives."""
        if type(buffer) is not np.ndarray:
            self.add([np.ma.getdata(buffer) if isinstance(buffer, np.ndarray) else buffer])
            return buffer
        if not buffer.flags.writeable or buffer.dtype.kind not in "biufcmM":
            return buffer
        # Its base is no array, so NumPy makes this the base of all its views.
        handle = np.lib.stride_tricks.as_strided(buffer)
        self.active.append(Watch(buffer, handle))
        return handle

    def add(self, buffers: Iterable[Any]) -> None:
        """These are watched until the call ends."""
        for buffer in buffers:
            is_writable = buffer is not None and getattr(buffer.flags, "writeable", True)
            if is_writable and not any(watch.buffer is buffer and watch._handle is None for watch in self.active):
                self.active.append(Watch(buffer, None))

    def changed(self, matters: Callable[[Watch], bool]) -> list[Watch]:
        """Of the watches that matter now or end now, those whose buffers were written to."""
        ended = [watch for watch in self.active if watch.is_out_of_reach]
        self.active = [watch for watch in self.active if watch not in ended]
        due = [*ended, *filter(matters, self.active)]
        if all(have_same_bits(watch.buffer, watch.seen) for watch in due):
            return []
        # What depends on one change is computed now, so the others cannot wait.
        return [watch for watch in (*ended, *self.active) if not have_same_bits(watch.buffer, watch.seen)]


@contextmanager
def as_they_were(watches: list[Watch]) -> Iterator[None]:
    """The buffers hold their old values meanwhile."""
    now = [watch.buffer.copy() for watch in watches]
    for watch in watches:
        watch.buffer[...] = watch.seen
    try:
        yield
    finally:
        for watch, values in zip(watches, now, strict=True):
            watch.buffer[...] = watch.seen = values


def outdated(watches: list[Watch], held: Iterable[Node]) -> list[Node]:
    """The values to compute before these buffers change, so that nothing that is `held` depends on their old values."""
    held = list(held)
    affected: set[Node] = set()
    for node in ancestors(held, lambda _: False):
        is_own = node.has_value and node.call is not None and any(watch.shared_by(node) for watch in watches)
        if is_own or not affected.isdisjoint(node.operands) or any(watch.is_read_by(node) for watch in watches):
            affected.add(node)

    def is_needed(node: Node) -> bool:
        """Records that read no column need only their other operands."""
        return node.is_stored or node.call is None or not node.call.is_lazy

    found = ancestors(affected.intersection(held), lambda node: node not in affected or is_needed(node))
    return [node for node in found if node in affected and is_needed(node)]
