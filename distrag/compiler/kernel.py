"""A kernel: C++, and what to pass to it."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

from distrag.compiler.abi import ARGUMENT_BYTES, CONTEXT
from distrag.compiler.ir.expr import Expr
from distrag.compiler.ir.scalar import given_number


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
            if value.op == "param" and given_number(value) is None:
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
    """One launch's C++ for one device. The source holds no constant and no name of the user's."""

    source: str = field(repr=False)
    arguments: tuple[Argument, ...] = field(repr=False)
    externs: tuple[Extern, ...] = field(repr=False)

    @cached_property
    def fields(self) -> Fields:
        return Fields.of(self.arguments)

    @cached_property
    def state_bytes(self) -> int:
        return CONTEXT.size + sum(ARGUMENT_BYTES[kind] for kind, _ in self.arguments)

    @cached_property
    def lines(self) -> int:
        return self.source.count("\n")

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.source.encode()).hexdigest()
