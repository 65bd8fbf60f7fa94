"""What all stand-ins share, and the recording that this thread's operations go to."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from distrag.trace.tracer import trace_among
from distrag.trace.tree import map_arguments

if TYPE_CHECKING:
    from distrag.trace.deferred.nodes import Node
    from distrag.trace.deferred.recording import Recording


class _Active(threading.local):
    recording: Recording | None = None


_active = _Active()


def current() -> Recording | None:
    return _active.recording


class RecordingInto:
    """A block in which this thread's operations on stand-ins go to one recording, or with None are made at once."""

    __slots__ = ("_other",)

    def __init__(self, recording: Recording | None) -> None:
        self._other = recording

    def __enter__(self) -> None:
        self._other, _active.recording = _active.recording, self._other

    def __exit__(self, *_: object) -> None:
        _active.recording = self._other


def suspended() -> RecordingInto:
    return RecordingInto(None)


class StandIn:
    """Passes for the value of its `_node`. Its own names start with an underscore, to hide none of the value's."""

    ndim: int
    _node: Node
    _recording: Recording | None  # None once its call has ended
    # An array's attrs, once Python has had them and may have changed them.
    _own_attrs: Any = None

    def _join(self, recording: Recording, node: Node) -> None:
        state = self.__dict__
        state["_recording"], state["_node"] = recording, node
        recording.enrolled.append(weakref.ref(self))

    def _operand(self) -> Node:
        return self._node

    def _value(self, reason: str) -> Any:
        return self._node.value if self._recording is None else self._recording.value_of(self._node, reason)

    def _real(self, reason: str = "its value is handed to other code") -> Any:
        """What eager code would hold."""
        raise NotImplementedError

    def _end(self) -> None:
        """Its call has ended, and its node has a value."""
        self._node.detach()
        self.__dict__["_recording"] = None


def real(x: Any) -> Any:
    return x._real() if issubclass(type(x), StandIn) else x


# Each takes a stand-in that is about to become a NumPy array, and the function that converts it. Unless it gives
# NotImplemented, that is the result.
INSTEAD_OF_A_PAUSE: list[Callable[[Any, Any], Any]] = []


def handed_over(stand_in: StandIn, converter: Any) -> Any:
    for attempt in INSTEAD_OF_A_PAUSE:
        if (result := attempt(stand_in, converter)) is not NotImplemented:
            return result
    return NotImplemented


def has_stand_ins(values: Iterable[Any]) -> bool:
    for x in values:  # noqa: SIM110 (every eager ufunc comes here, and a generator takes three times as long)
        if issubclass(type(x), StandIn):
            return True
    return False


def on_real_values(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], reason: str) -> Any:
    args, kwargs = map_arguments(lambda x: x._real(reason) if issubclass(type(x), StandIn) else x, args, kwargs)
    return function(*args, **kwargs)


def record(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Defer a call that has a stand-in among its arguments. Outside a fused call, as in another thread, make it."""
    recording = _active.recording
    if recording is None:
        return on_real_values(function, args, kwargs, "it is used by another thread")
    return recording.call(function, args, kwargs)


def applied(function: Any, *args: Any) -> Any:
    """An operation on tracers, or else on stand-ins."""
    trace = trace_among(args)
    return record(function, args, {}) if trace is None else trace.call(function, args, {})
