"""What `explain` shows."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from distrag.compiler.kernel import Kernel
from distrag.compiler.launch import Launch
from distrag.compiler.program import Program
from distrag.display import markup, picture
from distrag.display.markup import counted
from distrag.errors import Fallback
from distrag.graphs.explaining.launches import driver_of, kernel_of, primitive_of

_LISTED_KERNELS = 4


@dataclass(frozen=True, repr=False)
class Plan:
    """`columns` are those that are read. `device` is "gpu" or "cpu"."""

    device: str
    fallbacks: list[Fallback]
    columns: frozenset[str]
    tasks: int
    _programs: Sequence[Program] = ()
    _deferred: int = 0
    _libraries: Sequence[str] = ()
    _boxes: Sequence[picture.Box] = ()

    @property
    def _launches(self) -> list[Launch]:
        return [launch for program in self._programs for launch in program.launches]

    @cached_property
    def kernels(self) -> list[Kernel]:
        """The device's kernel for each launch over a partition."""
        return [kernel_of(launch, self.device) for launch in self._launches]

    @cached_property
    def drivers(self) -> list[str]:
        """What runs each kernel over the rows."""
        return [driver_of(launch, self.device) for launch in self._launches]

    def _between_kernels(self) -> list[str]:
        ops = (x.op for program in self._programs for stage in program.stages for x in stage.primitives)
        names = dict.fromkeys(primitive_of(op, self.device) for op in ops)
        return [f"between kernels: {', '.join(names)}"] if names else []

    def _summary(self) -> str:
        kernels = f"{counted(len(self._launches), 'kernel')} for each partition on the {self.device.upper()}"
        counts = [kernels, counted(self.tasks, "task")]
        later = (
            "; more is traced on the workers, because the type of an input is not declared" if self._deferred else ""
        )
        return ", ".join([*counts, counted(len(self.fallbacks), "fallback")]) + later

    def _titles(self) -> list[str]:
        return [
            f"kernel {k}: {counted(kernel.source.count(chr(10)), 'line')} of C++, driven by {driver}"
            for k, (kernel, driver) in enumerate(zip(self.kernels, self.drivers, strict=True))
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
                *self._between_kernels(),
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
        return markup.document(*parts, *sources, *[f"<p>{markup.text(x)}</p>" for x in self._between_kernels()])
