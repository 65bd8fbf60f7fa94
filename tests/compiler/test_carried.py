"""A wide selection of rows is gathered from its source, so its columns add nothing to the kernels."""

import awkward as ak
import dask_awkward as dak
import numpy as np
import pytest

import distrag
from tests.helpers.compare import assert_same

LISTS = ak.Array([[1.0, 20.0, 35.0], [], [50.0, 5.0], [3.0], [4.0, 2.0]])


def wide(columns):
    n = np.arange(len(LISTS))
    fields = {f"c{k}": LISTS + k if k % 2 else ak.mask(n * k, n != k) for k in range(columns)}
    return ak.Array({"n": n, "inner": ak.zip({"x": LISTS, "y": -LISTS}), **fields}, with_name="Event")


SKIMS = {
    "one mask": lambda e: e[e.n != 2],
    "no rows": lambda e: e[e.n > 9],
    "two masks": lambda e: (kept := e[e.n > 0])[ak.num(kept.inner) != 1],
    "some fields": lambda e: e[e.n != 1][e.fields[3:]],
}


@pytest.mark.parametrize("name", SKIMS)
def test_carried_columns_need_no_code(name, tmp_path):
    sources = []
    for columns in (40, 60):
        ak.to_parquet(wide(columns), path := tmp_path / f"{columns}.parquet")
        with distrag.enable(fallback="raise"):
            for events in (dak.from_awkward(ak.from_parquet(path), 2), distrag.read(path)):
                skim = SKIMS[name](events)
                assert_same(SKIMS[name](ak.from_parquet(path)), skim.compute(scheduler="sync"))
            sources.append([kernel.source for kernel in distrag.explain(skim).kernels])
    assert sources[0] == sources[1] != []


def test_a_skim_with_a_new_field_is_not_taken_from_its_source():
    def skim(e):
        kept = ak.with_field(e, e.n * 3, "c0")
        return kept[kept.n > 1][["c0", "c1"]]

    with distrag.enable(fallback="raise"):
        assert_same(skim(wide(40)), skim(dak.from_awkward(wide(40), 2)).compute(scheduler="sync"))
