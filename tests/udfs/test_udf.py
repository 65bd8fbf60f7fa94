"""Python functions in the kernel, against the same functions in the interpreter."""

import math
import os
import pickle
import subprocess
import sys
import types

import awkward as ak
import dask_awkward as dak
import numpy as np
import pytest

import distrag
from distrag.gpu.codegen import drivers
from tests.helpers.compare import assert_same
from tests.helpers.samples import assert_fuses, kernels_of

numba = pytest.importorskip("numba")

X = ak.Array([[0.5, 3.0, 40.0], [], [7.5], [200.0, 1.0]])
N = ak.Array([3, 0, 27, 6])
SCALE = 2.0
TABLE = np.array([1.0, 2.0, 4.0])
settings = types.ModuleType("settings")
settings.offset = 1.0


@distrag.udf
def doublings(x, limit=100):
    """This never ends for zero."""
    count = 0
    while x < limit:
        x, count = x * 2, count + 1
    return count


def split(x):
    return math.floor(x), x - math.floor(x)


@distrag.udf
def shaped(x, n):
    whole, rest = split(x)
    if n % 2:
        return math.log(x) + doublings(x, limit=50)
    total = 0.0
    for k in range(n):
        total += math.sin(whole * k) * rest
    return total


@distrag.udf
def ratio(a, b):
    if a < 0:
        raise ValueError("negative")
    return quotient(a, b)


@distrag.udf
def quotient(a, b):
    return a // b


@distrag.udf
def scaled(x):
    return x * SCALE + TABLE[1] + settings.offset


@numba.vectorize(["float32(float32, float32)", "float64(float64, float64)"])
def declared(x, y):
    return x / y if x > 1 else -x


@numba.vectorize
def lazily_typed(n):
    return n % 3 == 0


def test_every_kind_of_argument():
    want = [[shaped.__wrapped__(x, n) for x in row] for row, n in zip(X.tolist(), N.tolist(), strict=True)]
    assert_same(ak.Array(want), shaped(X, N))
    assert_same(ak.Array(want), assert_fuses(lambda x, n: shaped(n=n, x=x), X, N))
    assert doublings(3.0) == 6 and doublings(3.0).dtype == np.int64
    assert doublings(np.array([[3.0], [60.0]]), np.array([100, 10])).tolist() == [[6, 2], [1, 0]]
    assert doublings(np.ma.masked_equal([3.0, 0.0], 0)).tolist() == [6, None]
    assert shaped(X[:0], N[:0]).typestr == "0 * var * float64"


def test_in_a_graph_whether_enabled_or_not():
    events = dak.from_awkward(ak.Array({"x": X, "n": N}), 2)
    result = shaped(events.x + 1, events.n)
    assert len(distrag.explain(ak.sum(result)).kernels) == 1
    for got in (result.compute(), distrag.compute(result, fallback="raise")[0]):
        assert_same(shaped(X + 1, N), got)
    assert_same(shaped(X + 1, N), distrag.compute(result, scheduler="processes", num_workers=1)[0])


def test_narrow_and_unsigned_types():
    same = distrag.udf(lambda x: x)
    limits = {"bool": True, "int8": -128, "uint64": 2**64 - 1, "float32": 0.1, "int64": 0x5A5A5A5A5A5A5800}
    arrays = [ak.Array(np.array([0, value], dtype)) for dtype, value in limits.items()]
    for given, got in zip(arrays, assert_fuses(lambda *xs: [same(x) for x in xs], *arrays), strict=True):
        assert given.type == got.type and given.tolist() == got.tolist()


@pytest.mark.timeout(60, method="thread")
def test_it_runs_only_on_items_that_exist():
    def counts(x):
        good = x[x > 0]
        pairs = ak.combinations(doublings(good), 2)
        return doublings(ak.mask(x, x > 0)), ak.firsts(doublings(good)), pairs["0"] + pairs["1"], doublings(ak.sum(x))

    assert_fuses(counts, ak.Array([[0.0, 3.0, 5.0, 0.0], [], [0.0], [1.0]]))
    assert ratio(ak.Array([[-1], [4], [-1]])[1:2], 2).tolist() == [[2]]


def test_an_exception_is_never_a_number():
    assert assert_fuses(ratio, N, N + 1).tolist() == [0, 0, 0, 0]
    for a, b, cause in [(N, N, ZeroDivisionError), (N - 1, N + 1, ValueError)]:
        with pytest.raises(RuntimeError, match=f"'ratio' .*{cause.__name__}") as caught:
            ratio(a, b)
        assert isinstance(caught.value.__cause__, cause)
        with pytest.raises(RuntimeError, match=r"'ratio' \(.*test_udf.py, line \d+\) raised .*row 1"):
            distrag.fuse(ratio, fallback="raise")(a, b)


