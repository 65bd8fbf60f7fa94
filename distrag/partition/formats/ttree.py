"""TTrees. distrag decodes branches of numbers and of lists of numbers; uproot reads the others."""

from __future__ import annotations

import struct
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import awkward as ak
import numpy as np
import uproot
from uproot.interpretation.identify import UnknownInterpretation
from uproot.interpretation.objects import CannotBeAwkward

from distrag import metering
from distrag.columns.buffers import Column, Path
from distrag.cpu import toolchain
from distrag.partition.decoding.batch import Irregular
from distrag.partition.decoding.blocks import BASKET, BASKET_OF_LISTS
from distrag.partition.decoding.targets import Target
from distrag.partition.formats import uproot_adapter
from distrag.partition.formats.baskets import BasketLoad
from distrag.partition.storage import Storage, UnreadableFileError, blaming, one_line
from distrag.partition.table import Description, Request, Table, invalidity

# Of a basket's key, the decoder reads the three sizes at its start, and the rows and the data's end at its end.
_KEY = struct.Struct(">i2xi4xh12xiix")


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


def _encoding(branch: Any) -> _Encoding | None:
    whole = branch.interpretation
    is_list = type(whole) is uproot.AsJagged
    numbers = whole.content if is_list else whole
    if type(numbers) is not uproot.AsDtype or not toolchain.compiler():
        return None
    stored = numbers.from_dtype.base
    if stored.kind not in "biuf" or stored != numbers.to_dtype.base.newbyteorder(">") or not numbers.itemsize:
        return None
    if not is_list:
        return _Encoding(BASKET, stored.itemsize, numbers.itemsize, 0, None)
    counter = branch.count_leaf and branch.count_leaf.member("fName")
    return _Encoding(BASKET_OF_LISTS, stored.itemsize, numbers.itemsize, whole.header_bytes, counter)


def _as_stored(basket: Any) -> bytes:
    """A basket from inside the tree, as it would stand on its own."""
    body = data = basket.data.tobytes()
    if basket.byte_offsets is not None:
        body += np.append(basket.num_entries + 1, basket.byte_offsets + _KEY.size).astype(">i4").tobytes()
    return _KEY.pack(_KEY.size + len(body), len(body), _KEY.size, basket.num_entries, _KEY.size + len(data)) + body


