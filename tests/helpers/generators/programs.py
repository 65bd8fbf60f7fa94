"""Random chains of calls. Eager Awkward runs each step as it is drawn, so that the next one can suit its result."""

import warnings
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import awkward as ak
import numpy as np

from tests.helpers.generators import faults
from tests.helpers.generators.calls import GENERATORS, WEIGHTS, Draw
from tests.helpers.generators.differences import difference
from tests.helpers.generators.idioms import IDIOMS

LAYOUT_MATTERS = "its answer depends on the layout, and distrag gives the one for the plainest"
_DECK = [write for function, write in GENERATORS.items() for _ in range(WEIGHTS.get(function, 1))] + [*IDIOMS] * 7
_LARGEST_RESULT = 20_000
# Most calls that raise are drawn again: a program that fails at once tests little.
_SHARE_OF_ERRORS_KEPT = 0.08


@contextmanager
def quietly():
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@dataclass(frozen=True)
class Program:
    """Step k is an expression in the inputs and `v0` to `v{k-1}`. `wanted` is each one's eager value or error.

    `right` is the last step's right one. It differs from eager's only if there is a `fault`, which ends a program.
    """

    steps: tuple[str, ...]
    wanted: tuple[object, ...]
    right: object
    fault: str | None = None
    rounds: bool = False

    def prefix(self, length):
        return Program(self.steps[:length], self.wanted[:length], self.wanted[length - 1])

    def __str__(self):
        return "; ".join(f"v{k} = {step}" for k, step in enumerate(self.steps))


def run_steps(steps, inputs):
    known = {"ak": ak, "np": np, **inputs}
    for k, step in enumerate(steps):
        known[f"v{k}"] = result = eval(step, known)
    return result


def _right_answer(step, known):
    try:
        right, suspects = faults.corrected([step], known)
    except faults.NoAnswer:
        return faults.corrected([step], known, plainly=True)[0], LAYOUT_MATTERS
    return right, suspects and suspects[-1]


def extended(program, step, known, rounds=False):
    """The program, which may be None, with one more step. It raises `NoAnswer` if nothing tells what is right."""
    with quietly():
        right, suspect = _right_answer(step, known)
        value = right
        if suspect:
            try:
                value = run_steps([step], known)
            except Exception as error:
                value = error
        fault = suspect if suspect and (faults.is_broken(value) or difference(right, value)) else None
    steps, wanted = (program.steps, program.wanted) if program else ((), ())
    return Program((*steps, step), (*wanted, value), right, fault, rounds)


def random_program(rng, inputs, first=None, unanswered=None):
    """`first` is the generator to begin with. `unanswered` counts why calls had to be drawn again."""
    known, program = dict(inputs), None
    length, subject = rng.choice([1, 2, 2, 3, 3, 4, 5]), None
    for attempt in range(40):
        draw = Draw(rng, known, subject or rng.choice("xxxyyzzn"))
        step = (first if first and not program else rng.choice(_DECK))(draw)
        try:
            longer = extended(program, step, known, draw.rounds)
        except faults.NoAnswer as reason:
            if unanswered is not None:
                unanswered[str(reason)] += 1
            continue
        value = longer.wanted[-1]
        if isinstance(value, Exception) and not longer.fault:
            if rng.random() > 1 - _SHARE_OF_ERRORS_KEPT or attempt > 30:
                return longer
            continue
        program, name = longer, f"v{len(longer.steps) - 1}"
        known[name], is_array = value, isinstance(value, ak.Array)
        if program.fault or len(program.steps) == length or draw.rounds:
            break
        if isinstance(value, np.generic):
            # A number goes on by meeting an array.
            with suppress(faults.NoAnswer):
                return extended(program, f"{subject or 'y'} - {name}", known)
        if not is_array or value.layout.nbytes > _LARGEST_RESULT:
            break
        subject = name
    return program or random_program(rng, inputs, unanswered=unanswered)
