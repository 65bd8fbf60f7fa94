"""dask-awkward's `drop_none` keeps its operand's divisions, though it drops rows."""

import awkward as ak
import dask_awkward as dak
import numpy as np
import pytest

import distrag

SOME = ak.Array([1, None, 2, None, 3, 4])


@pytest.mark.parametrize(
    "call",
    [lambda x: ak.num(x, axis=0), lambda x: x + np.arange(4)],
    ids=["num", "operand"],
)
@pytest.mark.parametrize("step", [lambda x: x, lambda x: x * 2], ids=["itself", "a later step"])
def test_they_are_not_trusted_after_enable(call, step):
    before = step(dak.drop_none(dak.from_awkward(SOME, 3)))
    with distrag.enable():
        assert not before.known_divisions
        assert ak.to_list(call(before).compute()) == ak.to_list(call(step(ak.drop_none(SOME))))


def test_dropping_from_inner_lists_keeps_them():
    before = dak.drop_none(dak.from_awkward(ak.Array([[1, None], [], [2]]), 2), axis=1)
    with distrag.enable():
        assert len(before) == 3
