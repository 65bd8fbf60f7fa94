"""Patches the libraries that a fused function imports itself, as analyses often do with their corrections."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

from distrag.patches import AFTER_FUSE, Patch
from distrag.trace.standins.base import current, suspended


def _creating(_: None) -> Callable[..., Any]:
    """Each module has a loader of its own, so imports outside a fused call run just as they did."""

    def create_module(loader: SourceFileLoader, spec: ModuleSpec) -> ModuleType | None:
        def exec_module(module: ModuleType) -> None:
            del vars(loader)["exec_module"]
            with suspended():  # the modules that it imports in turn are patched with it, when all are complete
                loader.exec_module(module)
            AFTER_FUSE.begin_for_new_modules()

        if current() is not None:
            vars(loader)["exec_module"] = exec_module
        return super(SourceFileLoader, loader).create_module(spec)

    return create_module


@AFTER_FUSE.wraps("A library that a fused function imports is patched at once.")
def _patches() -> Iterator[Patch]:
    yield SourceFileLoader, "create_module", _creating
