"""Turns a test of bits back into the conditions that were packed into them, as by coffea's `PackedSelection`.

Each cut can then be made on its own, and those that the test leaves out are not made at all.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, rewriter
from distrag.compiler.passes.body import Body

# The condition under which each bit is set, by the bit's value. The others are never set.
Bits = dict[int, Expr]


def _number(expr: Expr) -> int | None:
    """The value of a constant that is not negative."""
    if expr.op == "param" and s.given_number(expr) is None:
        value = int(np.frombuffer(expr.attr[0], expr.dtype)[0])
    elif expr.op == "const":
        value = expr.attr
    else:
        return None
    return value if value >= 0 else None


def unpack(body: Body) -> Body:
    @cache
    def bits(word: Expr) -> Bits | None:
        """None unless the word is made of conditions and constants alone."""
        if word.dtype == "bool":
            return {1: word}
        if s.is_float(word.dtype):
            return None
        if (number := _number(word)) is not None:
            return {1 << k: s.TRUE for k in range(number.bit_length()) if number >> k & 1}
        if word.op not in ("cast", "select", "multiply", "bitwise_or", "bitwise_and"):
            return None
        operands = [found for found in map(bits, word.args) if found is not None]
        if len(operands) < len(word.args):
            return None
        if word.op == "cast":
            return operands[0] if sum(operands[0]) <= np.iinfo(word.dtype).max else None
        a, b = operands[-2:]
        if word.op == "select":
            return {bit: s.select(word.args[0], a.get(bit, s.FALSE), b.get(bit, s.FALSE)) for bit in a | b}
        if word.op == "bitwise_or":
            return {bit: s.either(a.get(bit, s.FALSE), b.get(bit, s.FALSE)) for bit in a | b}
        if word.op == "bitwise_and":
            return {bit: s.both(a[bit], b[bit]) for bit in a if bit in b}
        # A product is a choice if one factor is zero or one.
        flag, other = (a, b) if a.keys() <= {1} else (b, a)
        return {bit: s.both(flag.get(1, s.FALSE), x) for bit, x in other.items()} if flag.keys() <= {1} else None

    def rule(expr: Expr) -> Expr:
        if expr.op not in ("equal", "not_equal"):
            return expr
        word, other = expr.args if expr.args[0].op == "bitwise_and" else expr.args[::-1]
        if word.op != "bitwise_and" or (found := bits(word)) is None or (wanted := _number(other)) is None:
            return expr
        each = [condition if wanted & bit else s.negate(condition) for bit, condition in sorted(found.items())]
        is_equal = s.FALSE if wanted & ~sum(found) else s.both(*each)
        return is_equal if expr.op == "equal" else s.negate(is_equal)

    rewrite = rewriter(rule)
    return body.rewritten(lambda statements: list(map(rewrite, statements)))
