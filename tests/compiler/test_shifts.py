"""Shifts become loops, corrections tables, and cuts nest from the cheapest on. The answers stay eager Awkward's."""

import awkward as ak
import hist
import numpy as np
import pytest

from distrag.compiler.inspection import verify_body
from distrag.compiler.ir import loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import walk, workspace
from distrag.compiler.ir.lists import OUT_OF_RANGE
from distrag.compiler.ir.loops import VARIATION, Guard
from distrag.compiler.passes.body import merge
from distrag.compiler.passes.cuts.postpone import postpone
from distrag.compiler.passes.cuts.regions import LEAST_SPARED, roll_regions
from distrag.compiler.passes.cuts.unpack import unpack
from distrag.compiler.passes.remember import remember
from distrag.compiler.passes.reroll import roll_shifts
from distrag.gpu.codegen import tuning
from tests.helpers.cuda import stand_in
from tests.helpers.generators import analyses
from tests.helpers.ir import K2, K3, RowList, add_up, at_row, body_of, column
from tests.helpers.samples import assert_fuses, kernels_of, program_of


@pytest.fixture
def _workspace():
    with workspace():
        yield


def nodes(op, body):
    verify_body(body)
    return [expr for expr in walk(body.statements) if expr.op == op]


def heavy(x, steps=8):
    for _ in range(steps):
        x = s.apply("tanh", x)
    return x


def cuts_around(statement):
    while statement.op == "if":
        yield statement.args[0]
        statement = statement.args[1]


