"""What `explain` shows."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from distrag.compiler.program import Kernel
from distrag.errors import Fallback


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


@dataclass(frozen=True, repr=False)
class Plan:
    """`kernels` has one entry for each launch over a partition. `columns` are those that are read."""

    kernels: list[Kernel]
    fallbacks: list[Fallback]
    columns: frozenset[str]
    tasks: int
    _deferred: int = 0
    _libraries: Sequence[str] = ()

    def _summary(self) -> str:
        counts = [_counted(len(self.kernels), "kernel") + " for each partition", _counted(self.tasks, "task")]
        later = (
            "; more is traced on the workers, because the type of an input is not declared" if self._deferred else ""
        )
        return ", ".join([*counts, _counted(len(self.fallbacks), "fallback")]) + later

    def _titles(self) -> list[str]:
        return [
            f"kernel {k}: {_counted(kernel.source.count(chr(10)), 'line')} of C++"
            for k, kernel in enumerate(self.kernels)
        ]

    def __repr__(self) -> str:
        names = [name if name.isprintable() else repr(name) for name in sorted(self.columns)]
        columns = textwrap.fill(
            f"columns: {', '.join(names) or 'none'}", 100, subsequent_indent="  ", break_long_words=False
        )
        return "\n".join(
            [
                self._summary(),
                columns,
                *[f"reading: {x}" for x in self._libraries],
                *self._titles(),
                *[f"fallback: {x}" for x in self.fallbacks],
            ]
        )

    def _repr_html_(self) -> str:
        columns = ", ".join(f"<code>{escape(name)}</code>" for name in sorted(self.columns)) or "none"
        fallbacks = "".join(f"<li><code>{escape(x.operation)}</code>: {escape(x.reason)}</li>" for x in self.fallbacks)
        kernels = "".join(
            f"<details><summary>{title}</summary><pre>{escape(kernel.source)}</pre></details>"
            for title, kernel in zip(self._titles(), self.kernels, strict=True)
        )
        libraries = "".join(f"<p>Reading: {escape(line)}</p>" for line in self._libraries)
        listed = f"<p>Fallbacks:</p><ul>{fallbacks}</ul>" if fallbacks else ""
        return f"<div><p><b>{self._summary()}</b></p><p>Columns: {columns}</p>{libraries}{listed}{kernels}</div>"
