"""The one way to replace another library's attribute, and the one list of such patches.

`docs/generated/patches.md` is written from that list.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

# The owner, the attribute's name, and a function that makes the replacement from what is there, or from None.
Patch = tuple[Any, str, Callable[[Any], Any]]
# The same with the replacement itself.
Replacement = tuple[Any, str, Any]
_ABSENT = object()


def imported_with(name: str, attribute: str) -> ModuleType | None:
    """The module, if the program has imported it far enough for it to have this attribute."""
    module = sys.modules.get(name)
    return module if hasattr(module, attribute) else None


class Purpose(NamedTuple):
    """Patches that serve one `reason`. `find` gives none for a library that the program has not imported."""

    reason: str
    find: Callable[[], Iterable[Patch]]


class Period:
    """A time during which some patches hold. It may be begun several times, and lasts until each has ended."""

    def __init__(self, name: str) -> None:
        self.name, self.purposes, self._begun = name, list[Purpose](), 0
        self._modules_seen = 0

    def wraps(self, reason: str) -> Callable[[Callable[[], Iterable[Patch]]], Callable[[], Iterable[Patch]]]:
        """Decorates a function that gives patches. A wrapper must pass on the calls that are not distrag's."""

        def add(find: Callable[[], Iterable[Patch]]) -> Callable[[], Iterable[Patch]]:
            self.purposes.append(Purpose(reason, find))
            return find

        return add

    def replaces(self, reason: str) -> Callable[[Callable[[], Iterable[Replacement]]], Callable[[], Iterable[Patch]]]:
        """As `wraps`, for replacements that need nothing of the original."""
        return lambda find: self.wraps(reason)(lambda: [(owner, name, _giving(new)) for owner, name, new in find()])

    def begin(self) -> None:
        with _lock:
            self._begun += 1
            for purpose in self.purposes:
                for owner, name, wrapper in purpose.find():
                    if (owner, name) not in _attributes:
                        _attributes[owner, name] = _Attribute(owner, name)
                    _attributes[owner, name].wrap(self, purpose, wrapper)

    def begin_for_new_modules(self) -> None:
        """For a period that never ends: patches the libraries that the program has imported by now."""
        if self._modules_seen != len(sys.modules):
            self.begin()
            self._modules_seen = len(sys.modules)

    def end(self) -> None:
        with _lock:
            self._begun -= 1
            if not self._begun:
                for key, attribute in list(_attributes.items()):
                    attribute.unwrap(self)
                    if not attribute.wrappers:
                        del _attributes[key]

    @property
    def has_begun(self) -> bool:
        return self._begun > 0

    @contextmanager
    def lasting(self) -> Iterator[None]:
        try:
            self.begin()
            yield
        finally:
            self.end()


def _giving(replacement: Any) -> Callable[[Any], Any]:
    return lambda _: replacement


class _Attribute:
    """One that is patched. Periods end in any order, so each change starts again from the original."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name, self.original = owner, name, vars(owner).get(name, _ABSENT)
        self.wrappers: dict[tuple[Period, Purpose], Callable[[Any], Any]] = {}
        # What each wrapper was given, and made of it. The end of a period so leaves the very objects that it found.
        self._made: dict[tuple[Period, Purpose], tuple[Any, Any]] = {}

    def wrap(self, period: Period, purpose: Purpose, wrapper: Callable[[Any], Any]) -> None:
        if (period, purpose) not in self.wrappers:
            self.wrappers[period, purpose] = wrapper
            self._set()

    def unwrap(self, period: Period) -> None:
        left = {key: wrapper for key, wrapper in self.wrappers.items() if key[0] is not period}
        if len(left) < len(self.wrappers):
            self.wrappers = left
            self._set()

    def _set(self) -> None:
        value, before, self._made = self.original, self._made, {}
        for key in sorted(self.wrappers, key=lambda key: PERIODS.index(key[0])):
            if key not in before or before[key][0] is not value:
                before[key] = value, self.wrappers[key](None if value is _ABSENT else value)
            self._made[key], value = before[key], before[key][1]
        if value is _ABSENT:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, value)


_lock = threading.RLock()
_attributes: dict[tuple[Any, str], _Attribute] = {}

AFTER_FUSE = Period("From the first call of `fuse` on")
ENABLED = Period("While distrag is enabled")
AFTER_PERSIST = Period("From `persist` without `enable`, until `disable`")
WITH_CLUSTER = Period("From the first use of a cluster on, in the client, the scheduler and the workers")
TRACING = Period("While some thread traces a function")
# Where several patch one attribute, a later period wraps the earlier ones.
PERIODS = (AFTER_FUSE, ENABLED, AFTER_PERSIST, WITH_CLUSTER, TRACING)
