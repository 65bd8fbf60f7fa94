"""The table of fused operations. It drives the tracer, the tests and `docs/generated/operations.md`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from distrag.compiler.ir import lists
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Unsupported
from distrag.compiler.ir.values import Failure, Lst, Num, Opt, Scope, Value, Void, unwrap
from distrag.trace.tracer import History, Symbolic, symbol_of
from distrag.trace.types import Meta, list_depths

if TYPE_CHECKING:
    from distrag.trace.recorder import Trace

F = TypeVar("F", bound=Callable[..., Any])
C = TypeVar("C", bound=type)
_NONE_AS_NUMBER = Failure(TypeError, "Encountered a None value, but None conversion/promotion is disabled")


class Entry(NamedTuple):
    """`lower` takes an `Operation` and then the function's own arguments, and returns values.

    `examples` are expressions in `e`, the sample events of the tests. `limit` says what falls back.
    """

    lower: Callable[..., Any]
    group: str = ""
    examples: tuple[str, ...] = ()
    limit: str = ""


OPERATIONS: dict[Any, Entry] = {}
_HELPERS: dict[Any, Entry] = {}
# By place and by name, the arguments that a lowering needs as plain NumPy arrays, and not as tracers.
TABLE_ARGUMENTS: dict[Any, tuple[int | str, ...]] = {}
# Functions that give the entry for a callable that no table can list, such as a user's ufunc.
FINDERS: list[Callable[[Any], Entry | None]] = []


def lowers(function: Any, group: str, *examples: str, limit: str = "") -> Callable[[F], F]:
    def register(lower: F) -> F:
        OPERATIONS[function] = Entry(lower, group, examples, limit)
        return lower

    return register


def lowers_helper(function: Callable[..., Any]) -> Callable[[F], F]:
    """As `lowers`, for a function of distrag's own, which users never call and the manual does not list."""

    def register(lower: F) -> F:
        _HELPERS[function] = Entry(lower)
        return lower

    return register


def lowers_itself(cls: C) -> C:
    """Decorates a class of functions, such as corrections, each of which has a method `lower`."""
    FINDERS.append(lambda function: Entry(function.lower) if isinstance(function, cls) else None)  # type: ignore[attr-defined]
    return cls


def find_entry(function: Any) -> Entry | None:
    listed = OPERATIONS.get(function) or _HELPERS.get(function)
    return listed or next(filter(None, (find(function) for find in FINDERS)), None)


def is_number(x: Any) -> bool:
    return isinstance(x, (bool, int, float, complex)) or (
        getattr(x, "shape", None) == () and not isinstance(x, (Symbolic, str, bytes))
    )


class Operation:
    """One call being lowered: where its checks go, and how its arguments become values."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        # The `Meta` of the result, once it is known.
        self.result: Any = None
        self.scope = Scope(trace.next_order())
        self.history = History(checks=self.scope.checks)

    def value(self, x: Any, may_be_record: bool = False) -> Value:
        """Any argument as a value: an array, a number, a string or None."""
        if x is None:
            return Opt(s.FALSE, Void())
        if isinstance(x, (str, bytes)):
            return text_constant(x)
        if is_number(x):
            return number_constant(x)
        symbol = symbol_of(x if isinstance(x, Symbolic) else self.trace.constant(x))
        if symbol.meta.obstacle:
            raise Unsupported(symbol.meta.obstacle)
        if symbol.meta.is_record and not may_be_record:
            raise Unsupported("its argument is a single record")
        self.history.parents.append(symbol.history)
        if not symbol.meta.is_scalar:
            return symbol.value
        valid, number = unwrap(symbol.value)
        self.scope.require(valid, _NONE_AS_NUMBER)
        return number

    def array(self, x: Any) -> Lst:
        value = self.value(x)
        if not isinstance(value, Lst) or value.text:
            raise Unsupported("its argument is not an array")
        return value

    def meta(self, x: Any) -> Meta:
        return symbol_of(x if isinstance(x, Symbolic) else self.trace.constant(x)).meta

    def axis(self, x: Any, axis: Any) -> int:
        """The axis counted from the outside."""
        axis = self.any_axis(x, axis)
        if axis < 0:
            raise Unsupported("a negative axis in an array whose fields differ in depth")
        return int(axis)

    def any_axis(self, x: Any, axis: Any) -> int:
        """The axis counted from the outside, or still from the leaves if they lie at different depths."""
        if not hasattr(axis, "__index__"):
            raise Unsupported(f"axis={axis!r}")
        depths = list_depths(self.meta(x).item)
        return int(axis) if axis >= 0 or len(depths) > 1 else int(axis) + depths.pop() + 1


def number_constant(x: Any) -> Num:
    dtype = np.asarray(x).dtype.name
    if dtype not in s.DTYPES:
        raise Unsupported(f"{dtype} values are not fused")
    return Num(s.param(x, dtype))


def text_constant(text: str | bytes) -> Lst:
    encoded = text.encode("utf-8", "surrogateescape") if isinstance(text, str) else text
    table = s.data(np.frombuffer(encoded, np.uint8))
    lst = lists.tabulated(Scope(), s.size(table), lambda _, k: Num(s.lookup(table, k)))
    return Lst(lst.steps, lst.item, text=True)