@pytest.mark.usefixtures("_workspace")
class TestPasses:
    def test_unpack_gives_back_the_tested_cuts_alone(self):
        a, b, c = (at_row(name, "bool") for name in "abc")
        word = s.mul(s.cast(a, "uint32"), s.param(1, "uint32"))
        word = s.select(b, s.apply("bitwise_or", word, s.param(2, "uint32")), word)
        word = s.apply("bitwise_or", word, s.mul(s.cast(c, "uint32"), s.param(256, "uint32")))

        def unpacked(word, mask, wanted):
            tested = s.eq(s.apply("bitwise_and", word, s.param(mask, word.dtype)), s.param(wanted, word.dtype))
            (statement,) = unpack(body_of(add_up(tested))).statements
            return None if statement is add_up(tested) else statement.args[1].args[0]

        assert unpacked(word, 3, 1) is s.both(a, s.negate(b))
        assert unpacked(word, 257, 257) is s.both(a, c)
        assert unpacked(word, 7, 4) is unpacked(word, 1, 2) is s.FALSE
        assert unpacked(s.cast(word, "uint8"), 3, 3) is unpacked(at_row("flags", "uint32"), 3, 3) is None

    def test_roll_shifts_joins_shifts_that_differ_in_sign_table_column_and_result_and_keeps_regions_together(self):
        x = RowList("x")

        def shifted(k):
            table, own = s.data(np.arange(k + 2, dtype=np.float32)), column(f"shift{k % 2}")
            size = s.mul(s.lookup(table, K2), s.load(own, s.add(x.start, K2), x.limit))
            return loops.fold("add", (x.loop(),), heavy((s.add, s.sub)[k % 2](x.at(K2), size), 60))

        fills = [
            add_up(shifted(k), (Guard(s.lt(s.param(cut, "float32"), shifted(k))),), k)
            for k in range(3)
            for cut in (1, 2)
        ]
        body = merge(roll_shifts(body_of(*fills)))
        (statement,) = body.statements
        assert statement.attr == VARIATION and statement.args[1] is s.param(3, role="copies")
        assert (len(nodes("fold", body)), len(nodes("tanh", body)), len(nodes("update", body))) == (1, 60, 3)

    def test_roll_shifts_leaves_light_sums_of_different_columns_in_one_loop(self):
        x = RowList("x")
        items = [s.load(column(name), s.add(x.start, K2), x.limit) for name in "abcde"]
        sums = [add_up(loops.fold("add", (x.loop(),), item), (), k) for k, item in enumerate(items)]
        assert roll_shifts(body_of(*sums)).statements == sums

    def test_roll_regions_makes_one_loop_of_many_behind_the_cut_that_all_share(self):
        x, trigger = RowList("x"), at_row("trigger", "bool")

        def fills(count):
            regions = [Guard(s.both(at_row(f"cut{k}", "bool"), trigger)) for k in range(count)]
            return [add_up(s.mul(x.at(K2), s.param(k, "float32")), (each, x.loop())) for k, each in enumerate(regions)]

        body = roll_regions(body_of(*fills(100)))
        assert [statement.args[0] for statement in body.statements] == [trigger] * 2
        counts = [loop.args[1] for loop in nodes("for", body) if loop.attr == 2]
        assert counts == [s.param(count, role="copies") for count in (63, 37)]
        assert roll_regions(body_of(*fills(LEAST_SPARED))).statements == fills(LEAST_SPARED)

    def test_remember_gives_one_guarded_table_to_loops_selections_and_picks(self):
        x = RowList("x")
        good = s.lt(0, x.at(K2))
        kept = (x.loop(), Guard(good))
        count, positions = loops.count(kept), loops.table(kept, K2, x.length)
        values = [
            loops.fold("add", kept, heavy(x.at(K2))),
            loops.fold("maximum", (loops.upto(2, count),), heavy(x.at(s.load(positions, K2, count)))),
            heavy(x.at(loops.pick("first", kept)[1][0])),
        ]
        body = remember(body_of(*map(add_up, values)))
        assert len(nodes("tanh", body)) == 8
        assert loops.table((x.loop(),), s.select(good, heavy(x.at(K2)), 0), x.length) in nodes("table", body)
        unguarded = add_up(loops.fold("minimum", (x.loop(),), heavy(x.at(K2))))
        body = remember(body_of(unguarded, *map(add_up, values)))
        assert loops.table((x.loop(),), heavy(x.at(K2)), x.length) in nodes("table", body)

    def test_remember_leaves_what_one_loop_uses_or_may_lie_outside_the_list(self):
        x, y = RowList("x"), RowList("y")
        value = heavy(x.at(K2))
        once, anywhere = loops.fold("add", (x.loop(),), value), heavy(x.at(at_row("n", s.INDEX)))
        longer = [loops.fold(kind, (y.loop(),), value) for kind in ("minimum", "maximum")]
        for values in ([once, anywhere], [once, *longer], [once, loops.fold("maximum", (x.loop(),), value)]):
            assert not nodes("table", remember(body_of(*map(add_up, values))))

    def test_remember_leaves_a_count_that_is_the_room_in_a_table(self):
        x, y = RowList("x"), RowList("y")
        kept, near = (x.loop(), Guard(s.lt(0, x.at(K2)))), (y.loop(3), Guard(s.lt(0, heavy(s.sub(x.at(K2), y.at(K3))))))
        count = loops.count(near)
        second = s.load(loops.table(near, K3, count), s.ONE, count)
        mean = loops.fold("add", kept, count)

        def rooms(value):
            body = remember(body_of(add_up(loops.fold("maximum", kept, s.sub(value, mean)))))
            return [table.args[0] for table in nodes("table", body)]

        assert rooms(count) == [x.length]
        assert rooms(second) == [count]

    def test_postpone_puts_cheap_cuts_first_and_one_guard_around_shared_work(self):
        x, trigger = RowList("x"), at_row("trigger", "bool")
        enough = s.le(s.param(4), loops.count((x.loop(), Guard(s.lt(0, heavy(x.at(K2), 6))))))
        total, regions = loops.fold("add", (x.loop(),), x.at(K2)), [s.lt(0, heavy(at_row(name), 40)) for name in "ab"]
        fills = [add_up(total, (Guard(s.both(region, enough, trigger)),), k) for k, region in enumerate(regions)]
        (statement,) = postpone(merge(body_of(*fills))).statements
        assert list(cuts_around(statement)) == [s.both(trigger, s.le(s.param(4), x.length)), enough, s.either(*regions)]

    def test_postpone_makes_guards_of_the_cuts_in_a_count(self):
        trigger, costly = at_row("trigger", "bool"), s.lt(0, heavy(at_row("w"), 20))
        counts = [add_up(s.both(costly, trigger, at_row(name, "bool")), (), k) for k, name in enumerate("ab")]
        (statement,) = postpone(merge(body_of(*counts))).statements
        assert list(cuts_around(statement)) == [
            s.both(trigger, s.either(at_row("a", "bool"), at_row("b", "bool"))),
            costly,
        ]

    def test_postpone_keeps_a_statement_out_of_the_guards_of_others(self):
        total, trigger = heavy(at_row("w")), at_row("trigger", "bool")
        body = merge(body_of(add_up(total), add_up(total, (Guard(trigger),), 1)))
        assert postpone(body).statements == body.statements


