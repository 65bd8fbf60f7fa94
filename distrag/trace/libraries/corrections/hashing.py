"""correctionlib's `hashprng` node: a random number that is a function of its inputs' bits."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr

# `compiler/emit/random.h` has the same numbers.
FLAT, COARSE_NORMAL, FIRST_NORMAL, SECOND_NORMAL = range(4)
# The polar method gives two numbers. "stdnormal" is the C++ library's, and Apple's takes another than GNU's.
_DRAWS = {
    "stdflat": FLAT,
    "normal": COARSE_NORMAL,
    "stdnormal": FIRST_NORMAL if sys.platform == "darwin" else SECOND_NORMAL,
}


def hashed(distribution: str, inputs: Sequence[Expr]) -> Expr:
    return s.build("hashed_random", "float64", (s.const(_DRAWS[distribution]), *inputs))
