"""A pytest plugin: `pytest -p distrag.testing` runs any suite with distrag enabled, and tells how much was fused."""

from __future__ import annotations

from collections import Counter
from typing import Any

import pytest

from distrag.graphs import plugin
from distrag.graphs.rewrite import Rewritten

_COMMONEST = 10


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("distrag")
    group.addoption("--distrag-device", choices=("auto", "gpu", "cpu"), help="where the kernels run")
    group.addoption(
        "--distrag-fallback",
        choices=("ignore", "warn", "raise"),
        default="ignore",
        help="what happens to work that cannot be fused (default: ignore, and count it)",
    )


def pytest_configure(config: pytest.Config) -> None:
    # Before collection, because test modules build graphs as they are imported.
    enabled = plugin.enable(config.getoption("--distrag-device"), config.getoption("--distrag-fallback"))
    tally = _Tally()
    plugin.listeners.append(tally.add)
    config.pluginmanager.register(tally)
    config.add_cleanup(enabled.__exit__)
    config.add_cleanup(lambda: plugin.listeners.remove(tally.add))


def _share(part: int, whole: int) -> str:
    return f"{part} of {whole} ({part / whole:.1%})"


class _Tally:
    """Counts what the planner did. A graph that only reads or moves data has nothing to fuse, and is left out."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.fallbacks: Counter[str] = Counter()

    def add(self, result: Rewritten) -> None:
        fallbacks = set(result.fallbacks)
        if result.fused or fallbacks:
            self.counts.update(graphs=1, whole=int(not fallbacks), fused=result.fused, late=int(result.deferred > 0))
            self.fallbacks.update(fallback.operation for fallback in fallbacks)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(session.config, "workeroutput"):
            session.config.workeroutput["distrag"] = dict(self.counts), dict(self.fallbacks)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        counts, fallbacks = getattr(node, "workeroutput", {}).get("distrag", ({}, {}))  # a crashed worker has none
        self.counts.update(counts)
        self.fallbacks.update(fallbacks)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        counts, write = self.counts, terminalreporter.write_line
        terminalreporter.section("distrag")
        if not counts["graphs"]:
            write("no graph had anything to fuse")
            return
        write(f"graphs fused with no fallback: {_share(counts['whole'], counts['graphs'])}")
        write(f"operations fused: {_share(counts['fused'], counts['fused'] + self.fallbacks.total())}")
        if counts["late"]:
            write(f"graphs traced on the workers, whose fallbacks there are not counted: {counts['late']}")
        for operation, count in self.fallbacks.most_common(_COMMONEST):
            write(f"  {count} fell back: {operation}")
        if len(self.fallbacks) > _COMMONEST:
            write(f"  and {len(self.fallbacks) - _COMMONEST} other operations")
