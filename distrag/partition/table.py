"""What every format offers: one table's metadata, and its columns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import awkward as ak
import numpy as np
import xxhash

from distrag.columns import rows
from distrag.columns.buffers import Buffers, Column, Path
from distrag.columns.schema import Schema, first_fields, name_of, prefixes, type_along
from distrag.partition.decoding.targets import Target
from distrag.partition.storage import Storage, UnsuitableFileError


class Request:
    """Some columns of a declared type, with the buffers that lead to them."""

    def __init__(self, schema: Schema, columns: Iterable[Column]) -> None:
        self.schema, self.columns = schema, schema.completed(columns)
        self.fields, self.places = first_fields(self.columns), prefixes(self.columns)

    @cached_property
    def types(self) -> dict[Path, str | None]:
        inner = {path[:-1] for path in self.places if path}
        return {path: type_along(self.schema.form, path) for path in self.places - inner}

    def only(self, fields: Iterable[str]) -> Request:
        tops = {(field,) for field in fields}
        return Request(self.schema, [column for column in self.columns if column.path[:1] in tops])

    def row_bytes(self, weights: Mapping[Path, float]) -> float:
        """`weights` gives the bytes that a row has at each of some places."""
        return sum(weights.get(path, 0) for path in self.places)


class Description(NamedTuple):
    """What planning needs to know of a table.

    `aliases` maps a list to the first one that has the same lengths. `unfused` gives, for each top-level field that
    distrag does not decode itself, the library that does. If one load `spreads` over no threads, several run at once.
    """

    form: Any
    weights: dict[Path, float]
    aliases: dict[Path, Path]
    unfused: dict[str, str]
    attrs: dict[str, Any] | None = None
    left_out: dict[str, str] | None = None
    spreads: bool = True


class Table:
    """One tree, RNTuple or Parquet file.

    `borders` are the rows where its clusters start. `row_bytes` counts every column, and `footprint` this object.
    """

    storage: Storage
    entries: int
    borders: np.ndarray
    row_bytes: float
    footprint: int
    cuts_anywhere = False
    name = ""
    uuid = b""

    @cached_property
    def description(self) -> Description:
        return self.describe()

    def describe(self) -> Description:
        raise NotImplementedError

    @cached_property
    def fingerprint(self) -> bytes:
        """Equal for two tables only if their descriptions differ in nothing but their weights."""
        return xxhash.xxh3_128_digest(self.described_by())

    def described_by(self) -> bytes:
        """All that the description follows from. A format may well know that without describing."""
        form, _, *rest = self.describe()
        return repr((form.to_dict(), rest)).encode(errors="backslashreplace")

    def form_with(self, fields: Sequence[str]) -> Any:
        """A form that has at least those of these top-level fields that exist."""
        raise NotImplementedError

    def weights(self, fields: Sequence[str]) -> Mapping[Path, float]:
        raise NotImplementedError

    def clusters_with(self, start: int, stop: int) -> range:
        """The numbers of the clusters that hold these rows."""
        return range(int(np.searchsorted(self.borders, start, "right")) - 1, int(np.searchsorted(self.borders, stop)))

    def joints(self, request: Request) -> np.ndarray:
        """The rows where damage to these columns can start or end."""
        return self.borders

    def prepare(self, target: Target) -> None:
        """Start to build what loading its columns will probably need."""

    def through_library(self, request: Request, start: int, stop: int, threads: int) -> Any:
        """A layout with the requested columns."""
        raise NotImplementedError

    @classmethod
    def decode(cls, parts: Sequence[tuple[Self, int, int]], request: Request, target: Target) -> dict[Column, Any]:
        """The top-level fields that distrag decodes itself. Each part but the last runs to its table's end, and
        each but the first starts at row zero."""
        return {}

    @cached_property
    def _types(self) -> dict[Path, str | None]:
        return {}

    def check(self, request: Request) -> None:
        for path, declared in request.types.items():
            if path not in self._types:
                self._types[path] = type_along(self.form_with(first_fields([Column(path, "")])), path)
            if (found := self._types[path]) is None:
                raise UnsuitableFileError(f"{self.storage.url} has no column {name_of(path)!r}")
            if found != declared:
                what = f"the column {name_of(path)!r}" if name_of(path) else "each row"
                raise UnsuitableFileError(
                    f"in {self.storage.url}, {what} has the type {found}, but in the collection {declared}"
                )


def invalidity(layout: Any) -> str:
    """What makes a library's layout unsafe to use. A C++ variant's alternatives may well be mergeable."""
    problem = ak.validity_error(layout)
    return "" if "is mergeable with" in problem else str(problem)


def load(parts: Sequence[tuple[Table, int, int]], request: Request, target: Target) -> Buffers:
    """The rows of several tables, end to end. Some buffers may be on the host, whatever the target."""
    runs: list[list[tuple[Table, int, int]]] = []
    for table, start, stop in parts:
        if stop > start:
            table.check(request)
            last, _, end = runs[-1][-1] if runs else (None, 0, 0)
            if type(last) is not type(table) or last is None or end < last.entries or start:
                runs.append([])
            runs[-1].append((table, start, stop))
    if not runs:
        return request.schema.buffers(request.schema.form.length_zero_array(highlevel=False), request.columns)
    return rows.join(request.schema.form, [_load_run(run, request, target) for run in runs])


def _load_run(parts: list[tuple[Table, int, int]], request: Request, target: Target) -> Buffers:
    try:
        arrays = type(parts[0][0]).decode(parts, request, target) if request.columns else {}
        if left := [column for column in request.columns if column not in arrays]:
            rest = Request(request.schema, left) if arrays else request
            layouts = [table.through_library(rest, start, stop, target.threads) for table, start, stop in parts]
            arrays |= rows.join(rest.schema.form, [rest.schema.buffers(x, rest.columns) for x in layouts]).arrays
    finally:
        # Also after an error: what looks like damage may be another version's bytes.
        for table, _, _ in parts:
            table.storage.confirm()
    return Buffers(sum(stop - start for _, start, stop in parts), arrays)
