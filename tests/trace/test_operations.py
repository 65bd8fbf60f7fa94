"""Every entry of the table of operations, and every NumPy ufunc, against eager Awkward."""

import itertools

import awkward as ak
import numpy as np
import pytest

import distrag
from distrag.compiler.ir.ufuncs import is_known
from distrag.trace.table import OPERATIONS
from tests.helpers.cases import CASES
from tests.helpers.compare import assert_same
from tests.helpers.samples import assert_fuses, eagerly, sample

EXAMPLES = [example for entry in OPERATIONS.values() for example in entry.examples]
UFUNCS = {
    f.__name__: f for f in vars(np).values() if isinstance(f, np.ufunc) and f.signature is None and f is not np.isnat
}


def test_every_entry_has_an_example():
    assert [function for function, entry in OPERATIONS.items() if not entry.examples] == []


@pytest.mark.parametrize("example", EXAMPLES)
def test_example(example):
    function, events = eval(f"lambda e: {example}", {"ak": ak, "np": np}), sample()
    try:
        eagerly(function, events)
    except IndexError:
        with pytest.raises(IndexError, match="out of range"):
            distrag.fuse(function, fallback="raise")(events)
    else:
        assert_fuses(function, events)


@pytest.mark.parametrize("name", CASES)
def test_corner_case(name):
    case = CASES[name]
    if case.raises:
        with pytest.raises(case.raises):
            distrag.fuse(case.query, fallback="raise")(case.data())
    else:
        assert_fuses(case.query, case.data())


def _extremes(dtype):
    if dtype == "bool":
        return [False, True]
    if dtype.startswith("float"):
        return [0.0, -0.0, 0.5, -1.0, 1.0, 2.5, -3.5, 7.0, 1e-30, -1e30, np.inf, -np.inf, np.nan]
    limits = np.iinfo(dtype)
    return [x for x in (0, 1, 2, 7, 12, 63, 64, -1, -7) if x >= limits.min] + [limits.min, limits.max]


@pytest.mark.parametrize(
    "types",
    [(t, t) for t in ("bool", "int8", "uint16", "int32", "int64", "uint64", "float32", "float64")]
    + [("int64", "uint64"), ("uint64", "int8"), ("float32", "int16")],
    ids="-".join,
)
def test_ufuncs_at_extreme_values(types):
    pairs = list(itertools.product(*map(_extremes, types)))
    columns = [ak.Array(np.array([pair[k] for pair in pairs], dtype)) for k, dtype in enumerate(types)]

    def apply(ufunc, a, b):
        if ufunc is np.power and types[1].startswith("int"):
            b = np.maximum(b, 0)
        result = ufunc(*(a, b)[: ufunc.nin])
        return ak.zip(result) if ufunc.nout > 1 else result

    def has_loop(ufunc):
        try:
            kinds = ufunc.resolve_dtypes((*map(np.dtype, types[: ufunc.nin]), *[None] * ufunc.nout))
        except TypeError:
            return False
        return np.float16 not in kinds and np.dtype(object) not in kinds

    usable = {name: ufunc for name, ufunc in UFUNCS.items() if has_loop(ufunc)}
    assert len(usable) > 35
    assert [name for name, ufunc in usable.items() if not is_known(ufunc)] == []
    got = distrag.fuse(lambda a, b: {name: apply(f, a, b) for name, f in usable.items()}, fallback="raise")(*columns)
    for name, ufunc in usable.items():
        assert_same(eagerly(apply, ufunc, *columns), got[name], name)


@pytest.mark.parametrize("source", ["float32", "float64", "int64", "uint64"])
def test_casts_of_values_that_fit_or_wrap(source):
    values = [0, 1, 100, 127] + ([0.75, -1.5] if source.startswith("f") else [300, 2**40 + 5])
    targets = ["bool", "int8", "int32", "int64", "float32", "float64"]
    assert_fuses(lambda x: [ak.values_astype(x, t) for t in targets], ak.Array(np.array(values, source)))


def test_remainder_has_numpys_bits():
    angles = ak.Array(np.random.default_rng(0).uniform(-20, 20, 5000).astype(np.float32))
    got = distrag.fuse(lambda x: x % (2 * np.pi))(angles)
    assert got.to_numpy().tobytes() == (angles % (2 * np.pi)).to_numpy().tobytes()


def test_products_are_rounded_before_they_are_added():
    x = ak.Array(np.random.default_rng(0).random(5000, np.float32))
    got = distrag.fuse(lambda a, b: a * a - b * b)(x, ak.copy(x))
    assert not ak.any(got)