class TreeTable(Table):
    cuts_anywhere = True

    def __init__(self, storage: Storage, key: Any) -> None:
        self.storage, self._tree = storage, uproot_adapter.LazyTree(key)
        self.entries, self.footprint = int(self._tree.header.num_entries), 20_000 + 4 * self._tree.size
        if self.entries < 0:
            raise ValueError(f"the tree has {self.entries} entries")
        self.row_bytes = self._tree.header.member("fTotBytes") / max(self.entries, 1)
        self._branches: dict[str, _Branch | None] = {}
        self._weights: dict[Path, float] = {}
        # uproot's objects change as they are used.
        self._lock = threading.RLock()
        self.borders = self._cluster_borders()

    def _cluster_borders(self) -> np.ndarray:
        header = self._tree.header
        size = header.member("fAutoFlush") if header.has_member("fAutoFlush") else 0
        if size > 0 and self.entries // size < self.storage.size and not header.all_members.get("fNClusterRange"):
            return np.arange(0, self.entries, size)
        first = next(self._tree.first_branches(), None)
        return np.zeros(0, np.int64) if first is None else np.unique(uproot_adapter.free_baskets(first)[2])

    def _form_of(self, branch: Any) -> Any:
        return branch.interpretation.awkward_form(branch.file)

    def describe(self) -> Description:
        contents, left_out, aliases, firsts = {}, {}, dict[Path, Path](), dict[str, Path]()
        with self._lock, blaming(self.storage.url, "reading its branches"):
            for name in self._tree.fields():
                branch = self._tree.branch(name)
                try:
                    form = self._form_of(branch)
                except (UnknownInterpretation, CannotBeAwkward, TypeError, NotImplementedError) as error:
                    left_out[name] = f"uproot cannot read it ({one_line(error)})"
                    continue
                if branch.num_entries < self.entries and not branch.branches:
                    left_out[name] = f"it has only {branch.num_entries:,} of the {self.entries:,} rows"
                else:
                    contents[name] = form
            encodings = {name: _encoding(self._tree.branch(name)) for name in contents}
        for name, encoding in encodings.items():
            if encoding and encoding.counter and firsts.setdefault(encoding.counter, (name,)) != (name,):
                aliases[name,] = firsts[encoding.counter]
        unfused = {name: "uproot" for name, encoding in encodings.items() if encoding is None}
        form = ak.forms.RecordForm(list(contents.values()), list(contents))
        return Description(form, dict(self.weights(list(contents))), aliases, unfused, left_out=left_out)

    def form_with(self, fields: Sequence[str]) -> Any:
        with self._lock, blaming(self.storage.url, f"reading the branches {', '.join(fields)}"):
            found = {name: branch for name in fields if (branch := self._tree.branch(name)) is not None}
            return ak.forms.RecordForm([self._form_of(branch) for branch in found.values()], list(found))

    def weights(self, fields: Sequence[str]) -> Mapping[Path, float]:
        for name in fields:
            if (name,) not in self._weights:
                with self._lock, blaming(self.storage.url, f"reading the branch {name}"):
                    branch = self._tree.branch(name)
                    members = [] if branch is None else [branch, *branch.itervalues(recursive=True)]
                    self._weights[name,] = sum(x.member("fTotBytes") for x in members) / max(self.entries, 1)
        return self._weights

    def joints(self, request: Request) -> np.ndarray:
        with self._lock:
            starts = [uproot_adapter.free_baskets(self._tree.branch(name))[2:].ravel() for name in request.fields]
        return np.unique(np.concatenate([self.borders, *starts]))

    def through_library(self, request: Request, start: int, stop: int, threads: int) -> Any:
        contents = []
        for name in request.fields:
            activity = f"reading rows {start:,} to {stop:,} of {name!r}"
            with self._lock, blaming(self.storage.url, activity), metering.stage("read"):
                layout = self._tree.branch(name).array(entry_start=start, entry_stop=stop, array_cache=None).layout
                if problem := invalidity(layout) or (layout.length != stop - start and f"{layout.length} rows"):
                    raise ValueError(f"uproot gave {problem}")
            contents.append(layout)
        return ak.contents.RecordArray(contents, list(request.fields), stop - start)

    def branch(self, name: str) -> _Branch | None:
        if name not in self._branches:
            with self._lock, blaming(self.storage.url, f"reading the branch {name}"):
                branch = self._tree.branch(name)
                encoding = None if branch is None else _encoding(branch)
                self._branches[name] = encoding and self._with_baskets(branch, encoding)
        return self._branches[name]

    @staticmethod
    def _with_baskets(branch: Any, encoding: _Encoding) -> _Branch:
        free = uproot_adapter.free_baskets(branch)
        columns, embedded, row = [np.vstack([free, np.zeros_like(free[0])])], b"", int(free[3, -1]) if free.size else 0
        for basket in branch.embedded_baskets:
            stored = _as_stored(basket)
            columns.append(np.array([[len(embedded)], [len(stored)], [row], [row + basket.num_entries], [1]]))
            embedded, row = embedded + stored, row + basket.num_entries
        baskets = np.hstack(columns)
        if baskets[2, :1].any() or (baskets[3] < baskets[2]).any():
            raise ValueError("its baskets are out of order")
        # uproot states the setting only for the whole file.
        setting = max(branch.member("fCompress"), 0) or branch.file.fCompress
        return _Branch(encoding, baskets[:, baskets[3] > baskets[2]], embedded, setting // 100 == uproot.const.kLZMA)

    def baskets(self, name: str, start: int, stop: int) -> np.ndarray:
        branch = self.branch(name)
        assert branch is not None
        firsts, ends = branch.baskets[2:4]
        held = int(ends[-1]) if len(ends) else 0
        if held < stop:
            raise UnreadableFileError(
                f"in {self.storage.url}, {name!r} has baskets for {held:,} of {self.entries:,} rows"
            )
        if stop - start == held:
            return branch.baskets
        return branch.baskets[:, np.searchsorted(ends, start, "right") : np.searchsorted(firsts, stop)]

    @classmethod
    def decode(cls, parts: Sequence[tuple[Self, int, int]], request: Request, target: Target) -> dict[Column, Any]:
        share = True
        while True:
            encodings = {}
            for name in request.fields:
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
                table._branches[name] = None
                continue
            if arrays is not None:
                return arrays
            share = False

    def _ends_with_tree(self, name: str) -> bool:
        branch = self.branch(name)
        return branch is not None and branch.baskets[3, -1:].sum() <= self.entries
