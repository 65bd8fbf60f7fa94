"""Each pass on its own. The other tests show that the kernels are right; these, that the passes do their work."""

import numpy as np
import pytest

from distrag.compiler.inspection import show_body, show_program, verify_body
from distrag.compiler.ir import loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import node, walk, workspace
from distrag.compiler.ir.loops import Guard
from distrag.compiler.ir.values import Failure, Scope
from distrag.compiler.passes.body import merge
from distrag.compiler.passes.factor import factor
from distrag.compiler.passes.flatten import flatten
from distrag.compiler.passes.lift import compile_program
from distrag.compiler.passes.pool import FEWEST_TABLES, pool
from distrag.compiler.passes.ranges import range_of
from distrag.compiler.passes.reroll import FEWEST_COPIES, reroll
from distrag.compiler.passes.schedule import invariants, schedule, sieve
from distrag.compiler.passes.tabulate import tabulate
from distrag.compiler.passes.tidy import MOST_ITEMS, tidy
from distrag.cpu.staging import stage_items
from distrag.cpu.strips import flatten_appending, merge_the_rest
from distrag.gpu.codegen.kernel import flatten_all
from tests.helpers.ir import K2, K3, ROW, RowList, add_up, at_row, body_of, rows


@pytest.fixture(autouse=True)
def _workspace():
    with workspace():
        yield


def tidied(*statements):
    return tidy(body_of(*statements), rows(), {}, {})


def last_lines(body, count):
    verify_body(body)
    return [line.strip() for line in show_body(body).splitlines()[-count:]]


def nodes(op, statements):
    return [expr for expr in walk(statements) if expr.op == op]


def sine(x):
    return s.apply("sin", x)


def test_lift_gives_independent_folds_one_launch_and_a_dependent_one_a_later_stage():
    every, x = (loops.upto(1, rows()),), at_row("x", "float64")
    low, high = (loops.fold(kind, every, x) for kind in ("minimum", "maximum"))
    program = compile_program([low, loops.fold("add", every, s.div(x, high))], [], {})
    assert [(len(stage.allocations), len(stage.launches)) for stage in program.stages] == [(2, 1), (1, 1)]
    assert "add result2[0], load(in0.x, row, len(in0)) / load(result1, 0, 1)" in show_program(program)


def test_lift_makes_a_count_a_scan_and_a_write_of_a_selection():
    kept = (loops.upto(1, rows()), Guard(s.lt(0, at_row("x"))))
    count, scan, write = compile_program([loops.table(kept, at_row("x"), s.ZERO)], [], {}).stages
    assert [len(stage.launches) for stage in (count, scan, write)] == [1, 0, 1]
    assert [primitive.op for primitive in scan.primitives] == ["scan"]
    assert nodes("cursor", write.launches[0].body().statements)


def test_lift_checks_on_the_host_what_needs_no_row():
    top, failure = Scope(), Failure(ValueError, "")
    top.require(s.lt(0, rows()), failure)
    top.upto(rows()).require(s.lt(0, at_row("x")), failure)
    (stage,) = compile_program([], top.checks, {}).stages
    assert [check.number for check in stage.checks] == [1]
    assert last_lines(stage.launches[0].body(), 1) == ["fail $2, 0, 0"]


@pytest.mark.parametrize("is_checked", [True, False])
def test_tidy_gives_one_loop_to_lists_that_must_be_alike(is_checked):
    x, y, scope = RowList("x"), RowList("y"), Scope().upto(rows())
    if is_checked:
        scope.require(s.eq(x.length, y.length), Failure(ValueError, ""), x.length, y.length)
    totals = [loops.fold("add", (*scope.steps, each.loop()), each.at(K2)) for each in (x, y)]
    (launch,) = compile_program(totals, scope.checks, {}).launches
    general, special = (merge(launch.body(assumes_tidy)).statements for assumes_tidy in (False, True))
    assert (len(nodes("for", general)), len(nodes("fail", general))) == (2, is_checked)
    assert (len(nodes("for", special)), len(nodes("fail", special))) == (1 if is_checked else 2, 0)


def test_flatten_takes_only_loops_that_need_nothing_of_their_row():
    x = RowList("x")
    values = [x.at(K2), s.mul(x.at(K2), at_row("w")), s.cast(K2, "float32")]
    body = flatten(tidied(*[add_up(value, (x.loop(),), k) for k, value in enumerate(values)]))
    verify_body(body)
    assert [update.attr[1].attr for update in nodes("update", body.statements)] == [1, 2]
    assert "for each item of in0.x.offsets: add result0[0], float64(load(in0.x, row, len(in0.x)))" in show_body(body)


def test_the_gpu_flattens_all_loops_or_none():
    x = RowList("x")
    plain, weighted = (add_up(value, (x.loop(),)) for value in (x.at(K2), s.mul(x.at(K2), at_row("w"))))
    assert flatten_all(tidied(plain, add_up(at_row("w")))).flats
    assert not flatten_all(tidied(plain, weighted)).flats


def test_reroll_makes_one_loop_inside_the_guard_that_the_copies_share():
    guard = (Guard(s.lt(0, at_row("w"))),)
    copies = [add_up(s.mul(at_row("x"), s.param(k + 0.5, "float32")), guard) for k in range(FEWEST_COPIES)]
    body = reroll(body_of(*copies))
    assert last_lines(body, 3) == [
        "if 0.0 < load(in0.w, row, len(in0)):",
        "for variation in range(0, $4):",
        "add result0[0], float64(load(in0.x, row, len(in0)) * load($float32[4], variation, $4))",
    ]
    assert [np.frombuffer(x.attr, x.dtype).tolist() for x in nodes("data", body.statements)] == [[0.5, 1.5, 2.5, 3.5]]
    assert reroll(body_of(*copies[1:])).statements == copies[1:]


