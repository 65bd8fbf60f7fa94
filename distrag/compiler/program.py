"""What the compiler hands to the runtime. It holds no data and can be pickled."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Protocol

from distrag.compiler.expr import Expr
from distrag.compiler.values import Failure

if TYPE_CHECKING:
    from distrag.compiler.launch import Launch

CONTEXT_BYTES = 96


class Argument(NamedTuple):
    """One field of a kernel's state: a "number", an "array" to read, or "cells" to write."""

    kind: str
    value: Expr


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
    uses_scratch: bool = False
    loop_depth: int = 0
    has_independent_items: bool = False
    is_flat: bool = False

    @cached_property
    def constants(self) -> tuple[bytes, ...]:
        """The state's fields, with those that are known beforehand filled in."""
        return tuple(value.attr[0].ljust(8, b"\0") if value.op == "param" else b"" for _, value in self.arguments)

    @cached_property
    def inputs(self) -> dict[int, list[tuple[int, Expr]]]:
        """The fields that hold each source's columns and lengths."""
        found: dict[int, list[tuple[int, Expr]]] = {}
        for k, (_, value) in enumerate(self.arguments):
            if value.op in ("column", "extent"):
                found.setdefault(value.attr[0], []).append((k, value))
        return found

    @cached_property
    def variables(self) -> tuple[tuple[int, str, Expr], ...]:
        """The fields that are neither constants nor inputs."""
        numbered = enumerate(self.arguments)
        return tuple((k, kind, value) for k, (kind, value) in numbered if value.op not in ("param", "column", "extent"))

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


@dataclass
class Program:
    """A check's number is its key in `failures`; of several that fail, the lowest is raised."""

    stages: list[Stage]
    outputs: tuple[Expr, ...]
    failures: dict[int, Failure]

    @property
    def kernels(self) -> list[Kernel]:
        return [launch.kernel() for stage in self.stages for launch in stage.launches]
