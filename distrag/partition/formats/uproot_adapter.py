"""Every use of uproot's private names for reading: uproot parses what we do not, from bytes that we fetch."""

from __future__ import annotations

import bisect
import struct
import threading
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import uproot
from uproot import _util
from uproot.deserialization import read_object_any
from uproot.interpretation import identify
from uproot.models.TBasket import Model_TBasket
from uproot.source.chunk import Chunk, Source
from uproot.source.cursor import Cursor

from distrag import metering
from distrag.partition.formats.branches import TreeHeader
from distrag.partition.formats.host_baskets import Basket, BasketIndex, inside_baskets
from distrag.partition.formats.root_file import COUNTED, LONG_TEXT, MAP_OFFSET, NEW_CLASS, REFERENCED, Key, RootFile
from distrag.partition.storage import Storage, UnreadableFileError, one_line

_WORD = struct.Struct(">I")

split_tree_name = _util.file_object_path_split


def has_custom_interpretations() -> bool:
    """A user's own rules may claim any branch."""
    return bool(identify._registered_interpretations)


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
        """For a user's own interpretation, which may ask uproot for another branch's baskets."""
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


def _give_record(key: Any, record: memoryview) -> None:
    """We decompress records for uproot, which lacks the "CS" codec."""
    chunk = Chunk.wrap(key.file.source, np.frombuffer(record, np.uint8))
    key.get_uncompressed_chunk_cursor = lambda: (chunk, Cursor(0, origin=-key.fKeylen))


class _UprootFile(uproot.ReadOnlyFile):
    def __init__(self, root: RootFile) -> None:
        self._root = root
        super().__init__(root.url, object_cache=None, array_cache=None, handler=_Source, storage=root.storage)

    def hook_before_read_decompress_streamers(self, streamer_key: Any, **_: Any) -> None:
        sizes = streamer_key.fKeylen, streamer_key.fNbytes, streamer_key.fObjlen
        _give_record(streamer_key, self._root.record(Key("TList", "StreamerInfo", 1, streamer_key.fSeekKey, *sizes)))

    def key_of(self, key: Key, record: memoryview) -> Any:
        chunk = self.chunk(key.place, key.place + key.header)
        found = uproot.reading.ReadOnlyKey(chunk, Cursor(key.place), {}, self, self.root_directory, read_strings=True)
        _give_record(found, record)
        return found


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
    """uproot's TTree, whose top-level branches are parsed when asked for: it may have 1,500, and a query reads ten."""

    def __init__(self, root: RootFile, key: Key, record: memoryview) -> None:
        self.key, self._whole = _UprootFile(root).key_of(key, record), None
        self._chunk, cursor = self.key.get_uncompressed_chunk_cursor()
        self._bytes, self._origin, self._references = self._chunk.raw_data.data, cursor.origin, _References(self)
        self._places: dict[str, int] = {}
        self._starts: list[int] = []
        self._parsed: dict[int, Any] = {}
        self.size = len(self._bytes)
        if key.class_name != "TTree" or not self._read_header():
            self._top = self._whole = self.key.get()
        size = 0 if self._top.all_members.get("fNClusterRange") else self._top.all_members.get("fAutoFlush", 0)
        self.header = TreeHeader(
            int(self._top.num_entries), int(self._top.member("fTotBytes")), max(int(size), 0), self._top.title
        )

    def _read_header(self) -> bool:
        file, context = self.key.file, {"breadcrumbs": (), "TKey": self.key}
        try:
            read = file.class_named("TTree").read
            self._top = read(self._chunk, self._cursor(0), context, _WithoutBranches(file), file, self.key)
        except uproot.DeserializationError:
            return False  # in a whole parse, uproot tries again with the file's own definitions of the classes
        branches = self._top.member("fBranches")
        return isinstance(branches, _PassedOver) and self._index(branches.start)

    def _cursor(self, index: int) -> Cursor:
        return Cursor(index, self._origin, self._references)

    def _word(self, at: int) -> int:
        return int(_WORD.unpack_from(self._bytes, at)[0])

    def _class_name(self, at: int) -> str:
        return bytes(self._bytes[at : at + 256]).partition(b"\0")[0].decode(errors="surrogateescape")

    def _object_name(self, at: int) -> tuple[str, int]:
        """Past the headers of the classes that it derives from, and TObject's own fields."""
        while self._word(at) & COUNTED:
            at += 6
        at += 12 if self._word(at + 6) & REFERENCED else 10
        length, at = (self._bytes[at], at + 1) if self._bytes[at] < LONG_TEXT else (self._word(at + 1), at + 5)
        return bytes(self._bytes[at : at + length]).decode(errors="surrogateescape"), at + length

    def _index(self, start: int) -> bool:
        at = self._object_name(start)[1]
        count, at = self._word(at), at + 8
        for _ in range(count):
            if self._word(at) >> 30 != 1:
                return False  # no byte count: an old file, or a branch that stands inside another
            body = at + 8 + (len(self._class_name(at + 8)) + 1 if self._word(at + 4) == NEW_CLASS else 0)
            self._places.setdefault(self._object_name(body)[0], at)
            self._starts.append(at)
            at += 4 + (self._word(at) & ~COUNTED)
        self._starts.append(at)
        return True

    def _parse(self, at: int) -> Any:
        if at not in self._parsed:
            self._parsed[at] = None  # as in a whole parse, a reference to what is still being read is empty
            file, context = self.key.file, {"breadcrumbs": (), "TKey": self.key}
            try:
                self._parsed[at] = read_object_any(self._chunk, self._cursor(at), context, file, file, self._top)
            except BaseException:
                del self._parsed[at]
                raise
            self._top.member("fBranches").append(self._parsed[at])
        return self._parsed[at]

    def resolve(self, tag: int) -> None:
        at = tag - MAP_OFFSET + self._origin
        if 0 <= at < self.size - 4 and self._word(at) == NEW_CLASS:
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
        return self._everything.get(name)

    @cached_property
    def _paths(self) -> list[tuple[str, Any]]:
        return list(self.whole().iteritems(recursive=True))

    @cached_property
    def _everything(self) -> dict[str, Any]:
        """Every branch by its path and by its name. A shared name means the branch that uproot would give."""
        found: dict[str, Any] = {}
        for parent in [self.whole(), *(branch for _, branch in self._paths)]:
            for branch in parent.branches:
                found.setdefault(branch.name, branch)
        return dict(reversed(self._paths)) | found

    def names(self) -> list[str]:
        """Of the top-level branches."""
        return list(self._places) if self._whole is None else [branch.name for branch in self._whole.branches]

    def fields(self) -> list[str]:
        """The branches that hold data, by their own names as in uproot. Where they share one, by their paths too."""
        sharers, names = Counter(branch.name for _, branch in self._paths), []
        for path, branch in self._paths:
            names += [branch.name, path] if sharers[branch.name] > 1 else [branch.name]
        return [name for name in dict.fromkeys(names) if not is_group(self._everything[name])]

    def basket_index(self, branch: Any) -> BasketIndex:
        count = branch._num_normal_baskets
        rows = branch.member("fBasketEntry")[: count + 1]
        inside = list if branch.num_entries == rows[-1] else partial(self._inside, branch)
        return BasketIndex(branch.member("fBasketSeek")[:count], branch.member("fBasketBytes")[:count], rows, inside)

    def _inside(self, branch: Any) -> list[Basket]:
        if hasattr(branch, "_cursor_baskets"):
            return inside_baskets(self._bytes[branch._cursor_baskets.index :])
        return list(map(_from_model, branch.embedded_baskets))  # before ROOT 5, uproot reads them with the branch


