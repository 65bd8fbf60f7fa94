"""TTrees. distrag parses and decodes branches of numbers and of lists of numbers; uproot helps with the others."""

from __future__ import annotations

import struct
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import awkward as ak
import numpy as np
import uproot

from distrag import metering
from distrag.columns.buffers import Column, Path
from distrag.cpu import toolchain
from distrag.partition.decoding.batch import Irregular
from distrag.partition.decoding.blocks import BASKET, BASKET_OF_LISTS
from distrag.partition.decoding.targets import Target
from distrag.partition.formats import uproot_adapter
from distrag.partition.formats.baskets import BasketLoad
from distrag.partition.formats.branches import BranchSummary, form_of
from distrag.partition.formats.host_baskets import BasketIndex, basket_table, overlapping
from distrag.partition.formats.library_tree import UNINTERPRETABLE, LibraryTree
from distrag.partition.formats.root_file import Key, RootFile
from distrag.partition.formats.tree_record import TreeRecord
from distrag.partition.storage import UnreadableFileError, UnsuitableFileError, blaming, one_line
from distrag.partition.table import Description, Request, Table

_ELSEWHERE = "its baskets lie in another file"


class _Encoding(NamedTuple):
    """The bytes of a number, of an item, and before each list. Lists with one `counter` have the same lengths."""

    encoding: int
    width: int
    item: int
    header: int
    counter: str | None


class _Branch(NamedTuple):
    """`baskets` has each one's place, bytes, first row and end, and whether it is among the `embedded` bytes.

    `is_lzma` is what the metadata says of the codec. Only the baskets themselves are sure to tell.
    """

    encoding: _Encoding
    baskets: np.ndarray
    embedded: bytes
    is_lzma: bool


def _encoding(summary: BranchSummary) -> _Encoding | None:
    if (numbers := summary.numbers) is None:
        return None
    kind = BASKET_OF_LISTS if numbers.is_list else BASKET
    return _Encoding(kind, numbers.width, numbers.item, numbers.header, summary.counter)


def _parsed(record: memoryview, key: Key, file_bytes: int) -> TreeRecord | None:
    """None where it is all left to uproot."""
    if not toolchain.compiler() or uproot_adapter.has_custom_interpretations():
        return None
    try:
        return TreeRecord(record, key, file_bytes)
    except (ValueError, struct.error):
        return None


