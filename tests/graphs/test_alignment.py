"""Arrays that meet row by row give eager Awkward's answer or error, however their rows are partitioned."""

import functools
import operator

import awkward as ak
import correctionlib.schemav2 as schema
import dask
import dask_awkward as dak
import hist
import hist.dask
import numpy as np
import pytest
import vector
from dask import compute as imported_compute
from dask_awkward import local_index, mean, sort
from distributed import Client

import distrag
from distrag.graphs.checking import realigning
from tests.helpers.compare import assert_same
from tests.helpers.partitions import cut_at, random_divisions

pytestmark = pytest.mark.timeout(300)
FLAT = ak.Array(np.arange(12.0))
LISTS = ak.unflatten(np.arange(18.0), [1, 2] * 6)


@pytest.fixture(autouse=True)
def nothing_learned():
    realigning.uneven.clear()
    with dask.config.set(scheduler="sync"):
        yield


def book(x):
    return (hist.dask.Hist if isinstance(x, dak.Array) else hist.Hist).new


def vectors(x):
    return ak.zip({"x": x, "y": x + 1}, with_name="Vector2D", behavior=vector.backends.awkward.behavior)


TABLE = schema.Correction(
    name="sum",
    version=1,
    inputs=[schema.Variable(name=name, type="real") for name in "ab"],
    output=schema.Variable(name="c", type="real"),
    data=schema.Formula(nodetype="formula", expression="x+100*y", parser="TFormula", variables=["a", "b"]),
).to_evaluator()

# Each takes two selections of records with a number `x` and a list `j`, whose length is the same in every row.
CALLS = {
    "ufuncs": lambda a, b: (a.x - b.x) * b.x,
    "zip": lambda a, b: ak.zip({"a": a.x, "b": b.j}),
    "zip_no_broadcast": lambda a, b: ak.zip_no_broadcast([a.x, b.x]),
    "with_field": lambda a, b: ak.with_field(a, b.x, "other"),
    "mask": lambda a, b: a.x[b.x % 2 == 0],
    "ragged index": lambda a, b: a.j[b.j % 3 == 0],
    "slice": lambda a, b: (a.x - b.x)[2:],
    "weighted mean": lambda a, b: ak.mean(a.x, weight=b.x + 1),
    "method": lambda a, b: vectors(a.x).dot(vectors(b.x)),
    "unflatten": lambda a, b: ak.unflatten(ak.flatten(a.j), ak.num(b.j)),
    "fill": lambda a, b: book(a.x).Reg(12, 0, 12).Weight().fill(a.x, weight=b.x).fill(b.x, weight=a.x),
}


def outcome(function, *args):
    try:
        with np.errstate(all="ignore"):
            return dask.compute(function(*args))[0]
    except (ValueError, IndexError) as error:
        return IndexError if isinstance(error, IndexError) else ValueError


def check_selections(call, seed):
    """Two selections: mostly of equal size, and else of one row, of none, or of any number."""
    rng = np.random.default_rng(seed)
    size = rng.integers(2, 10)
    sizes = rng.permutation([size, [size, 1, size, 0, size, rng.integers(2, 13)][seed % 6]])
    rows = {"x": FLAT, "j": ak.unflatten(np.arange(24.0), [2] * 12)}
    events = ak.Array(rows | {name: rng.permutation(12) < n for name, n in zip("ab", sizes, strict=True)})

    def selected(one, other):
        return call(one[one.a][["x", "j"]], other[other.b][["x", "j"]])

    want = outcome(selected, events, events)
    with distrag.enable(fallback="raise"):
        one = cut_at(events, random_divisions(rng, 12, 3), known=rng.random() < 0.5)
        other = one if rng.random() < 0.7 else cut_at(events, random_divisions(rng, 12, rng.integers(1, 5)))
        got = outcome(selected, one, other)
    if isinstance(want, type) or isinstance(got, type):
        assert got is want, seed
    else:
        assert_same(want, got, f"seed {seed}")


@pytest.mark.parametrize("name", CALLS)
def test_random_selections_and_partitions(name):
    for seed in range(6):
        check_selections(CALLS[name], 6 * len(name) + seed)


def test_a_table_of_another_library():
    with distrag.enable(fallback="raise"):
        x = dak.from_awkward(FLAT, 3)
        got = dask.compute(TABLE.evaluate(x[x < 6], x[x >= 6]), TABLE.evaluate(x, dak.from_awkward(FLAT, 2)))
    assert [each.to_list() for each in got] == [(FLAT[:6] + 100 * FLAT[6:]).to_list(), (101 * FLAT).to_list()]


