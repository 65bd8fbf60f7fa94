"""Random programs on random layouts give eager Awkward's values, types and errors. `tests.soak` runs more."""

import random

import numpy as np
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from distrag.trace.table import OPERATIONS
from tests.helpers.generators.calls import GENERATORS
from tests.helpers.generators.layouts import random_inputs
from tests.helpers.generators.programs import random_program
from tests.helpers.generators.verdicts import judge

# Shrinking would compile kernels for minutes; a mismatch is reported by its shortest failing prefix instead.
quick = settings(
    derandomize=True, database=None, deadline=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
)
# Hypothesis mixes the project's own constants into a wider range, so any edit could change the sample.
seeded = st.integers(0, 9).map(random.Random)


def mismatches(programs, inputs):
    return [verdict.mismatch for verdict in judge(programs, inputs) if verdict.mismatch]


def test_every_entry_has_a_generator():
    assert [function for function in OPERATIONS if function not in GENERATORS] == []
    assert [function for function in GENERATORS if function not in OPERATIONS] == [np.ufunc]


@settings(quick, max_examples=1)
@given(seeded)
def test_programs_that_start_with_each_entry(rng):
    functions = list(GENERATORS)
    for start in range(0, len(functions), 12):
        inputs = random_inputs(rng)
        assert mismatches([random_program(rng, inputs, first) for first in functions[start : start + 12]], inputs) == []


@settings(quick, max_examples=10)
@given(seeded)
def test_random_programs(rng):
    inputs = random_inputs(rng)
    assert mismatches([random_program(rng, inputs) for _ in range(10)], inputs) == []
