"""What the compiler hands to the runtime. It holds no data and can be pickled."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from distrag.compiler.ir.expr import Expr
from distrag.compiler.ir.values import Failure
from distrag.compiler.launch import Launch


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


@dataclass
class Stage:
    """Steps that need only the results of earlier stages."""

    checks: list[HostCheck] = field(default_factory=list)
    calls: list[HostCall] = field(default_factory=list)
    primitives: list[Primitive] = field(default_factory=list)
    allocations: list[Allocation] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    first_check: float = math.inf
    # The back ends, each with whether it assumes tidy rows, for which the kernels have been built ahead.
    built: set[tuple[str, bool]] = field(default_factory=set)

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

    @property
    def launches(self) -> list[Launch]:
        return [launch for stage in self.stages for launch in stage.launches]
