"""What a kernel's functions share: the C++ names of types and numbers, its state, and outside functions."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from distrag.compiler.abi import ARGUMENT_CTYPES
from distrag.compiler.emit.headers import header
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr
from distrag.compiler.kernel import Argument, Extern, Kernel

CTYPES = {dtype: "bool" if dtype == "bool" else dtype[0] + dtype.lstrip("uintfloa") for dtype in s.DTYPES}
_SPECIAL_FLOATS = {"inf": "infinity()", "-inf": "-infinity()", "nan": "not_a_number()"}


def literal(value: float, dtype: str) -> str:
    if s.is_float(dtype):
        text = repr(float(value))
        return f"{CTYPES[dtype]}({_SPECIAL_FLOATS.get(text, text)})"
    if dtype == "bool":
        return "true" if value else "false"
    return f"{CTYPES[dtype]}({value})" if abs(value) < 2**31 else f"{CTYPES[dtype]}({value % 2**64}ull)"


class Interface:
    """The state and outside functions of a kernel, numbered as the source first mentions them."""

    def __init__(self, called: Collection[str] = ()) -> None:
        self.called = called  # the operations that are not inlined
        self.arguments: dict[Argument, str] = {}
        self.externs: dict[Extern, str] = {}
        self.accumulators: dict[str, str] = {}
        self.draws_random = False  # other kernels need not compile the generator
        self.has_vectors = False

    def field(self, kind: str, value: Expr) -> str:
        return "s." + self.arguments.setdefault(Argument(kind, value), f"{kind[0]}{len(self.arguments)}")

    def cells(self, kind: str, target: Expr) -> str:
        cells = self.field("cells", target)
        if kind != "set":
            empty = literal(s.identity(kind, target.dtype), target.dtype)
            self.accumulators[cells] = f"  visit(fold::{kind}(), {cells}, {empty});"
        return cells

    def _declarations(self) -> str:
        fields = [
            f"  {ARGUMENT_CTYPES[kind].format(CTYPES[value.dtype])} {name};"
            for (kind, value), name in self.arguments.items()
        ]
        opening = "template <class F> FN void each_accumulator(const State& s, F visit) {"
        visitor = [opening, *self.accumulators.values(), "}"] if self.accumulators else []
        return "\n".join([*self.externs.values(), "struct State {", "  Context context;", *fields, "};", *visitor])

    def kernel(self, functions: Sequence[str]) -> Kernel:
        """The kernel of these functions, which were rendered with this interface."""
        generator = header("random.h") if self.draws_random else ""
        source = generator + (header("vectors.h") if self.has_vectors else "")
        source += "\n\n".join([self._declarations(), *functions]) + "\n"
        return Kernel(source, tuple(self.arguments), tuple(self.externs))
