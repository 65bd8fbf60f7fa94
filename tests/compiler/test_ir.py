"""The table of operations, the verifier, the printer and the ABI."""

import ctypes
import re
from dataclasses import replace

import numpy as np
import pytest

from distrag.compiler import abi
from distrag.compiler.emit.headers import header
from distrag.compiler.inspection import verify_body, verify_program
from distrag.compiler.ir import loops, ops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import node, workspace
from distrag.compiler.ir.printer import show
from distrag.compiler.ir.verifier import Malformed, verify
from distrag.compiler.passes.body import Body, run_passes
from distrag.compiler.passes.lift import compile_program
from distrag.cpu import staging, toolchain
from tests.helpers.ir import K2, ROW, RowList, add_up, at_row, body_of, column, rows


@pytest.fixture(autouse=True)
def _workspace():
    with workspace():
        yield


def test_the_ufuncs_are_numpys_and_the_others_are_explained():
    for name, op in ops.OPS.items():
        ufunc = getattr(np, name, None)
        assert isinstance(ufunc, np.ufunc) == (name in ops.UFUNCS) == (not op.meaning), name
        assert name not in ops.UFUNCS or ufunc.nin == len(op.operands), name


def test_the_series_are_those_of_the_header():
    assert set(re.findall(r" F\((\w+),", header("host_math.h", "distrag.cpu"))) == staging.SERIES <= ops.COSTLY


WRONG = {
    "not in the table": lambda: node("sinc", "float32", (at_row("x"),)),
    "is not T T -> T": lambda: node("add", "float32", (at_row("x"), at_row("y", "float64"))),
    "is not real -> real": lambda: node("sqrt", s.INDEX, (ROW,)),
    "is not T T -> bool": lambda: node("less", s.INDEX, (ROW, ROW)),
    "is not bool T T -> T": lambda: node("select", s.INDEX, (s.TRUE, ROW)),
    "is not T[] index index -> T": lambda: s.load(at_row("x"), ROW, rows()),
    "is not T -> T": lambda: s.apply("negative", column("x")),
    "is not statement ... -> statement": lambda: node("seq", "void", (add_up(ROW), ROW)),
    "must bind a variable above": lambda: node("for", "void", (s.ZERO, K2, K2, add_up(ROW)), 1),
    "must be yielded": lambda: node("fold", "float64", (loops.yields((RowList("x").loop(),), K2),), "add"),
    "its target's dtype": lambda: node("update", "void", (ROW, ROW), ("set", node("result", "int8", (), 0))),
    "whole words": lambda: node("update", "void", (ROW, at_row("x")), ("add", node("result", "float32", (), 0))),
}


@pytest.mark.parametrize("problem", WRONG)
def test_the_verifier_names_what_is_wrong(problem):
    with pytest.raises(Malformed, match=re.escape(problem)):
        verify([WRONG[problem]()])


WRONG_IN_A_LAUNCH = {
    "no loop binds": lambda: add_up(K2),
    "has no effect": lambda: loops.yields((), ROW),
    "before that is tested": lambda: add_up(node("offset", s.INDEX, (ROW,))),
    "should have been lifted": lambda: add_up(s.lookup(loops.scan(column("n", s.INDEX)), ROW)),
}


@pytest.mark.parametrize("problem", WRONG_IN_A_LAUNCH)
def test_what_no_launch_may_hold(problem):
    with pytest.raises(Malformed, match=problem):
        verify_body(Body([WRONG_IN_A_LAUNCH[problem]()], rows()))


def test_every_test_verifies_after_each_pass():
    def careless(body):
        return replace(body, statements=[add_up(K2)])

    with pytest.raises(Malformed, match="after the pass careless"):
        run_passes([careless], body_of(add_up(ROW)))


def test_a_stage_may_not_read_what_a_later_one_makes():
    every = (loops.upto(1, rows()),)
    highest = loops.fold("maximum", every, at_row("x"))
    program = compile_program([loops.fold("add", every, s.sub(at_row("x"), highest))], [], {})
    program.stages.reverse()
    with pytest.raises(Malformed, match="read before a stage has made it"):
        verify_program(program)


def test_the_printer_names_a_shared_value_where_its_variables_are():
    x, scale = RowList("x"), s.apply("sqrt", at_row("w"))
    item = s.mul(x.at(K2), scale)
    assert show([add_up(s.mul(s.add(item, scale), item), (x.loop(),))]).splitlines() == [
        "v1 = load(in0.x.offsets, row, len(in0))",
        "v2 = span(v1, load(in0.x.offsets + 1, row, len(in0)), len(in0.x))",
        "v3 = sqrt(load(in0.w, row, len(in0)))",
        "for k2 in range(0, v2):",
        "    v4 = load(in0.x, v1 + k2, len(in0.x)) * v3",
        "    add result0[0], float64((v4 + v3) * v4)",
    ]


def test_the_printers_text_grows_with_the_nodes_and_not_with_the_paths():
    value = at_row("x")
    for _ in range(200):
        value = s.add(value, value)
    assert len(show([value]).splitlines()) == 201


def test_cpp_and_python_lay_the_structures_out_alike():
    structures = {"Status": abi.Status, "Context": abi.Context, "Cells<f64>": abi.Cells}
    source = header("operations.h") + abi.declarations()
    for ctype, structure in structures.items():
        reads = "".join(f"*to++ = (i64)from->{name};" for name in structure._fields)
        source += (
            f'extern "C" int read_{structure.__name__}({ctype}* from, i64* to) {{ {reads} return sizeof(*from); }}'
        )
    library = toolchain.library(source)
    for structure, packer in zip(structures.values(), (abi.STATUS, abi.CONTEXT, abi.CELLS), strict=True):
        values = list(range(1, len(structure._fields) + 1))
        found = (ctypes.c_int64 * len(values))()
        assert library[f"read_{structure.__name__}"](packer.pack(*values), found) == packer.size
        assert list(found) == values
