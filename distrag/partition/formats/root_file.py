"""The container that ROOT files share: a header, directories, and keys that lead to the objects' records."""

from __future__ import annotations

import posixpath
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from distrag import metering
from distrag.partition.formats.frames import expanded
from distrag.partition.storage import Storage, UnreadableFileError, UnsuitableFileError

RNTUPLE, _EARLY_RNTUPLE = "ROOT::RNTuple", "ROOT::Experimental::RNTuple"
TREES = ("TTree", "TNtuple", "TNtupleD", RNTUPLE)
_DIRECTORIES = ("TDirectory", "TDirectoryFile")
# Each header has two layouts. Its version tells whether places take 64 bits.
_FILE = struct.Struct(">ii12xixi10x16s"), struct.Struct(">iq16xixi14x16s")
_DIRECTORY = struct.Struct(">8xi12xi"), struct.Struct(">8xi20xq")
_KEY = struct.Struct(">i4xhhi4x"), struct.Struct(">i4xhhq8x")
_WIDE_FILE, _WIDE_VERSION = 1_000_000, 1000
_KEY_START, _SHORT, _INT, _WORD = (struct.Struct(f">{code}") for code in ("ih", "h", "i", "I"))
# A text's first byte is its length, or this, and then four bytes give the length.
LONG_TEXT = 255
# If a TObject's bits have this one, two bytes that name a process follow them.
REFERENCED = 1 << 4
# An object's first word is its length with this bit. If its second is this tag, the name of its class follows.
COUNTED, NEW_CLASS = 0x40000000, 0xFFFFFFFF
# ROOT adds this to a place when it refers to it.
MAP_OFFSET = 2


class Key(NamedTuple):
    """An object's `size` bytes take `stored` at `place`, where the key itself takes the first `header`."""

    class_name: str
    name: str
    cycle: int
    place: int
    header: int
    stored: int
    size: int


class Scanner:
    """Reads ROOT's big-endian records from front to back. Past their end it raises."""

    def __init__(self, data: bytes | memoryview, at: int = 0) -> None:
        self.data, self.at = data, at

    def unpack(self, layout: struct.Struct) -> tuple[Any, ...]:
        self.at += layout.size
        return layout.unpack_from(self.data, self.at - layout.size)

    def take(self, size: int) -> bytes | memoryview:
        if not 0 <= size <= len(self.data) - self.at:
            raise ValueError(f"{size:,} bytes do not fit in their record")
        self.at += size
        return self.data[self.at - size : self.at]

    def word(self) -> int:
        return int(self.unpack(_WORD)[0])

    def text(self) -> str:
        size = self.take(1)[0]
        return str(self.take(self.word() if size == LONG_TEXT else size), errors="surrogateescape")

    def key(self) -> Key:
        stored, version = self.unpack(_KEY_START)
        size, header, cycle, place = self.unpack(_KEY[version > _WIDE_VERSION])
        class_name, name, _title = self.text(), self.text(), self.text()
        return Key(class_name, name, cycle, place, header, stored, size)

    def enter(self) -> tuple[int, int]:
        """Starts on a class's part of an object, and gives the class's version and where that part ends."""
        size = self.word()
        if size >> 30 != 1:
            raise ValueError("an object does not say how long it is")
        end = self.at + size - COUNTED
        return self.unpack(_SHORT)[0], end

    def skip_part(self) -> None:
        _, self.at = self.enter()

    def _enter_named(self) -> None:
        """Starts on a part that begins with a TObject and a name, and passes over those."""
        self.enter()
        self.take(6)
        self.take(2 if self.word() & REFERENCED else 0)
        self.text()

    def title(self) -> str:
        """Reads a TNamed."""
        self._enter_named()
        return self.text()

    def enter_array(self) -> int:
        """Starts on a TObjArray, and gives the number of its items."""
        self._enter_named()
        count, _lower_bound = self.word(), self.word()
        return count

    def enter_item(self) -> int | None:
        """Starts on an array's item, and gives its end, or None where there is no object."""
        size = self.word()
        if size >> 30 != 1:
            return None
        end = self.at + size - COUNTED
        if self.word() == NEW_CLASS:
            while self.take(1)[0]:
                pass
        return end