def test_an_index_outside_a_table():
    looked_up = distrag.fuse(distrag.udf(lambda k: TABLE[k]), fallback="raise")
    assert looked_up(ak.Array([2, -3])).tolist() == [4.0, 1.0]
    with pytest.raises(RuntimeError, match=r"raised an exception.*row 2"):
        looked_up(ak.Array([2, -3, 3]))


def test_changes_are_noticed(monkeypatch):
    shift = 0.0
    outer = distrag.udf(lambda x: scaled(x) + shift)
    fused = distrag.fuse(lambda x: outer(x), fallback="raise")
    before = outer(dak.from_awkward(N, 1))
    assert fused(N)[0] == 9
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert fused(N)[0] == 12
    monkeypatch.setitem(globals(), "TABLE", TABLE * 2)
    assert fused(N)[0] == 14
    monkeypatch.setattr(settings, "offset", 2.0)
    assert fused(N)[0] == 15
    shift = 0.5
    assert fused(N)[0] == outer(N)[0] == 15.5
    assert before.compute()[0] == 9


def test_a_new_process_reuses_the_kernel_until_the_function_changes(tmp_path):
    script = """if True:
        import sys, awkward as ak, distrag
        for factor in map(float, sys.argv[1:]):
            print(distrag.fuse(distrag.udf(lambda x: x * factor), fallback="raise")(ak.Array([1.0]))[0])
    """

    def run(*factors):
        environment = {**os.environ, "DISTRAG_CACHE_DIR": str(tmp_path)}
        printed = subprocess.check_output([sys.executable, "-c", script, *factors], env=environment, text=True)
        return printed.split(), {(path, path.stat().st_mtime_ns) for path in tmp_path.iterdir()}

    first, kernels = run("2")
    second, more = run("2", "3")
    assert (first, second) == (["2.0"], ["2.0", "3.0"])
    assert kernels < more and len(more - kernels) == 1


def test_it_pickles():
    assert pickle.loads(pickle.dumps(shaped))(7.5, 27) == shaped(7.5, 27)


def test_numba_vectorize():
    single = ak.values_astype(X, "float32")
    assert_fuses(lambda x, y, n: [declared(x, 2.0), declared(y, n - 27), lazily_typed(n)], single, X, N)
    (got,) = distrag.compute(declared(dak.from_awkward(X, 2), 4.0), fallback="raise")
    assert_same(declared(X, 4.0), got)


def test_a_function_that_cannot_compile_names_the_line():
    @distrag.udf
    def broken(x):
        y = x + 1
        return y.no_such_attribute

    line = broken.__wrapped__.__code__.co_firstlineno + 3
    for call in (broken, distrag.fuse(broken), lambda x: broken(dak.from_awkward(x, 1))):
        with pytest.raises(TypeError, match=rf'(?s)cannot be compiled.*test_udf.py", line {line}'):
            call(X)


def countdown(n):
    return countdown(n - 1) if n else 0


@pytest.mark.parametrize(
    ("function", "argument", "text"),
    [
        (lambda x: (x, x), X, "one real number"),
        (lambda x: x if x > 1 else None, X, "one real number"),
        (lambda x: x, 1j, "'x' is of type complex128"),
        (lambda x: x, ak.Array(["text"]), "string"),
        (lambda x: x + N[0], X, "uses 'N', a Array"),
        (lambda x: x + np.random.rand(), X, "distrag.random"),
        (lambda x: declared(x, x), X, "Numba signature"),
        (countdown, N, "calls itself"),
        (lambda *x: 1, X, "positional arguments"),
        (math.sin, X, "written in Python"),
    ],
)
def test_bad_input(function, argument, text):
    with pytest.raises(TypeError, match=text):
        distrag.udf(function)(argument)


def test_it_links_into_the_gpus_kernel():
    pytest.importorskip("numba_cuda")
    nvrtc = pytest.importorskip("distrag.gpu.codegen.nvrtc", exc_type=ImportError)

    def everything(x, n):
        return ak.sum(shaped(x, n) + scaled(x) + declared(x, n) + ratio(n, n + 1) + lazily_typed(n))

    (kernel,) = kernels_of(everything, X, N)
    assert len(kernel.externs) == 5
    assert nvrtc.compile_module(drivers.rows_source(kernel), "sm_90", kernel.externs).startswith(b"\x7fELF")


@pytest.mark.gpu
def test_arrays_on_the_gpu_stay_there():
    got = shaped(ak.to_backend(X, "cuda"), ak.to_backend(N, "cuda"))
    assert ak.backend(got) == "cuda"
    assert_same(shaped(X, N), ak.to_backend(got, "cpu"))
