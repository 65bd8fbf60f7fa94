"""What a routine asks the runtime to gather from its inputs, once the kernels have written the positions."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from distrag.compiler.ir.expr import Expr
from distrag.compiler.ir.values import Failure


class Reading(Enum):
    ITEM = auto()
    FLAG = auto()  # whether a byte is not zero
    LOW_BIT_FIRST = auto()
    HIGH_BIT_FIRST = auto()
    LENGTH = auto()  # how many positions there are
    OFFSETS = auto()  # those of the lists that the last hop entered


class Hop(NamedTuple):
    """From the positions of some lists to those of their items. If `stops` is `starts`, that column holds offsets."""

    starts: Expr
    stops: Expr
    limit: Expr
    failure: Failure


class Need(NamedTuple):
    """One buffer or length of a result: what is read at the positions that the `hops` lead to."""

    hops: tuple[Hop, ...]
    reading: Reading
    column: Expr | None
    dtype: str


@dataclass(eq=False)
class Gather:
    """`positions` is the number of an output. A negative position gives zero, or an empty list."""

    positions: int
    needs: dict[int, Need]
