"""Where the rows of several lazy arrays meet, each partition must hold the same rows of all of them.

That is so if every partition has as many rows of one as of the others. Each task checks its own.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import awkward as ak

from distrag.compiler.ir import lists
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.values import Failure, Lst
from distrag.trace.table import Operation
from distrag.trace.tracer import Tracer, symbol_of, trace_among, wrap

_UNEVEN = (
    " have {0} and {1} rows in one partition. While distrag is enabled, dask.compute and .compute() realign such "
    "arrays, but futures and delayed values cannot; for those, call eager_compute_divisions() on each operand first"
)


class Pairing(enum.Enum):
    """What eager Awkward asks of the lengths of the whole operands."""

    BROADCAST = "equal, but one row is repeated, and no rows give none"
    EQUAL = "equal"
    INDEX = "an array, and an index with a list for each of its rows"
    MASK = "an array, and a mask of any length, which stands for the positions of its true items"
    COUNTS = "an array, and counts that add up to its length"


class UnevenPartitions(ValueError):
    """A meeting's check failed."""

    @property
    def meeting(self) -> str:
        """Its name is in the text, because that is all which a kernel's error carries."""
        return re.findall(r"^the operands of (.*?) have \d+ and ", str(self), re.DOTALL)[0]


@dataclass(frozen=True)
class Meeting:
    """The inputs of a layer that go row by row, by their `places` among all its inputs.

    It `is_settled` if their lengths were known to match when the graph was built.
    """

    name: str
    rule: Pairing
    places: tuple[int, ...]
    is_settled: bool = False

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """The inputs, once checked. Traced ones carry the check with them."""
        if self.rule is Pairing.COUNTS:
            return inputs  # ak.unflatten has a check of its own
        places, checked = [k for k in self.places if isinstance(inputs[k], ak.Array)], list(inputs)
        for k in places[1:]:
            checked[k] = self._as_long_as(inputs[k], inputs[places[0]])
        return checked

    @property
    def _message(self) -> str:
        return "the operands of " + self.name.replace("{", "{{").replace("}", "}}") + _UNEVEN

    def _as_long_as(self, array: Any, first: Any) -> Any:
        trace = trace_among((array, first))
        if trace is None:
            if ak.backend(array, first) != "typetracer" and len(array) != len(first):
                raise UnevenPartitions(self._message.format(len(first), len(array)))
            return array
        one, other = (symbol_of(x if isinstance(x, Tracer) else trace.constant(x)) for x in (first, array))
        assert isinstance(one.value, Lst) and isinstance(other.value, Lst)
        if one.value.steps == other.value.steps:
            return array  # the same loops, as under one mask
        op = Operation(trace)
        op.history.parents += [one.history, other.history]
        lengths = [lists.length(op.scope.open(value)) for value in (one.value, other.value)]
        op.scope.require(s.eq(*lengths), Failure(UnevenPartitions, self._message), *lengths)
        return wrap(replace(other, history=op.history))
