"""An RNTuple's metadata lie in envelopes, which are made of frames. Its anchor leads to them."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import xxhash

from distrag.partition.formats.frames import expanded
from distrag.partition.formats.root_file import fetched
from distrag.partition.storage import Storage

HEADER, FOOTER, PAGE_LIST = 1, 2, 3
CHECKSUM_BYTES = 8
_NAMES = {HEADER: "header", FOOTER: "footer", PAGE_LIST: "page list"}
_EPOCH, _LARGE_LOCATOR, _FLAGS_IN_A_WORD = 1, 1, 63
# Like any object of ROOT's, the anchor starts with its length and its class's version.
_ANCHOR_START, _ANCHOR = 6, struct.Struct(">H6x7Q")
_I32, _U32, _I64, _U64 = (struct.Struct(f"<{code}") for code in "iIqQ")


class EnvelopeLink(NamedTuple):
    """An envelope of `size` bytes takes `stored` at `place`."""

    place: int
    stored: int
    size: int


class Frame:
    """Reads a part of an envelope from front to back. Later versions may add to any frame's end."""

    def __init__(self, data: bytes, at: int, end: int) -> None:
        self.data, self.at, self.end = data, at, end

    def _pass(self, size: int) -> int:
        if not 0 <= size <= self.end - self.at:
            raise ValueError("a part of its metadata does not fit in its frame")
        self.at += size
        return self.at - size

    def unpack(self, layout: struct.Struct) -> tuple[Any, ...]:
        return layout.unpack_from(self.data, self._pass(layout.size))

    def take(self, size: int) -> bytes:
        return self.data[self._pass(size) : self.at]

    def rest(self) -> bytes:
        return self.take(self.end - self.at)

    def text(self) -> str:
        return self.take(*self.unpack(_U32)).decode(errors="surrogateescape")

    def frame(self) -> Frame:
        size = abs(self.unpack(_I64)[0]) - _I64.size
        return Frame(self.data, self._pass(size), self.at)

    def frames(self) -> Iterator[Frame]:
        """The items of the list that starts here."""
        items = self.frame()
        return (items.frame() for _ in range(*items.unpack(_U32)))

    def link(self) -> EnvelopeLink:
        size, stored = *self.unpack(_U64), *self.unpack(_I32)
        if stored < 0:
            if -stored >> 24 != _LARGE_LOCATOR:
                raise NotImplementedError("its data lie outside the file")
            (stored,) = self.unpack(_U64)
        return EnvelopeLink(self.unpack(_U64)[0], stored, size)

    def refuse_features(self) -> None:
        """A feature flag marks what older readers would misread, and version 1.0 defines none."""
        flags, first, word = [], 0, -1
        while word < 0:
            (word,) = self.unpack(_I64)
            flags += [str(first + bit) for bit in range(_FLAGS_IN_A_WORD) if word >> bit & 1]
            first += _FLAGS_IN_A_WORD
        if flags:
            raise NotImplementedError(f"it has RNTuple feature flags that distrag does not know: {', '.join(flags)}")


class Anchor:
    """What is longer than `key_limit` bytes is split over several keys."""

    def __init__(self, storage: Storage, record: memoryview) -> None:
        fields, checksum = record[_ANCHOR_START:-CHECKSUM_BYTES], record[-CHECKSUM_BYTES:]
        if xxhash.xxh3_64_digest(fields) != checksum:
            raise ValueError("the checksum of its anchor is wrong")
        epoch, *links, key_limit = _ANCHOR.unpack_from(fields)
        if epoch != _EPOCH:
            raise NotImplementedError(f"it has version {epoch} of the RNTuple format, and distrag knows version 1")
        self.storage, self.key_limit = storage, key_limit or storage.size
        self.header, self.footer = EnvelopeLink(*links[:3]), EnvelopeLink(*links[3:])

    def blobs(self, places: Sequence[tuple[int, int]]) -> list[bytes]:
        """The bytes of envelopes or pages, given where each starts and how many it has."""
        limit = self.key_limit
        for _, size in places:
            if size > self.storage.size:
                raise ValueError(f"it points to {size:,} bytes, which is more than it has")
        firsts = fetched(self.storage, [(place, place + min(size, limit)) for place, size in places])
        sizes = [size for _, size in places]
        return [self._joined(first, size) if size > limit else first for first, size in zip(firsts, sizes, strict=True)]

    def _joined(self, first: bytes, size: int) -> bytes:
        """The first key ends with the places of the others, and so may push one more into being."""
        limit = self.key_limit
        others = -(-size // limit) - 1
        others += size + others * _U64.size > (others + 1) * limit
        own = limit - others * _U64.size
        if own < 0:
            raise ValueError("a key is too short to list those that continue it")
        lengths = [min(limit, size - start) for start in range(own, size, limit)]
        ranges = [(at, at + length) for (at,), length in zip(_U64.iter_unpack(first[own:]), lengths, strict=True)]
        return b"".join([first[:own], *fetched(self.storage, ranges)])

    def envelopes(self, links: Sequence[EnvelopeLink], kinds: Sequence[int]) -> list[Frame]:
        stored = self.blobs([(link.place, link.stored) for link in links])
        return [
            _envelope(bytes(expanded(each, link.size)), kind)
            for each, link, kind in zip(stored, links, kinds, strict=True)
        ]


def _envelope(data: bytes, kind: int) -> Frame:
    if not has_checksum(data):
        raise ValueError(f"the checksum of its {_NAMES[kind]} is wrong")
    frame = Frame(data, 0, len(data) - CHECKSUM_BYTES)
    if frame.unpack(_U64)[0] & 0xFFFF != kind:
        raise ValueError(f"its {_NAMES[kind]} is something else")
    return frame


def has_checksum(data: bytes) -> bool:
    """Whether it ends with the checksum of the rest."""
    return xxhash.xxh3_64_digest(memoryview(data)[:-CHECKSUM_BYTES])[::-1] == data[-CHECKSUM_BYTES:]


class Metadata(NamedTuple):
    """`schema` is the header's lists of fields and columns, and `extension` those that were added later."""

    schema: bytes
    extension: bytes
    page_lists: list[Frame]


def metadata(anchor: Anchor) -> Metadata:
    header, footer = anchor.envelopes([anchor.header, anchor.footer], [HEADER, FOOTER])
    header.refuse_features()
    footer.refuse_features()
    for _text in ("name", "description", "writer"):
        header.text()
    _check_header(footer, header)
    extension, links = footer.frame().rest(), []
    for group in footer.frames():
        group.take(20)  # its rows and its number of clusters, which the page list repeats
        links.append(group.link())
    page_lists = anchor.envelopes(links, [PAGE_LIST] * len(links))
    for page_list in page_lists:
        _check_header(page_list, header)
    return Metadata(header.rest(), extension, page_lists)


def _check_header(envelope: Frame, header: Frame) -> None:
    if envelope.take(CHECKSUM_BYTES) != header.data[-CHECKSUM_BYTES:]:
        raise ValueError("its metadata do not belong to one header")
