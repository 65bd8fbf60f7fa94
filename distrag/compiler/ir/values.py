"""What an array is inside a kernel: numbers, records, options, unions and lists of expressions.

A list is a loop domain and its item as a function of the loop variables. The partition is the outermost
list. A value at `level` may use the variables below that level.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from distrag.compiler.ir import loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr
from distrag.compiler.ir.loops import Steps

RUNTIME_SIZE = -1


@dataclass(frozen=True, eq=False)
class Num:
    expr: Expr


@dataclass(frozen=True, eq=False)
class Void:
    """An item that never exists, so its type is unknown."""


@dataclass(frozen=True, eq=False)
class Opt:
    valid: Expr
    value: Value


@dataclass(frozen=True, eq=False)
class Union:
    tag: Expr
    variants: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class Rec:
    """Fields are computed when first asked for: a record may have a thousand, and a query use three."""

    fields: Mapping[str, Callable[[], Value]]
    name: str | None = None
    is_tuple: bool = False

    def __getitem__(self, key: str) -> Value:
        return self.fields[key]()

    def computed(self) -> list[Value]:
        """The fields that have been asked for. No result depends on another."""
        return [get() for get in self.fields.values() if not isinstance(get, partial) or get.args[1] in get.args[0]]

    def map(self, function: Callable[[Value], Value]) -> Rec:
        return replace(self, fields=lazy_record(self.fields, lambda key: function(self[key])).fields)


@dataclass(frozen=True, eq=False)
class Lst:
    """`size` is None for lists of any length, else the length that all share, or `RUNTIME_SIZE`.

    `count` is the length in closed form, where the domain does not make it plain.
    """

    steps: Steps
    item: Value
    size: int | None = None
    text: bool = False
    count: Expr | None = None


Value = Num | Void | Opt | Union | Rec | Lst


class _Remembered(dict[str, Value]):
    def __init__(self, field_of: Callable[[str], Value]) -> None:
        self.field_of = field_of

    def __missing__(self, key: str) -> Value:
        return self.setdefault(key, self.field_of(key))


def lazy_record(keys: Iterable[str], field_of: Callable[[str], Value]) -> Rec:
    remembered = _Remembered(field_of)
    return Rec({key: partial(_Remembered.__getitem__, remembered, key) for key in keys})


def record(fields: Mapping[str, Value]) -> Rec:
    return lazy_record(fields, fields.__getitem__)


def optional(valid: Expr, value: Value) -> Opt:
    return Opt(s.both(valid, value.valid), value.value) if isinstance(value, Opt) else Opt(valid, value)


def unwrap(value: Value) -> tuple[Expr, Value]:
    """Whether the value is there, and what it is if so."""
    return (value.valid, value.value) if isinstance(value, Opt) else (s.TRUE, value)


def is_list(value: object) -> bool:
    """Strings are lists of bytes, but count as single items."""
    return isinstance(value, Lst) and not value.text


def substitute(value: Value, mapping: Mapping[int, Expr], level: int) -> Value:
    """Replace variables; the result is a value at `level`."""
    if isinstance(value, Num):
        return Num(loops.substitute(value.expr, mapping))
    if isinstance(value, Opt):
        return Opt(loops.substitute(value.valid, mapping), substitute(value.value, mapping, level))
    if isinstance(value, Rec):
        return value.map(lambda item: substitute(item, mapping, level))
    if isinstance(value, Union):
        return Union(loops.substitute(value.tag, mapping), tuple(substitute(v, mapping, level) for v in value.variants))
    if isinstance(value, Lst):
        steps, inner, inner_level = loops.move(value.steps, mapping, level)
        count = None if value.count is None else loops.substitute(value.count, mapping)
        return Lst(steps, substitute(value.item, inner, inner_level), value.size, value.text, count)
    return value


class Failure(NamedTuple):
    """An error to raise. `{0}` and `{1}` in the message stand for a check's details."""

    error: type[Exception]
    message: str


class Check(NamedTuple):
    """Fails at every point of `steps`. Of several failures the lowest `order` wins, then the lowest row."""

    order: tuple[int, ...]
    failure: Failure
    steps: Steps
    details: tuple[Expr, Expr]


@dataclass(frozen=True)
class Scope:
    """A place inside the loops, from which checks are collected."""

    order: int = 0
    checks: list[Check] = field(default_factory=list)
    steps: Steps = ()
    level: int = loops.FIRST_LEVEL

    @property
    def is_top(self) -> bool:
        return self.level == loops.FIRST_LEVEL

    @property
    def next(self) -> Expr:
        """The variable of a loop that starts here."""
        return s.var(self.level)

    def open(self, lst: Lst) -> Lst:
        """The list with its variables numbered from here, so that equal domains compare equal."""
        if [v.attr for v in loops.variables(lst.steps)][:1] == [self.level]:
            return lst
        opened = substitute(lst, {}, self.level)
        assert isinstance(opened, Lst)
        return opened

    def inside(self, steps: Steps) -> Scope:
        return replace(self, steps=self.steps + steps, level=self.level + len(loops.variables(steps)))

    def upto(self, length: Expr) -> Scope:
        return self.inside((loops.upto(self.level, length),))

    def when(self, condition: Expr) -> Scope:
        return replace(self, steps=loops.guarded(self.steps, condition))

    def require(self, condition: Expr, failure: Failure, a: Expr = s.ZERO, b: Expr = s.ZERO) -> None:
        if condition is not s.TRUE:
            steps = loops.guarded(self.steps, s.negate(condition))
            self.checks.append(Check((self.order, len(self.checks)), failure, steps, (a, b)))