def test_pool_lays_many_tables_end_to_end():
    tables = [np.arange(k, 2 * k + 2, dtype=np.float32) for k in range(FEWEST_TABLES)]
    lookups = [add_up(s.lookup(s.data(table), at_row("n", s.INDEX))) for table in tables]
    pooled = pool(body_of(*lookups))
    assert [x.attr for x in nodes("data", pooled.statements)] == [np.concatenate(tables).tobytes()]
    assert len(reroll(body_of(*lookups)).statements) == 1
    assert list(pool(body_of(*lookups[1:])).statements) == lookups[1:]


def test_factor_chooses_the_argument_only_of_a_costly_function():
    x, y, condition = at_row("x"), at_row("y"), at_row("c", "bool")
    cheap = add_up(s.select(condition, s.add(x, 1), s.add(y, 1)))
    body = factor(body_of(add_up(s.select(condition, sine(x), sine(y))), cheap))
    assert body.statements == [add_up(sine(s.select(condition, x, y))), cheap]


def test_factor_takes_a_costly_condition_unless_that_has_computed_both_sides():
    x, y = at_row("x"), at_row("y")
    apart, including = s.lt(0, sine(at_row("z"))), s.lt(sine(x), sine(y))
    first, second = (add_up(s.select(condition, sine(x), sine(y))) for condition in (apart, including))
    assert factor(body_of(first, second)).statements == [add_up(sine(s.select(apart, x, y))), second]


def test_merge_shares_equal_loops_and_guards():
    x = RowList("x")
    guarded = (x.loop(), Guard(s.lt(0, x.at(K2))))
    body = merge(body_of(*[add_up(x.at(K2), steps, k) for k, steps in enumerate([guarded, guarded[:1], guarded])]))
    assert [len(nodes(op, body.statements)) for op in ("for", "if", "update")] == [1, 1, 3]


def test_tabulate_keeps_a_costly_value_only_if_loops_come_back_to_it():
    x, y = RowList("x"), RowList("y")
    pairs = (x.loop(), y.loop(3))
    body = tabulate(body_of(add_up(s.mul(sine(x.at(K2)), sine(y.at(K3))), pairs)))
    verify_body(body)
    (table,) = nodes("table", body.statements)
    assert [expr.attr[1] for expr in nodes("column", [table]) if expr.dtype == "float32"] == ["y"]
    assert not nodes("table", tabulate(body_of(add_up(s.mul(x.at(K2), y.at(K3)), pairs))).statements)


def test_schedule_leaves_to_a_branch_what_only_it_needs_and_joins_loops():
    x, shared, own = RowList("x"), sine(at_row("v")), sine(at_row("w"))
    low, high = (loops.fold(kind, (x.loop(),), x.at(K2)) for kind in ("minimum", "maximum"))
    groups = schedule([add_up(s.add(s.add(low, high), shared)), add_up(own, (Guard(s.lt(0, shared)),))], {ROW})
    assert [shared] in groups and [own] not in groups
    assert {low, high} in map(set, groups)


def test_schedule_hoists_from_a_loop_and_sifts_before_an_inner_one():
    x, y, scale = RowList("x"), RowList("y"), sine(at_row("w"))
    assert set(invariants(add_up(s.mul(x.at(K2), scale), (x.loop(),)))) == {x.start, scale}
    guarded = (x.loop(), Guard(s.lt(0, x.at(K2))))
    product = s.mul(x.at(K2), y.at(K3))
    _, rest = sieve(add_up(product, (*guarded, y.loop(3))))
    assert rest is add_up(product, (x.loop(), y.loop(3)))
    assert sieve(add_up(x.at(K2), guarded)) is None


def test_a_range_is_known_only_while_it_fits_32_bits():
    position, total = (0, MOST_ITEMS), node("add", s.INDEX, (ROW, K2))
    assert range_of(total, [position, position]) == (0, 2**31 - 2)
    assert range_of(total, [(0, 2**31 - 2), (0, 2)]) is range_of(total, [position, None]) is None
    assert range_of(s.sub(ROW, K2), [(0, 5), (1, 7)]) == (-7, 4)


def test_the_cpu_stages_series_and_counts_but_no_sum_of_floats():
    x = RowList("x")
    count = loops.count((x.loop(), Guard(s.lt(0, x.at(K2)))))
    values = [loops.fold("maximum", (x.loop(),), sine(x.at(K2))), count, loops.fold("add", (x.loop(),), x.at(K2))]
    body = stage_items(tidied(*map(add_up, values)))
    verify_body(body)
    assert [(buffer.value.op, buffer.is_summed) for buffer in body.buffers] == [("sin", False), ("select", True)]
    assert [fold.attr for fold in nodes("fold", body.statements)] == ["maximum", "add"]


def test_the_cpu_appends_a_selection_without_a_loop_over_rows():
    x = RowList("x")
    kept = (loops.upto(1, rows()), x.loop(), Guard(s.lt(0, x.at(K2))))
    write = compile_program([loops.table(kept, x.at(K2), s.ZERO)], [], {}).launches[-1]
    body = flatten_appending(write.body())
    assert not body.statements and last_lines(body, 2) == ["if 0.0 < v1:", "append to result3 from result2, v1"]


def test_the_cpu_merges_only_what_is_no_vector_code():
    x = RowList("x")
    quick = [add_up(at_row(name)) for name in "vw"]
    slow = [add_up(x.at(K2), (x.loop(),), k) for k in (1, 2)]
    assert merge_the_rest(body_of(slow[0], *quick, slow[1])).statements == [*quick, loops.merge(slow)]
