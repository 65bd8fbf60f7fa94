"""Writes docs/generated/patches.md from the list of patches: python docs/generated/write_patches.py"""

from __future__ import annotations

import sys
import textwrap
from collections import defaultdict
from importlib import import_module
from pathlib import Path
from types import ModuleType

import distrag
from distrag.patches import PERIODS

PAGE = Path(__file__).with_name("patches.md")
# Their patches are found only once a program has imported them.
_LIBRARIES = (
    "coffea.analysis_tools coffea.lookup_tools.correctionlib_wrapper coffea.nanoevents.methods.base correctionlib "
    "coffea.nanoevents.methods.physlite numba vector.backends.awkward coffea.ml_tools onnxruntime "
    "coffea.jetmet_tools coffea.lumi_tools pandas"
)
_OPENING = """\
# Patches

<!-- Written by docs/generated/write_patches.py. Change the patches, then run that script. -->

Some of what distrag does has no hook in the libraries that it works with, so it replaces a few of their attributes.
This page lists them all. When a period ends, its attributes are as they were. An optional library is patched only if
your program has imported it.

A cluster also gets [two plugins](../workers.md#any-client), and a local one keeps a worker that its nanny is
restarting. Those stay for as long as the cluster does.
"""


def _name(owner: object) -> str:
    if isinstance(owner, ModuleType):
        return owner.__name__
    return f"{owner.__module__.partition('.')[0]}.{owner.__qualname__}" if isinstance(owner, type) else str(owner)


def _listed(owner: str, names: list[str]) -> str:
    return f"`{owner}`: {', '.join(f'`{name}`' for name in names)}"


def page() -> str:
    own = [distrag.enable.__module__, distrag.fuse.__module__, distrag.udf.__module__, "distrag.scheduler.tls"]
    for module in [*_LIBRARIES.split(), *own]:
        import_module(module)
    # The tests do without PyTorch, and the page must not depend on whether it is installed.
    vars(sys.modules.setdefault("torch", ModuleType("torch"))).setdefault("from_numpy", None)
    sections = [_OPENING]
    for period in PERIODS:
        lines = [f"## {period.name}", ""]
        for reason, find in sorted(period.purposes, key=lambda purpose: purpose.reason):
            by_owner = defaultdict(list)
            for owner, name, _ in find():
                by_owner[_name(owner)].append(name)
            lines.append(f"- {reason}")
            for owner, names in by_owner.items():
                text = _listed(owner, names)
                lines.append(textwrap.fill(text, 120, initial_indent="  - ", subsequent_indent="    "))
        sections.append("\n".join([*lines, ""]))
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page())
