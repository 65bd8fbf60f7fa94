"""Has the scheduler and every worker of a cluster examine themselves."""

from __future__ import annotations

import asyncio
from importlib import import_module
from typing import Any

from distrag.doctor.checks import Finding
from distrag.scheduler import versions

_SAME_ENVIRONMENT = "start the whole cluster from one environment or image, with distrag installed"


def _examiner(runs_kernels: bool) -> Any:
    """A nested function is pickled by value, so it also arrives where distrag is not installed."""

    def examine() -> Any:
        findings = import_module("distrag.doctor.checks").examine() if runs_kernels else []
        return import_module("distrag.scheduler.versions").installed(), list(map(tuple, findings))

    async def off_the_event_loop() -> Any:
        return await asyncio.to_thread(examine)

    return off_the_event_loop


def _findings(answer: Any) -> list[Finding]:
    if isinstance(answer, BaseException):
        return [Finding("distrag", f"{type(answer).__name__}: {answer}", _SAME_ENVIRONMENT)]
    there, findings = answer
    difference = versions.mismatch("it", there, "this machine", versions.installed())
    agreement = (difference, _SAME_ENVIRONMENT) if difference else ("they suit this machine's",)
    return [Finding("versions", *agreement), *(Finding(*finding) for finding in findings)]


def examine(client: Any) -> dict[str, list[Finding]]:
    """By process. The scheduler unpickles graphs, so it needs distrag too, but it runs no kernels."""
    try:
        answer = client.run_on_scheduler(_examiner(runs_kernels=False))
    except Exception as error:  # it is reported like a worker's
        answer = error
    scheduler = _findings(answer)
    workers = client.run(_examiner(runs_kernels=True), on_error="return")
    if not workers:
        remedy = "wait for them or scale the cluster up; squeue or kubectl get pods says why they are not running"
        scheduler.append(Finding("workers", "none has connected", remedy))
    by_worker = {f"worker {address}": _findings(workers[address]) for address in sorted(workers)}
    return {f"scheduler {client.scheduler.address}": scheduler, **by_worker}
