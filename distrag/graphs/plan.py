"""What `explain` shows."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from distrag.compiler.kernel import Kernel
from distrag.display import markup, picture
from distrag.display.markup import counted
from distrag.errors import Fallback

_LISTED_KERNELS = 4


@dataclass(frozen=True, repr=False)
class Plan:
    """`kernels` has one entry for each launch over a partition. `columns` are those that are read."""

    kernels: list[Kernel]
    fallbacks: list[Fallback]
    columns: frozenset[str]
    tasks: int
    _deferred: int = 0
    _libraries: Sequence[str] = ()
    _boxes: Sequence[picture.Box] = ()

    def _summary(self) -> str:
        counts = [counted(len(self.kernels), "kernel") + " for each partition", counted(self.tasks, "task")]
        later = (
            "; more is traced on the workers, because the type of an input is not declared" if self._deferred else ""
        )
        return ", ".join([*counts, counted(len(self.fallbacks), "fallback")]) + later

    def _titles(self) -> list[str]:
        return [
            f"kernel {k}: {counted(kernel.source.count(chr(10)), 'line')} of C++"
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
        parts = [markup.heading(self._summary())]
        if self._boxes:
            parts.append(markup.scrolling(picture.svg(self._boxes, self._summary())))
        if self.fallbacks:
            rows = [(markup.code(x.operation), markup.text(x.reason)) for x in self.fallbacks]
            parts.append(markup.table(("fallback", "reason"), rows))
        if self._libraries:
            parts.append(markup.table(("read by another library",), [(markup.text(x),) for x in self._libraries]))
        if self.columns:
            names = markup.scrolling(" ".join(map(markup.code, sorted(self.columns))))
            parts.append(markup.folded(f"{counted(len(self.columns), 'column')} to read", names))
        sources = [
            markup.folded(title, f'<pre class="distrag-scroll">{markup.text(kernel.source)}</pre>')
            for title, kernel in zip(self._titles(), self.kernels, strict=True)
        ]
        if len(sources) > _LISTED_KERNELS:
            sources = [markup.folded(f"the source of {len(sources):,} kernels", "".join(sources))]
        return markup.document(*parts, *sources)
