"""Makes the recorded calls again, on tracers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from distrag.compiler.ir import lists
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr
from distrag.compiler.ir.values import Lst, Num, Scope
from distrag.trace.deferred.nodes import Node, Real, StoredArray, plain_real
from distrag.trace.recorder import Trace
from distrag.trace.tracer import History, Symbol, Symbolic, symbol_of, wrap
from distrag.trace.tree import leaves


class Lowerer:
    """The real numbers in `given` become parameters, whose values come with each run, at these places."""

    def __init__(self, trace: Trace, storage_of: Callable[[Node], StoredArray], given: Mapping[str, int]) -> None:
        self.trace, self._storage_of, self._given = trace, storage_of, given
        self._rows: dict[int, Expr | None] = {}
        self._made: dict[tuple[Any, ...], list[Any]] = {}

    def source(self, node: Node) -> Any:
        """A tracer that reads the node's value. Arrays of one length share their rows."""
        stored, aliases, length = self._storage_of(node)
        # With the type that was recorded, the calls on it need not be typed again.
        meta = node.meta if node.meta.item == stored.item and not node.meta.is_scalar else stored
        tracer = self.trace.source(stored.example, dict(aliases), meta, rows=self._rows.get(length))
        self._rows[length] = self.trace.sources[-1].rows
        if not node.meta.is_scalar:
            return tracer
        items = symbol_of(tracer).value
        assert isinstance(items, Lst)
        number = self.trace.inference.meta_of(node.value)
        return wrap(Symbol(self.trace, number, lists.at(Scope(), items, s.ZERO), History()))

    def _real(self, place: Real, number: str) -> Any:
        if number not in self._given:
            return plain_real(place, number)
        meta = self.trace.inference.meta_of(np.ones((), place.dtype))
        return wrap(Symbol(self.trace, meta, Num(s.given(self._given[number], place.dtype)), History()))

    def result(self, node: Node, operands: Sequence[Any]) -> Any:
        """A tracer, or the target of a sink."""
        call = node.call
        assert call is not None
        args, kwargs = call.arguments(operands, node.reals, self._real)
        if call.results is None:
            return call.function(*args, **kwargs)
        key = (call, *node.reals, *map(id, operands))
        if key not in self._made:
            self._made[key] = leaves(self.trace.call(call.function, args, kwargs))
        return self._made[key][node.part]

    def history_of(self, result: Any) -> History:
        return symbol_of(result).history if isinstance(result, Symbolic) else self.trace.sinks[id(result)].history
