"""What a job works on: rows of files, each in its dataset."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from distrag.columns.spans import Skipped, Span
from distrag.engine.jobs.kinds import FileKind
from distrag.partition.table import Table


@dataclass(frozen=True, eq=False)
class DatasetLabel:
    """What the files of one dataset have in common. Files that were given with no fileset have no `name`."""

    name: str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)


class Portion(NamedTuple):
    """A span of a dataset. If it `is_chunk`, the user has fixed its borders, and it is neither cut nor joined."""

    dataset: DatasetLabel
    span: Span
    is_chunk: bool = False

    def __str__(self) -> str:
        file, start, stop = self.span[:3]
        return file.name if stop is None else f"rows {start:,} to {stop:,} of {file.name}"


class OpenPortion(NamedTuple):
    """A portion whose span has its rows and its file's version."""

    portion: Portion
    table: Table
    kind: FileKind

    @property
    def start(self) -> int:
        return self.portion.span.start

    @property
    def stop(self) -> int:
        assert self.portion.span.stop is not None
        return self.portion.span.stop

    @property
    def rows(self) -> int:
        return self.stop - self.start

    @property
    def file_uuid(self) -> bytes:
        """A Parquet file has none, so as in coffea its name stands in."""
        return self.table.uuid or hashlib.md5(self.portion.span.file.url.encode(), usedforsecurity=False).digest()

    def cut(self, start: int, stop: int, is_chunk: bool = False) -> OpenPortion:
        span = self.portion.span._replace(start=start, stop=stop)
        return self._replace(portion=Portion(self.portion.dataset, span, is_chunk or self.portion.is_chunk))


@dataclass(frozen=True)
class SkippedPortion(Skipped):
    """Rows that a job left out, with what is needed to run them again as part of their dataset."""

    dataset: str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def of_portion(cls, portion: Portion, reason: str) -> SkippedPortion:
        skipped = Skipped.of(portion.span, reason)
        return cls(**vars(skipped), dataset=portion.dataset.name, metadata=portion.dataset.metadata)
