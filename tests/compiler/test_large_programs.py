"""Very long chains and very many statements give short kernels, and eager Awkward's answers and errors."""

import pickle
import random

import awkward as ak
import dask_awkward as dak
import hist
import numpy as np
import pytest

import distrag
from distrag import cache
from distrag.compiler import launch
from distrag.compiler.ir import expr
from distrag.compiler.passes import body, large_launches
from distrag.cpu import blocks, toolchain
from distrag.gpu.codegen.kernel import build_kernel
from distrag.runtime import executor
from distrag.trace import planning, storing
from distrag.trace.recorder import trace_inputs, tracing
from distrag.trace.rowwise import is_rowwise
from distrag.trace.tracer import symbol_of
from tests.helpers.samples import assert_fuses, kernels_of, program_of

LISTS = ak.Array([[1.0, 20.0, 35.0], [], [50.0, 5.0], [3.0], np.arange(40.0) * 7 % 11])
NUMBER_STEPS = (lambda x: x + 0.25, np.sin, lambda x: x * 0.75, abs, lambda x: 2 - x)
LIST_STEPS = (np.sin, lambda x: x[:, ::-1], lambda x: x[x > -50], lambda x: x - ak.sum(x, axis=1) / 64)


def chain(steps, count):
    def function(x):
        choose = random.Random(0).choice
        for _ in range(count):
            x = choose(steps)(x)
        return x

    return function


@pytest.fixture
def drafts(monkeypatch):
    """They compile sooner. No other test meets them."""
    monkeypatch.setattr(toolchain, "DRAFTS_FROM_LINES", 0)
    monkeypatch.setattr(toolchain, "_drafts", {})


@pytest.fixture
def short_chains(monkeypatch, drafts):
    monkeypatch.setattr(storing, "LONGEST_CHAIN", 3)
    monkeypatch.setattr(storing, "_LIGHT", 4)


@pytest.mark.parametrize(("steps", "count"), [(NUMBER_STEPS, 1100), (LIST_STEPS, 300)])
def test_a_long_chain_has_short_kernels_and_needs_no_deep_recursion(steps, count, monkeypatch):
    monkeypatch.setattr(expr, "_RECURSION_LIMIT", 5000)
    half, whole = ([kernel.lines for kernel in kernels_of(chain(steps, n), LISTS)] for n in (count, 2 * count))
    assert max(whole) < 1.2 * max(half) and sum(whole) < 2.2 * sum(half)


def test_a_repeating_chain_repeats_its_kernel():
    kernels = kernels_of(chain(NUMBER_STEPS[:1], 5 * storing.LONGEST_CHAIN), LISTS)
    assert len({kernel.digest for kernel in kernels}) <= 4 < len(kernels)


def nested(x):
    pairs = ak.combinations(np.sin(x[x > 2] + 1) * 3, 2, fields=["a", "b"])
    pairs = pairs[(pairs.a - pairs.b) * 2 > -1]
    best = ak.firsts(pairs[ak.argmax(pairs.a + pairs.b, axis=1, keepdims=True)])
    return pairs, best.a * 2 + ak.sum(x) / 3


def test_stored_values_give_eagers_answer(short_chains):
    assert len(program_of(nested, LISTS).stages) > 6
    assert_fuses(nested, LISTS)


def test_the_first_error_is_raised_across_cuts(short_chains):
    def failing(x):
        x = chain(NUMBER_STEPS, 7)(x)
        return chain(NUMBER_STEPS, 7)(x[:, 1] + x)[:, 9]

    with pytest.raises(IndexError, match="index 1 of a list of length 0"):
        distrag.fuse(failing, fallback="raise")(LISTS)


@pytest.mark.parametrize(("middle", "expected"), [(abs, True), (lambda x: x - ak.sum(x), False)])
def test_storing_does_not_change_whether_rows_can_be_cut(short_chains, middle, expected):
    with tracing() as trace:
        (x,) = trace_inputs(trace, [LISTS], [0])
        result = chain(NUMBER_STEPS, 9)(middle(chain(NUMBER_STEPS, 9)(x)))
        assert trace.storer.originals and is_rowwise(trace, [symbol_of(result)]) is expected


def test_stored_values_are_freed_once_they_have_been_read(short_chains, monkeypatch):
    held, start = [], executor._Run._start
    monkeypatch.setattr(executor._Run, "_start", lambda run, stage: (held.append(len(run.written)), start(run, stage)))
    assert_fuses(chain(NUMBER_STEPS[:1], 60), ak.flatten(LISTS))
    assert len(held) > 8 and max(held) == 1


def test_a_long_chain_of_single_numbers_is_computed_and_can_be_pickled(drafts):
    def function(x):
        return chain(NUMBER_STEPS[:1], 1400)(ak.sum(x))

    assert_fuses(function, LISTS)
    assert pickle.loads(pickle.dumps(program_of(function, LISTS))).stages