def test_the_parameters_of_random_numbers():
    def drawn(x, other):
        return distrag.random(x[x < 6], "uniform", seed=1, low=other[other >= 6], high=other[other == 11] + 1)

    with distrag.enable(fallback="raise"):
        x = dak.from_awkward(FLAT, 3)
        for got in dask.compute(drawn(x, x), drawn(x, dak.from_awkward(FLAT, 4))):
            assert_same(drawn(FLAT, FLAT), got)


def test_a_method_cuts_rows_in_memory_and_leaves_tables_whole():
    class Scaled(ak.Array):
        def times(self, factor):
            return self.x * factor

        def found_in(self, table):
            return table[ak.values_astype(self.x, int)]

    rows, column = ak.zip({"x": FLAT[::-1]}, with_name="Scaled", behavior={("*", "Scaled"): Scaled}), FLAT + 1
    with distrag.enable(fallback="ignore"):
        lazy = dak.from_awkward(rows, 3)
        got = dask.compute(lazy.times(column), lazy.times(factor=lazy.x), lazy.found_in(column))
    assert_same(dict(enumerate([rows.times(column), rows.times(rows.x), rows.found_in(column)])), dict(enumerate(got)))


# The middle partition has two rows of both, but not the same two.
EARLY, LATE = [0, 1, 2, 4, 5, 8], [0, 5, 6, 8, 9, 10]


def shifted(x, source):
    return [x[functools.reduce(operator.or_, [source == row for row in rows])] for rows in (EARLY, LATE)]


def test_a_partition_that_matches_by_chance_raises_nothing():
    lists = ak.Array([[1.0] * n for n in (1, 2, 3, 0, 4, 2, 3, 0, 4, 2, 4, 0)])
    with distrag.enable(fallback="raise"):
        events = dak.from_awkward(ak.zip({"x": FLAT, "j": lists}, depth_limit=1), 3)
        total = operator.add(*shifted(events.j, events.x))
        assert total.partitions[1].compute().to_list() == [[2.0] * 4, [2.0] * 2]


def test_a_slice_of_known_divisions_checks_the_partitions_before_it():
    with distrag.enable(fallback="raise"):
        x = dak.from_awkward(FLAT, 3)
        total = cut_at(FLAT[:6], (0, 3, 5, 6), known=True) + shifted(x, x)[1]
        assert len(total) == 6
        assert total[3:5].compute().to_list() == [3 + LATE[3], 4 + LATE[4]]
        with pytest.raises(ValueError, match="broadcast"):
            ak.num(x + x[x % 4 == 0], axis=0).compute()


def test_matching_partitions_are_read_once():
    reads = []

    def read(span):
        reads.append(span)
        return LISTS[span]

    with distrag.enable(fallback="ignore"):
        meta = ak.Array(LISTS.layout.to_typetracer(forget_length=True))
        j = dak.from_map(read, [slice(0, 5), slice(5, 12)], meta=meta)
        n, opaque = ak.sum(j, axis=1), j.map_partitions(lambda part: part * 2)
        one_way, other_way = n[(n > 3) & (n < 20)], n[n > 3][n[n > 3] < 20]
        filled = book(n).Reg(4, 0, 20).Double().fill(ak.flatten(j), weight=ak.flatten(opaque))
        dask.compute(one_way + other_way, filled, ak.unflatten(ak.flatten(opaque), ak.num(j)))
        assert len(reads) == 2
        with pytest.raises(IndexError):
            (j[n > 3][:, 1] + n[n > 3]).compute()
        assert len(reads) <= 4


