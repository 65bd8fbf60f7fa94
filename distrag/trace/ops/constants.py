"""`ak.Array` itself: arrays made of traced ones, and constant tables with traced indices.

Neither goes through Awkward's protocols, so both are intercepted while a trace runs.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

import awkward as ak

from distrag.compiler.ir.expr import Unsupported
from distrag.compiler.ir.values import Failure, Lst, Value, record
from distrag.patches import TRACING, Patch
from distrag.trace.table import Operation, lowers
from distrag.trace.tracer import Tracer, symbol_of, trace_among
from distrag.trace.traversal import align

_UNEQUAL_COLUMNS = Failure(
    ValueError, "dict of arrays in ak.Array constructor must have arrays of equal length ({0} vs {1})"
)


@lowers(ak.Array, "Records", "ak.Array({'a': e.x, 'b': e.n[::-1]}, with_name='Row')", "ak.Array(e.jets)")
def _array(op: Operation, data: Any, *, backend: Any = None, **_: Any) -> Value:
    if backend is not None:
        raise Unsupported("the argument backend")
    if not isinstance(data, dict):
        return op.array(data)
    columns = align(op.scope, [op.array(column) for column in data.values()], _UNEQUAL_COLUMNS)
    return Lst(columns[0].steps, record({key: column.item for key, column in zip(data, columns, strict=True)}))


def _constructing(original: Callable[..., None]) -> Callable[..., None]:
    @wraps(original)
    def construct(self: Any, data: Any, **options: Any) -> None:
        tracers = [x for x in (data.values() if type(data) is dict else (data,)) if isinstance(x, Tracer)]
        if not tracers:
            original(self, data, **options)
        elif type(self) is not ak.Array:
            raise Unsupported(f"it calls {type(self).__name__} on a traced array")
        else:
            Tracer._become(self, symbol_of(tracers[0]).trace.call(ak.Array, (data,), options))

    return construct


def _indexing(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def index(self: Any, where: Any) -> Any:
        trace = trace_among(where if isinstance(where, tuple) else (where,))
        if trace is None:
            return original(self, where)
        return trace.call(operator.getitem, (trace.constant(self), where), {})

    return index


@TRACING.wraps("Arrays are made of traced ones, and tables take traced indices.")
def _patches() -> Iterator[Patch]:
    yield ak.Array, "__init__", _constructing
    yield ak.Array, "__getitem__", _indexing
