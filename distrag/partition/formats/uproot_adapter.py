"""Every use of uproot's private names for reading: uproot parses the metadata, from bytes that we fetch."""

from __future__ import annotations

import bisect
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
import uproot
from uproot import _dask, _util
from uproot.deserialization import read_object_any
from uproot.source.chunk import Chunk, Source
from uproot.source.cursor import Cursor

from distrag import metering
from distrag.partition.storage import Storage, UnreadableFileError, UnsuitableFileError

RNTUPLE = "ROOT::RNTuple"
TREES = ("TTree", "TNtuple", "TNtupleD", RNTUPLE)
_COUNTED, _NEW_CLASS, _REFERENCED, _MAP_OFFSET = 0x40000000, 0xFFFFFFFF, 1 << 4, 2
_WORD = struct.Struct(">I")

split_tree_name = _util.file_object_path_split


class _Source(Source):
    def __init__(self, url: str, storage: Storage, **_: Any) -> None:
        super().__init__()
        self._file_path, self._num_bytes, self.storage = url, storage.size, storage

    def chunk(self, start: int, stop: int) -> Chunk:
        start, stop = int(start), int(stop)
        if start < 0 or stop < start or start > self.storage.size:
            size = f"{self.storage.size:,}"
            raise UnreadableFileError(f"{self._file_path} is truncated: it has {size} bytes, and points to {start:,}")
        data = self.storage.read(start, stop)
        metering.count_bytes(len(data))
        return Chunk(self, start, stop, uproot.source.futures.TrivialFuture(data))

    def chunks(self, ranges: list[tuple[int, int]], notifications: Any) -> list[Chunk]:
        inside = [(min(int(start), self._num_bytes), min(int(stop), self._num_bytes)) for start, stop in ranges]
        chunks = []
        for (start, stop), data in zip(ranges, self.storage.read_many(inside), strict=True):
            metering.count_bytes(len(data))
            chunks.append(Chunk(self, start, stop, uproot.source.futures.TrivialFuture(data)))
            notifications.put(chunks[-1])
        return chunks

    closed = False

    def __enter__(self) -> _Source:
        return self

    def __exit__(self, *_: object) -> None:
        pass


def find_key(storage: Storage, name: str | None) -> Any:
    """The key of the named tree or RNTuple, or of the only one."""
    options = {"object_cache": None, "array_cache": None, "handler": _Source, "storage": storage}
    file = uproot.ReadOnlyFile(storage.url, **options)
    directory = file.root_directory
    try:
        key = directory.key(name) if name is not None else None
    except uproot.KeyInFileError:
        key = None
    if key is not None and key.fClassName in TREES:
        return key
    trees = directory.keys(filter_classname=list(TREES), cycle=False)
    if name is None and len(trees) == 1:
        return directory.key(trees[0])
    if not trees and file.fEND > storage.size:
        raise UnreadableFileError(f"{storage.url} is truncated: it has {storage.size:,} bytes of {file.fEND:,}")
    held = ", ".join(map(repr, trees)) or "none"
    if name is None and trees:
        raise UnsuitableFileError(f"{storage.url} has several trees, so name one of them: {held}")
    raise UnsuitableFileError(f"{storage.url} has no tree{'' if name is None else f' {name!r}'}; its trees are: {held}")


class _PassedOver(list[Any]):
    """Stands for a tree's list of branches or leaves, and remembers where it starts."""

    start: int

    @classmethod
    def read(cls, chunk: Chunk, cursor: Cursor, context: Any, *rest: Any, **options: Any) -> Any:
        self = cls()
        self.start = cursor.index
        if cursor.skip_over(chunk, context):
            return self
        return uproot.classes["TObjArray"].read(chunk, cursor, context, *rest, **options)


class _WithoutBranches:
    def __init__(self, file: Any) -> None:
        self._file = file

    def class_named(self, name: str, *version: Any) -> Any:
        return _PassedOver if name == "TObjArray" else self._file.class_named(name, *version)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


class _References(dict[int, Any]):
    """ROOT refers to a class or an object by the place where it first stands, which may not have been read yet."""

    def __init__(self, tree: LazyTree) -> None:
        self.tree = tree

    def __contains__(self, tag: Any) -> bool:
        if not super().__contains__(tag):
            self.tree.resolve(tag)
        return super().__contains__(tag)