def test_files_are_counted_by_partition_not_by_chunk(tmp_path, small_chunks):
    events = ak.Array({"x": np.arange(4000.0)})
    ak.to_parquet(events, tmp_path / "events.parquet", row_group_size=100)

    def calls(x):
        low, high = x[x < 2000], x[x >= 2000]
        return dict(enumerate([low - high, ak.local_index(high), ak.run_lengths(x // 700), high[5::300]]))

    with distrag.enable(fallback="raise"):
        (got,) = dask.compute(calls(distrag.read(tmp_path / "events.parquet", step_size=1000).x))
    assert_same(calls(events.x), got)


def test_every_way_to_compute_realigns():
    def total(shift):
        x = dak.from_awkward(FLAT + shift, 3)
        return x[x < 6 + shift] - x[x >= 6 + shift]

    with distrag.enable(fallback="raise"):
        got = [imported_compute(total(0))[0], total(1).persist().compute(), total(2)[-6:].compute()]
        with (
            dask.config.set(scheduler=None),
            Client(processes=False, n_workers=1, host="tcp://127.0.0.1", dashboard_address="127.0.0.1:0") as client,
        ):
            got += [total(3).compute(), client.compute(total(4)).result(), total(5).persist().compute()]
    assert [each.to_list() for each in got] == [[-6] * 6] * 6


def test_where_nothing_can_realign_the_error_says_what_to_do():
    with distrag.enable():
        x = dak.from_awkward(FLAT, 3)
        low, high = x[x < 6], x[x >= 6]
        with pytest.raises(ValueError, match="eager_compute_divisions"):
            dask.compute((low - high).to_delayed())
        low.eager_compute_divisions(), high.eager_compute_divisions()
        assert ak.concatenate(dask.compute(*(low - high).to_delayed())).to_list() == [-6] * 6


@pytest.mark.parametrize("name", ["ufuncs", "zip", "mask", "method", "fill"])
def test_a_graph_from_before_enable_is_realigned(name):
    def selected(events):
        return CALLS[name](events[events.x < 6], events[events.x >= 6])

    events = ak.zip({"x": FLAT, "j": LISTS}, depth_limit=1)
    lazy = selected(dak.from_awkward(events, 3))
    assert lazy.dask  # a histogram makes its graph only now
    assert_same(selected(events), distrag.compute(lazy, fallback="raise")[0])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "text",
    """ak.sort(e.x); ak.argsort(e.x); ak.local_index(e.x); ak.local_index(e.j, axis=0); ak.local_index(e.j, axis=-2);
    ak.pad_none(e.x, 5, axis=0); ak.combinations(e.x, 2, axis=-1); ak.argcombinations(e.x, 2, axis=0);
    ak.run_lengths(e.x); ak.ravel(e); ak.flatten(e, axis=None); ak.unflatten(e.x, 3); e.x[ak.num(e.j)];
    e.x[5:2]; e.x.repartition(divisions=(0, 1, 2, 12))[::2]; ak.drop_none(ak.mask(e.x, e.x > 1))[2:7];
    e.x + np.arange(4); ak.sort(e.x.map_partitions(lambda x: x))""".split(";"),
)
def test_a_first_axis_call_from_before_enable_is_refused(text):
    lazy = eval(text.strip(), {"ak": ak, "np": np, "e": dak.from_awkward(ak.Array({"x": FLAT, "j": LISTS}), 3)})
    with pytest.raises(NotImplementedError, match=r"each partition.*distrag\.enable\(\)"):
        distrag.compute(lazy, fallback="ignore")


def test_other_calls_from_before_enable_are_not_refused():
    def calls(j, x):
        inner = [ak.sort(j), ak.local_index(j), j[ak.argsort(j)], ak.flatten(j, axis=None), ak.run_lengths(j)]
        return dict(
            enumerate([*inner, ak.sort(x), j[1::2], ak.drop_none(ak.mask(j, ak.num(j) > 1)), ak.drop_none(j)[3:]])
        )

    lazy = calls(dak.from_awkward(-LISTS, 3), dak.from_awkward(-FLAT, 1))
    assert_same(calls(-LISTS, -FLAT), distrag.compute(lazy, fallback="raise")[0])


def test_imported_names_have_eager_meaning_only_while_enabled():
    x = dak.from_awkward(-FLAT, 3)
    with distrag.enable(fallback="ignore"):
        ordered, places, average = dask.compute(sort(x), local_index(x, 0), mean(x))
    assert (ordered.to_list(), places.to_list(), average) == (sorted(-FLAT), list(range(12)), -5.5)
    assert local_index(x).compute().to_list() == [0, 1, 2, 3] * 3


def test_a_users_map_partitions_sees_one_partition():
    with distrag.enable(fallback="ignore"):
        x = dak.from_awkward(FLAT, 3)
        heads = x.map_partitions(lambda part: part[:1])
        places = x.map_partitions(ak.local_index, axis=0, behavior=None)
        got = dask.compute(
            places, dak.map_partitions(np.subtract, x, heads), x.map_partitions(operator.getitem, places)
        )
    assert [each.to_list() for each in got] == [[0, 1, 2, 3] * 3, [0, 1, 2, 3] * 3, FLAT.to_list()]
