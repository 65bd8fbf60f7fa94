"""`fuse`: traces a function of Awkward arrays, and runs it as kernels."""

from __future__ import annotations

import functools
import itertools
import operator
import threading
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import suppress
from typing import Any, NamedTuple

import awkward as ak

from distrag import settings as configuration
from distrag.columns import awkward_adapter as adapter
from distrag.compiler.ir.expr import Unsupported
from distrag.cpu.toolchain import NO_COMPILER
from distrag.errors import Fallback, report_fallbacks
from distrag.runtime import devices, dlpack, executor
from distrag.runtime.snapshot import Unrepeatable, is_library, snapshot
from distrag.trace.binding import signature
from distrag.trace.planning import Routine, build_routine
from distrag.trace.recorder import Trace, name_of, tracing
from distrag.trace.sinks.sink import Sink
from distrag.trace.source import typetracer_of
from distrag.trace.tracer import Symbolic
from distrag.trace.tree import leaves, map_leaves

_KEPT_TRACES = 256
_ONLY_ARRAYS = {ak.Array}
_backend_name = operator.attrgetter("layout.backend.name")


class _Traced(NamedTuple):
    """A routine, and what must still hold for it to be used again."""

    routine: Routine
    lengths: list[int] | None
    behaviours: tuple[Any, ...] | None
    tables: list[Any]  # the arrays' own behaviours, whose ids are in the key


# Shared, so that `fuse(function)(array)` is quick even if `fuse` is called anew each time.
_traces: dict[Any, _Traced] = {}
_traces_lock = threading.Lock()


def length_classes(arrays: Sequence[Sized]) -> tuple[int, ...]:
    """For each array, the first one of the same length."""
    if len(arrays) == 1:
        return (0,)
    lengths = [len(array) for array in arrays]
    return tuple(map(lengths.index, lengths))


def trace_inputs(
    trace: Trace, arrays: Sequence[ak.Array], classes: Sequence[int], declared: Sequence[Any] = ()
) -> list[Any]:
    """Tracers for these arrays, as the trace's first sources. Those of one `length_classes` share their rows.

    Where an array's aliases are not `declared`, its buffers tell.
    """
    tracers: list[Any] = []
    for array, first, aliases in itertools.zip_longest(arrays, classes, declared):
        rows = trace.sources[first].rows if first < len(tracers) else None
        tracers.append(trace.source(typetracer_of(array), aliases or dict(signature(array.layout).aliases), rows=rows))
    return tracers


def _arrays_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[ak.Array]:
    """`args` itself if there is nothing else, as in most calls. There are none beside a tracer."""
    if not kwargs and _ONLY_ARRAYS.issuperset(map(type, args)):
        return args
    given = leaves((args, kwargs))
    return [] if any(isinstance(x, Symbolic) for x in given) else [x for x in given if isinstance(x, ak.Array)]


def _user_behaviours(arrays: Sequence[ak.Array]) -> tuple[Any, ...]:
    tables = [ak.behavior, *[array.behavior for array in arrays if array.behavior]]
    own = [x for table in tables for x in table.values() if not is_library(getattr(x, "__module__", None))]
    return snapshot([len(table) for table in tables], own)