class LazyTree:
    """A TTree whose top-level branches are parsed when asked for: NanoAOD has 1,500, and a query reads ten."""

    def __init__(self, key: Any) -> None:
        self.key, self._whole = key, None
        self._chunk, cursor = key.get_uncompressed_chunk_cursor()
        self._bytes, self._origin, self._references = self._chunk.raw_data.data, cursor.origin, _References(self)
        self._places: dict[str, int] = {}
        self._starts: list[int] = []
        self._parsed: dict[int, Any] = {}
        self.size = len(self._bytes)
        if key.fClassName != "TTree" or not self._read_header():
            self.header = self._whole = key.get()

    def _read_header(self) -> bool:
        file, context = self.key.file, {"breadcrumbs": (), "TKey": self.key}
        try:
            read = file.class_named("TTree").read
            self.header = read(self._chunk, self._cursor(0), context, _WithoutBranches(file), file, self.key)
        except uproot.DeserializationError:
            return False  # in a whole parse, uproot tries again with the file's own definitions of the classes
        branches = self.header.member("fBranches")
        return isinstance(branches, _PassedOver) and self._index(branches.start)

    def _cursor(self, index: int) -> Cursor:
        return Cursor(index, self._origin, self._references)

    def _word(self, at: int) -> int:
        return int(_WORD.unpack_from(self._bytes, at)[0])

    def _class_name(self, at: int) -> str:
        return bytes(self._bytes[at : at + 256]).partition(b"\0")[0].decode(errors="surrogateescape")

    def _object_name(self, at: int) -> tuple[str, int]:
        """Past the headers of the classes that it derives from, and TObject's own fields."""
        while self._word(at) & _COUNTED:
            at += 6
        at += 12 if self._word(at + 6) & _REFERENCED else 10
        length, at = (self._bytes[at], at + 1) if self._bytes[at] < 255 else (self._word(at + 1), at + 5)
        return bytes(self._bytes[at : at + length]).decode(errors="surrogateescape"), at + length

    def _index(self, start: int) -> bool:
        at = self._object_name(start)[1]
        count, at = self._word(at), at + 8
        for _ in range(count):
            if self._word(at) >> 30 != 1:
                return False  # no byte count: an old file, or a branch that stands inside another
            body = at + 8 + (len(self._class_name(at + 8)) + 1 if self._word(at + 4) == _NEW_CLASS else 0)
            self._places.setdefault(self._object_name(body)[0], at)
            self._starts.append(at)
            at += 4 + (self._word(at) & ~_COUNTED)
        self._starts.append(at)
        return True

    def _parse(self, at: int) -> Any:
        if at not in self._parsed:
            self._parsed[at] = None  # as in a whole parse, a reference to what is still being read is empty
            file, context = self.key.file, {"breadcrumbs": (), "TKey": self.key}
            try:
                self._parsed[at] = read_object_any(self._chunk, self._cursor(at), context, file, file, self.header)
            except BaseException:
                del self._parsed[at]
                raise
            self.header.member("fBranches").append(self._parsed[at])
        return self._parsed[at]

    def resolve(self, tag: int) -> None:
        at = tag - _MAP_OFFSET + self._origin
        if 0 <= at < self.size - 4 and self._word(at) == _NEW_CLASS:
            self._references[tag] = self.key.file.class_named(self._class_name(at + 4))
        elif 0 < (k := bisect.bisect_right(self._starts, at)) < len(self._starts):
            self._parse(self._starts[k - 1])

    def whole(self) -> Any:
        if self._whole is None:
            self._whole = self.key.get()
        return self._whole

    def branch(self, name: str) -> Any:
        """None if there is none."""
        if self._whole is None and name in self._places:
            return self._parse(self._places[name])
        return self.whole().get(name)

    def first_branches(self) -> Iterator[Any]:
        return iter(self._whole.branches) if self._whole is not None else map(self.branch, self._places)

    def fields(self) -> list[str]:
        """The names that `uproot.dask` gives its fields."""
        tree = self.whole()
        names = tree.keys(recursive=True, full_paths=False, ignore_duplicates=True)
        return list(_dask._normalize_grouped_keys(tree, names, False))


def free_baskets(branch: Any) -> np.ndarray:
    """For each basket outside the tree: its place, its bytes, its first row and the row after its last."""
    count, rows = branch._num_normal_baskets, branch.member("fBasketEntry")
    parts = (
        branch.member("fBasketSeek")[:count],
        branch.member("fBasketBytes")[:count],
        rows[:count],
        rows[1 : count + 1],
    )
    return np.array(parts, np.int64)
