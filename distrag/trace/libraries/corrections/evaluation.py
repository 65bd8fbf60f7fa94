"""`correction.evaluate(...)` as a traced operation: its arguments, and the stack of a compound correction."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import awkward as ak
import numpy as np

from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, Unsupported
from distrag.compiler.ir.values import Lst, Num, Scope, Value
from distrag.patches import AFTER_FUSE, TRACING
from distrag.trace.libraries.corrections import correctionlib_adapter as adapter
from distrag.trace.libraries.corrections.formulas import REAL
from distrag.trace.libraries.corrections.nodes import Input, Lowering, failure
from distrag.trace.standins.base import applied
from distrag.trace.standins.numeric import by_item, can_defer, is_deferred_flat
from distrag.trace.table import Operation, lowers_itself
from distrag.trace.tracer import Tracer
from distrag.trace.traversal import elementwise, number
from distrag.trace.types import is_text, leaf_type

_DTYPES = {"int": s.INDEX, "real": REAL}
_UPDATES: dict[str, Callable[[Expr, Expr], Expr]] = {"+": s.add, "*": s.mul, "/": s.div, "last": lambda _, b: b}


def _has_strings(x: Any) -> bool:
    return isinstance(x, ak.Array) and is_text(leaf_type(x.layout.form.type))


@lowers_itself
class Evaluation:
    """A correction as a function of Awkward arrays."""

    is_elementwise = True

    def __init__(self, correction: Any) -> None:
        self.correction = correction
        self.__name__ = f"correction {correction.name!r}"
        self._identity = adapter.identity(correction)

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Evaluation) and other._identity == self._identity

    def __call__(self, *args: Any) -> Any:
        if any(isinstance(x, ak.Array) and ak.backend(x) == "typetracer" for x in args):
            # correctionlib takes no column of strings, so it cannot tell the type of the result for one.
            pairs = zip(args, self.correction.inputs, strict=False)
            texts = {k for k, (x, variable) in enumerate(pairs) if variable.type == "string" and _has_strings(x)}
            if texts and len(args) == len(self.correction.inputs):
                numbers = [ak.str.length(x) if k in texts else x for k, x in enumerate(args)]
                return adapter.broadcast_call(lambda *_: np.zeros(0), numbers)
        return adapter.broadcast_call(adapter.evaluator(self.correction), args)

    def lower(self, op: Operation, *args: Any) -> Value:
        values = [x if isinstance(x, (str, int, float)) else op.value(x) for x in args]
        return elementwise(op.scope, values, lambda scope, items: Num(self._value(op, scope, items)))

    def _value(self, op: Operation, scope: Scope, items: list[Any]) -> Expr:
        name, document = self.correction.name, adapter.document(self.correction)
        is_compound = adapter.is_compound(self.correction)
        own = document["compound_corrections" if is_compound else "corrections"][name]
        inputs = {}
        for variable, item in zip(own["inputs"], items, strict=True):
            inputs[variable["name"]] = _as_input(item, variable["type"])

        stack = [document["corrections"][each] for each in own["stack"]] if is_compound else [own]
        for variable in [variable for correction in (own, *stack) for variable in correction["inputs"]]:
            given = _type_of(inputs[variable["name"]])
            if given != variable["type"]:
                problem = f"the input {variable['name']!r} has the wrong type: got {given}, expected {variable['type']}"
                scope.require(s.FALSE, failure(RuntimeError, name, problem))
                return s.const(0, REAL)
        result = None
        for correction in stack:
            factor = Lowering(op, scope, correction, inputs).value()
            for updated in own.get("inputs_update", ()):
                inputs[updated] = _UPDATES[own["input_op"]](inputs[updated], factor)  # type: ignore[arg-type]
            result = factor if result is None else _UPDATES[own["output_op"]](result, factor)
        return s.const(0, REAL) if result is None else result


def _as_input(item: Any, wanted: str) -> Input:
    """Arrays are converted to the input's type, and Python's numbers are not."""
    if isinstance(item, (str, Lst)):
        return item
    if isinstance(item, Value):
        return s.cast(number(item), _DTYPES.get(wanted, REAL))
    return s.param(item, s.INDEX if isinstance(item, int) and -(2**63) <= item < 2**63 else REAL)


def _type_of(x: Input) -> str:
    return "string" if not isinstance(x, Expr) else "real" if x.dtype == REAL else "int"


def _traced(correction: Any, args: tuple[Any, ...]) -> Any:
    if not any(isinstance(x, Tracer) for x in args):
        raise Unsupported(f"it evaluates the correction {correction.name!r} on computed numbers, and on no array")
    return applied(Evaluation(correction), *args)


def _deferred(correction: Any, args: tuple[Any, ...]) -> Any:
    if any(isinstance(x, ak.Array) for x in args):
        return applied(Evaluation(correction), *args)
    # NumPy's arrays give one of NumPy's.
    if any(map(is_deferred_flat, args)) and can_defer(tuple(x for x in args if type(x) is not str)):
        return by_item(Evaluation(correction), *args)
    return NotImplemented


AFTER_FUSE.wraps("correctionlib's corrections take stand-ins.")(partial(adapter.deferring_patches, _deferred))
TRACING.wraps("correctionlib's corrections take traced values.")(partial(adapter.tracing_patches, _traced))