class TreeTable(Table):
    """A TTree. Its `TreeRecord` answers for the branches that it knows, and a `LibraryTree` for the others."""

    cuts_anywhere = True

    def __init__(self, root: RootFile, name: str, key: Key) -> None:
        self.storage, self.name, self.uuid, self._root, self._key = root.storage, name, root.uuid, root, key
        self._branches: dict[str, _Branch | None] = {}
        # The branches with a basket that the native decoder has refused.
        self._irregular: set[str] = set()
        self._weights: dict[Path, float] = {}
        # uproot's objects change as they are used.
        self._lock, record = threading.RLock(), root.record(key)
        self._record = _parsed(record, key, self.storage.size)
        self._opened = None if self._record else LibraryTree(root, key, record)
        listed = self._record or self._library()
        self.entries, total_bytes, cluster_rows, self.title = listed.header
        if self.entries < 0:
            raise ValueError(f"the tree has {self.entries} entries")
        self.row_bytes = total_bytes / max(self.entries, 1)
        self.footprint = 20_000 + (self._record.footprint if self._record else 0)
        self.footprint += 0 if self._record and self._record.is_flat else 4 * key.size
        if cluster_rows and self.entries // cluster_rows < self.storage.size:
            self.borders = np.arange(0, self.entries, cluster_rows)
        else:
            rows = self._basket_index(listed.names[0]).rows if listed.names else np.zeros(0)
            self.borders = np.unique(rows[:-1]).astype(np.int64)

    def _library(self) -> LibraryTree:
        """Opened at the first branch that our own parser does not know. Callers hold the lock."""
        if self._opened is None:
            self._opened = LibraryTree(self._root, self._key, self._root.record(self._key))
        return self._opened

    def _own_summary(self, name: str) -> BranchSummary | None:
        return self._record.summary(name) if self._record else None

    def _summary(self, name: str) -> BranchSummary | None:
        """None if there is no such branch."""
        if summary := self._own_summary(name):
            return summary
        if self._record and self._record.is_flat and not self._record.has(name):
            return None
        return self._library().summary(name)

    def _basket_index(self, name: str) -> BasketIndex:
        return (self._record if self._record and self._own_summary(name) else self._library()).basket_index(name)

    def _is_elsewhere(self, name: str) -> bool:
        return self._record is not None and self._record.is_elsewhere(name)

    def _form_of(self, name: str, summary: BranchSummary) -> Any:
        return form_of(summary.numbers) if summary.numbers else self._library().form(name)

    def describe(self) -> Description:
        contents, left_out, unfused, weights = {}, {}, {}, dict[Path, float]()
        aliases, firsts = dict[Path, Path](), dict[str, Path]()
        with self._lock, blaming(self.storage.url, "reading its branches"):
            names = self._record.names if self._record and self._record.is_flat else self._library().fields()
            for name in dict.fromkeys(names):
                summary = self._summary(name)
                assert summary is not None
                if self._is_elsewhere(name):
                    left_out[name] = _ELSEWHERE
                    continue
                try:
                    form = self._form_of(name, summary)
                except UNINTERPRETABLE as error:
                    left_out[name] = f"uproot cannot read it ({one_line(error)})"
                    continue
                if summary.entries < self.entries:
                    left_out[name] = f"it has only {summary.entries:,} of the {self.entries:,} rows"
                    continue
                contents[name], weights[name,] = form, summary.total_bytes / max(self.entries, 1)
                if summary.numbers is None:
                    unfused[name] = "uproot"
                elif summary.counter and firsts.setdefault(summary.counter, (name,)) != (name,):
                    aliases[name,] = firsts[summary.counter]
        for name, count in Counter(self._record.names if self._record else ()).items():
            if count > 1:
                left_out[f"{name} (again)"] = "an earlier branch has the same name"
        form = ak.forms.RecordForm(list(contents.values()), list(contents))
        return Description(form, weights, aliases, unfused, left_out=left_out)

    def described_by(self) -> bytes:
        """Titles count too. They are the doc strings of NanoEvents, which tell what generators' weights mean."""
        described = self._record and self._record.described_by()
        if not described:
            described = super().described_by()
            with self._lock:
                names = (self._record or self._library()).names
                titles = [summary.title for name in names if (summary := self._summary(name))]
            described += ascii(titles).encode()
        return described + ascii(self.title).encode()

    def leaf_branches(self) -> dict[str, BranchSummary] | None:
        """All its branches, if each has a name of its own and one leaf of numbers, as in NanoAOD."""
        if self._record is None:
            return None
        found = {name: summary for name in self._record.names if (summary := self._record.summary(name))}
        has_vectors = any(summary.numbers and summary.numbers.header for summary in found.values())
        return None if has_vectors or len(found) < len(self._record.names) else found

    def form_with(self, fields: Sequence[str]) -> Any:
        for name in filter(self._is_elsewhere, fields):
            raise UnsuitableFileError(f"in {self.storage.url}, {name!r} cannot be read: {_ELSEWHERE}")
        with self._lock, blaming(self.storage.url, f"reading the branches {', '.join(fields)}"):
            found = {name: self._form_of(name, summary) for name in fields if (summary := self._summary(name))}
            return ak.forms.RecordForm(list(found.values()), list(found))

    def weights(self, fields: Sequence[str]) -> Mapping[Path, float]:
        for name in fields:
            if (name,) not in self._weights:
                with self._lock, blaming(self.storage.url, f"reading the branch {name}"):
                    summary = self._summary(name)
                self._weights[name,] = summary.total_bytes / max(self.entries, 1) if summary else 0
        return self._weights

    def joints(self, request: Request) -> np.ndarray:
        with self._lock:
            rows = [self._basket_index(name).rows.astype(np.int64) for name in request.fields]
        return np.unique(np.concatenate([self.borders, *rows]))

    def prepare(self, target: Target) -> None:
        target.prepare(for_lzma=self._root.compression // 100 == uproot.const.kLZMA)

    def through_library(self, request: Request, start: int, stop: int, threads: int) -> Any:
        contents = []
        for name in request.fields:
            activity = f"reading rows {start:,} to {stop:,} of {name!r}"
            with self._lock, blaming(self.storage.url, activity), metering.stage("read"):
                contents.append(self._library().rows(name, start, stop))
        return ak.contents.RecordArray(contents, list(request.fields), stop - start)

    def branch(self, name: str) -> _Branch | None:
        """None unless there is such a branch, of a type that the native decoder knows."""
        if name not in self._branches:
            with self._lock, blaming(self.storage.url, f"reading the branch {name}"):
                summary, found = self._summary(name), None
                if summary and (encoding := _encoding(summary)):
                    # uproot states the setting only for the whole file.
                    codec = (max(summary.compression, 0) or self._root.compression) // 100
                    found = _Branch(encoding, *basket_table(self._basket_index(name)), codec == uproot.const.kLZMA)
                self._branches[name] = found
        return self._branches[name]

    def baskets(self, name: str, start: int, stop: int) -> np.ndarray:
        branch = self.branch(name)
        assert branch is not None
        try:
            return overlapping(branch.baskets, start, stop)
        except ValueError as error:
            raise UnreadableFileError(f"in {self.storage.url}, {name!r} has {error}") from error

    @classmethod
    def decode(cls, parts: Sequence[tuple[Self, int, int]], request: Request, target: Target) -> dict[Column, Any]:
        share = True
        while True:
            encodings = {}
            for name in request.fields:
                if any(name in table._irregular for table, _, _ in parts):
                    continue
                found = {branch and branch.encoding for branch in (table.branch(name) for table, _, _ in parts)}
                plain = {encoding and encoding._replace(counter=None) for encoding in found}
                # A branch that is longer than its tree would leave a gap before the next file's rows.
                if (
                    len(plain) == 1
                    and None not in plain
                    and all(table._ends_with_tree(name) for table, _, _ in parts[:-1])
                ):
                    encodings[name] = (found if share and len(found) == 1 else plain).pop()
            if not encodings:
                return {}
            load = BasketLoad(parts, encodings, request)
            try:
                arrays = load.run(target)
            except Irregular as found_one:
                table, name = load.owner(found_one.block)
                # If it was only a counter, the lists that it counts cannot be decoded either.
                table._irregular.update([name] if name in encodings else encodings)
                continue
            if arrays is not None:
                return arrays
            share = False

    def _ends_with_tree(self, name: str) -> bool:
        branch = self.branch(name)
        return branch is not None and branch.baskets[3, -1:].sum() <= self.entries
