"""Every use of correctionlib's private names. It is only ever found among the modules that the user imported."""

from __future__ import annotations

import inspect
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial, wraps
from typing import Any

import numpy as np

from distrag.compiler.ir.expr import Unsupported
from distrag.patches import Patch
from distrag.trace.standins.base import StandIn
from distrag.trace.tracer import Symbolic

_HIGH, _CORE = "correctionlib.highlevel", "correctionlib._core"
Traced = Callable[[Any, tuple[Any, ...]], Any]


def tracing_patches(traced: Traced) -> Iterator[Patch]:
    """`traced(correction, args)` takes the evaluations that have a tracer among their arguments."""
    if _HIGH in sys.modules:
        yield sys.modules[_HIGH], "_evaluate", partial(_direct, Symbolic, traced)
        yield sys.modules[_HIGH], "_wrap_awkward", partial(_from_graph, traced)


def deferring_patches(deferred: Traced) -> Iterator[Patch]:
    """The same for stand-ins. `deferred` gives NotImplemented for those that cannot wait."""
    if _HIGH in sys.modules:
        yield sys.modules[_HIGH], "_evaluate", partial(_direct, StandIn, deferred)


def _direct(kind: type, traced: Traced, original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def evaluate(correction: Any, *args: Any) -> Any:
        result = traced(correction, args) if any(isinstance(x, kind) for x in args) else NotImplemented
        return original(correction, *args) if result is NotImplemented else result

    return evaluate


def _from_graph(traced: Traced, original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def evaluate(compiled: Any, *args: Any) -> Any:
        if not any(isinstance(x, Symbolic) for x in args):
            return original(compiled, *args)
        # A graph holds the caller itself, so that cannot be replaced, and it passes on only the C++ evaluator.
        for value in sys._getframe(1).f_locals.values():
            if type(value).__module__ == _HIGH and getattr(value, "_base", None) is compiled.__self__:
                return traced(value, args)
        raise Unsupported("this version of correctionlib does not show which correction it evaluates")

    return evaluate


def broadcast_call(function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Call a function of flat arrays as correctionlib calls its evaluator."""
    return inspect.unwrap(sys.modules[_HIGH]._wrap_awkward)(function, *args)


def evaluator(correction: Any) -> Callable[..., Any]:
    found: Callable[..., Any] = correction._base.evalv
    return found


def document(correction: Any) -> dict[str, dict[str, Any]]:
    """The "corrections" and "compound_corrections" of a correction's set, by name. Reals stay text; see `reals`."""
    return _parsed(correction._context._data)


def identity(correction: Any) -> tuple[str, bool, str]:
    """Equal for corrections of one name in equal sets, however often those were loaded."""
    return correction.name, is_compound(correction), correction._context._data


def is_compound(correction: Any) -> bool:
    return isinstance(correction, sys.modules[_HIGH].CompoundCorrection)


@lru_cache(maxsize=16)
def _parsed(text: str) -> dict[str, dict[str, Any]]:
    whole = json.loads(text, parse_float=str, parse_constant=str)
    kinds = ("corrections", "compound_corrections")
    return {kind: {each["name"]: each for each in whole.get(kind) or ()} for kind in kinds}


def reals(texts: Sequence[str | int]) -> np.ndarray:
    """The numbers as correctionlib reads them.

    Its JSON parser can be a few units off in the last place. Python's is exact, and would move bin edges.
    """
    if not texts:
        return np.zeros(0)
    infinite = {"inf": "Infinity", "+inf": "Infinity", "-inf": "-Infinity"}
    real = {"name": "x", "type": "real"}
    bins = {"n": len(texts), "low": 0.0, "high": float(len(texts))}
    table = {"nodetype": "binning", "input": "x", "edges": bins, "flow": "error", "content": None}
    correction = {"name": "table", "version": 0, "inputs": [real], "output": real, "data": table}
    listed = ",".join([infinite.get(text, text) for text in map(str, texts)])
    source = json.dumps({"schema_version": 2, "corrections": [correction]}).replace("null", f"[{listed}]")
    found: np.ndarray = sys.modules[_CORE].CorrectionSet.from_string(source)["table"].evalv(np.arange(len(texts)) + 0.5)
    return found


def syntax_tree(expression: str, variables: int, parameters: Sequence[float]) -> tuple[Any, ...]:
    """A formula as correctionlib parses it: ("VARIABLE", k), ("LITERAL", x), or an operator and its operands."""
    core, names = sys.modules[_CORE], [str(k) for k in range(variables)]
    inputs = [core.Variable.from_string(json.dumps({"name": name, "type": "real"})) for name in names]
    given = {"expression": expression, "parser": "TFormula", "variables": names, "parameters": parameters}

    def plain(tree: Any) -> tuple[Any, ...]:
        children = tree.children
        return (tree.data.name, *map(plain, children)) if children else (tree.nodetype.name, tree.data)

    formula = core.Formula.from_string(json.dumps(given), inputs)
    return plain(formula.ast)