def fetched(storage: Storage, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
    """The bytes of ranges that the file itself points to, and that may therefore lie anywhere."""
    for start, stop in ranges:
        if not 0 <= start <= stop <= storage.size:
            raise UnreadableFileError(
                f"{storage.url} is truncated or damaged: "
                f"it has {storage.size:,} bytes, and points to bytes {start:,} to {stop:,}"
            )
    metering.count_bytes(sum(stop - start for start, stop in ranges))
    return storage.read_many(ranges) if ranges else []


class RootFile:
    """A ROOT file's directories. Its `compression` is 100 times the codec's number, plus the level."""

    def __init__(self, storage: Storage) -> None:
        self.storage, self.url = storage, storage.url
        scanner = Scanner(storage.read(len(b"root"), len(b"root") + _INT.size + _FILE[1].size))
        layout = _FILE[scanner.unpack(_INT)[0] >= _WIDE_FILE]
        begin, self._end, name_bytes, self.compression, self.uuid = scanner.unpack(layout)
        self._top = begin + name_bytes

    def record(self, key: Key) -> memoryview:
        (stored,) = fetched(self.storage, [(key.place + key.header, key.place + key.stored)])
        return expanded(stored, key.size)

    def _keys(self, directory: int) -> list[Key]:
        scanner = Scanner(self._read_some(directory, _SHORT.size + _DIRECTORY[1].size))
        size, place = scanner.unpack(_DIRECTORY[scanner.unpack(_SHORT)[0] > _WIDE_VERSION])
        if not place:
            return []
        # Some writers leave a few bytes out of the size.
        scanner = Scanner(self._read_some(place, size + 8))
        scanner.key()
        return [scanner.key() for _ in range(scanner.unpack(_INT)[0])]

    def _read_some(self, start: int, size: int) -> bytes:
        if start + size > self.storage.size:
            self._check_whole()
        return fetched(self.storage, [(start, max(min(start + size, self.storage.size), start))])[0]

    def _check_whole(self) -> None:
        if self._end > (size := self.storage.size):
            raise UnreadableFileError(f"{self.url} is truncated: it has {size:,} bytes of {self._end:,}")

    def _named(self, path: str) -> Key | None:
        """As in ROOT, "a/b;2" is the second cycle of b in the directory a, and "a/b" its latest."""
        directory, key = self._top, None
        for step in filter(None, path.split("/")):
            if key is not None:
                if key.class_name not in _DIRECTORIES:
                    return None
                directory = key.place + key.header
            fitting = [key for key in self._keys(directory) if step in (key.name, f"{key.name};{key.cycle}")]
            if (key := max(fitting, key=lambda key: abs(key.cycle), default=None)) is None:
                return None
        return key

    def _walk(self) -> Iterator[tuple[str, Key]]:
        """The latest cycle of every object, with its path."""
        pending, seen = [("", self._top)], {self._top}
        for prefix, directory in pending:
            latest: dict[str, Key] = {}
            for key in self._keys(directory):
                latest[key.name] = max(latest.get(key.name, key), key, key=lambda key: abs(key.cycle))
            for name, key in latest.items():
                yield prefix + name, key
                if key.class_name in _DIRECTORIES and (inner := key.place + key.header) not in seen:
                    seen.add(inner)
                    pending.append((f"{prefix}{name}/", inner))

    def tree(self, name: str | None) -> tuple[str, Key]:
        """The path and the key of the named tree or RNTuple, or of the only one."""
        if name is not None and (key := self._named(name)) and key.class_name in TREES:
            return posixpath.join(*name.rstrip("/").split("/")[:-1], key.name), key
        everything = dict(self._walk())
        trees = {path: key for path, key in everything.items() if key.class_name in TREES}
        if name is None and len(trees) == 1:
            return trees.popitem()
        held = ", ".join(map(repr, trees)) or "none"
        if name is None and trees:
            raise UnsuitableFileError(f"{self.url} has several trees, so name one of them: {held}")
        if not trees:
            self._check_whole()
        if early := [path for path, key in everything.items() if key.class_name == _EARLY_RNTUPLE]:
            held += f"; {early[0]!r} is an RNTuple from before version 1.0 of the format, which is not supported"
        wanted = "" if name is None else f" {name!r}"
        raise UnsuitableFileError(f"{self.url} has no tree{wanted}; its trees are: {held}")
