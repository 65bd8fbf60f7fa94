"""The cluster as the client sees it."""

from __future__ import annotations

import sys
import weakref
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import dask.config
from dask.base import get_scheduler, named_schedulers

from distrag.callers import current_worker
from distrag.scheduler import versions

if TYPE_CHECKING:
    from distributed import Client

_installed: weakref.WeakSet[Client] = weakref.WeakSet()


class ClusterMember(NamedTuple):
    """`gpu_bytes` is the total memory of the worker's GPU, and 0 for a CPU worker."""

    address: str
    threads: int
    gpu_bytes: int


def current_client() -> Client | None:
    """The Client that `dask.compute` would use, if it is synchronous and this is not a worker's task."""
    if "distributed" not in sys.modules or current_worker() is not None:
        return None
    named = dask.config.get("scheduler", None)
    if isinstance(named, str) and named.lower() in named_schedulers:
        return None  # `get_scheduler` would repeat its warning about an unused Client
    from distributed import Client, default_client  # noqa: PLC0415

    with suppress(ValueError):  # there is no Client
        if (named if isinstance(named, Client) else default_client()).asynchronous:
            return None  # `get_scheduler` would refuse it
    client = getattr(get_scheduler(), "__self__", None)
    return client if isinstance(client, Client) and not client.asynchronous else None


def members(client: Client) -> list[ClusterMember]:
    """The workers that run now. The first call installs the plugins. Raises if any could not run a plan."""
    answer = client.sync(client.scheduler.distrag_members) if client in _installed else None
    if answer is None:
        _install(client)
        answer = client.sync(client.scheduler.distrag_members)
    problem = versions.mismatch("the scheduler", answer["versions"], "the client", versions.installed())
    if problems := [problem] if problem else answer["problems"]:
        more = f" ({len(problems) - 1} more workers are unfit too)" if len(problems) > 1 else ""
        raise RuntimeError(f"{problems[0]}{more}; {versions.ADVICE}")
    return [ClusterMember(*member) for member in answer["members"]]


def _install(client: Client) -> None:
    from distrag.scheduler.plugin.coordinator import Coordinator  # noqa: PLC0415 (these import distributed)
    from distrag.scheduler.plugin.distributed_adapter import spare_restarting_workers  # noqa: PLC0415
    from distrag.scheduler.tls import separate_connections  # noqa: PLC0415

    separate_connections()
    try:
        client.register_plugin(Coordinator())
    except ImportError as error:
        raise RuntimeError(f"the scheduler cannot load distrag ({error}); {versions.ADVICE}") from error
    spare_restarting_workers(client.cluster)
    _installed.add(client)