def test_a_table_for_each_item_has_room_also_where_the_item_is_cut():
    """Its length is costly and used often, so `remember` would take it for the selected items alone."""
    rng = np.random.default_rng(0)
    counts = rng.poisson(3, 12)
    tracks = ak.unflatten(ak.unflatten(rng.uniform(0, 3, 70 * counts.sum()), 70), counts)
    pt = ak.unflatten(rng.uniform(0, 9, counts.sum()), counts)

    def function(tracks, pt):
        a, b = ak.unzip(ak.combinations(tracks, 2, axis=2))
        gaps = (a - b)[np.sin(a) + np.cos(b) > 0]
        total = ak.sum(gaps[:, :, 1:], axis=2) + ak.sum(gaps[:, :, ::2], axis=2)
        hard = pt > 5
        spread = ak.var(ak.num(gaps, axis=2)[hard], axis=1)
        return ak.sum(total[hard], axis=1), ak.sum(total[(pt < 8) & hard], axis=1), spread

    assert_fuses(function, ak.from_regular(tracks, axis=2), pt)


def test_indexing_by_a_sort_needs_no_check_and_by_another_lists_sort_does():
    events = ak.Array({"x": [[3.0, 1.0], [], [2.0]], "y": [[1.0, 2.0], [5.0], [4.0]]})

    def messages(function):
        return {failure.message for failure in program_of(function, events).failures.values()}

    assert OUT_OF_RANGE.message not in messages(lambda e: e.x[e.x > 1][ak.argsort(-e.x[e.x > 1])])
    assert OUT_OF_RANGE.message in messages(lambda e: e.x[ak.argsort(e.y)])


@pytest.mark.parametrize("has_lists", [True, False])
def test_a_gpu_queues_rows_by_their_cheap_cut_and_calls_bulky_functions(monkeypatch, has_lists):
    monkeypatch.setattr(tuning, "LARGEST_INLINED", 50)
    events = analyses.random_events(np.random.default_rng(0), 700)

    def spectrum(e):
        e = e[e.trigger]
        x = ak.sum(e.jets.eta, axis=1) if has_lists else e.met
        for _ in range(100):
            x = np.sin(x) + x
        return hist.Hist.new.Reg(50, 0, 100).Double().fill(x)

    with stand_in() as gpu:
        assert_fuses(spectrum, events)
        assert [each.macros["QUEUES"] for each in gpu.launched if each.name == "run_rows"] == [16]
    (kernel,) = kernels_of(spectrum, events)
    assert kernel.has_gate and kernel.source.count("called::sin") == 100


def test_random_analyses():
    acted = set().union(*map(analyses.compare, (0, 6, 7)))
    assert acted >= {"unpack", "roll_shifts", "roll_regions", "reroll", "remember", "postpone"}
