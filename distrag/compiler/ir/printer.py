"""Writes expressions and statements as text for people, in a form close to Python.

A value that is used twice, or that needs loops, gets a name, in the outermost block that has its variables.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from distrag.compiler.ir.expr import Expr, walk
from distrag.compiler.ir.loops import FIRST_LEVEL, VARIATION
from distrag.compiler.ir.ops import BINDERS, INLINE, STATEMENTS
from distrag.compiler.ir.scalar import given_number

_INFIX = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "less": "<",
    "less_equal": "<=",
    "equal": "==",
    "not_equal": "!=",
    "logical_and": "and",
    "logical_or": "or",
}
_LONGEST_UNNAMED = 80


@dataclass
class _Block:
    """The lines inside a statement. `level` is that of the variable that it binds, if any."""

    level: int | None
    lines: list[str] = field(default_factory=list)
    names: dict[Expr, str] = field(default_factory=dict)


def show(roots: Sequence[Expr]) -> str:
    """Statements as they are, and each other root on a line of its own."""
    printer = _Printer(roots)
    for root in roots:
        if root.op in STATEMENTS:
            printer.statement(root)
        else:
            printer.line(printer.value(root))
    return "\n".join(printer.blocks[0].lines)


def _variable(level: int) -> str:
    return {VARIATION: "variation", FIRST_LEVEL: "row"}.get(level, f"k{level}")


def _words(place: object) -> Iterator[str]:
    if isinstance(place, tuple):
        for part in place:
            yield from _words(part)
    else:
        yield "item" if place is None else str(place)


def _leaf(expr: Expr) -> str:
    if expr.op == "const":
        return str(bool(expr.attr) if expr.dtype == "bool" else expr.attr)
    if (number := given_number(expr)) is not None:
        return f"$given{number}"
    if expr.op == "param":
        return f"${np.frombuffer(expr.attr[0], expr.dtype)[0]!s}"
    if expr.op == "data":
        return f"${expr.dtype}[{len(expr.attr) // np.dtype(expr.dtype).itemsize}]"
    if expr.op == "result":
        return f"result{expr.attr}"
    if expr.op == "var":
        return _variable(expr.attr)
    place = ".".join([f"in{expr.attr[0]}", *_words(expr.attr[1])])
    return place if expr.op == "column" else f"len({place})"


class _Printer:
    def __init__(self, roots: Sequence[Expr]) -> None:
        self.uses = Counter([*roots, *[arg for expr in walk(roots) for arg in expr.args]])
        self.roots, self.blocks = set(roots), [_Block(None)]
        self.serial = 0

    def line(self, text: str) -> None:
        self.blocks[-1].lines.append(text)

    def value(self, expr: Expr) -> str:
        if not expr.args:
            return _leaf(expr)
        # A variable is that of the innermost block of its level.
        binding = [k for k, block in enumerate(self.blocks) if block.level is not None and expr.free >> block.level & 1]
        home = max(binding, default=0)
        if expr in self.blocks[home].names:
            return self.blocks[home].names[expr]
        self.blocks, inner = self.blocks[: home + 1], self.blocks[home + 1 :]
        text = self._define(expr)
        self.blocks += inner
        return text

    def _define(self, expr: Expr) -> str:
        nests = [arg for arg in expr.args if arg.op in STATEMENTS]
        text = self._applied(expr, [arg for arg in expr.args if arg.op not in STATEMENTS])
        is_short = len(text) <= _LONGEST_UNNAMED or expr in self.roots
        if not nests and is_short and (self.uses[expr] == 1 or expr.op in INLINE):
            return text
        lines = self._inside(None, nests)
        self.serial += 1
        name = self.blocks[-1].names[expr] = f"v{self.serial}"
        self.blocks[-1].lines += [f"{name} = {text}{':' if nests else ''}", *lines]
        return name

    def _applied(self, expr: Expr, operands: Sequence[Expr]) -> str:
        op, args = expr.op, [self.value(arg) for arg in operands]
        if op in _INFIX:
            pairs = zip(operands, args, strict=True)
            return f" {_INFIX[op]} ".join(f"({x})" if arg.op in _INFIX and " " in x else x for arg, x in pairs)
        if op == "load":
            args[0] += " + 1" * expr.attr
        elif op in ("cast", "truncate"):
            op = expr.dtype if op == "cast" else f"truncate_to_{expr.dtype}"
        elif op == "extern":
            op = expr.attr.symbol
        elif expr.attr is not None:
            args.insert(0, str(expr.attr[0] if op == "pick" else expr.attr))
        return f"{op}({', '.join(args)})"

    def _inside(self, level: int | None, statements: Sequence[Expr]) -> list[str]:
        self.blocks.append(_Block(level))
        for statement in statements:
            self.statement(statement)
        return [f"    {line}" for line in self.blocks.pop().lines]

    def statement(self, statement: Expr) -> None:
        op, level = statement.op, statement.attr
        if op == "seq":
            for each in statement.args:
                self.statement(each)
            return
        args = [self.value(arg) for arg in statement.args if arg.op not in STATEMENTS]
        if op == "for":
            bound = "" if statement.args[1] is statement.args[2] else f" within {args[2]}"
            text = f"for {_variable(level)} in range({args[0]}, {args[1]}){bound}:"
        elif op == "cursor":
            text = f"with cursor({', '.join(args)}) as {_variable(level)}:"
        elif op == "if":
            text = f"if {args[0]}:"
        elif op == "update":
            text = f"{statement.attr[0]} {_leaf(statement.attr[1])}[{args[0]}], {args[1]}"
        elif op == "append":
            text = f"append to {_leaf(statement.attr[1])} from {args[0]}, {args[1]}"
        else:
            text = f"{op} {', '.join(args)}"
        lines = self._inside(level if op in BINDERS else None, [x for x in statement.args if x.op in STATEMENTS])
        self.blocks[-1].lines += [text, *lines]