class Fused:
    def __init__(self, function: Callable[..., Any], settings: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.settings = function, settings
        dlpack.install()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return Fused, (self.function, self.settings)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arrays = _arrays_among(args, kwargs)
        backends = set(map(_backend_name, arrays))
        if not arrays or "typetracer" in backends:
            return self.function(*args, **kwargs)  # inside another trace, or on Dask collections
        if len(backends) > 1 or not backends <= {"cpu", "cuda"}:
            raise ValueError(
                f"a fused function takes arrays that are all on cpu or all on cuda, not on {sorted(backends)}"
            )
        settings, backend = configuration.current(self.settings), backends.pop()
        device = devices.choose(settings.device, threaded=True)
        try:
            if device is None:
                raise Unsupported(NO_COMPILER)
            routine, sinks = self._routine((args, kwargs), arrays)
            report_fallbacks(routine.fallbacks, settings.fallback)
            result, contents = executor.run(routine, dict(enumerate(arrays)), device, backend)
        except Unsupported as reason:
            fallback = Fallback(name_of(self.function), str(reason))
        else:
            if not sinks:
                return result
            for sink, filled in zip(sinks, contents, strict=True):
                sink.adopt(filled)
            originals = {id(filled): sink.target for sink, filled in zip(sinks, contents, strict=True)}
            return map_leaves(lambda x: originals.get(id(x), x), result)
        report_fallbacks([fallback], settings.fallback)
        args, kwargs = _moved((args, kwargs), "cpu")
        return _moved(self.function(*args, **kwargs), backend)

    def _routine(self, arguments: Any, arrays: Sequence[ak.Array]) -> tuple[Routine, list[Sink]]:
        """Also the sinks to fill in place, where the function can reach some that outlive it."""
        with suppress(Unrepeatable):
            plain = None if arrays is arguments[0] else map_leaves(_without_array, arguments)
            attrs = list(map(adapter.attrs_of, arrays))
            types = [(signature(x.layout), id(x.behavior)) for x in arrays]
            key = (snapshot(self.function, plain, attrs if any(attrs) else None), length_classes(arrays), *types)
            found = _traces.get(key)
            if found is None or not self._still_holds(found, arrays):
                trace, routine, _ = self._trace(arguments, arrays, in_place=False)
                lengths = [len(array) for array in arrays] if trace.used_lengths else None
                behaviours = _user_behaviours(arrays) if trace.has_named_records() else None
                found = _Traced(routine, lengths, behaviours, [array.behavior for array in arrays])
                with _traces_lock:
                    _traces[key] = found
                    if len(_traces) > _KEPT_TRACES:
                        del _traces[next(iter(_traces))]
            return found.routine, []
        return self._trace(arguments, arrays, in_place=True)[1:]

    @staticmethod
    def _still_holds(found: _Traced, arrays: Sequence[ak.Array]) -> bool:
        if found.lengths is not None and found.lengths != [len(array) for array in arrays]:
            return False
        return found.behaviours is None or found.behaviours == _user_behaviours(arrays)

    def _trace(self, arguments: Any, arrays: Sequence[ak.Array], in_place: bool) -> tuple[Trace, Routine, list[Sink]]:
        with tracing() as trace:
            tracers = iter(trace_inputs(trace, arrays, length_classes(arrays)))
            trace.lengths = {source.rows: len(array) for source, array in zip(trace.sources, arrays, strict=True)}
            args, kwargs = map_leaves(lambda x: next(tracers) if isinstance(x, ak.Array) else x, arguments)
            result = self.function(*args, **kwargs)
            sinks = list(trace.sinks.values()) if in_place else []
            return trace, build_routine(trace, (result, [sink.target for sink in sinks])), sinks


def _without_array(leaf: Any) -> Any:
    return Ellipsis if isinstance(leaf, ak.Array) else leaf


def _moved(tree: Any, backend: str) -> Any:
    return map_leaves(
        lambda x: ak.to_backend(x, backend) if isinstance(x, ak.Array) and ak.backend(x) != backend else x, tree
    )


def fuse(function: Callable[..., Any] | None = None, /, **settings: Any) -> Any:
    """Compile a function of Awkward arrays into fused kernels. Also a decorator, with or without settings.

    The function may return arrays, numbers and histograms that it filled, alone or in dicts, lists and tuples.
    Arrays come back on the back end of the inputs. Given to `map_partitions`, it joins the graph's kernel.
    """
    configuration.validated(settings)
    if function is None:
        return functools.partial(fuse, **settings)
    if not callable(function):
        raise TypeError(f"fuse takes a function, not {type(function).__name__}")
    return Fused(function, settings)
