"""Writes the C++ that defines a vector; see `ir/vectors.py`."""

from __future__ import annotations

from collections.abc import Sequence

from distrag.compiler.emit.interface import CTYPES
from distrag.compiler.ir.expr import Expr
from distrag.compiler.ir.ops import ARRAYS, OPS

_FORMS = {"select": "{} ? {} : {}", "logical_and": "{} & {}", "logical_or": "{} | {}"}


def definition(vector: Expr, name: str, args: Sequence[str]) -> str:
    function, length, options = vector.attr
    ctype = CTYPES[vector.dtype]
    declared = f"Vector<{ctype}, {length}> {name}"
    if function == "of":
        return f"const {declared}{{{{{', '.join(f'{ctype}({arg})' for arg in args)}}}}};"
    if function not in OPS:
        parameters = ", ".join(map(str, (ctype, length, *options)))
        return f"const {declared} = vectors::{function}<{parameters}>({', '.join(args)});"
    items = [f"{arg}[item]" if x.op in ARRAYS else arg for x, arg in zip(vector.args, args, strict=True)]
    if function in _FORMS:
        value = _FORMS[function].format(*items)
    else:
        value = f"op::{function}{f'<{ctype}>' if function == 'cast' else ''}({', '.join(items)})"
    return f"{declared}; for (int item = 0; item < {length}; ++item) {name}.at[item] = {value};"
