"""The table of operations: every kind of node, what it takes and gives, and what the passes may assume of it.

A signature lists the kinds of the operands, and after the arrow that of the result:

| kind           | what it is                                                                 |
| -------------- | -------------------------------------------------------------------------- |
| `T`            | a number; all `T`, `real` and `whole` of one node have the same dtype      |
| `real`         | a `T` that is a float                                                      |
| `whole`        | a `T` that is no float                                                     |
| `number`       | a number of any dtype                                                      |
| `index`, dtype | a number of that dtype; an index is an int64                               |
| `array`, `T[]` | a flat array, of any dtype or of `T`                                       |
| `operand`      | a number or an array                                                       |
| `choice`       | what a `pick` gives                                                        |
| `statement`    | a statement. In an expression, it is a nest of loops that ends in a yield. |
| `...`          | any number of the kind before it, or none                                  |
"""

from __future__ import annotations

from enum import Flag, auto
from typing import NamedTuple


class Trait(Flag):
    NONE = 0
    INLINE = auto()  # known before a kernel starts, so it takes no code
    UFUNC = auto()  # it means what NumPy's ufunc of its name means
    ON_HOST = auto()  # no ufunc, but `evaluate.py` can work it out between launches
    COMPARISON = auto()
    NATURAL = auto()  # never negative
    COSTLY = auto()  # worth a branch to skip, or a table to remember
    SERIAL = auto()  # not costly, but processors have no vector instruction for it
    CLOSES_LOOP = auto()  # a kernel runs its last operand's loops to get it
    LIFTED = auto()  # where it depends on no row, `lift` makes a launch or a primitive of it
    BEFORE_LIFT = auto()  # no kernel holds it
    TIDY = auto()  # right only for a tidy row
    NESTS = auto()  # its last operand is the statement inside it
    BINDS = auto()  # it gives that statement the variable whose level is its attribute
    NEEDS_ROW = auto()  # it cannot run for one item alone, even if it does not name the row


class Op(NamedTuple):
    operands: tuple[str, ...]
    result: str
    traits: Trait
    meaning: str


OPS: dict[str, Op] = {}


def _define(names: str, signature: str, traits: Trait = Trait.NONE, meaning: str = "") -> None:
    operands, result = signature.split("->")
    OPS.update(dict.fromkeys(names.split(), Op(tuple(operands.split()), result.strip(), traits, meaning)))


_LEAF = Trait.INLINE | Trait.ON_HOST
_define("const", "-> number", _LEAF, "the attribute, written into the source")
_define("param", "-> number", _LEAF, "a number that is passed at run time; the attribute is its bytes and its role")
_define("extent", "-> index", _LEAF | Trait.NATURAL, "an input's length; the attribute is its source and its level")
_define("data", "-> array", _LEAF, "a table that is passed at run time; the attribute is its bytes")
_define("column", "-> array", _LEAF, "an input's buffer; the attribute is its source and its column")
_define("result", "-> array", _LEAF, "what an earlier stage made; the attribute is its number")
_define("size", "array -> index", _LEAF | Trait.NATURAL, "the length of an array that exists before the kernel starts")
_define("assumed", "-> bool", Trait.BEFORE_LIFT, "whether this is the fast program; see `assumptions.py`")
_define("var", "-> index", Trait.NATURAL, "the variable of the loop whose level is the attribute")

_COSTLY_UFUNC = Trait.UFUNC | Trait.COSTLY
_define("add subtract multiply minimum maximum", "T T -> T", Trait.UFUNC)
_define("negative absolute", "T -> T", Trait.UFUNC)
_define("divide copysign nextafter", "real real -> real", Trait.UFUNC)
_define("floor ceil trunc rint", "real -> real", Trait.UFUNC)
_define("bitwise_and bitwise_or bitwise_xor left_shift right_shift", "whole whole -> whole", Trait.UFUNC)
_define("invert", "whole -> whole", Trait.UFUNC)
_define("bitwise_count", "whole -> uint8", Trait.UFUNC)
_define("signbit", "real -> bool", Trait.UFUNC)
_define("ldexp", "real index -> real", Trait.UFUNC)
_define("logical_and logical_or", "bool bool -> bool", Trait.UFUNC)
_define("logical_not", "bool -> bool", Trait.UFUNC)
_define("less less_equal equal not_equal", "T T -> bool", Trait.UFUNC | Trait.COMPARISON)
_define("floor_divide", "T T -> T", Trait.UFUNC | Trait.SERIAL)
_define("gcd lcm", "whole whole -> whole", Trait.UFUNC | Trait.SERIAL)
_define("power fmod remainder", "T T -> T", _COSTLY_UFUNC)
_define("hypot arctan2", "real real -> real", _COSTLY_UFUNC)
_define("sqrt cbrt exp exp2 expm1 log log2 log10 log1p", "real -> real", _COSTLY_UFUNC)
_define("sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh", "real -> real", _COSTLY_UFUNC)