def _from_model(basket: Any) -> Basket:
    starts = None if basket.byte_offsets is None else basket.byte_offsets[:-1].astype(np.int64)
    return Basket(basket.member("fKeylen"), basket.num_entries, basket.data.tobytes(), starts)


def interpretation_of(branch: Any) -> Any:
    """A C++ type name that uproot cannot parse makes one branch unknown, not the file damaged."""
    try:
        return branch.interpretation
    except ValueError as error:
        return identify.UnknownInterpretation(one_line(error), branch.file.file_path, branch.object_path)


def is_group(branch: Any) -> bool:
    return bool(branch.branches) and isinstance(interpretation_of(branch), uproot.AsGrouped)


def interpreted(branch: Any, interpretation: Any, baskets: Sequence[Basket], start: int, stop: int) -> Any:
    """A layout of these rows, counted from the first basket's."""
    library, options = uproot.interpretation.library._regularize_library("ak"), {"ak_add_doc": False}
    context, arrays, borders = {**branch.context, "forth": threading.local()}, {}, [0]
    for k, basket in enumerate(baskets):
        chunk = Chunk.wrap(branch.file.source, np.frombuffer(basket.as_stored(), np.uint8))
        model = Model_TBasket.read(chunk, Cursor(0), {"basket_num": k}, branch.file, branch.file, branch)
        arrays[k] = interpretation.basket_array(
            model.data, model.byte_offsets, model, branch, dict(context), basket.key_bytes, library, options
        )
        if len(arrays[k]) != basket.entries:
            raise ValueError(f"uproot finds {len(arrays[k]):,} entries in a basket of {basket.entries:,}")
        borders.append(borders[-1] + basket.entries)
    return interpretation.final_array(arrays, start, stop, borders, library, branch, options).layout
