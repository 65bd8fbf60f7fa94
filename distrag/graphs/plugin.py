"""The graph-optimisation plugin, and the switches that turn it on."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import dask
import dask.config
from dask.base import unpack_collections

from distrag import settings as configuration
from distrag.engine.reports import Computation
from distrag.errors import report_fallbacks
from distrag.graphs import dak_adapter, dask_adapter, futures, progress_adapter, uproot_adapter  # noqa: F401 (they add their patches)
from distrag.graphs.building import mapping, protocols  # noqa: F401 (likewise)
from distrag.graphs.checking import retrying  # noqa: F401 (likewise)
from distrag.graphs.explaining.outline import outline
from distrag.graphs.explaining.plan import Plan
from distrag.graphs.histograms import flattening, staging_adapter  # noqa: F401 (likewise)
from distrag.graphs.rewrite import Rewritten, rewrite
from distrag.partition import skips
from distrag.patches import AFTER_PERSIST, ENABLED, Replacement
from distrag.scheduler import measuring
from distrag.scheduler.grouping import slots
from distrag.scheduler.members import current_client

_DASK_OPTIONS = frozenset(
    """scheduler traverse optimize_graph num_workers pool chunksize
    workers allow_other_workers resources retries priority""".split()
)
# Each is told of every graph that is optimised.
listeners: list[Callable[[Rewritten], None]] = []


def optimize(graph: Any, keys: Any, **_: Any) -> Any:
    settings = configuration.current()
    client = current_client()
    result = rewrite(graph, keys, settings, client)
    for listener in listeners:
        listener(result)
    report_fallbacks(result.fallbacks, settings.fallback)
    computation = Computation(result.expected, result.skipped, result.checks)
    futures.share_records(computation)
    measuring.follow(computation, client)
    progress_adapter.expect(computation)
    return result.graph


@ENABLED.replaces("Dask gives the graphs to distrag's optimiser.")
def _optimisers() -> Iterator[Replacement]:
    return dak_adapter.optimised_by(optimize)


class Enabled:
    """What `enable` returns. As a `with` block, it puts everything back as it was at the block's end."""

    _active: list[Enabled] = []  # noqa: RUF012
    _lock = threading.RLock()

    def __init__(self, settings: Mapping[str, Any], inherit: bool) -> None:
        with self._lock:
            # A later `enable` starts from the user's configuration, not from an earlier `enable`.
            self._configured: configuration.Settings = (
                self._active[0]._configured if self._active else configuration.current()
            )
            start = configuration.current() if inherit else self._configured
            chosen = start._replace(**configuration.validated(settings))
            self._undo = ExitStack()
            self._undo.enter_context(dask.config.set({"distrag": chosen._asdict()}))
            # An optimiser in Dask's configuration would win over ours.
            for key in dask.config.config.keys() & dak_adapter.OPTIMISER_KEYS.values():
                self._undo.callback(dask.config.config.update, {key: dask.config.config.pop(key)})
            if not self._active:
                self._undo.enter_context(ENABLED.lasting())
            self._active.append(self)

    def __enter__(self) -> Enabled:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            while self in self._active:
                self._active.pop()._undo.close()

    def __repr__(self) -> str:
        return f"<distrag is {'enabled' if self._active else 'disabled'}>"


def enable(device: str | None = None, fallback: str | None = None, **settings: Any) -> Enabled:
    """From now on, `dask.compute` and `.compute()` run fused kernels. Also works as a `with` block.

    `device` is "auto" (each worker uses its GPU if it has one), "gpu" or "cpu". `fallback` says what happens to
    work that cannot be fused: "warn", "raise" or "ignore". A setting that is left out comes from Dask's
    configuration, and is otherwise "auto" and "warn".
    """
    given = {name: value for name, value in {"device": device, "fallback": fallback}.items() if value is not None}
    return Enabled({**given, **settings}, inherit=False)


def disable() -> None:
    """Restore dask-awkward as it was before the first `enable`."""
    for enabled in Enabled._active[:1]:
        enabled.__exit__()
    if AFTER_PERSIST.has_begun:
        AFTER_PERSIST.end()


def compute(*args: Any, **settings: Any) -> tuple[Any, ...]:
    """`dask.compute` under these settings. Dask's own options, such as `scheduler`, are passed on."""
    options = {name: settings.pop(name) for name in _DASK_OPTIONS & settings.keys()}
    # Dask does not tell an optimiser which scheduler was asked for.
    chosen = {"scheduler": options["scheduler"]} if options.get("scheduler") else {}
    with Enabled(settings, inherit=True), dask.config.set(chosen):
        results: tuple[Any, ...] = dask.compute(*args, **options)
    return results


def explain(*args: Any, **settings: Any) -> Plan:
    """What `compute` would do, without running or compiling anything."""
    with Enabled(settings, inherit=True), skips.counting():
        collections = [x for x in unpack_collections(*args)[0] if getattr(x, "__dask_optimize__", None) is optimize]
        if not collections:
            raise TypeError("explain takes dask-awkward arrays or scalars, or hist.dask histograms, and was given none")
        chosen, client = configuration.current(), current_client()
        result = rewrite(*dask_adapter.graph_of(collections), chosen, client)
    return Plan(
        "gpu" if chosen.device == "gpu" or any(slot.is_gpu for slot in slots(client, chosen)) else "cpu",
        list(dict.fromkeys(result.fallbacks)),
        result.columns,
        len(result.graph),
        result.programs,
        result.deferred,
        result.libraries,
        outline(result, collections),
    )
