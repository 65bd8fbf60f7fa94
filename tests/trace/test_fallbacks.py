"""An operation that falls back does so alone, whatever the layout: the work before and after it is fused."""

import random

import awkward as ak
import numpy as np
import pytest

import distrag
from tests.helpers.compare import assert_same
from tests.helpers.generators.layouts import Kind, random_inputs, random_layout, random_value
from tests.helpers.generators.verdicts import difference
from tests.helpers.samples import sample


def fallbacks_of(function, *arrays):
    with pytest.warns(distrag.FallbackWarning) as warned:
        result = distrag.fuse(function, fallback="warn")(*arrays)
    return result, {line.strip().split(":")[0] for line in str(warned[0].message).splitlines()[1:]}


def test_records_chosen_by_a_missing_condition():
    def choose(x, n):
        return ak.where(x.q > 0, x, n)

    x, n = ak.Array([[{"q": 1}, {"q": 0}, None], [None]]), ak.Array([False, True])
    got, names = fallbacks_of(choose, x, n)
    assert (got.to_list(), got.type, names) == (choose(x, n).to_list(), choose(x, n).type, {"ak.where"})


def _unchanged(layout, **_):
    return None


@pytest.mark.parametrize("seed", range(12))
def test_a_fallback_between_fused_operations(seed):
    inputs = random_inputs(random.Random(seed))
    arrays = [x for x in inputs.values() if not any(word in str(x.type) for word in ("complex", "time"))]

    def query(*arrays):
        # ak.transform has no fused form. It gets a kernel's output in one case, and the input's layout in the other.
        return [ak.transform(_unchanged, given)[::-1] for x in arrays for given in (x[1:], x)]

    got, operations = fallbacks_of(query, *arrays)
    assert operations == {"ak.transform"}
    assert [difference(*pair) for pair in zip(query(*arrays), got, strict=True)] == [None] * len(got)


@pytest.mark.parametrize("dtype", ["complex128", "datetime64[s]", "timedelta64[ms]", "float16"])
def test_values_that_no_kernel_holds(dtype):
    rng = random.Random(dtype)
    kind = Kind("list", (Kind("option", (Kind("number", (), dtype),)),))
    odd = ak.Array(random_layout(rng, kind, [random_value(rng, kind) for _ in range(12)]))
    events = ak.with_field(sample()[["x", "n"]], odd, "odd")

    def query(e):
        kept = e.odd[e.n > 1]
        return kept, ak.num(kept) + ak.sum(e.x[e.n > 1], axis=1), ak.count(e.odd), ak.drop_none(ak.flatten(e.odd))[0]

    got, operations = fallbacks_of(query, events)
    assert operations == {"slicing", "ak.num", "ak.count", "ak.flatten", "ak.drop_none"}
    assert [difference(*pair) for pair in zip(query(events), got, strict=True)] == [None] * 4


def test_a_fallback_whose_result_has_a_size_that_only_the_data_tell():
    def query(e):
        return ak.transform(_unchanged, ak.to_regular(e.x[e.n == 2])) * 2

    got, operations = fallbacks_of(query, sample())
    assert operations == {"ak.transform"}
    assert_same(query(sample()), got)


def test_a_fallback_whose_type_depends_on_the_data():
    x = ak.Array([[1.0, 5.0], [-2.0, 0.5]])
    got, _ = fallbacks_of(lambda x: np.clip(x, 0, 1), x)
    assert_same(np.clip(x, 0, 1), got)


def test_combinations_along_a_size_that_only_the_data_tell():
    def query(e):
        return ak.combinations(ak.to_regular(e.x[e.n == 2]), 2)

    assert_same(query(sample()), fallbacks_of(query, sample())[0])
