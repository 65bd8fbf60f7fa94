"""The worker plugin. It travels as this file's text, so that it also runs with another Python or without distrag."""

import asyncio
from importlib import import_module
from typing import Any

from distributed import WorkerPlugin


class Greeter(WorkerPlugin):  # type: ignore[misc]
    """Links a worker to the scheduler plugin, or tells that plugin why it cannot."""

    def __init__(self, version: str) -> None:
        self.version = version

    async def setup(self, worker: Any) -> None:
        try:
            found = (await asyncio.to_thread(import_module, "distrag")).__version__
            if found == self.version:
                await import_module("distrag.scheduler.plugin.link").attach(worker)
                return
            problem = f"has distrag {found}, but the client has distrag {self.version}"
        except Exception as error:
            problem = f"cannot load distrag ({type(error).__name__}: {error})"
        await worker.scheduler.distrag_refuse(address=worker.contact_address, problem=problem)
