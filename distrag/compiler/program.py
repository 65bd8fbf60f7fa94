"""What the compiler hands to the runtime. It holds no data and can be pickled."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Protocol

from distrag.compiler.ir.expr import Expr
from distrag.compiler.ir.values import Failure

if TYPE_CHECKING:
    from distrag.compiler.launch import Launch

CONTEXT_BYTES = 96


class Argument(NamedTuple):
    """One field of a kernel's state: a "number", an "array" to read, or "cells" to write."""

    kind: str
    value: Expr


class Fields(NamedTuple):
    """A kernel's arguments, by where their values come from. `inputs` are each source's columns and lengths.

    When the four kinds are laid end to end, `order` gives the place of each argument.
    """

    constants: list[bytes]
    inputs: dict[int, list[Expr]]
    variables: list[Argument]
    cells: list[int]
    order: list[int]

    @classmethod
    def of(cls, arguments: Sequence[Argument]) -> Fields:
        fields, ranks = cls([], {}, [], [], []), []
        for argument in arguments:
            kind, value = argument
            if value.op == "param":
                fields.constants.append(value.attr[0].ljust(8, b"\0"))
                ranks.append((0, 0))
            elif value.op in ("column", "extent"):
                fields.inputs.setdefault(value.attr[0], []).append(value)
                ranks.append((1, list(fields.inputs).index(value.attr[0])))
            elif kind == "cells":
                fields.cells.append(value.attr)
                ranks.append((3, 0))
            else:
                fields.variables.append(argument)
                ranks.append((2, 0))
        laid_out = sorted(range(len(ranks)), key=ranks.__getitem__)
        return fields._replace(order=sorted(range(len(ranks)), key=laid_out.__getitem__))


class Extern(Protocol):
    """A function that another compiler builds, and that is linked into the kernel.

    The symbol must change whenever the function does, because the kernel cache goes by the source.
    """

    symbol: str
    declaration: str

    def for_cpu(self) -> int:
        """The function's address. On the CPU the symbol is a pointer, because the address differs in each process."""

    def for_gpu(self, architecture: str) -> bytes:
        """LTO-IR that defines the symbol."""


@dataclass(frozen=True)
class Kernel:
    """C++, and what to pass to it. The source holds no constant and no name of the user's.

    `team_source` gives a long row to many threads; it is None where no row can be long. A kernel that `is_flat`
    has no `run_row` but `run_flat`, which deals its rows and its lists' items out to all threads.
    """

    source: str = field(repr=False)
    arguments: tuple[Argument, ...] = field(repr=False)
    externs: tuple[Extern, ...] = field(repr=False)
    accumulates: bool
    team_source: str | None = field(default=None, repr=False)
    table_bytes: int = 0  # for one item in each of the row's slots for tables
    loop_depth: int = 0
    has_independent_items: bool = False
    is_exact_in_teams: bool = False
    is_flat: bool = False

    @cached_property
    def fields(self) -> Fields:
        return Fields.of(self.arguments)

    @cached_property
    def state_bytes(self) -> int:
        return CONTEXT_BYTES + sum(32 if kind == "cells" else 8 for kind, _ in self.arguments)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.source.encode()).hexdigest()


class Allocation(NamedTuple):
    """`kind` is the ufunc that combines what is written to one cell, or "set" if each is written once."""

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
    number: int
    failed: Expr
    details: tuple[Expr, ...]


class Call(NamedTuple):
    """Work outside the kernels that takes these values and makes new sources, of which `source` is the first."""

    source: int
    operands: tuple[Expr, ...]


@dataclass
class Stage:
    """Steps that need only the results of earlier stages."""

    checks: list[HostCheck] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    primitives: list[Primitive] = field(default_factory=list)
    allocations: list[Allocation] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    first_check: float = math.inf

    @cached_property
    def places(self) -> dict[int, int]:
        """Which of the allocations holds each result."""
        return {each.result: k for k, each in enumerate(self.allocations)}


@dataclass
class Program:
    """A check's number is its key in `failures`; of several that fail, the lowest is raised."""

    stages: list[Stage]
    outputs: tuple[Expr, ...]
    failures: dict[int, Failure]

    @property
    def kernels(self) -> list[Kernel]:
        return [launch.kernel() for stage in self.stages for launch in stage.launches]