_define("erf", "real -> real", Trait.COSTLY, "the error function")
_define("mantissa", "real -> real", meaning="the first result of frexp")
_define("exponent", "real -> int32", meaning="the second result of frexp")
_define("select", "bool T T -> T", Trait.ON_HOST, "the second operand if the first holds, else the third")
_define("cast", "number -> number", Trait.ON_HOST, "as NumPy's astype")
_define("truncate", "real -> number", meaning="a cast of a value that is known to fit")
_define("order_key", "number -> uint64", meaning="a number that sorts as the operand does, with both zeros equal")
_define("reinterpret", "number -> number", meaning="the same bits, as another dtype of their size")
_define("shortcut", "T T bool -> T", meaning="the first operand, which equals the second where the third holds")
_define("random", "index uint64 index uint64 float64 ... -> number", Trait.COSTLY, "a draw; see `random.h`")
_define("hashed_random", "index number ... -> float64", Trait.COSTLY, "a draw that the numbers seed; see `random.h`")
_define("random_place", "uint64 index -> uint64", meaning="the place of an item of the list at a place")
_define("extern", "index number ... -> number", Trait.COSTLY, "a call of the attribute, which is an `Extern`")
_define("vector", "operand ... -> array", Trait.COSTLY, "a few numbers of one item; see `vectors.py`")

_define("load", "T[] index index -> T", Trait.ON_HOST, "array[index + attribute] if 0 <= index < limit, else zero")
_define("search", "T[] index index index T -> index", Trait.COSTLY, "see `scalar.search`")
_define("span", "index index index -> index", Trait.ON_HOST | Trait.NATURAL, "see `scalar.span`")
_define("rank", "index statement index ... -> index", Trait.NATURAL | Trait.BEFORE_LIFT, "see `lists.position_of`")
_define("within", "index index index -> bool", meaning="whether 0 <= start <= stop <= limit")
_define("offset", "index -> index", Trait.TIDY, "a list's start, which fits 30 bits")
_define("length", "index index index ... -> index", Trait.TIDY | Trait.NATURAL, "a span that is within its limits")
_define("staged", "index -> number", Trait.TIDY, "an item of the buffer whose number is the attribute")

_LOOP = Trait.CLOSES_LOOP | Trait.COSTLY
_define("fold", "statement -> number", _LOOP | Trait.LIFTED, "the yielded values, combined by the attribute's ufunc")
_define("table", "index statement -> array", _LOOP | Trait.LIFTED, "the yielded values, with room for so many")
_define("pick", "statement -> choice", _LOOP, "the point with the best key; see `loops.pick`")
_define("picked", "choice -> number", Trait.LIFTED, "whether there is such a point, or one of its variables")
_define("argsort", "array index -> array", Trait.LIFTED | Trait.COSTLY, "the stable order of so many keys")

_PARTITION_WIDE = Trait.LIFTED | Trait.BEFORE_LIFT
_define("scatter", "index statement ... -> array", _PARTITION_WIDE, "see `loops.scatter`")
_define("scan", "array -> array", _PARTITION_WIDE, "zero, then the running totals")
_define("unique", "array -> array", _PARTITION_WIDE, "the distinct keys, ascending")
_define("firsts", "array -> array", _PARTITION_WIDE, "where each distinct key first occurs")

_BINDER = Trait.NESTS | Trait.BINDS | Trait.NEEDS_ROW
_define("for", "index index index statement -> statement", _BINDER, "see `loops.Loop`")
_define("cursor", "array index statement -> statement", _BINDER, "see `loops.Cursor`")
_define("if", "bool statement -> statement", Trait.NESTS, "the statement, where the condition holds")
_define("seq", "statement ... -> statement", meaning="all of these, in any order")
_define("yield", "number ... -> statement", meaning="gives values to the expression that closes the nest")
_define("gather", "number ... -> statement", meaning="a yield that a renderer has given its target")
_define("update", "index number -> statement", meaning="writes a cell; the attribute is how, and the result")
_define("append", "array number -> statement", meaning="an update of the next cell, from the rows' origins on")
_define("fail", "index index index -> statement", Trait.NEEDS_ROW, "reports a check's number and two details")


def having(traits: Trait) -> frozenset[str]:
    """The operations with any of these traits."""
    return frozenset(name for name, op in OPS.items() if op.traits & traits)


def giving(result: str) -> frozenset[str]:
    """The operations whose result is of this kind."""
    return frozenset(name for name, op in OPS.items() if op.result == result)


# Passes ask these of every node, and a set answers soonest.
INLINE, UFUNCS, COSTLY = having(Trait.INLINE), having(Trait.UFUNC), having(Trait.COSTLY)
LOOPS, NESTS, BINDERS = having(Trait.CLOSES_LOOP), having(Trait.NESTS), having(Trait.BINDS)
STATEMENTS, ARRAYS = giving("statement"), giving("array")
NUMBERS = frozenset(OPS) - STATEMENTS - ARRAYS - giving("choice")
