"""Runs programs through `fuse`, and holds values, types and errors against eager Awkward's."""

import cmath
from typing import NamedTuple

import awkward as ak
import numpy as np

import distrag
from distrag.trace.recorder import tracing
from distrag.trace.source import typetracer_of
from tests.helpers.generators import faults
from tests.helpers.generators.programs import quietly, run_steps


class Verdict(NamedTuple):
    """`fallback` says why it is not wholly fused; `fault` names the fault of eager Awkward that makes it differ."""

    fallback: str | None = None
    mismatch: str | None = None
    fault: str | None = None


def difference(want, got):
    """None if these results or errors are the same."""
    for name, result in (("the answer", got), ("eager Awkward's answer", want)):
        if isinstance(result, ak.Array) and ak.validity_error(result):
            return f"{name} has an invalid layout: {ak.validity_error(result)}"
    if isinstance(want, Exception) or isinstance(got, Exception):
        return None if type(want) is type(got) else f"{_brief(got)}, not {_brief(want)}"
    if _type(want) != _type(got):
        return f"type {_type(got)}, not {_type(want)}"
    tolerance = 1e-3 if "float32" in _type(want) else 1e-5
    return None if _close(ak.to_list(want), ak.to_list(got), tolerance) else f"{_brief(got)}, not {_brief(want)}"


def _type(result):
    if isinstance(result, (ak.Array, ak.Record)):
        return str(result.type)
    return (
        np.asarray(result).dtype.name
        if isinstance(result, (int, float, np.generic)) or getattr(result, "shape", 0) == ()
        else type(result).__name__
    )


def _brief(result):
    if isinstance(result, Exception):
        return f"{type(result).__name__}({' '.join(str(result).split())[:160]})"
    return str(ak.to_list(result))[:240]


def _close(a, b, tolerance):
    if isinstance(a, (dict, list, tuple)):
        keys = a if isinstance(a, dict) else range(len(a))
        return type(a) is type(b) and len(a) == len(b) and all(_close(a[k], b[k], tolerance) for k in keys)
    if isinstance(a, (float, complex)) and isinstance(b, (float, complex)):
        return cmath.isclose(a, b, rel_tol=tolerance, abs_tol=tolerance / 10) or (a != a and b != b)
    return type(a) is type(b) and a == b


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
        sound = [p for p in programs if not isinstance(p.wanted[-1], Exception) and not faults.in_result(p.wanted[-1])]
        plain = [p for p in sound if _traces_wholly(p, inputs)]
        results = _fused(plain, inputs, "raise") if plain else []
        differences = {id(p): difference(p.wanted[-1], got) for p, got in zip(plain, results, strict=True)}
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


def _alone(program, inputs):
    got, fallback = _attempt(program, inputs)
    if fault := faults.in_result(program.wanted[-1]):
        return Verdict(fallback, fault=fault)
    if not difference(program.wanted[-1], got):
        return Verdict(fallback)
    if faults.is_overtaken(program, got):
        return Verdict(fallback, fault="(by design) both raise, but distrag names the error of types first")
    if fault := faults.in_program(program, inputs, fallback, lambda want: not difference(want, got)):
        return Verdict(fallback, fault=fault)
    for length in range(1, len(program.steps)):
        earlier = _attempt(program.prefix(length), inputs)[0]
        if difference(program.wanted[length - 1], earlier):
            program, got = program.prefix(length), earlier
            break
    known = {**inputs, **{f"v{k}": value for k, value in enumerate(program.wanted[:-1])}}
    names = compile(program.steps[-1], "", "eval").co_names
    lines = [f"  {name}: {_type(value)} = {_brief(value)}" for name, value in known.items() if name in names]
    return Verdict(fallback, "\n".join([str(program), *lines, f"  gives {difference(program.wanted[-1], got)}"]))
