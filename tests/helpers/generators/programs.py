"""Random chains of calls. Eager Awkward runs each step as it is drawn, so that the next one can suit its result."""

import warnings
from contextlib import contextmanager
from dataclasses import dataclass

import awkward as ak
import numpy as np

from tests.helpers.generators.calls import GENERATORS, WEIGHTS, Draw

_DECK = [function for function in GENERATORS for _ in range(WEIGHTS.get(function, 1))]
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
    """Step k is an expression in the inputs and `v0` to `v{k-1}`. `wanted` is each one's eager value or error."""

    steps: tuple[str, ...]
    wanted: tuple[object, ...]

    def prefix(self, length):
        return Program(self.steps[:length], self.wanted[:length])

    def __str__(self):
        return "; ".join(f"v{k} = {step}" for k, step in enumerate(self.steps))


def run_steps(steps, inputs):
    known = {"ak": ak, "np": np, **inputs}
    for k, step in enumerate(steps):
        known[f"v{k}"] = result = eval(step, known)
    return result


def _outcome(step, known):
    try:
        with quietly():
            return run_steps([step], known)
    except Exception as error:
        return error


def random_program(rng, inputs, first=None):
    """`first` is the entry of the table to begin with."""
    known, steps, wanted = dict(inputs), [], []
    length, subject = rng.choice([1, 2, 2, 3, 3, 4, 5]), None
    for attempt in range(40):
        draw = Draw(rng, known, subject or rng.choice("xxxyyzzn"))
        step = GENERATORS[first if first and not steps else rng.choice(_DECK)](draw)
        value = _outcome(step, known)
        if isinstance(value, Exception):
            if rng.random() > 1 - _SHARE_OF_ERRORS_KEPT or attempt > 30:
                return Program((*steps, step), (*wanted, value))
            continue
        name = f"v{len(steps)}"
        known[name] = value
        steps.append(step)
        wanted.append(value)
        is_array = isinstance(value, ak.Array)
        if is_array and (ak.validity_error(value) or value.layout.nbytes > _LARGEST_RESULT):
            break
        if len(steps) == length or draw.rounds or not (is_array or isinstance(value, np.generic)):
            break
        if not is_array:
            # A number goes on by meeting an array.
            step = f"{subject or 'y'} - {name}"
            return Program((*steps, step), (*wanted, _outcome(step, known)))
        subject = name
    return Program(tuple(steps), tuple(wanted))