def histograms(count):
    def function(x):
        made = []
        for k in range(count):
            axis = hist.axis.Regular(5 + k % 3, 0, 40 + k % 11, flow=k % 2 == 0)
            made.append(hist.Hist(axis).fill(ak.flatten(x[x > k / 9])) if k % 4 else ak.sum(x * k))
        return made

    return function


def test_many_results_of_a_few_shapes_are_a_few_loops():
    (few,), (many,) = (kernels_of(histograms(n), LISTS) for n in (300, 450))
    assert many.lines < 1.1 * few.lines < 500
    assert_fuses(histograms(300), LISTS)


def unalike(x):
    return [ak.sum(chain(NUMBER_STEPS, 8 + k)(x * k), axis=1) for k in range(6)]


def test_a_kernel_that_is_too_long_is_launched_in_pieces(drafts, monkeypatch):
    sizes, work = [], executor._Run._work
    monkeypatch.setattr(executor, "MOST_LINES", 100)
    monkeypatch.setattr(large_launches, "PIECE_NODES", 30)
    monkeypatch.setattr(executor._Run, "_work", lambda *args: sizes.append(args[1].kernel.lines) or work(*args))
    assert_fuses(unalike, LISTS)
    assert len(sizes) > len(program_of(unalike, LISTS).launches) == 1


def cutflow(count):
    def function(x):
        x, passed, totals = ak.flatten(x), True, []
        for k in range(count):
            passed = (abs(x - k / 3) > 0.1) & passed
            totals.append(ak.sum(passed))
        return totals

    return function


def test_many_results_do_not_each_repeat_what_they_share(drafts):
    short, long = (program_of(cutflow(n), LISTS).launches[0].kernel(blocks.builder(1, 0)) for n in (150, 300))
    assert long.lines < 2.2 * short.lines
    assert_fuses(cutflow(150), LISTS)


def choices(x):
    chosen = x
    for k in range(80):
        chosen = ak.where(x < k / 2, x * k, chosen + 1)
    return ak.sum(chosen, axis=1), ak.concatenate([x + k for k in range(40)], axis=1)


def test_long_chains_of_choices_are_not_nested_as_deeply(drafts):
    lines = [line for kernel in kernels_of(choices, LISTS) for line in kernel.source.splitlines()]
    assert max(len(line) - len(line.lstrip()) for line in lines) < 80
    assert_fuses(choices, LISTS)


def test_an_integer_that_does_not_fit_raises_after_one_that_does():
    small = ak.values_astype(LISTS, np.int8)
    assert_fuses(lambda x: (x + 127, x + -128), small)
    for number in (128, -129):
        with pytest.raises(OverflowError):
            distrag.fuse(lambda x, number=number: x + number)(small)


def test_past_the_limit_nothing_is_compiled(monkeypatch):
    monkeypatch.setattr(planning, "MOST_OPERATIONS", 20)
    monkeypatch.setattr(planning, "compile_program", None)
    function, refusal = chain(NUMBER_STEPS, 30), "operations, and at most 20 are compiled together"
    with pytest.raises(distrag.FallbackError, match=refusal):
        distrag.fuse(function, fallback="raise")(LISTS)
    with pytest.warns(distrag.FallbackWarning, match=refusal), distrag.enable():
        assert function(dak.from_awkward(LISTS, 2)).compute(scheduler="sync").to_list() == function(LISTS).to_list()


def test_a_draft_gives_way_once_it_has_had_much_work(drafts, monkeypatch):
    monkeypatch.setattr(toolchain, "_loaded", {})
    monkeypatch.setattr(cache, "holds", lambda *_: False)
    x = ak.Array(np.linspace(-9, 9, toolchain.WORK_OF_A_DRAFT * 2 // 3, dtype=np.float32))
    fused = distrag.fuse(lambda x: np.arctan2(np.sin(x), np.exp(x) * 3 + x), device="cpu")
    first, counts = fused(x), (len(toolchain._drafts), len(toolchain._loaded))
    assert fused(x).to_numpy().tobytes() == first.to_numpy().tobytes()
    assert counts == (1, 0) and len(toolchain._loaded) == 1


def test_a_large_launch_is_rendered_once_for_all_processes(monkeypatch, tmp_path):
    monkeypatch.setenv("DISTRAG_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(launch, "_KEPT_FROM", 0)
    monkeypatch.setattr(body, "observers", [])
    rendered, tidy = [], launch.tidy
    monkeypatch.setattr(launch, "tidy", lambda *parts: rendered.append(None) or tidy(*parts))
    launches = [program_of(lambda x, cut=cut: ak.sum(x > cut), LISTS).launches[0] for cut in (3.0, 3.0, 4.0)]
    first, again, other = (each.kernel(build_kernel) for each in launches)
    assert len(rendered) == 2
    assert first.source == again.source and first.fields.constants == again.fields.constants != other.fields.constants
