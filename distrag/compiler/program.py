"""What the compiler hands to the runtime. It holds no data and can be pickled."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from distrag.compiler.ir.expr import Expr, walk
from distrag.compiler.ir.values import Failure
from distrag.compiler.launch import Launch
from distrag.compiler.passes.large_launches import View


class Allocation(NamedTuple):
    """An array that a stage's launches write.

    `kind` is the ufunc that combines what is written to one cell, or "set" if each is written once.
    """

    result: int
    dtype: str
    kind: str
    length: Expr


class Primitive(NamedTuple):
    """A "scan", "argsort", "unique" or "firsts" of a whole array, by the device's library."""

    result: int
    op: str
    operand: Expr


class HostCheck(NamedTuple):
    """A check that depends on no row, and so needs no kernel."""

    number: int
    failed: Expr
    details: tuple[Expr, ...]


class HostCall(NamedTuple):
    """Work outside the kernels that takes these values and makes new sources, of which `source` is the first."""

    source: int
    operands: tuple[Expr, ...]


def _results_in(values: Iterable[Expr]) -> set[int]:
    return {part.attr for part in walk(values) if part.op == "result"}


@dataclass
class Stage:
    """Steps that need only the results of earlier stages."""

    checks: list[HostCheck] = field(default_factory=list)
    calls: list[HostCall] = field(default_factory=list)
    primitives: list[Primitive] = field(default_factory=list)
    allocations: list[Allocation] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    views: dict[int, View] = field(default_factory=dict)
    first_check: float = math.inf
    # Earlier results that nothing reads from this stage on.
    spent: list[int] = field(default_factory=list)
    # The back ends, each with whether it assumes tidy rows, that have nothing left to build for it.
    built: set[tuple[str, bool]] = field(default_factory=set)

    def reads(self) -> set[int]:
        """The results that it needs."""
        on_host = [
            *[value for check in self.checks for value in (check.failed, *check.details)],
            *[operand for call in self.calls for operand in call.operands],
            *[each.operand for each in self.primitives],
            *[each.length for each in self.allocations],
            *[launch.rows for launch in self.launches],
        ]
        return _results_in(on_host).union(*[launch.results for launch in self.launches])

    @cached_property
    def places(self) -> dict[int, int]:
        """Which of the allocations holds each result."""
        return {each.result: k for k, each in enumerate(self.allocations)}


@dataclass
class Program:
    """Stages to run in order, and the values that they leave.

    A check's number is its key in `failures`; of several that fail, the lowest is raised. If that is a
    `WrongAssumption`, the program that `general` gives must run instead.
    """

    stages: list[Stage]
    outputs: tuple[Expr, ...]
    failures: dict[int, Failure]
    general: Callable[[], Program] | None = None

    def __post_init__(self) -> None:
        needed, following = _results_in(self.outputs), Stage()
        for stage in reversed(self.stages):
            read = stage.reads()
            following.spent, following = sorted(read - needed), stage
            needed |= read

    @property
    def launches(self) -> list[Launch]:
        return [launch for stage in self.stages for launch in stage.launches]
