"""`fuse`: runs a function of Awkward arrays with its operations deferred, and so fused into kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import awkward as ak

from distrag import metering
from distrag import settings as configuration
from distrag.compiler.device import Device
from distrag.compiler.ir.expr import Unsupported
from distrag.cpu.toolchain import NO_COMPILER
from distrag.errors import report_fallbacks
from distrag.patches import AFTER_FUSE
from distrag.runtime import devices, dlpack, executor, replays  # noqa: F401 (dlpack lists its patches)
from distrag.runtime.calling import call_deferred
from distrag.runtime.containers import Loan, items_of
from distrag.trace.deferred.recording import Recording
from distrag.trace.planning import Routine
from distrag.trace.standins.base import StandIn, current
from distrag.trace.tracer import Symbolic


def _execute(
    device: Device | None, backend: str, routine: Routine, inputs: Mapping[int, ak.Array], numbers: Sequence[float]
) -> Any:
    if device is None:
        raise Unsupported(NO_COMPILER)
    with metering.stage("compute"):
        return executor.run(routine, inputs, device, backend, numbers=numbers)


def _arrays_among(given: Sequence[Any]) -> list[ak.Array]:
    """There are none inside another fused call or a trace, which takes the function's operations as its own."""
    arrays, outer = [], current()
    for x in given:
        kind = type(x)
        if issubclass(kind, Symbolic) or (issubclass(kind, StandIn) and outer is not None and x._recording is outer):
            return []
        if issubclass(kind, ak.Array):
            arrays.append(x)
    return arrays


def _backend_of(arrays: Sequence[ak.Array]) -> str:
    backends = {array.layout.backend.name for array in arrays}
    if "typetracer" in backends:
        return "typetracer"
    if len(backends) > 1 or not backends <= {"cpu", "cuda"}:
        raise ValueError(f"a fused function takes arrays that are all on cpu or all on cuda, not on {sorted(backends)}")
    return backends.pop()  # type: ignore[no-any-return]


class Fused:
    """A function under `fuse`."""

    writes_back = True

    def __init__(self, function: Callable[..., Any], pure: bool, settings: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.pure, self.settings = function, pure, settings

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return Fused, (self.function, self.pure, self.settings)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and all(type(x) is ak.Array for x in args):
            return self._call((args, kwargs), args)
        loan = Loan()
        try:
            given = loan.as_given((*args, *kwargs.values()))
            arguments = given[: len(args)], dict(zip(kwargs, given[len(args) :], strict=True))
            return self._call(arguments, _arrays_among(items_of(arguments)))
        finally:
            loan.end()

    def _call(self, arguments: tuple[tuple[Any, ...], dict[str, Any]], arrays: Sequence[ak.Array]) -> Any:
        if not arrays or (backend := _backend_of(arrays)) == "typetracer":
            return self.function(*arguments[0], **arguments[1])
        AFTER_FUSE.begin_for_new_modules()
        settings = configuration.current(self.settings)
        device = devices.choose(settings.device, threaded=True)
        recording = Recording(functools.partial(_execute, device, backend), backend)
        with metering.for_call(len(arrays[0]), recording.pauses):
            try:
                if self.pure:
                    result = self._replayed(recording, arguments, arrays)
                else:
                    result = call_deferred(recording, self.function, arguments, arrays, writes_back=self.writes_back)
            except Exception:
                if settings.fallback == "raise":
                    report_fallbacks(list(recording.evaluator.fallbacks), "raise")
                raise
        # Only now, so that no handler of the function's can swallow it.
        report_fallbacks(list(recording.evaluator.fallbacks), settings.fallback)
        return result

    def _replayed(self, recording: Recording, arguments: Any, arrays: Sequence[ak.Array]) -> Any:
        key, memo = replays.key_of(recording, self.function, arguments, arrays), recording.operands.memo
        if key is None:
            return call_deferred(recording, self.function, arguments, arrays)
        replay = memo.plans.get(key)
        if replay is not None and replay.lengths in (None, list(map(len, arrays))):
            return replay.run(recording, arrays)
        found, slots = [], len(recording.operands.baggage.objects)
        result = call_deferred(
            recording,
            self.function,
            arguments,
            arrays,
            lambda x: found.append(replays.replay_of(recording, x, arrays, slots)),
        )
        if found[0] is not None and not recording.evaluator.fallbacks:
            memo.keep_plan(key, found[0])
        return result


def fuse_for_result(function: Callable[..., Any], settings: Mapping[str, Any]) -> Fused:
    """As `fuse`, for a caller that throws its arrays away, and with them the fields that the function assigns."""
    fused = Fused(function, False, settings)
    fused.writes_back = False
    return fused


def fuse(function: Callable[..., Any] | None = None, /, *, pure: bool = False, **settings: Any) -> Any:
    """Run a function of Awkward arrays as fused kernels. Also a decorator, with or without settings.

    The function runs once for each call, and does what it does without `fuse`. Its operations are recorded, and
    computed when Python needs a value or the function ends. Arrays come back on the back end of the inputs.

    `pure=True` promises that the result depends on the arguments alone, and that nothing else matters of a call. A
    call with the same layouts and equal other arguments then skips the function, and `map_partitions` makes it part
    of the graph's kernel.
    """
    configuration.validated(settings)
    if not isinstance(pure, bool):
        raise TypeError(f"pure must be True or False, not {pure!r}")
    if function is None:
        return functools.partial(fuse, pure=pure, **settings)
    if not callable(function):
        raise TypeError(f"fuse takes a function, not {type(function).__name__}")
    return Fused(function, pure, settings)
