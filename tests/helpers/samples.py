"""Events and helpers that several test modules share."""

import dataclasses
import warnings

import awkward as ak
import hist
import hist.dask
import numpy as np

import distrag
from distrag.gpu.codegen.kernel import build_kernel
from distrag.trace.planning import build_routine
from distrag.trace.recorder import length_classes, trace_inputs, tracing
from tests.helpers import cases
from tests.helpers.compare import assert_same

TTBAR = "nanoAOD_2015_CMS_Open_Data_ttbar.root"


def sample():
    """The `e` of the examples in the table of operations."""
    plain, nested = cases.plain(), cases.nested()
    words = ["mu", "mu", "", "π", "tau", "e", "e", "mu-"]
    return ak.Array(
        {
            "x": plain.x,
            "y": plain.y,
            "n": ak.num(plain.x),
            "jets": plain.jets,
            "pick": plain.pick,
            "some": ak.mask(ak.mask(plain.x, plain.w != 4), plain.row % 5 != 1),
            "odd": cases.special().x,
            "deep": nested.xx,
            "grid": np.arange(-8, 28).reshape(12, 3) * 7 % 11 / 4 - 1,
            "words": ak.unflatten(ak.Array((words * 3)[:23]), cases.COUNTS),
        }
    )


def filled(values, lazy=False):
    return (hist.dask.Hist if lazy else hist.Hist).new.Reg(100, 0, 200).Double().fill(values)


def eagerly(function, *arrays):
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        return function(*arrays)


def as_dict(result):
    return dict(enumerate(result)) if isinstance(result, (tuple, list)) else result


def assert_fuses(function, *arrays):
    """Wholly fused, and as eager Awkward answers."""
    got = distrag.fuse(function, fallback="raise")(*arrays)
    assert_same(as_dict(eagerly(function, *arrays)), as_dict(got))
    for array in as_dict(got).values() if isinstance(got, (tuple, list, dict)) else [got]:
        assert not isinstance(array, ak.Array) or ak.validity_error(array) == ""
    return got


_DEAL = """
template <class Part, class State> void deal(const State& s, i64 begin, i64 end, i64 = 0) {
  for (Part part; begin < end; ++begin) part.load(s, begin), part.run(s, begin);
}
template <class Item, class State, class T, class... Limits>
void deal_items(const State& s, const T* offsets, i64 rows, Limits... limits) {
  if (!s.context.explain && (op::within(offsets[0], offsets[rows], limits) & ...))
    deal<Item>(s, offsets[0], offsets[rows]);
}
"""
_FLAT_DRIVER = 'extern "C" void run(const State* s) { run_flat(*s); }'
_DRIVER = """
extern "C" void run(const State* s) {
  for (i64 row = s->context.begin; row < s->context.end; ++row)
    if (is_tidy(*s, row)) run_row(*s, row); else untidy(s->context.status);
}
"""


def as_on_gpu(body):
    """The GPU's source for a thread on each row, with a driver for the CPU."""
    kernel = build_kernel(body)
    return dataclasses.replace(kernel, source=_DEAL + kernel.source + (_FLAT_DRIVER if kernel.is_flat else _DRIVER))


def program_of(function, *arrays):
    """What `fuse` runs for a function that needs no pause."""
    with tracing() as trace:
        return build_routine(trace, function(*trace_inputs(trace, arrays, length_classes(arrays)))).program


def kernels_of(function, *arrays):
    """One for each launch."""
    return [launch.kernel(build_kernel) for launch in program_of(function, *arrays).launches]
