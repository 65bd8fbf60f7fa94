"""Random programs on random layouts give eager Awkward's values, types and errors. `tests.soak` runs more."""

import random
from collections import Counter

import awkward as ak
import numpy as np
import pytest

from distrag.trace.table import OPERATIONS
from tests.helpers.generators import verdicts
from tests.helpers.generators.calls import GENERATORS
from tests.helpers.generators.idioms import IDIOMS
from tests.helpers.generators.layouts import random_inputs
from tests.helpers.generators.programs import extended, random_program
from tests.helpers.generators.verdicts import judge

# About 89% are fused. Each new generator changes the draws, and a hundred of them vary by 5%.
LEAST_FUSED = 0.8


def assert_sound(found):
    """A program that falls back has eager Awkward's answer anyway, so most must not."""
    assert [verdict.mismatch for verdict in found if verdict.mismatch] == []
    assert sum(verdict.fallback is None for verdict in found) >= LEAST_FUSED * len(found)


def test_every_entry_has_a_generator():
    assert [function for function in OPERATIONS if function not in GENERATORS] == []
    assert [function for function in GENERATORS if function not in OPERATIONS] == [np.ufunc]


def test_programs_that_start_with_each_entry():
    rng, functions, found = random.Random(0), [*GENERATORS.values(), *IDIOMS * 4], []
    for start in range(0, len(functions), 12):
        inputs = random_inputs(rng)
        found += judge([random_program(rng, inputs, first) for first in functions[start : start + 12]], inputs)
    assert_sound(found)


def test_random_programs():
    found, unanswered = [], Counter()
    for rng in map(random.Random, range(10)):
        inputs = random_inputs(rng)
        found += judge([random_program(rng, inputs, unanswered=unanswered) for _ in range(10)], inputs)
    assert_sound(found)
    assert unanswered.total() < 0.25 * len(found)


INPUTS = {
    "x": ak.Array([[[1.5, 2.0], [0.25]], [], [[3.0], None, [7.0, -1.0]]]),
    "pairs": ak.zip({"p": ak.Array([[[1, 2], [3, 4]], [[5, 6]]])}),
    "hollow": ak.Array({"q": np.zeros((3, 0))}),
}
# Eager Awkward raises for most of these, though their input is valid.
CORRECTED = {
    "pairs[:0, :, [0, None]]": "0 * var * 2 * ?{p: int64}",
    "pairs.p[:, :0, [-1, None]]": "2 * var * 2 * ?int64",
    "ak.concatenate([hollow, hollow], axis=1)": "3 * {q: 0 * float64}",
    "ak.concatenate([hollow.q, hollow.q], axis=1)": "3 * 0 * float64",
    "ak.max(pairs.p, axis=-1, initial=2.5)": "2 * var * ?int64",
}


@pytest.mark.parametrize("step", CORRECTED)
def test_a_fault_of_eager_awkward_requires_the_corrected_answer(step, monkeypatch):
    program = extended(None, step, INPUTS)
    assert program.fault and str(program.right.type) == CORRECTED[step]
    assert judge([program], INPUTS) == [verdicts.Verdict(fault=program.fault)]
    for wrong in (program.wanted[-1], ak.Array([0])):
        monkeypatch.setattr(verdicts, "_attempt", lambda *_, wrong=wrong: (wrong, None))
        assert judge([program], INPUTS)[0].mismatch


@pytest.mark.parametrize(("fallback", "is_excused"), [(None, False), ("it fell back", True)])
def test_eagers_wrong_answer_will_do_only_after_a_fallback(fallback, is_excused, monkeypatch):
    program = extended(None, "ak.concatenate([hollow.q, hollow.q], axis=1)", INPUTS)
    monkeypatch.setattr(verdicts, "_attempt", lambda *_: (program.wanted[-1], fallback))
    assert (judge([program], INPUTS)[0].mismatch is None) == is_excused


def test_float64_that_was_rounded_to_float32_is_a_mismatch(monkeypatch):
    program = extended(None, "np.sin(x)", INPUTS, rounds=True)
    rounded = ak.values_astype(ak.values_astype(program.right, "float32"), "float64")
    monkeypatch.setattr(verdicts, "_fused", lambda *_: [rounded])
    assert judge([program], INPUTS)[0].mismatch
