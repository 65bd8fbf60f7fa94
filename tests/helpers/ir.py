"""Small pieces of programs, for tests of the compiler that need no tracer and no C++."""

from distrag.compiler.inspection import verify_body
from distrag.compiler.ir import loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import node
from distrag.compiler.passes.body import Body

ROW, K2, K3 = map(s.var, (1, 2, 3))


def rows():
    return node("extent", s.INDEX, (), (0, ()))


def column(name, dtype="float32"):
    return node("column", dtype, (), (0, name))


def at_row(name, dtype="float32"):
    return s.load(column(name, dtype), ROW, rows())


class RowList:
    """An input's list in the current row."""

    def __init__(self, name):
        offsets, self.name = column(f"{name}.offsets", s.INDEX), name
        self.start, self.limit = s.load(offsets, ROW, rows()), node("extent", s.INDEX, (), (0, name))
        self.length = s.span(self.start, s.load(offsets, ROW, rows(), 1), self.limit)

    def at(self, k):
        return s.load(column(self.name), s.add(self.start, k), self.limit)

    def loop(self, level=2):
        return loops.upto(level, self.length)


def add_up(value, steps=(), result=0):
    target = node("result", "float64", (), result)
    return loops.nest(steps, node("update", "void", (s.ZERO, s.cast(value, "float64")), ("add", target)))


def body_of(*statements):
    body = Body(statements, rows())
    verify_body(body)
    return body
