"""A lazy call takes its operands as they are when it is made, and its name follows their values."""

import functools

import awkward as ak
import dask
import dask_awkward as dak
import hist
import hist.dask
import numpy as np
import pytest
import vector

import distrag
from distrag.graphs.building.operands import by_value
from tests.helpers.compare import assert_same

FLAT = ak.Array(np.arange(12.0))


def is_lazy(x):
    return isinstance(x, dak.Array)


def book(x):
    return (hist.dask.Hist if is_lazy(x) else hist.Hist).new


def vectors(x):
    return ak.zip({"x": x, "y": x + 1}, with_name="Vector2D", behavior=vector.backends.awkward.behavior)


def assigned(x, values):
    records = ak.zip({"x": x})
    records["y"] = values
    return records.y + 0


def mapped(x, function, *args, **kwargs):
    return x.map_partitions(function, *args, **kwargs) if is_lazy(x) else function(x, *args, **kwargs)


def plus_first(x, table):
    return x + table["values"][0]


class Operands:
    """Of every kind. All but the lists share one buffer."""

    def __init__(self):
        self.numbers = np.arange(12) % 5
        self.wrapped, self.listed, self.labels = ak.Array(self.numbers), self.numbers.tolist(), ["a"] * 12
        self.one, self.table = self.numbers[1:2].reshape(()), {"values": self.numbers}

    def change(self):
        self.numbers[:] = (self.numbers + 2) % 7
        self.listed[:], self.labels[3] = self.numbers.tolist(), "b"


CALLS = {
    "ufuncs": lambda x, o: [
        x + o.numbers,
        o.wrapped * x,
        x - o.listed,
        x * o.one,
        x + o.wrapped[:1],
        ak.sum(x) * o.one,
    ],
    "slices": lambda x, o: [x[o.numbers], x[o.wrapped], x[o.listed], x[o.one :], o.wrapped[ak.values_astype(x, int)]],
    "functions": lambda x, o: [
        ak.where(x > 5, o.numbers, x),
        ak.zip({"x": x, "y": o.wrapped}).y + 0,
        ak.concatenate([x, o.wrapped]),
        ak.mean(x, weight=o.numbers),
        ak.var(x, ddof=o.one),
        ak.max(-x, initial=o.one),
        np.isin(x, o.numbers),
        assigned(x, o.numbers),
    ],
    "methods": lambda x, o: [vectors(x).scale(o.numbers).x, vectors(x).scale(factor=o.one).x],
    "map_partitions": lambda x, o: [
        mapped(x, plus_first, o.table),
        mapped(x, functools.partial(plus_first, table=o.table)),
    ],
    "sources": lambda x, o: [ak.sum(dak.from_awkward(o.wrapped, 2) if is_lazy(x) else o.wrapped)],
    "udfs": lambda x, o: [distrag.udf(lambda a, b: a * b)(x, o.wrapped)],
    "fills": lambda x, o: [
        book(x).Reg(4, 0, 12).Weight().fill(x, weight=o.numbers).fill(x, weight=o.one).fill(o.numbers),
        book(x).StrCat([], growth=True).Reg(4, 0, 12).Double().fill(o.labels, x),
    ],
}


def before_and_after(function, x):
    operands = Operands()
    results = function(x, operands)
    operands.change()
    results += function(x, operands)
    operands.change()
    return dict(enumerate(results))


@pytest.mark.parametrize("name", CALLS)
def test_an_operand_that_changes_afterwards(name):
    if name == "udfs":
        pytest.importorskip("numba")
    with distrag.enable(fallback="ignore"):
        (got,) = dask.compute(before_and_after(CALLS[name], dak.from_awkward(FLAT, 3)), scheduler="sync")
    assert_same(before_and_after(CALLS[name], FLAT), got)


def test_names_follow_the_values():
    square = np.arange(9.0).reshape(3, 3)
    with distrag.enable():
        x, grid = dak.from_awkward(FLAT, 3), dak.from_awkward(ak.Array(np.zeros((2, 3, 3))), 2)
        assert (x + ak.Array(np.ones(12))).name == (x + ak.Array(np.ones(12))).name
        assert dak.from_awkward(ak.copy(FLAT), 3).name == x.name != dak.from_awkward(FLAT, 3, attrs={"a": 1}).name
        assert (grid + square).name != (grid + square.T).name
        assert ak.zip({"a": x, "b": x}).name != ak.zip({"b": x, "a": x}).name
        two, four = dask.compute(x.repartition(npartitions=2), x.repartition(rows_per_partition=3))
    assert two.to_list() == four.to_list() == FLAT.to_list()


def test_a_table_is_kept_once_and_a_mapped_file_is_not_copied(tmp_path):
    table = np.arange(1000.0)
    first = by_value(table)
    assert by_value(table) is first and not np.shares_memory(first, table)
    first[0] = 9  # as through a result that is a view of it
    assert by_value(table)[0] == 0
    np.save(tmp_path / "table.npy", table)
    on_disk = np.load(tmp_path / "table.npy", mmap_mode="r")
    assert np.shares_memory(by_value(ak.Array(on_disk)).to_numpy(), on_disk)


def test_nothing_is_changed_in_place():
    with distrag.enable(), pytest.raises(TypeError):
        x = dak.from_awkward(FLAT, 3)
        x += 1
