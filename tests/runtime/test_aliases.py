"""Operands are taken as they are at the operation, and a buffer that Python was handed stays its array's storage."""

import copy

import awkward as ak
import hist
import numpy as np
import pytest
from coffea.analysis_tools import PackedSelection

import distrag
from tests.helpers.scenarios import assert_same_call, assert_same_scenario, flat, lists, reasons_for_pauses


@pytest.mark.parametrize("wrap", [np.asarray, ak.Array])
def test_an_operand_is_taken_by_value(wrap):
    def function(x):
        buffer, products = np.arange(6.0), []
        operand = wrap(buffer)
        for _ in range(2):
            products.append(x * operand)
            buffer *= 2
        return products

    assert_same_call(function, flat)


def doubled_through(convert):
    def function(x):
        before, view = x + 1, x[1:]
        buffer = convert(x)
        between = x + 1
        buffer *= 2
        del buffer
        return before, between, x + 1, view, x

    return function


@pytest.mark.parametrize("convert", [ak.to_numpy, np.asarray, lambda x: np.asarray(x)[::2], lambda x: x.layout.data])
@pytest.mark.parametrize("source", [lambda x: x, lambda x: x * 2], ids=["given", "computed"])
def test_a_write_is_seen_by_later_operations_only(convert, source):
    assert_same_call(lambda x: doubled_through(convert)(source(x)), flat)


def test_a_write_reaches_the_records_and_lists_around_the_buffer():
    def function(events):
        histogram = hist.Hist.new.Reg(2, 0, 60).Double().fill(ak.flatten(events.x))
        earlier = events[ak.sum(events.x, axis=1) > 55]
        np.asarray(ak.flatten(events.x))[:] += 1
        return histogram, len(earlier), len(events[ak.sum(events.x, axis=1) > 55]), events.x

    assert_same_call(function, lambda: ak.Array({"x": lists()}))


def test_a_numpy_argument_may_be_an_awkward_arguments_memory():
    def function(x, buffer):
        before = x + 1
        buffer *= 2
        return before, x + 1

    assert_same_scenario(lambda fuse: fuse(function)(ak.Array(buffer := np.arange(6.0)), buffer))


@pytest.mark.parametrize("reach", ["global", "closure", "attribute"])
def test_a_write_to_an_arguments_memory_from_outside(reach):
    def scenario(fuse):
        memory = np.arange(6.0)

        def by_closure(x):
            before = x + 1
            memory[:] = 0
            return before, x + 1

        class Holder:
            def by_attribute(self, x):
                before = x + 1
                self.memory[:] = 0
                return before, x + 1

        holder = Holder()
        holder.memory = memory
        by_global = eval("lambda x: (x + 1, memory.fill(0), x + 1)", {"memory": memory})
        function = {"global": by_global, "closure": by_closure, "attribute": holder.by_attribute}[reach]
        return fuse(function)(ak.Array(memory))

    assert_same_scenario(scenario)


@pytest.mark.parametrize("grows", [False, True])
def test_a_write_between_fills_loses_none(grows):
    def function(x):
        histogram = hist.Hist.new.Reg(4, 0, 8, growth=grows).Double()
        histogram.fill(x).fill(x + 1)
        ak.to_numpy(x)[:] *= 2
        return histogram.fill(x).fill(x[1:])

    assert_same_call(function, flat, fallback="ignore")


def test_a_loop_sees_what_its_body_writes():
    def function(x):
        cuts = PackedSelection()
        cuts.add("high", x > 2)
        mask, seen = cuts.all("high"), []
        before = x[mask]
        for flag in mask:
            seen.append(bool(flag))
            mask[-1] = False
        return seen, before, x[mask]

    assert_same_call(function, flat)


def test_a_view_of_a_histogram_sees_fills_and_sums():
    def function(x):
        blank = hist.Hist.new.Reg(2, 0, 60).Double()
        filled, copied, total = blank, blank.copy(), blank.copy()
        views = filled.view(), copied.view(), total.view()
        total += blank.copy().fill(x)
        filled.fill(x)
        copied.fill(x)
        return [view.sum() for view in views]

    assert_same_call(function, flat)


@pytest.mark.parametrize("duplicate", [hist.Hist.copy, copy.deepcopy])
def test_a_copy_of_a_histogram_is_not_taken_for_a_view(duplicate):
    def function(x):
        blank = hist.Hist.new.Reg(2, 0, 60, name="x").StrCat([], name="label", growth=True).Weight()
        first = duplicate(blank).fill(x=x, label="a")
        return first, duplicate(first).fill(x=x, label="b")

    assert_same_call(function, flat)
    assert reasons_for_pauses() == []


def test_equal_results_do_not_share_a_buffer():
    def function(x):
        return x + 1, x + 1

    first, second = distrag.fuse(function)(flat())
    np.asarray(first)[:] = 0
    assert second.to_list() == (flat() + 1).to_list()
