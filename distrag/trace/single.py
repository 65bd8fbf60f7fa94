"""A symbolic `ak.Record`: one record taken out of an array."""

from __future__ import annotations

import operator
from typing import Any

from numpy.lib.mixins import NDArrayOperatorsMixin

from distrag.compiler.ir.expr import Unsupported
from distrag.trace.tracer import Symbol, Symbolic, symbol_of


class RecordTracer(Symbolic, NDArrayOperatorsMixin):
    def __init__(self, symbol: Symbol) -> None:
        self.__dict__["_symbol"] = symbol

    def __getitem__(self, where: Any) -> Any:
        return symbol_of(self).trace.call(operator.getitem, (self, where), {})

    def __getattr__(self, name: str) -> Any:
        example = symbol_of(self).meta.example
        if name == "fields":
            return example.fields
        if not name.startswith("_") and hasattr(type(example), name):
            raise Unsupported(f"it uses .{name} of a single record")
        if name in example.fields:
            return self[name]
        raise AttributeError(f"no field named {name!r}")

    def __setitem__(self, where: Any, what: Any) -> None:
        raise Unsupported("it changes a single record")

    def __copy__(self) -> RecordTracer:
        return RecordTracer(symbol_of(self))
