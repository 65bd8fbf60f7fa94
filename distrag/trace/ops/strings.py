"""The functions of `ak.str` that compare and measure strings."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import awkward as ak

from distrag.compiler.ir import lists, loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, Unsupported
from distrag.compiler.ir.values import Lst, Num, Rec, Scope, Value, unwrap
from distrag.trace.table import Operation, lowers, text_constant
from distrag.trace.traversal import at_leaves, number, through
from distrag.trace.types import parts

GROUP = "Strings"


def place_among(op: Operation, scope: Scope, labels: list[str], text: Lst, absent: Expr) -> Expr:
    """The place of a string among the labels, or else `absent`."""
    if not labels:
        return absent
    table = scope.open(op.array(ak.Array(labels)))
    assert isinstance(table.item, Lst)
    matches = lists.same_text(scope.inside(table.steps), text, table.item)
    found, (index,) = loops.pick("first", loops.guarded(table.steps, matches))
    return s.select(found, index, absent)


def _membership(op: Operation, labels: list[Any]) -> Callable[[Scope, Lst], Expr]:
    if len(labels) == 1:
        return lambda scope, text: lists.same_text(scope, text, text_constant(labels[0]))
    table = op.array(ak.Array(labels))

    def contains(scope: Scope, text: Lst) -> Expr:
        matches = lists.mapped(
            scope, table, lambda inner, x: Num(lists.same_text(inner, text, x)) if isinstance(x, Lst) else Num(s.FALSE)
        )
        return loops.fold("logical_or", matches.steps, number(matches.item))

    return contains


@lowers(ak.str.is_in, GROUP, "ak.str.is_in(e.words, ['mu', '', 'π'])", limit="a computed set, or one with None")
def _is_in(op: Operation, array: Any, value_set: Any, **_: Any) -> Value:
    labels = list(value_set)
    if not all(isinstance(label, (str, bytes)) for label in labels):
        raise Unsupported("a set with missing values")
    contains = _membership(op, labels)

    def visit(scope: Scope, value: Value) -> Value:
        valid, inner = unwrap(value)
        if isinstance(inner, Lst) and inner.text:  # a missing string is in no set
            return Num(s.both(valid, contains(scope, scope.open(inner))))
        if isinstance(value, Rec):
            return value.map(lambda item: visit(scope, item))
        return lists.mapped(scope, value, visit) if isinstance(value, Lst) else through(scope, value, visit) or value

    return visit(op.scope, op.value(array))


@lowers(ak.str.length, GROUP, "ak.str.length(e.words)", limit="strings beside bytestrings")
def _text_length(op: Operation, array: Any, **_: Any) -> Value:
    kinds = {part.parameter("__array__") for part in parts(op.meta(array).item)}
    if {"string", "bytestring"} <= kinds:
        raise Unsupported("strings beside bytestrings")

    def characters(scope: Scope, value: Value) -> Value:
        if not isinstance(value, Lst):
            return value
        text = scope.open(value)
        starts_one = s.ne(s.apply("bitwise_and", number(text.item), s.const(0xC0, "uint8")), 0x80)
        return Num(lists.length(text) if "bytestring" in kinds else loops.count(loops.guarded(text.steps, starts_one)))

    return at_leaves(op.scope, op.value(array), characters)
