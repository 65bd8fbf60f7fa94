"""Writes docs/generated/operations.md from the table of operations: python docs/generated/write_operations.py"""

from __future__ import annotations

import operator
import textwrap
from collections import defaultdict
from pathlib import Path

import numpy as np

import distrag  # noqa: F401 (importing it fills the table)
from distrag.compiler.ir.ufuncs import is_known
from distrag.trace.recorder import name_of
from distrag.trace.table import OPERATIONS

PAGE = Path(__file__).with_name("operations.md")
_OPENING = """\
# Fused operations

<!-- Written by docs/generated/write_operations.py. Change the table of operations, then run that script. -->

These calls run inside the kernel, on the CPU and on the GPU. Any other call runs in eager Awkward, between
kernels, and is reported as a fallback. So is a call that meets the limit in its row.
[Answers and errors](../answers.md) says how exact the results are.

Inputs may have any layout, and hold Booleans, integers, `float32`, `float64` or strings. A call falls back if it
takes or gives `float16`, complex, datetime or categorical values, or named axes.

In the examples, `e` is an array of events. `e.n` is flat; `e.x`, `e.y` and `e.jets` hold lists; `e.deep` holds
lists of lists; `e.grid` is regular; `e.some` has missing values, `e.odd` NaN and `e.words` strings.
"""


def page() -> str:
    groups = defaultdict(list)
    for function, entry in OPERATIONS.items():
        name = "array[...]" if function is operator.getitem else name_of(function)
        example = entry.examples[0].replace("|", r"\|")
        groups[entry.group].append(f"| `{name}` | `{example}` | {entry.limit} |")
    sections = [_OPENING]
    for group, rows in sorted(groups.items()):
        table = ["| Call | Example | Falls back for |", "| --- | --- | --- |", *sorted(rows)]
        sections.append("\n".join([f"## {group}", "", *table, ""]))
    ufuncs = sorted({f.__name__ for f in vars(np).values() if isinstance(f, np.ufunc) and is_known(f)})
    sentence = f"The operators are fused, as are `{'`, `'.join(ufuncs)}`. A ufunc with keyword arguments falls back."
    return "\n".join([*sections, f"## NumPy ufuncs\n\n{textwrap.fill(sentence, 120)}\n"])


if __name__ == "__main__":
    PAGE.write_text(page())
