"""Runs programs through `fuse`, and holds values, types and errors against eager Awkward's."""

from contextlib import suppress
from typing import NamedTuple

import distrag
from distrag.trace.recorder import tracing
from distrag.trace.source import typetracer_of
from tests.helpers.generators import faults
from tests.helpers.generators.differences import FLOAT32, FLOAT64, brief, difference, type_of
from tests.helpers.generators.programs import LAYOUT_MATTERS, quietly, run_steps


class Verdict(NamedTuple):
    """`fallback` says why it is not wholly fused; `fault` names the fault of eager Awkward that distrag corrected."""

    fallback: str | None = None
    mismatch: str | None = None
    fault: str | None = None


def _operands(program, inputs):
    known = {**inputs, **{f"v{k}": value for k, value in enumerate(program.wanted[:-1])}}
    names = compile(program.steps[-1], "", "eval").co_names
    return {name: value for name, value in known.items() if name in names}


def _difference(program, inputs, want, got):
    """Only a last step rounds. Awkward's statistics may work in their operands' float32, and still give float64."""
    operands = " ".join([program.steps[-1], *map(type_of, _operands(program, inputs).values())])
    is_statistic = program.rounds and program.steps[-1].startswith("ak.")
    return difference(want, got, FLOAT32 if is_statistic and "float32" in operands else FLOAT64)


def _fused(programs, inputs, fallback):
    texts = [program.steps for program in programs]
    try:
        return distrag.fuse(lambda arrays: [run_steps(steps, arrays) for steps in texts], fallback=fallback)(inputs)
    except Exception as error:
        return [error] * len(programs)


def _traces_wholly(program, inputs):
    with tracing() as trace:
        try:
            run_steps(program.steps, {name: trace.source(typetracer_of(array)) for name, array in inputs.items()})
        except Exception:
            return False
        return not any(source.flexible for source in trace.sources)


def judge(programs, inputs):
    """A verdict for each program. Those that should fuse and succeed share one call, and so their kernels."""
    with quietly():
        sound = [p for p in programs if not isinstance(p.wanted[-1], Exception) and not p.fault]
        plain = [p for p in sound if _traces_wholly(p, inputs)]
        results = _fused(plain, inputs, "raise") if plain else []
        differences = {id(p): _difference(p, inputs, p.wanted[-1], got) for p, got in zip(plain, results, strict=True)}
        verdicts = [Verdict() if differences.get(id(p), "") is None else _alone(p, inputs) for p in programs]
    if any(differences.values()) and all(verdict == Verdict() for verdict in verdicts):
        report = "\n".join([*map(str, plain), f"agree alone, but not in one call: {list(differences.values())}"])
        verdicts[0] = Verdict(mismatch=report)
    return verdicts


def _attempt(program, inputs):
    (got,) = _fused([program], inputs, "raise")
    if not isinstance(got, distrag.FallbackError):
        return got, None
    return _fused([program], inputs, "ignore")[0], str(got).splitlines()[1].strip()


def _right_answers(program, inputs, fell_back):
    """Each answer that will do, with the fault of eager Awkward that makes it differ from eager's own."""
    yield program.right, program.fault
    if fell_back:
        yield program.wanted[-1], None
        yield faults.on_plain_layouts(program.steps, inputs), LAYOUT_MATTERS
    with suppress(faults.NoAnswer):
        yield faults.corrected(program.steps, inputs, plainly=True)[0], LAYOUT_MATTERS


def _alone(program, inputs):
    got, fallback = _attempt(program, inputs)
    for want, fault in _right_answers(program, inputs, fallback is not None):
        # An operation that falls back may fail as it does without distrag.
        if (fallback and faults.is_broken(want) and _is_as_broken(want, got)) or not _difference(
            program, inputs, want, got
        ):
            return Verdict(fallback, fault=fault)
    if faults.is_overtaken(program, got):
        return Verdict(fallback, fault="(by design) both raise, but distrag names the error of types first")
    for length in range(1, len(program.steps)):
        earlier = _attempt(program.prefix(length), inputs)[0]
        if difference(program.wanted[length - 1], earlier):
            program, got = program.prefix(length), earlier
            break
    lines = [f"  {name}: {type_of(value)} = {brief(value)}" for name, value in _operands(program, inputs).items()]
    lines.append(f"  gives {_difference(program, inputs, program.right, got)}")
    return Verdict(fallback, "\n".join([str(program), *lines]))


def _is_as_broken(want, got):
    return faults.is_broken(got) and type_of(want) == type_of(got)
