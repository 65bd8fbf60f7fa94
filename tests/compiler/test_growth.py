"""The source, and the work in it, grow no faster than the program."""

import awkward as ak
import numpy as np
import pytest

from distrag.compiler.ir.expr import walk, workspace
from distrag.compiler.ir.loops import ROW
from tests.helpers.samples import assert_fuses, kernels_of, program_of

LISTS = ak.Array([[1.0, 20.0, 35.0], [], [50.0, 5.0], [3.0], np.arange(90.0) * 7 % 11])
STEPS = {
    "joined": lambda x: ak.concatenate([x, x + 1], axis=1)[:, 1:],
    "cut": lambda x: ak.concatenate([x, x + 1], axis=1)[:, :3],
    "differences": lambda x: x[:, 1:] - x[:, :-1],
    "mirrored": lambda x: x[:, 1:] + x[:, :0:-1],
    "whole": lambda x: x[1:] - x[:-1],
}


def repeated(name, count):
    def function(x):
        x = ak.flatten(x) if name == "whole" else x
        for _ in range(count):
            x = STEPS[name](x)
        return ak.sum(x * x, axis=-1)

    return function


@pytest.mark.parametrize("name", STEPS)
def test_the_source_does_not_double_with_each_step(name):
    short, long = (sum(len(kernel.source) for kernel in kernels_of(repeated(name, n), LISTS)) for n in (6, 12))
    assert long < 4 * short


@pytest.mark.parametrize("name", STEPS)
def test_stored_steps_give_eagers_answer(name):
    assert_fuses(repeated(name, 5), LISTS)


def grouped(x):
    ordered = ak.sort(x)
    return ak.sum(ak.unflatten(ordered, ak.flatten(ak.run_lengths(ordered)), axis=1), axis=2)


def test_a_row_is_sorted_for_itself_and_not_for_each_group():
    with workspace():
        launches = program_of(grouped, LISTS).launches
        sorts = [(launch, x) for launch in launches for x in walk(launch.body().statements) if x.op == "argsort"]
        assert sorts and all(x.free == ROW and launch.rows.op == "extent" for launch, x in sorts)
    assert_fuses(grouped, LISTS)
