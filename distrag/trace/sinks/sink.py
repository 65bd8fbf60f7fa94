"""The extension point for objects that kernels accumulate into, such as histograms."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from distrag.trace.tracer import History

if TYPE_CHECKING:
    from distrag.trace.recorder import Trace
    from distrag.trace.sinks.arrays import Outputs, Template


def _same(value: Any) -> Any:
    return value


class Merge(NamedTuple):
    """How the contributions of several chunks become one result.

    `combine` takes a list of contributions and gives one; `finish` makes the result of the last. `pack` may give a
    contribution a form that travels better, and that the other two also take. A merge that is `by_partition` needs
    exactly one contribution from each partition.
    """

    combine: Callable[[Sequence[Any]], Any]
    finish: Callable[[Any], Any] = _same
    pack: Callable[[Any], Any] = _same
    by_partition: bool = False


class Sink(ABC):
    """What one trace has added to a `target` of the class `holds`. Each kind of target has a subclass."""

    holds: ClassVar[type]
    merge: ClassVar[Merge]

    def __init__(self, target: Any) -> None:
        self.target, self.history = target, History()

    @abstractmethod
    def lower(self, trace: Trace, outputs: Outputs) -> tuple[Template, History]:
        """How a program's outputs become a copy of the target with the additions, and what that depends on."""

    @staticmethod
    @abstractmethod
    def size_of(target: Any) -> int:
        """In bytes."""


def kind_of(value: object) -> type[Sink] | None:
    return next((kind for kind in Sink.__subclasses__() if isinstance(value, kind.holds)), None)
